"""Tokenizer families behind one interface, and the byte accounting that is the same for all of them."""

from tokenmill.tokenization.interface import Tokenizer, Vocabulary, WordRule

__all__ = ["Tokenizer", "Vocabulary", "WordRule"]
