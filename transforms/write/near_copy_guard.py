"""Stop a version in which one protected text, which is then likely boilerplate, takes much of train with it."""

from collections import Counter

import numpy as np
import pyarrow.compute as pc

from tokenmill.reader import ShardReader
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.plan import JobSpec
from tokenmill.schemas.tables import by_identity, column
from tokenmill.storage.work.segments import load_table
from tokenmill.storage.work.workspace import Workspace
from tokenmill.tokenization.pinning import PinnedTokenizer
from tokenmill.transforms.select.near_copies import Protected, named

MOST_DOCUMENTS, MOST_SHARE = 100, 0.01
_SHOWN_TOKENS = 200


def check_near_copies(
    counts: Counter[bytes],
    read: int,
    protected: Protected,
    shards: dict[str, list[Shard]],
    workspace: Workspace,
    spec: JobSpec,
) -> None:
    """Raise InputError if a text alone drops more than 100 documents and 1% of the rows read."""
    text_hash, count = max(counts.items(), key=lambda item: item[::-1], default=(b"", 0))
    if count <= max(MOST_DOCUMENTS, MOST_SHARE * read):
        return
    texts = load_table(protected.active).drop_columns("shingles")
    text = texts.filter(pc.equal(texts["hash"], text_hash)).to_pylist()[0]
    excerpt, cure = (
        text["excerpt"],
        "Remove it from its file. If an earlier version has it, also rename its [[decontaminate]].",
    )
    if text["split"]:
        cure = "Give --near-copies keep" + (", or hold out other texts." if workspace.version == 1 else ".")
        root = workspace.own("pinned") if workspace.version == 1 else workspace.root
        codec = PinnedTokenizer(root, spec.tokenizer, tuple(spec.recipe["allow_special"])).load()
        for reader in (ShardReader(workspace.root, shard) for shard in shards.get(text["split"], ())):
            for row in np.flatnonzero(column(by_identity(reader.documents), "hash") == np.frombuffer(text_hash, "S16"))[
                :1
            ]:
                tokens = reader.document(int(row)).tokens
                excerpt = codec.decode(tokens[1 : len(tokens) - spec.recipe["eos"]][:_SHOWN_TOKENS]).decode(
                    errors="replace"
                )
    shown = f" It starts {excerpt[:200]!r}." if excerpt else ""
    raise InputError(
        f"one text would drop {count:,} of the {read:,} rows read from train, as its near copies, so nothing was "
        f"committed. It may be boilerplate.{shown} It is {named(text)}. {cure}"
    )
