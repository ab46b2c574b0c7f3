"""export: a version in another tool's format. Only the shards that the export lacks are written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from tokenmill.pipelines.launcher import Launcher, Watcher, watching
from tokenmill.pipelines.runners import Runner
from tokenmill.schemas.errors import (
    ConflictError,
    DatasetError,
    JobError,
    MissingFileError,
    TokenmillError,
    UsageError,
    counted,
)
from tokenmill.schemas.recipe import Export, Recipe, plain
from tokenmill.schemas.verdict import Audit, Verdict
from tokenmill.storage import files, urls
from tokenmill.storage.dataset.versions import read_manifest, shards_of, versions
from tokenmill.storage.work.workspace import Workspace, new_workspace

if TYPE_CHECKING:
    from tokenmill.exports.layout import Layout, Task


@dataclass(frozen=True, kw_only=True)
class Exported:
    """The result of an export."""

    out: str
    folder: str
    """This version's own folder, which never changes."""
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
    """The result of reading the exported files back, for a format that has an audit."""


def export(
    root: str | os.PathLike[str],
    settings: Export,
    runner: Runner | None = None,
    *,
    version: int | None = None,
    prune: bool = False,
    take_over: bool = False,
    allow_lossy: bool = False,
    watcher: Watcher | None = None,
) -> Exported:
    """Export a version into a folder of its own, and make the export's top-level names show it.

    Args:
        root: The dataset's folder.
        settings: The format, and the export's folder.
        runner: Where the job runs.
        version: By default the current one.
        prune: Then remove the earlier versions from the export.
        take_over: Make the export this dataset's, though it belongs to the same dataset at another place.
        allow_lossy: Accept an audit which finds that the tokenizer changed the validation text.
        watcher: Called now and then with the progress.

    Returns:
        Where the files are, and how to give them to the trainer.

    Raises:
        UsageError: The format cannot take these settings or this dataset.
        DatasetError: The folder is another dataset's, a file is damaged, or the audit failed.
        ConflictError: Another export or `gc` got in the way.
    """
    options: dict[str, Any] = {"version": version, "prune": prune, "take_over": take_over, "allow_lossy": allow_lossy}
    return _export(urls.absolute(root), settings, runner or Runner(), top_level=True, watcher=watcher, **options)


def check_exports(recipe: Recipe) -> None:
    """Refuse wrong settings and another dataset's export, before a build or refresh writes anything."""
    if not recipe.exports:
        return
    from tokenmill.exports import LAYOUTS
    from tokenmill.exports.layout import check_mask, check_options
    from tokenmill.exports.state import check_owner, read_state

    manifest = read_manifest(recipe.out) if versions(recipe.out) else None
    outs = [settings.out for settings in recipe.exports]
    for settings in recipe.exports:
        check_options(settings, LAYOUTS[settings.format].options)
        _check_place(settings.out, recipe.out)
        if outs.count(settings.out) > 1:
            raise UsageError(f"two exports go to {settings.out}. Give each its own folder.")
        if state := read_state(settings.out):
            check_owner(state, settings.out, recipe.out, manifest)
        masked, conversations = recipe.has_mask and not state, bool(recipe.conversation_sources)
        check_mask(settings, LAYOUTS[settings.format], masked=masked, conversations=conversations)


def update_exports(recipe: Recipe, runner: Runner) -> list[str]:
    """Add the current version to the recipe's exports, and leave their top-level names. Returns notes for the user."""
    if recipe.exports and not runner.wait:
        return [
            "with --no-wait the exports are not updated. To update them, run `tokenmill refresh "
            f"{recipe.out}` without it, once no job is running."
        ]
    notes = []
    for settings in recipe.exports:
        about = f"the {settings.format} export in {settings.out}"
        try:
            done = _export(recipe.out, settings, runner, top_level=False)
        except TokenmillError as error:
            raise type(error)(f"{recipe.out} is committed, but {about} failed: {error}") from error
        notes.append(f"{about} is at version {done.version}: wrote {counted(done.written_shards, 'shard')}")
        notes += [f"{about} needs a vocabulary of {done.vocab_size:,}", *done.usage]
        notes += [f"{about}: {warning}" for warning in done.warnings]
    return notes


