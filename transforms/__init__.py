"""The steps that turn texts into tokens, for a Beam pipeline of your own.

The steps after these work on a dataset's folder, and `tokenmill.pipelines.write_dataset` adds them all.
"""

from tokenmill.transforms.documents.public import (
    AttachByteLengths,
    BatchTexts,
    CleanText,
    InsertBoundaries,
    Tokenize,
    TokenizedText,
    Unbatch,
)

__all__ = ["AttachByteLengths", "BatchTexts", "CleanText", "InsertBoundaries", "Tokenize", "TokenizedText", "Unbatch"]
