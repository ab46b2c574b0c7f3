"""Counting the bytes of tokens: tables, the aligner and spans."""
