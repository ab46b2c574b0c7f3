"""Preparing a build or a refresh: all that the launcher does before there is a graph."""

import hashlib
import platform
import time
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata

import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.formats import batching, planning
from tokenmill.formats.batching import UnitReader
from tokenmill.formats.input_format import FORMATS
from tokenmill.formats.listing import Listing
from tokenmill.pipelines.changes import Changes
from tokenmill.pipelines.donor import Donor
from tokenmill.pipelines.protected_texts import KnownTexts, known_texts
from tokenmill.pipelines.reading import unit_readers
from tokenmill.pipelines.recipes import input_paths
from tokenmill.schemas.exclusions import Exclusions
from tokenmill.schemas.fields import common_type, decode_type, encode_type
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.part import Extent
from tokenmill.schemas.plan import JobSpec
from tokenmill.schemas.recipe import OPERATING, Recipe
from tokenmill.schemas.settings import plain
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import VOCABULARY
from tokenmill.stages.registry import all_stages, digest
from tokenmill.stages.stage import Stage
from tokenmill.storage import urls
from tokenmill.storage.dataset import history
from tokenmill.storage.dataset.listed_tables import read_exclusions, read_listed_table
from tokenmill.storage.work import plans
from tokenmill.storage.work.segments import save_table
from tokenmill.storage.work.workspace import Workspace
from tokenmill.tokenization.pinning import PinnedTokenizer

LIBRARIES = (
    *("tokenmill", "apache-beam", "numpy", "pyarrow", "numba", "msgspec", "xxhash", "isal", "backports.zstd", "fsspec"),
    *("tokenizers", "gigatoken", "sentencepiece", "tiktoken", "tokenmonster"),
    *("gcsfs", "s3fs", "huggingface-hub", "datasets", "tqdm", "duckdb"),
    *("jinja2", "regex", "jieba", "fugashi", "unidic-lite", "pythainlp", "signwriting"),
)


@dataclass(frozen=True, kw_only=True)
class Job:
    """What the graph is made from. Its size does not grow with the input."""

    recipe: Recipe
    workspace: Workspace
    runner: str
    readers: dict[str, UnitReader]
    stages: list[Stage]
    digests: dict[str, str]
    """For each source, a digest of all that affects its parts."""
    units: int
    spread: bool
    input_bytes: int
    weight: int
    """A guess at the bytes of text to read."""
    known_texts: Extent | None
    """The texts that the launcher knows must stay out of train. None if nothing has to, so that no words are kept."""
    added_texts: Extent | None = None
    """Those of them that the parent's train has not been compared with. Its files are read again for that."""
    parent_documents: int = 0
    first_shard: int = 0
    has_stale: bool = False
    drop_carried: bool = False
    fields: bytes | None = None
    """What is known of the kept fields' type before any row is read. None if the dataset keeps none."""
    checked_sources: list[str] = field(default_factory=list)
    """The sources that have optional fields, and of which this job reads every file."""
    has_exclusions: bool = False

    @property
    def hash_buckets(self) -> int:
        """Enough ranges of hashes that one holds a few million documents at most, even if they are short."""
        return 4 + (self.weight >> 28) + (self.parent_documents >> 20)


@cache
def library_versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in LIBRARIES}
    return {name: distribution.version for name, distribution in found.items() if distribution}


def _eos_spelling(tokenizer: PinnedTokenizer) -> bytes | None:
    if (eos := tokenizer.entry.eos_id) is None:
        return None
    vocabulary = read_listed_table(tokenizer.root, tokenizer.entry.vocabulary, VOCABULARY, "bytes")
    return bytes(vocabulary["bytes"][eos].as_py())


def _known_fields(recipe: Recipe, parent: Manifest | None, donor: Donor | None) -> bytes | None:
    names = recipe.kept_fields
    kinds = [pa.struct([(name, pa.null()) for name in names])] * bool(names)
    kinds += [decode_type(parent.fields_schema)] if parent and parent.fields_schema else []
    kinds += donor.fields(recipe) if donor and names else []
    return encode_type(common_type(kinds)) if kinds else None


