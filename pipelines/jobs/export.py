"""export: a version in another tool's format. Only the shards that the export lacks are written."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from tokenmill.pipelines.launcher import Launcher, Watcher, watching
from tokenmill.pipelines.runners import Runner
from tokenmill.schemas.errors import TokenmillError, UsageError, counted, listed
from tokenmill.schemas.export import Export
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.settings import plain
from tokenmill.schemas.verdict import Exported, Verdict
from tokenmill.storage import files, urls
from tokenmill.storage.dataset.versions import read_manifest, versions
from tokenmill.storage.work.workspace import Workspace, new_workspace

if TYPE_CHECKING:
    from tokenmill.exports.file_sets import Task
    from tokenmill.exports.layout import Layout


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
        allow_lossy: Accept texts that the tokenizer changed: in parameter-golf's audit, and in jsonl if the sources
            no longer have them.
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
        else:
            files.check_can_export(settings.out, new_workspace(settings.out, 0).folder)
        masked, conversations = recipe.has_mask and not state, bool(recipe.conversation_sources)
        check_mask(settings, LAYOUTS[settings.format], masked=masked, conversations=conversations)


def update_exports(recipe: Recipe, runner: Runner) -> list[str]:
    """Add the current version to the recipe's exports, and leave their top-level names. Returns notes for the user."""
    if recipe.exports and not runner.wait:
        return _submit_exports(recipe, runner)
    notes = []
    for settings in recipe.exports:
        about = f"the {settings.format} export in {settings.out}"
        try:
            done = _export(recipe.out, settings, runner, top_level=False)
        except TokenmillError as error:
            raise type(error)(f"{recipe.out} is committed, but {about} failed: {error}") from error
        # A Dataflow job has written its exports' shards itself.
        wrote = f": wrote {counted(done.written_shards, 'shard')}" * (runner.name != "dataflow")
        notes.append(f"{about} is at version {done.version}{wrote}")
        notes += [f"{about} needs a vocabulary of {done.vocab_size:,}", *done.usage]
        notes += [f"{about}: {warning}" for warning in done.warnings]
    return notes


def _submit_exports(recipe: Recipe, runner: Runner) -> list[str]:
    """Start a job for the exports that are behind, and do not wait for it."""
    from tokenmill.pipelines.exporting.graph import exports_graph
    from tokenmill.pipelines.exporting.run import ExportRun

    if not (stale := [each for each in recipe.exports if not ExportRun(recipe.out, None, each, "").is_published()]):
        return []
    version, run = versions(recipe.out)[-1], new_workspace(recipe.out, 0).run
    with Launcher(runner, 0) as launcher:
        job_id = launcher.run(partial(exports_graph, root=recipe.out, version=version, exports=stale, run=run))
    return [f"submitted job {job_id or ''}, which will bring {listed(each.out for each in stale)} to version {version}"]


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
    # A build that names no export should not wait for this.
    from tokenmill.pipelines.exporting.run import ExportRun

    if not runner.wait:
        raise UsageError("export lists the files once they are written, so it does not take --no-wait.")
    try:
        settings = msgspec.convert(plain(settings), Export)
    except msgspec.ValidationError as error:
        raise UsageError(f"the export's settings: {str(error).replace('$.', '')}.") from None
    out = urls.absolute(settings.out)
    _check_place(out, root)
    runner.check_reachable([root, out])
    workspace = new_workspace(out, 0)
    if top_level:  # A recipe's exports were checked before its build.
        files.check_can_export(out, workspace.folder)
    options = {"top_level": top_level, "take_over": take_over, "allow_lossy": allow_lossy}
    run = ExportRun(root, version, settings, workspace.run, **options)
    tasks, begun = run.begin()
    with run.guarded():
        verdict = _run(run.layout, tasks, run.workspace, runner, watcher) if tasks else Verdict()
    return run.finish(begun, verdict, prune=prune)


def _check_place(out: str, root: str) -> None:
    if f"{root}/".startswith(f"{out}/"):
        raise UsageError(f"{out} holds the dataset itself. Give the export a folder of its own.")


def _run(
    layout: "Layout", tasks: "list[Task]", workspace: Workspace, runner: Runner, watcher: Watcher | None
) -> Verdict:
    files.write(workspace.own("tasks"), msgspec.msgpack.encode(tasks), workspace.scratch)
    size = sum(task.size for task in tasks)
    with Launcher(runner, size // 8 if len(tasks) > 1 else 0) as launcher, watching(workspace, size, watcher):
        launcher.run(partial(_graph, layout=layout, workspace=workspace))
    return msgspec.json.decode(files.read(workspace.own("verdict.json")), type=Verdict)


def _graph(pipeline: Any, layout: "Layout", workspace: Workspace) -> None:
    from tokenmill.transforms.verify.check import ReportVerdict
    from tokenmill.transforms.write.export import ExportShards

    (pipeline | ExportShards(layout, workspace),) | ReportVerdict(workspace)
