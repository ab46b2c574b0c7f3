"""export: a version in another tool's format. Only the shards that the export lacks are written."""

import os
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from tokenmill.pipelines.engine import Engine, Watcher, watching
from tokenmill.pipelines.job import new_workspace
from tokenmill.pipelines.runners import Runner
from tokenmill.schemas.errors import JobError, TokenmillError, UsageError, counted
from tokenmill.schemas.recipe import VALIDATION, Export, Recipe, plain
from tokenmill.schemas.verdict import Audit, Verdict
from tokenmill.storage import files, urls
from tokenmill.storage.versions import read_manifest, shards_of
from tokenmill.storage.workspace import Workspace

if TYPE_CHECKING:
    from tokenmill.exports.layout import Layout, Task


@dataclass(frozen=True, kw_only=True)
class Exported:
    out: str
    version: int
    vocab_size: int
    written_shards: int
    skipped_shards: int
    lists: dict[str, str]
    """For each split, the file that lists its paths in this version."""
    usage: list[str]
    """How to point the trainer at the export."""
    warnings: list[str] = field(default_factory=list)
    pruned_files: int = 0
    audit: Audit | None = None
    """For parameter-golf, of the validation split."""


def export(
    root: str | os.PathLike[str],
    settings: Export,
    runner: Runner | None = None,
    *,
    version: int | None = None,
    prune: bool = False,
    watcher: Watcher | None = None,
) -> Exported:
    """Export a version, by default the current one. `prune` then removes the other versions from the export."""
    return _export(urls.absolute(root), settings, runner or Runner(), version, prune, watcher, audit_again=True)


def check_exports(recipe: Recipe) -> None:
    """Refuse before a build what would fail after it, as far as the recipe alone tells."""
    if not recipe.exports:
        return
    from tokenmill.exports import LAYOUTS
    from tokenmill.exports.layout import check_options

    outs = [settings.out for settings in recipe.exports]
    for settings in recipe.exports:
        check_options(settings, LAYOUTS[settings.format].options)
        _check_place(settings.out, recipe.out)
        if outs.count(settings.out) > 1:
            raise UsageError(f"two exports go to {settings.out}. Give each its own folder.")


def update_exports(recipe: Recipe, runner: Runner) -> list[str]:
    """Bring the recipe's exports up to the current version. Returns notes for the user."""
    if recipe.exports and not runner.wait:
        return [
            "with --no-wait the exports are not updated. To update them, run `tokenmill refresh "
            f"{recipe.out}` without it, once no job is running."
        ]
    notes = []
    for settings in recipe.exports:
        about = f"the {settings.format} export in {settings.out}"
        try:
            done = _export(recipe.out, settings, runner, None, False, None, audit_again=False)
        except TokenmillError as error:
            raise type(error)(f"{recipe.out} is committed, but {about} failed: {error}") from error
        notes.append(f"{about} is at version {done.version}: wrote {counted(done.written_shards, 'shard')}")
        if done.written_shards:
            notes += [f"{about} needs a vocabulary of {done.vocab_size:,}", *done.usage]
        notes += [f"{about}: {warning}" for warning in done.warnings]
    return notes


def _export(
    root: str,
    settings: Export,
    runner: Runner,
    version: int | None,
    prune: bool,
    watcher: Watcher | None,
    *,
    audit_again: bool,
) -> Exported:
    # A build that names no export should not wait for these.
    from tokenmill.exports import LAYOUTS, golf_audit
    from tokenmill.exports.folder import Folder
    from tokenmill.exports.layout import Task
    from tokenmill.exports.parameter_golf import ParameterGolf

    if not runner.wait:
        raise UsageError("export lists the files once they are written, so it does not take --no-wait.")
    try:
        settings = msgspec.convert(plain(settings), Export)
    except msgspec.ValidationError as error:
        raise UsageError(f"the export's settings: {str(error).replace('$.', '')}.") from None
    manifest = read_manifest(root, version)
    layout = LAYOUTS[settings.format](root, manifest, settings)
    _check_place(layout.out, root)
    runner.check_reachable([root, layout.out])
    splits = {name: list(shards_of(root, split)) for name, split in manifest.splits.items()}
    shards = [(name, shard) for name, listed in splits.items() for shard in listed]
    for _, shard in shards:
        layout.check(shard)
    descriptions, warnings = layout.descriptions(splits), list(layout.warnings(splits))

    workspace = new_workspace(layout.out, 0)
    folder = Folder(layout, splits, manifest, workspace.scratch)
    writes = [not folder.holds(name, shard) for name, shard in shards]
    audits = isinstance(layout, ParameterGolf) and (audit_again or any(writes) or not folder.is_current)
    planned = (Task(*each, write, audits and each[0] == VALIDATION) for each, write in zip(shards, writes, strict=True))
    tasks = [task for task in planned if task.write or task.audit]
    try:
        folder.begin([path for task in tasks if task.write for path in layout.paths(task.split, task.shard)])
        audit = _run(layout, tasks, workspace, runner, watcher).audit.get(VALIDATION) if tasks else None
        if audits and isinstance(layout, ParameterGolf):
            warnings += golf_audit.conclude(layout, audit or Audit(), workspace.scratch)
        folder.finish(descriptions)
    finally:
        workspace.clear()
    if not prune and (unused := folder.unused()):
        warnings.append(
            f"{len(unused):,} files under shards/ belong to other versions, so do not glob that folder. "
            "`tokenmill export --prune` removes them."
        )
    return Exported(
        out=layout.out,
        version=manifest.version,
        vocab_size=manifest.tokenizer.vocab_size,
        written_shards=sum(writes),
        skipped_shards=len(writes) - sum(writes),
        lists={name: layout.list_path(name) for name in splits},
        usage=layout.usage(splits),
        warnings=warnings,
        pruned_files=folder.prune() if prune else 0,
        audit=audit,
    )


def _check_place(out: str, root: str) -> None:
    if f"{root}/".startswith(f"{out}/"):
        raise UsageError(f"{out} holds the dataset itself. Give the export a folder of its own.")


def _run(
    layout: "Layout", tasks: "list[Task]", workspace: Workspace, runner: Runner, watcher: Watcher | None
) -> Verdict:
    files.write(workspace.own("tasks"), msgspec.msgpack.encode(tasks), workspace.scratch)
    size = sum(task.shard.files.tokens.bytes for task in tasks)
    with Engine(runner, size // 8 if len(tasks) > 1 else 0) as engine, watching(workspace, size, watcher):
        engine.run(partial(_graph, layout=layout, workspace=workspace))
    verdict = msgspec.json.decode(files.read(workspace.own("verdict.json")), type=Verdict)
    if verdict.shards != len(tasks):
        raise JobError(f"the runner exported {verdict.shards:,} of {len(tasks):,} shards. Run the same command again.")
    return verdict


def _graph(pipeline: Any, layout: "Layout", workspace: Workspace) -> None:
    import apache_beam as beam

    from tokenmill.transforms.check import ReportVerdict
    from tokenmill.transforms.export import ExportShards

    verdicts = pipeline | "Plan" >> beam.Create([workspace.own("tasks")]) | "Export" >> ExportShards(layout, workspace)
    (verdicts,) | "Report" >> ReportVerdict(workspace)
