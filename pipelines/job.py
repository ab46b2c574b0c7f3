"""Preparing a build or a refresh: all that the launcher does before there is a graph."""

import hashlib
import platform
import tempfile
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata

import msgspec

from tokenmill.formats import batching, planning, split_files
from tokenmill.formats.batching import UnitReader
from tokenmill.formats.input_format import FORMATS
from tokenmill.formats.listing import Listing
from tokenmill.pipelines.changes import Changes
from tokenmill.pipelines.recipes import input_paths
from tokenmill.schemas.batch import Batch
from tokenmill.schemas.manifest import Manifest, TokenizerEntry
from tokenmill.schemas.plan import InputFile, JobSpec
from tokenmill.schemas.recipe import OPERATING, Recipe, Source, plain
from tokenmill.schemas.tables import VOCABULARY
from tokenmill.stages.registry import all_stages, apply_all, digest
from tokenmill.stages.stage import Stage
from tokenmill.storage import files, urls
from tokenmill.storage.dataset import history
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.dataset.versions import read_manifest
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import Workspace
from tokenmill.tokenization.finding import find_tokenizer
from tokenmill.tokenization.pinning import PinnedTokenizer, pin

LIBRARIES = (
    *("tokenmill", "apache-beam", "numpy", "pyarrow", "numba", "msgspec", "xxhash", "isal", "backports.zstd", "fsspec"),
    *("gcsfs", "s3fs", "huggingface-hub", "datasets", "tqdm"),
    *("tokenizers", "sentencepiece", "tiktoken", "tokenmonster"),
)


@dataclass(frozen=True, kw_only=True)
class Job:
    """What the graph is made from. Its size does not grow with the input."""

    recipe: Recipe
    workspace: Workspace
    readers: dict[str, UnitReader]
    stages: list[Stage]
    digests: dict[str, str]
    """For each source, a digest of all that affects its parts."""
    units: int
    spread: bool
    input_bytes: int
    weight: int
    """A guess at the bytes of text to read."""
    parent_documents: int = 0
    first_shard: int = 0
    has_stale: bool = False
    drop_carried: bool = False

    @property
    def hash_buckets(self) -> int:
        """Enough ranges of hashes that one holds a few million documents at most, even if they are short."""
        return 4 + (self.weight >> 28) + (self.parent_documents >> 20)


def new_workspace(root: str, version: int) -> Workspace:
    return Workspace(root, version, f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:8]}")


@cache
def library_versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in LIBRARIES}
    return {name: distribution.version for name, distribution in found.items() if distribution}


def copy_tokenizer(
    workspace: Workspace, entry: TokenizerEntry, contents: dict[str, bytes], allow_special: tuple[str, ...], name: str
) -> PinnedTokenizer:
    """Put a tokenizer's files where workers find them, so that none of them calls the Hub."""
    for path, data in contents.items():
        files.write(workspace.own(f"{name}/{path}"), data, workspace.scratch, durable=False)
    return PinnedTokenizer(workspace.own(name), entry, allow_special)


def _source_tokenizer(source: Source, workspace: Workspace, name: str) -> PinnedTokenizer | None:
    """The tokenizer of a source that holds token ids."""
    if source.paths and (root := split_files.tokenmill_root(source)):
        return PinnedTokenizer.of(root, read_manifest(root))
    if not source.source_tokenizer:
        return None
    entry, contents = pin(find_tokenizer(source.source_tokenizer), Recipe(tokenizer="-", out="-"))
    return copy_tokenizer(workspace, entry, contents, (), name)


def unit_readers(
    recipe: Recipe, stages: list[Stage], workspace: Workspace, max_bad_rows: int, eos: bytes | None = None
) -> dict[str, UnitReader]:
    """A reader for each source, of the fields that the stages need. `eos` is the spelling of the tokenizer's EOS."""
    # Corpora are published with GPT-2's string between documents, whatever tokenizer they are used with.
    marks = sorted({"<|endoftext|>", (eos or b"").decode(errors="replace").strip()} - {"", *recipe.allow_special})
    return {
        source.name: UnitReader(
            source.reading_only(),
            recipe.max_document_bytes,
            max_bad_rows,
            _source_tokenizer(source, workspace, f"source-{number}"),
            tuple(marks),
            tuple(name for stage in stages for name in stage.columns(source)),
        )
        for number, source in enumerate(recipe.sources)
    }


