"""verify: prove that a version is what its manifest says and, if asked, what its sources say."""

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import msgspec
import numpy as np

from tokenmill.formats import planning
from tokenmill.formats.listing import list_inputs
from tokenmill.pipelines import recipes
from tokenmill.pipelines.changes import Changes
from tokenmill.pipelines.engine import Engine, Watcher, watching
from tokenmill.pipelines.job import new_workspace, source_tokenizers, unit_readers
from tokenmill.pipelines.runners import Runner
from tokenmill.schemas.errors import DatasetError, UsageError, counted
from tokenmill.schemas.manifest import Manifest, Shard, SplitEntry, fingerprint
from tokenmill.schemas.plan import Intent
from tokenmill.schemas.tables import DROPPED, FILES, HELD_OUT, VOCABULARY, column
from tokenmill.schemas.verdict import Verdict
from tokenmill.storage import files, plans, urls
from tokenmill.storage.listed_tables import read_listed_table
from tokenmill.storage.versions import check_listed, read_manifest, shards_of
from tokenmill.storage.workspace import Workspace


def verify(
    root: str | os.PathLike[str],
    runner: Runner | None = None,
    *,
    version: int | None = None,
    sources: bool = False,
    strict: bool = False,
    scratch: str | os.PathLike[str] | None = None,
    watcher: Watcher | None = None,
) -> Verdict:
    """Check a version. `strict` also fails on lossy documents.

    A local job writes nothing into the dataset. Workers elsewhere report through `scratch`, by default its work/.
    """
    root, runner = urls.absolute(root), runner or Runner()
    if not runner.wait:
        raise UsageError("verify has to wait for its result, so it does not take --no-wait.")
    manifest = read_manifest(root, version)
    verdict = Verdict(version=manifest.version)
    try:
        shards = {name: list(shards_of(root, split)) for name, split in manifest.splits.items()}
        verdict.add(Verdict(problems=list(_damage(root, manifest)) or list(_miscounts(root, manifest, shards))))
    except DatasetError as error:
        verdict.add(Verdict(problems=[str(error)]))
    if not verdict.ok:
        return verdict
    size = sum(file.bytes for listed in shards.values() for shard in listed for file in shard.files)
    with ExitStack() as stack:
        engine = stack.enter_context(Engine(runner, size if sources else size // 8))
        folder = scratch or (root if runner.is_remote else stack.enter_context(tempfile.TemporaryDirectory()))
        workspace = new_workspace(urls.absolute(folder), 0)
        runner.check_reachable([root, workspace.root])
        stack.callback(workspace.fall_silent)
        audit = _plan_audit(root, manifest, workspace, runner) if sources else {}
        with watching(workspace, size + audit.pop("size", 0), watcher):
            engine.run(partial(_graph, root=root, version=manifest.version, workspace=workspace, **audit))
        verdict.add(msgspec.json.decode(files.read(workspace.own("verdict.json")), type=Verdict))
    if verdict.shards != sum(map(len, shards.values())):
        verdict.add(Verdict(problems=[f"the runner checked {verdict.shards:,} shards, which is not each one once."]))
    if strict and manifest.counts.lossy:
        verdict.add(Verdict(problems=[f"{counted(manifest.counts.lossy, 'lossy document')}; --strict allows none."]))
    return verdict


def _graph(pipeline: Any, root: str, version: int, workspace: Workspace, **audit: Any) -> None:
    import apache_beam as beam

    from tokenmill.transforms import CleanText
    from tokenmill.transforms.audit import AuditSources
    from tokenmill.transforms.check import CheckShards, ReportVerdict, Subject
    from tokenmill.transforms.inherit import ListDropped
    from tokenmill.transforms.read import ReadDocuments, ReadPlan
    from tokenmill.transforms.shards import ListShards

    subject = Subject(root, version, workspace)
    shards = pipeline | "Version" >> beam.Create([version]) | "List shards" >> ListShards(root)
    verdicts = (shards | "Check shards" >> CheckShards(subject),)
    if audit:
        batches = (
            pipeline
            | "Plan" >> ReadPlan(workspace)
            | "Read" >> ReadDocuments(audit["readers"], workspace)
            | "Clean" >> CleanText(audit["nul"])
        )
        pages = pipeline | "List drops" >> ListDropped(Workspace(root, version + 1, workspace.run)) | beam.Values()
        verdicts += (batches, shards, pages) | "Audit" >> AuditSources(subject)
    verdicts | "Report" >> ReportVerdict(workspace)


def _plan_audit(root: str, manifest: Manifest, workspace: Workspace, runner: Runner) -> dict[str, Any]:
    """Plan to read the files that the version was made of. Files that came since are no part of it."""
    recipe = recipes.stored_recipe(root, manifest)
    if any(source.is_collection for source in recipe.sources):
        raise DatasetError(f"{root} was written from a PCollection, so there are no sources to read again.")
    ledger = read_listed_table(root, manifest.ledger.files, FILES)
    known = set(zip(ledger["source"].to_pylist(), ledger["file"].to_pylist(), strict=True))
    found = [file for file in list_inputs(recipe, manifest.revisions).files if (file.source, file.name) in known]
    runner.check_reachable([file.url for file in found])
    units = planning.plan_units(list(enumerate(found)), recipe.sources, {source.name: "" for source in recipe.sources})
    intent = Intent(recipe=manifest.recipe, operating={}, tokenizer=manifest.tokenizer)
    plans.write_plan(workspace, intent, units, Changes.from_nothing(found).inputs(), FILES.empty_table())
    readers = unit_readers(recipe, source_tokenizers(recipe, workspace), max_bad_rows=sys.maxsize)
    return {"readers": readers, "nul": recipe.nul, "size": sum(unit.size for unit in units)}


def _damage(root: str, manifest: Manifest) -> Iterator[str]:
    for file in manifest.own_files():
        try:
            check_listed(root, file)
        except DatasetError as error:
            yield str(error)


def _miscounts(root: str, manifest: Manifest, shards: dict[str, list[Shard]]) -> Iterator[str]:
    """Where the manifest disagrees with itself or with the ledger."""
    counts, splits = manifest.counts, manifest.splits
    inputs = read_listed_table(root, manifest.ledger.files, FILES)
    held_out = read_listed_table(root, manifest.ledger.held_out, HELD_OUT, "split", "hash", "state")
    states, names, hashes = (column(held_out, name) for name in ("state", "split", "hash"))
    in_ledger: Counter[str] = Counter()
    for page in manifest.ledger.dropped:
        in_ledger.update(read_listed_table(root, page.file, DROPPED, "reason")["reason"].to_pylist())
    vocabulary = read_listed_table(root, manifest.tokenizer.vocabulary, VOCABULARY, "id")
    agreements = {
        "the fingerprint": (manifest.fingerprint, fingerprint(shards.items())),
        "vocab_size": (manifest.tokenizer.vocab_size, len(vocabulary)),
        "the count of kept documents": (counts.kept, sum(split.documents for split in splits.values())),
        "the count of lossy documents": (counts.lossy, sum(split.lossy for split in splits.values())),
        "nul_stripped": (counts.nul_stripped, sum(split.nul_stripped for split in splits.values())),
        "the count of dropped rows": (counts.dropped, dict(in_ledger)),
        "the count of carried documents": (counts.carried, int((states == "carried").sum())),
        "the count of rows read": (counts.read, int(column(inputs, "rows").sum()) if len(inputs) else counts.read),
        "rows read and carried": (counts.read + counts.carried, counts.kept + sum(counts.dropped.values())),
        "the held-out splits' sizes": (
            {name: split.documents for name, split in splits.items() if name != "train"},
            dict(Counter(names[states != "withdrawn"])),
        ),
    }
    for name, split in splits.items():
        summed = SplitEntry.of(shards[name])
        for field in [field for field in SplitEntry.__struct_fields__ if not field.startswith("shard")]:
            agreements[f"{name}'s {field}"] = getattr(split, field), getattr(summed, field)
    for what, (stated, found) in agreements.items():
        if stated != found:
            yield f"version {manifest.version} gives {what} as {stated}, and its files as {found}."
    if len(np.unique(hashes)) != sum(len(np.unique(hashes[names == name])) for name in set(names)):
        yield "two held-out splits share a text."
