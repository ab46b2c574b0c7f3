"""Finds how many bytes of its text each token stands for.

A token's *piece* is its bytes in the vocabulary, and a document's tokens *spell* their pieces, joined. If they spell
the text, the document is *exact* and the lengths come from a table (`spelling`). Otherwise `aligner` matches the tokens
to the text, and `lost_bytes` counts what is missing. A *dummy prefix* is a space that a tokenizer adds before a text.
"""