def read_texts(recipe: Recipe, numbered: list[tuple[int, InputFile]], stages: list[Stage]) -> Iterator[Batch]:
    """Read files in this process, outside any Beam job, and apply stages that need no tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        readers = unit_readers(recipe, stages, new_workspace(folder, 0), recipe.max_bad_rows)
        for unit in planning.plan_units(numbered, recipe.sources, dict.fromkeys(readers, "")):
            for batch in readers[unit.pieces[0].file.source].batches(unit):
                yield apply_all(stages, batch)


def _eos_spelling(tokenizer: PinnedTokenizer) -> bytes | None:
    if (eos := tokenizer.entry.eos_id) is None:
        return None
    vocabulary = read_listed_table(tokenizer.root, tokenizer.entry.vocabulary, VOCABULARY, "bytes")
    return bytes(vocabulary["bytes"][eos].as_py())


def operating_settings(recipe: Recipe) -> dict[str, object]:
    return {name: plain(getattr(recipe, name)) for name in OPERATING}


def prepare(
    recipe: Recipe,
    workspace: Workspace,
    tokenizer: PinnedTokenizer,
    changes: Changes,
    *,
    runner: str,
    listing: Listing | None = None,
    parent: Manifest | None = None,
    max_removed: float = 100,
    drop_carried: bool = False,
) -> Job:
    """Cut the files to read into units, and store the plan."""
    stages, to_read, stale = all_stages(recipe, tokenizer), changes.to_read(), changes.stale()
    # Nothing would tell that a file without a stamp has changed since an earlier run, so no part is reused then.
    run = None if all(file.stamp for _, file in to_read) else workspace.run
    common = digest(stages), batching.BATCH_CHARACTERS, batching.BATCH_ROWS, metadata.version("tokenmill"), run
    eos = _eos_spelling(tokenizer) if any(FORMATS[file.format].is_free_text for _, file in to_read) else None
    readers, digests = unit_readers(recipe, stages, workspace, recipe.max_bad_rows, eos), {}
    for name, reader in readers.items():
        own = reader.source, reader.columns, reader.tokenizer and reader.tokenizer.entry
        digests[name] = hashlib.sha256(msgspec.json.encode((common, own))).hexdigest()
    units = planning.plan_units(to_read, recipe.sources, digests)
    spec = JobSpec(
        recipe=recipe.deciding() | ({"tokenizer": parent.recipe["tokenizer"]} if parent else {}),
        operating=operating_settings(recipe),
        tokenizer=tokenizer.entry,
        revisions=listing.revisions if listing else {},
        skipped=sorted((each.source, each.name, each.reason) for each in listing.skipped) if listing else [],
        needs_train=not parent and not any(split.names_files or split.first for split in recipe.held_out()),
        max_removed=max_removed,
        environment={
            "started": time.time(),
            "runner": runner,
            "python": platform.python_version(),
            "libraries": library_versions(),
        },
    )
    plans.write_plan(workspace, spec, units, changes.inputs(), stale)
    return Job(
        recipe=recipe,
        workspace=workspace,
        readers=readers,
        stages=stages,
        digests=digests,
        units=len(units),
        spread=any(unit.spread for unit in units),
        input_bytes=sum(unit.size for unit in units),
        weight=sum(planning.weight(file) for _, file in to_read),
        parent_documents=parent.counts.read if parent else 0,
        first_shard=history.next_shard_number(workspace.root, parent),
        has_stale=bool(len(stale)),
        drop_carried=drop_carried,
    )


def locations(recipe: Recipe) -> list[str]:
    """Every place that workers read or write."""
    places = (recipe.out, *input_paths(recipe), *(export.out for export in recipe.exports))
    return [urls.absolute(url) for url in places]
