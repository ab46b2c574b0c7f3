"""Checking a version against itself and against its sources."""