def operating_settings(recipe: Recipe) -> dict[str, object]:
    return {name: plain(getattr(recipe, name)) for name in OPERATING}


def prepare(
    recipe: Recipe,
    workspace: Workspace,
    tokenizer: PinnedTokenizer,
    changes: Changes,
    *,
    runner: str,
    engine: str,
    listing: Listing | None = None,
    parent: Manifest | None = None,
    max_removed: float = 100,
    drop_carried: bool = False,
    known: KnownTexts | None = None,
    exclusions: Exclusions | None = None,
    donor: Donor | None = None,
) -> Job:
    """Cut the files to read into units, and store the plan."""
    known, inherits_splits = known or known_texts(recipe), bool(parent and parent.splits.keys() - {TRAIN})
    words = recipe.compares_words or (recipe.near_copies == "drop" and inherits_splits)
    texts, needs_train = known.texts, not parent and not any(split.is_named for split in recipe.held_out())
    if donor:
        exclusions, needs_train = read_exclusions(donor.root, donor.manifest), TRAIN in donor.manifest.splits
        texts = pa.concat_tables([donor.texts(), texts]) if recipe.near_copies == "drop" else texts
    stages, to_read, stale = all_stages(recipe, tokenizer, words=words), changes.to_read(), changes.stale()
    # Nothing would tell that a file without a stamp has changed since an earlier run, so no part is reused then.
    run = None if all(file.stamp for _, file in to_read) else workspace.run
    common = digest(stages), batching.BATCH_CHARACTERS, batching.BATCH_ROWS, metadata.version("tokenmill"), run
    eos = _eos_spelling(tokenizer) if any(FORMATS[file.format].is_free_text for _, file in to_read) else None
    readers, digests = unit_readers(recipe, stages, workspace, changes.files, recipe.max_bad_rows, eos), {}
    for name, reader in readers.items():
        own = reader.source, reader.columns, reader.optional, reader.tokenizer and reader.tokenizer.entry
        digests[name] = hashlib.sha256(msgspec.json.encode((common, own))).hexdigest()
    units = planning.plan_units(to_read, recipe.sources, digests)
    spec = JobSpec(
        recipe=recipe.deciding() | ({"tokenizer": parent.recipe["tokenizer"]} if parent else {}),
        operating=operating_settings(recipe),
        tokenizer=tokenizer.entry,
        revisions=listing.revisions if listing else {},
        skipped=sorted((each.source, each.name, each.reason) for each in listing.skipped) if listing else [],
        donor=(donor.root, donor.manifest.version) if donor else None,
        needs_train=needs_train,
        max_removed=max_removed,
        environment={
            "started": time.time(),
            "runner": runner,
            "engine": engine,
            "python": platform.python_version(),
            "libraries": library_versions(),
        },
    )
    plans.write_plan(workspace, spec, units, changes.inputs(), stale)
    plans.write_exclusions(workspace, exclusions or Exclusions())
    if len(known.added):
        plans.write_units(workspace, planning.plan_units(changes.unread(), recipe.sources, digests), "unchanged")
    partly_read = {changes.files[number].source for number in np.flatnonzero(changes.unchanged)}
    return Job(
        known_texts=save_table(texts, workspace.own("texts/known"), workspace.scratch) if words else None,
        added_texts=save_table(known.added, workspace.own("texts/added"), workspace.scratch)
        if len(known.added)
        else None,
        recipe=recipe,
        workspace=workspace,
        runner=runner,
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
        fields=_known_fields(recipe, parent, donor),
        checked_sources=[name for name, reader in readers.items() if reader.optional and name not in partly_read],
        has_exclusions=bool(exclusions),
    )


def locations(recipe: Recipe) -> list[str]:
    """Every place that workers read or write."""
    places = (
        recipe.out,
        *input_paths(msgspec.structs.replace(recipe, decontaminate=())),
        *(export.out for export in recipe.exports),
    )
    return [urls.absolute(url) for url in places]
