"""The parent version as the selection sees it, and the rows that it has to read again."""
