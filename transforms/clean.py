"""Clean: remove NUL, drop what is missing or empty, and hash what stays. Nothing else about a text changes."""

import apache_beam as beam
import numpy as np

from tokenmill.schemas.batch import RawBatch, TextBatch
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.keys import hash_texts
from tokenmill.schemas.tables import Fate
from tokenmill.transforms.batch_coder import coded
from tokenmill.transforms.grouping import PCollection


class CleanText(beam.PTransform):
    """RawBatches → TextBatches."""

    def __init__(self, nul: str = "strip") -> None:
        super().__init__()
        if nul not in ("strip", "drop", "keep"):
            raise UsageError(f'nul must be "strip", "drop" or "keep", not {nul!r}.')
        self._nul = nul

    def expand(self, batches: PCollection) -> PCollection:
        return coded(batches | beam.Map(clean, self._nul), TextBatch)


def clean(batch: RawBatch, nul: str) -> TextBatch:
    texts = [text or "" for text in batch.texts]
    utf8 = list(map(str.encode, texts))
    with_nul = [] if nul == "keep" else [row for row, data in enumerate(utf8) if 0 in data]
    for row in with_nul:
        texts[row] = texts[row].replace("\0", "") if nul == "strip" else ""
        utf8[row] = texts[row].encode()
    nul_stripped = np.zeros(len(texts), bool)
    nul_stripped[with_nul] = True
    fate = np.where(np.fromiter(map(bool, texts), bool, len(texts)), Fate.TRAIN, Fate.EMPTY).astype(np.uint8)
    if nul == "drop":
        fate[with_nul] = Fate.NUL
    fate[[row for row, text in enumerate(batch.texts) if text is None]] = Fate.MISSING
    fate[list(batch.bad)] = Fate.BAD_ROW
    return TextBatch(raw=batch, texts=texts, utf8=utf8, fate=fate, hashes=hash_texts(utf8), nul_stripped=nul_stripped)
