"""The fast engine, and the allow-list of tokenizers for which it gives the same ids as their own library."""
