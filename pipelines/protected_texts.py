"""The texts to keep out of train that the launcher knows of before a job: those of `decontaminate`, and the held-out
texts of a parent version that stores no shingles of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.formats.listing import list_inputs
from tokenmill.pipelines.reading import read_texts
from tokenmill.schemas.batch import TextBatch
from tokenmill.schemas.errors import InputError, counted, listed
from tokenmill.schemas.keys import Array, among
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.plan import InputFile
from tokenmill.schemas.protected import SHINGLES, TEXTS, distinct_texts, with_words
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.splits import TRAIN, Quota
from tokenmill.schemas.tables import DOCUMENTS, HELD_OUT, column
from tokenmill.stages.registry import status_of, text_stages
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.dataset.versions import shards_of
from tokenmill.tokenization.codec import Codec
from tokenmill.tokenization.pinning import PinnedTokenizer

_EXCERPT_CHARACTERS = 200


@dataclass
class KnownTexts:
    """Tables of TEXTS."""

    texts: pa.Table
    added: pa.Table
    """Those of `decontaminate` that the parent's train has not been compared with."""
    needs_held_out: bool = False
    notes: list[str] = field(default_factory=list)


def known_texts(recipe: Recipe, parent: Manifest | None = None) -> KnownTexts:
    """Read the texts of `decontaminate`, and compare them with those that the parent stores."""
    texts, stored = listed_texts(recipe), SHINGLES.empty_table()
    if not parent:
        return KnownTexts(texts, texts[:0])
    if parent.ledger.shingles and (len(texts) or recipe.near_copies == "drop"):
        stored = read_listed_table(recipe.out, parent.ledger.shingles, SHINGLES, "hash", "split")
    kept_out = stored.filter(pc.field("split").is_null())
    added = texts.filter(~among(column(texts, "hash"), np.sort(column(kept_out, "hash"))))
    has_held_out = bool(parent.splits.keys() - {TRAIN})
    return KnownTexts(texts, added, recipe.near_copies == "drop" and has_held_out and len(kept_out) == len(stored))


def listed_texts(recipe: Recipe, codec: Codec | None = None) -> pa.Table:
    """The texts of `decontaminate`. With a `codec`, their words are those that its tokens spell."""
    # Of texts that came from memory, only the ledger's shingles are left.
    if not (sources := tuple(source for source in recipe.decontaminate if not source.is_spooled)):
        return TEXTS.empty_table()
    unset = {"decontaminate": (), "splits": (), "validation": Quota(docs=0), "max_bad_rows": 0}
    unset |= {"chat_template": None, "score": None}
    own = msgspec.structs.replace(recipe, sources=sources, **unset)
    listing = list_inputs(own)
    if listing.unmatched:
        raise InputError(f"there is no file at {listed(listing.unmatched, 3)}, to keep out of train. Check the path.")
    texts = distinct_texts(pa.concat_tables([TEXTS.empty_table(), *_read(own, listing.files, codec=codec)]))
    for name in sorted({source.name for source in own.sources} - set(texts["source"].unique().to_pylist())):
        raise InputError(f'"{name}" has no text to keep out of train. Check its files and fields.')
    return texts


def _read(
    recipe: Recipe, files: list[InputFile], only: Array | None = None, codec: Codec | None = None
) -> Iterator[pa.Table]:
    """The files' texts, or those with `only` these sorted hashes."""
    from tokenmill.overlap.shingles import describe_texts
    from tokenmill.overlap.words import Words, words_of

    stages = text_stages(recipe, words=True, to_train=False)
    for batch in read_texts(recipe, list(enumerate(files)), stages, files):
        assert batch.words
        rows = np.flatnonzero((status_of(batch) == Status.TRAIN) & (only is None or among(batch.identities, only)))
        words = Words(*batch.words)
        if codec:
            ids, offsets = codec.encode(batch.texts)
            words = words_of([codec.text_of(ids[start:stop]) for start, stop in pairwise(offsets)])
        yield describe_texts(words, rows, _columns(batch, rows))


def _columns(batch: TextBatch, rows: Array) -> dict[str, object]:
    pieces = np.searchsorted([first for first, _, _ in batch.files], rows, "right") - 1
    return {
        "hash": batch.identities[rows],
        "source": pa.repeat(batch.origin.source, len(rows)),
        "file": [batch.files[piece][2] for piece in pieces],
        "row": [batch.rows[row] for row in rows],
        "named": np.ones(len(rows), bool),
        "excerpt": [batch.texts[row][:_EXCERPT_CHARACTERS] for row in rows],
    }


def add_held_out(known: KnownTexts, recipe: Recipe, parent: Manifest, files: list[InputFile]) -> None:
    """Add the parent's held-out texts: from their tokens, or from the sources where those do not give their words."""
    from tokenmill.overlap.stored import held_out_texts

    root, codec = recipe.out, PinnedTokenizer.of(recipe.out, parent).load()
    texts, ledger = (
        held_out_texts(root, parent, recipe, codec),
        read_listed_table(root, parent.ledger.held_out, HELD_OUT),
    )
    shards = (shard for name, split in parent.splits.items() if name != TRAIN for shard in shards_of(root, split))
    exact = np.concatenate(
        [column(read_listed_table(root, s.files.documents, DOCUMENTS, "exact"), "exact") for s in shards]
    )
    with_template = [source.name for source in recipe.sources if source.template or source.conversation_fields]
    templated = np.isin(column(texts, "source"), with_template)
    hashes = column(texts, "hash")
    wanted = np.sort(hashes[~exact | templated])
    places = ledger.filter(among(column(ledger, "hash"), wanted))
    names = set(zip(places["source"].to_pylist(), places["file"].to_pylist(), strict=True))
    own_files = [file for file in files if (file.source, file.name) in names]
    read = pa.concat_tables([TEXTS.empty_table(), *_read(recipe, own_files, wanted)])

    known.texts = pa.concat_tables([with_words(texts, read), known.texts])
    known.notes.append(
        "only new and changed files were searched for near copies of the held-out texts. "
        f"`tokenmill overlap {root}` measures the rest of train."
    )
    if lossy := int((~exact & ~among(hashes, np.sort(column(read, "hash")))).sum()):
        known.notes.append(
            f"{counted(lossy, 'held-out text')} could be compared only as the tokenizer changed them: their tokens "
            "are lossy, and the sources no longer have them."
        )
    if withdrawn := len(ledger) - len(texts):
        known.notes.append(f"near copies of {counted(withdrawn, 'withdrawn text')} cannot be found: no copy is left.")
