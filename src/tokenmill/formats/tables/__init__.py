"""Folders that are tables: which of their files hold the current rows, and which fields lie outside the files."""
