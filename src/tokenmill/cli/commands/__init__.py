"""The commands. Each module has `register`, which adds its parsers."""