def _export(
    root: str,
    settings: Export,
    runner: Runner,
    *,
    top_level: bool,
    version: int | None = None,
    prune: bool = False,
    take_over: bool = False,
    allow_lossy: bool = False,
    watcher: Watcher | None = None,
) -> Exported:
    # A build that names no export should not wait for these.
    from tokenmill.exports import LAYOUTS
    from tokenmill.exports.folder import Folder
    from tokenmill.exports.layout import Review, Task, check_mask
    from tokenmill.exports.state import read_state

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
    # An export that exists has been asked for as it is.
    masked = layout.masked and not read_state(layout.out)
    check_mask(settings, type(layout), masked=masked, conversations=bool(layout.tokenizer.chat))
    workspace = new_workspace(layout.out, 0)
    with _naming_gc(root, manifest.version):
        splits = {name: list(shards_of(root, split)) for name, split in manifest.splits.items()}
        shards = [(name, shard) for name, listed in splits.items() for shard in listed]
        for _, shard in shards:
            layout.check(shard)
        layout.descriptions(splits, "")  # What cannot be described is refused before any work.
        warnings, folder = list(layout.warnings(splits)), Folder(layout, splits, manifest, workspace)
        with folder.opened(take_over=take_over):
            writes = [not folder.holds(name, shard) for name, shard in shards]
            audited = layout.audited_split if top_level or any(writes) or folder.latest != manifest.version else None
            planned = (Task(*each, write, each[0] == audited) for each, write in zip(shards, writes, strict=True))
            tasks = [task for task in planned if task.write or task.audit]
            folder.begin([path for task in tasks if task.write for path in layout.paths(task.split, task.shard)])
            verdict = _run(layout, tasks, workspace, runner, watcher) if tasks else Verdict()
            audit = verdict.audit.get(audited or "")
            # Validation is frozen, so a loss that was accepted for one version holds for the next.
            review = layout.review(audit or Audit(), allow_lossy=allow_lossy or folder.used) if audited else Review()
            if review.error:
                folder.publish(review.reports if top_level else {})
                raise review.error
            folder.add_version(review.reports)
            if top_level:
                folder.show_version(review.reports)
            pruned = folder.prune() if prune else 0
    if folder.latest > manifest.version and version is None:
        warnings.append(f"its latest.txt names the later version {folder.latest}.")
    if folder.shown not in (None, manifest.version):
        warnings.append(f"its top-level names still show version {folder.shown}. Only `tokenmill export` changes them.")
    return Exported(
        out=layout.out,
        folder=urls.join(layout.out, layout.version_folder),
        version=manifest.version,
        vocab_size=manifest.tokenizer.vocab_size,
        written_shards=sum(writes),
        skipped_shards=len(writes) - sum(writes),
        lists={name: layout.list_path(name) for name in splits},
        usage=layout.usage(splits),
        warnings=[*warnings, *review.warnings],
        pruned_files=pruned,
        audit=audit,
    )


@contextmanager
def _naming_gc(root: str, version: int) -> Iterator[None]:
    """Give the cause when a version's files go missing because `gc` removed it."""
    try:
        yield
    except (DatasetError, MissingFileError):
        if version not in versions(root):
            raise ConflictError(
                f"gc removed version {version} of {root} during its export. Export a later one."
            ) from None
        raise


def _check_place(out: str, root: str) -> None:
    if f"{root}/".startswith(f"{out}/"):
        raise UsageError(f"{out} holds the dataset itself. Give the export a folder of its own.")


def _run(
    layout: "Layout", tasks: "list[Task]", workspace: Workspace, runner: Runner, watcher: Watcher | None
) -> Verdict:
    files.write(workspace.own("tasks"), msgspec.msgpack.encode(tasks), workspace.scratch)
    size = sum(task.shard.files.tokens.bytes for task in tasks)
    with Launcher(runner, size // 8 if len(tasks) > 1 else 0) as launcher, watching(workspace, size, watcher):
        launcher.run(partial(_graph, layout=layout, workspace=workspace))
    verdict = msgspec.json.decode(files.read(workspace.own("verdict.json")), type=Verdict)
    if verdict.shards != len(tasks):
        raise JobError(f"the runner exported {verdict.shards:,} of {len(tasks):,} shards. Run the same command again.")
    return verdict


def _graph(pipeline: Any, layout: "Layout", workspace: Workspace) -> None:
    from tokenmill.transforms.verify.check import ReportVerdict
    from tokenmill.transforms.write.export import ExportShards

    (pipeline | ExportShards(layout, workspace),) | ReportVerdict(workspace)
