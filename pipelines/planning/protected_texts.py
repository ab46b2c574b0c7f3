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
from tokenmill.schemas.source import Source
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
    texts: pa.Table
    """A table of TEXTS."""
    stored_benchmarks: list[str] = field(default_factory=list)
    """The benchmarks whose stored texts count as well."""
    has_added: bool = False
    """Whether there are benchmark texts that the stored version has not been compared with."""
    has_removed: bool = False
    """Whether that version has kept out texts that no longer count."""
    needs_held_out: bool = False
    notes: list[str] = field(default_factory=list)


def known_texts(recipe: Recipe, holder: tuple[str, Manifest] | None = None, *, reads_all: bool = True) -> KnownTexts:
    """Read the texts of `decontaminate`, and compare them with those that a parent or a donor stores.

    A lasting benchmark keeps the texts that it once had, and its files may be gone. Any other is what its files hold
    now. Without `reads_all`, only the benchmarks that the holder lacks are read.
    """
    if not holder:
        return KnownTexts(listed_texts(recipe))
    root, manifest = holder
    stored = SHINGLES.empty_table()
    if manifest.ledger.shingles:
        stored = read_listed_table(root, manifest.ledger.shingles, SHINGLES, "hash", "split", "source")
    kept_out = stored.filter(pc.field("split").is_null())
    before = set(zip(kept_out["source"].to_pylist(), kept_out["hash"].to_pylist(), strict=True))
    stored_names = {name for name, _ in before}

    staying, to_read = [], []
    for source in recipe.decontaminate:
        stays = source.name in stored_names and (
            source.name in recipe.lasting_benchmarks or source.is_spooled or not reads_all
        )
        if stays:
            staying.append(source.name)
        if not stays or (
            reads_all and not source.is_spooled and not list_inputs(_as_sources(recipe, [source])).unmatched
        ):
            to_read.append(source)
    texts = listed_texts(msgspec.structs.replace(recipe, decontaminate=tuple(to_read), lasting_benchmarks=()))
    now = set(zip(texts["source"].to_pylist(), texts["hash"].to_pylist(), strict=True))
    has_held_out = bool(manifest.splits.keys() - {TRAIN})
    return KnownTexts(
        texts,
        stored_benchmarks=staying,
        has_added=bool(now - before),
        has_removed=any(name not in staying for name, _ in before - now),
        needs_held_out=recipe.near_copies == "drop" and has_held_out and len(kept_out) == len(stored),
    )


def _as_sources(recipe: Recipe, benchmarks: list[Source]) -> Recipe:
    """Return a recipe that reads benchmarks as if they were its sources."""
    return Recipe(
        sources=tuple(benchmarks),
        tokenizer=recipe.tokenizer,
        out=recipe.out,
        nul=recipe.nul,
        allow_special=recipe.allow_special,
        validation=Quota(docs=0),
        max_document_bytes=recipe.max_document_bytes,
        exports=recipe.exports,
        literal_paths=recipe.literal_paths,
    )


def listed_texts(recipe: Recipe, codec: Codec | None = None) -> pa.Table:
    """The texts of `decontaminate`. With a `codec`, their words are those that its tokens spell."""
    # Of texts that came from memory, only the ledger's shingles are left.
    if not (sources := tuple(source for source in recipe.decontaminate if not source.is_spooled)):
        return TEXTS.empty_table()
    own = _as_sources(recipe, list(sources))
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
    places = ledger.filter(among(column(ledger, "identity"), wanted))
    names = set(zip(places["source"].to_pylist(), places["file"].to_pylist(), strict=True))
    own_files = [file for file in files if (file.source, file.name) in names]
    read = pa.concat_tables([TEXTS.empty_table(), *_read(recipe, own_files, wanted)])

    known.texts = pa.concat_tables([with_words(texts, read), known.texts])
    if lossy := int((~exact & ~among(hashes, np.sort(column(read, "hash")))).sum()):
        known.notes.append(
            f"{counted(lossy, 'held-out text')} could be compared only as the tokenizer changed them: their tokens "
            "are lossy, and the sources no longer have them."
        )
    if withdrawn := len(ledger) - len(texts):
        known.notes.append(f"near copies of {counted(withdrawn, 'withdrawn text')} cannot be found: no copy is left.")
