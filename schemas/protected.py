"""The tables of protected texts: the held-out texts and benchmark items that train must not hold."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.tables import HASH_TYPE, ORIGIN, table_of

# The texts that train must not hold. One that is kept out without being held out has no `split`. `named` is true if
# the user chose it, and `words_hash` is the hash of all its words.
SHINGLES = pa.schema(
    [
        ("hash", HASH_TYPE),
        ("split", pa.string()),
        *ORIGIN,
        ("named", pa.bool_()),
        ("words", pa.int64()),
        ("words_hash", pa.uint64()),
        ("shingles", pa.large_list(pa.uint64())),
    ]
)

# While a job runs, a text also has its split key, and perhaps its first characters for messages.
TEXTS = pa.schema([*SHINGLES, ("key", pa.uint64()), ("excerpt", pa.string())])


def as_texts(shingles: pa.Table) -> pa.Table:
    """A table of SHINGLES as one of TEXTS."""
    return table_of(TEXTS, dict.fromkeys(("key", "excerpt"), pa.nulls(len(shingles))), shingles)


def with_words(texts: pa.Table, better: pa.Table) -> pa.Table:
    """A table of TEXTS in which those that another has too have its words."""
    at = pc.index_in(texts["hash"], better["hash"].combine_chunks()).fill_null(-1).to_numpy()
    best = pa.concat_tables([texts, better]).take(np.where(at < 0, np.arange(len(texts)), len(texts) + at))
    return table_of(TEXTS, {name: best[name] for name in ("words", "words_hash", "shingles")}, texts)


def distinct_texts(texts: pa.Table) -> pa.Table:
    """A table of TEXTS without the rows that repeat an earlier one's hash, split and source."""
    if len(texts["hash"].unique()) == len(texts):
        return texts
    keys = zip(*texts.select(["hash", "split", "source"]).to_pydict().values(), strict=True)
    firsts = {key: row for row, key in reversed(list(enumerate(keys)))}
    return texts if len(firsts) == len(texts) else texts.take(sorted(firsts.values()))
