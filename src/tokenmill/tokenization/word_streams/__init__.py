"""Word streams, for models that read bytes word by word: where each word of a text starts."""
