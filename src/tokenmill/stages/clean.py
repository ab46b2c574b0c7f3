"""Clean: remove NUL, drop what is missing or empty, and hash what stays. Nothing else about a text changes."""

import numpy as np

from tokenmill.schemas.batch import RawBatch, TextBatch
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.keys import hash_texts
from tokenmill.schemas.reasons import DropReason
from tokenmill.stages.stage import Stage


class Clean(Stage, frozen=True, kw_only=True):
    nul: str

    reasons = (
        DropReason("missing", "has no text"),
        DropReason("nul", "holds NUL"),
        DropReason("empty", "is empty after cleaning"),
    )

    def __post_init__(self) -> None:
        if self.nul not in ("strip", "drop", "keep"):
            raise UsageError(f'nul must be "strip", "drop" or "keep", not {self.nul!r}.')

    def apply(self, batch: RawBatch) -> TextBatch:
        texts = [text or "" for text in batch.texts]
        utf8 = list(map(str.encode, texts))
        with_nul = [] if self.nul == "keep" else [row for row, data in enumerate(utf8) if 0 in data]
        for row in with_nul:
            texts[row] = texts[row].replace("\0", "") if self.nul == "strip" else ""
            utf8[row] = texts[row].encode()
        nul_stripped = np.zeros(len(texts), bool)
        sizes = np.fromiter(map(len, utf8), np.int64, len(utf8))
        nul_stripped[with_nul] = True
        dropped: dict[str, list[int]] = {reason.name: [] for reason in self.reasons}
        for row in np.flatnonzero(sizes == 0).tolist():
            if batch.texts[row] is None:
                dropped["missing"].append(row)
            elif self.nul == "drop" and nul_stripped[row]:
                dropped["nul"].append(row)
            else:
                dropped["empty"].append(row)
        return batch.extended(
            TextBatch,
            texts=texts,
            utf8=utf8,
            text_bytes=sizes,
            identities=hash_texts(utf8),
            nul_stripped=nul_stripped,
            dropped=dropped,
        )
