"""The tokenmill command: arguments, progress and messages."""
