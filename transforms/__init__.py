"""The stages that turn texts into tokens, for a Beam pipeline of your own. docs/runners.md has an example.

The stages after these work on a dataset's folder, and `tokenmill.pipelines.write_dataset` adds them all.
"""

from tokenmill.transforms.boundaries import InsertBoundaries
from tokenmill.transforms.clean import CleanText
from tokenmill.transforms.lengths import AttachByteLengths
from tokenmill.transforms.texts import BatchTexts
from tokenmill.transforms.tokenize import Tokenize
from tokenmill.transforms.unbatch import TokenizedText, Unbatch

__all__ = ["AttachByteLengths", "BatchTexts", "CleanText", "InsertBoundaries", "Tokenize", "TokenizedText", "Unbatch"]
