"""refresh: a new version from the sources as they are now."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from tokenmill.formats import planning
from tokenmill.formats.listing import Listing, list_inputs
from tokenmill.pipelines import recipes
from tokenmill.pipelines.changes import Changes, find_changes
from tokenmill.pipelines.job import locations, operating_settings, prepare
from tokenmill.pipelines.jobs.build import leaving_parts
from tokenmill.pipelines.jobs.export import check_exports, update_exports
from tokenmill.pipelines.launcher import Launcher, Watcher
from tokenmill.pipelines.protected_texts import add_held_out, known_texts
from tokenmill.pipelines.removals import excluded_documents, find_removals
from tokenmill.pipelines.runners import Runner
from tokenmill.pipelines.submit import Outcome, submit
from tokenmill.pipelines.takedowns import find_takedowns
from tokenmill.schemas.errors import DatasetError, InputError, UsageError, listed
from tokenmill.schemas.manifest import Manifest, Shard
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.settings import plain
from tokenmill.schemas.source import Source
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.stored_recipe import differences
from tokenmill.schemas.tables import column
from tokenmill.storage import files, urls
from tokenmill.storage.dataset import history
from tokenmill.storage.dataset.loss import check_loss
from tokenmill.storage.dataset.versions import listed_files, read_manifest, shards_of
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import new_workspace
from tokenmill.tokenization.engines.choice import engine_notes, load_engine
from tokenmill.tokenization.finding import find_tokenizer
from tokenmill.tokenization.pinning import pinned_for_refresh

# What a refresh may change of a source that the dataset already has.
_MOVABLE = (
    *("paths", "extensions", "revision", "data_dir", "data_files", "as_is", "apply_digest"),
    *("token_budget", "weight", "repeats"),
)


def refresh(
    root: str | os.PathLike[str],
    runner: Runner | None = None,
    *,
    settings: Recipe | Mapping[str, Any] | None = None,
    max_removed: float = 5,
    drop_carried: bool = False,
    accept_new_code: bool = False,
    exclude: Iterable[str | bytes] = (),
    dry_run: bool = False,
    watcher: Watcher | None = None,
) -> Outcome:
    """Commit a new version if the sources have changed, or documents are taken down.

    Args:
        root: The dataset's folder, as a path or a URL.
        runner: Where the job runs. By default on this machine.
        settings: A recipe, or some of its settings, to go over the stored ones.
        max_removed: The percentage of train's documents or bytes that may be lost.
        drop_carried: Remove the held-out documents whose text is no longer in the sources.
        accept_new_code: Go on although the code of a source's `apply` has changed. Unchanged files are not read again.
        exclude: The ids and text hashes of documents that must leave every split, for good.
        dry_run: Only say what would be read and removed.
        watcher: Called now and then with the progress.

    Returns:
        What changed, and the current version's manifest.

    Raises:
        UsageError: The settings change what a refresh cannot.
        InputError: A source is missing or cannot be read, or too much would be lost.
        DatasetError: The dataset is absent or damaged.
        ConflictError: Another run committed the next version first.
    """
    root, runner = urls.absolute(root), runner or Runner()
    if not 0 <= max_removed <= 100:
        raise UsageError(f"--max-removed is a percentage from 0 to 100, not {max_removed}.")
    parent, given = read_manifest(root), plain(settings or {})
    stored = recipes.stored_recipe(root, parent)
    if "sources" in given:
        names = [None, *(source.get("name") for source in given["sources"])]
        stored = msgspec.structs.replace(stored, splits=tuple(each for each in stored.splits if each.source in names))
    recipe = recipes.stored_recipe(root, parent, {"splits": plain(stored.splits)} | given)
    recipe = recipes.checked(_with_digests(recipe, () if accept_new_code else stored.sources))
    _check_refreshable(stored, recipe, parent, given.get("tokenizer"))
    check_exports(recipe)
    runner.check_reachable(locations(recipe))
    listing = list_inputs(recipe)
    _check_present(stored, recipe, listing, max_removed)
    changes = find_changes(recipe, parent, listing.files)
    to_read, stale, known = changes.to_read(), changes.stale(), known_texts(recipe, parent)
    takedowns = find_takedowns(exclude, recipe, stored, parent, changes)
    in_any_shard = bool(len(known.added)) or takedowns.is_new
    at_risk = [shard for shard in _train(root, parent) if in_any_shard or plans.may_hold(stale, shard)]
    outcome = Outcome(
        status="planned",
        root=root,
        manifest=parent,
        input_bytes=sum(file.size for _, file in to_read),
        rewritten_shards=len(at_risk),
        rewritten_bytes=_size(at_risk),
        unmatched=takedowns.unmatched,
        notes=listing.notes() + _notes(stored, recipe, changes) + takedowns.notes,
        **changes.names(),  # type: ignore[arg-type]
    )
    same_recipe = recipe.deciding() | {"tokenizer": ""} == stored.deciding() | {"tokenizer": ""}
    if same_recipe and not (to_read or len(stale) or in_any_shard or (drop_carried and parent.counts.carried)):
        if dry_run:
            return replace(outcome, status="unchanged")
        if changes.digested:
            history.remember_stamps(root, changes.inputs())
        history.remember_settings(root, parent.version, operating_settings(recipe))
        history.tidy(root, parent.version)
        outcome.notes.extend(exported := update_exports(recipe, runner))
        return replace(outcome, status="unchanged", is_exporting=bool(exported) and not runner.wait)
    if not recipe.dedup:
        _check_certain_loss(changes, max_removed, parent)
    if dry_run:
        removals = find_removals(recipe, parent, changes, drop_carried, known.added)
        return replace(outcome, removals=removals + excluded_documents(recipe, parent, changes, takedowns))

    tokenizer, notes = pinned_for_refresh(root, parent)
    workspace = new_workspace(root, parent.version + 1)
    files.check_can_commit(root, workspace.folder)
    weight = sum(planning.weight(file) for _, file in to_read) + outcome.rewritten_bytes // 16
    with Launcher(runner, weight) as launcher, leaving_parts(workspace, runner.wait):
        engine = launcher.load(tokenizer.read(), load_engine, recipe, words=recipe.compares_words)
        history.tidy(root, parent.version)
        # The parent may be a copy, or of a release that synced nothing.
        files.sync_tree(root, {file.path for file in listed_files(root, parent)} - set(changes.missing))
        if known.needs_held_out:
            add_held_out(known, recipe, parent, listing.files)
        job = prepare(
            recipe,
            workspace,
            tokenizer,
            changes,
            runner=runner.name,
            engine=engine,
            listing=listing,
            parent=parent,
            max_removed=max_removed,
            drop_carried=drop_carried,
            known=known,
            exclusions=takedowns.exclusions,
        )
        manifest, job_id = submit(job, launcher, watcher)
    outcome.notes.extend([*notes, *known.notes, *(update_exports(recipe, runner) if manifest else ())])
    if takedowns.is_new or drop_carried:
        outcome.notes.append(
            f"older versions and exports still hold the text of removed documents. Run `tokenmill gc {root} --keep 1`, "
            "and `tokenmill export --prune` on each export."
        )
    if not manifest:
        return replace(outcome, status="submitted", job_id=job_id)
    outcome.notes.extend(
        f'split "{name}" has lost documents, so its scores cannot be compared with those of earlier versions.'
        for name, split in parent.splits.items()
        if name != TRAIN and (name not in manifest.splits or manifest.splits[name].documents < split.documents)
    )
    kept = {shard.stem for shard in _train(root, manifest)}
    rewritten = [shard for shard in _train(root, parent) if shard.stem not in kept]
    return replace(
        outcome,
        status="committed",
        manifest=manifest,
        rewritten_shards=len(rewritten),
        rewritten_bytes=_size(rewritten),
        notes=engine_notes(parent.tokenizer, engine) + outcome.notes,
    )


def _with_digests(recipe: Recipe, stored: tuple[Source, ...]) -> Recipe:
    """The recipe, in which each function must have the code that it had in these sources."""
    digests = {(source.name, source.apply): source.apply_digest for source in stored}
    sources = (msgspec.structs.replace(s, apply_digest=digests.get((s.name, s.apply))) for s in recipe.sources)
    return msgspec.structs.replace(recipe, sources=tuple(sources))


def _train(root: str, manifest: Manifest) -> list[Shard]:
    return list(shards_of(root, manifest.splits[TRAIN])) if TRAIN in manifest.splits else []


def _size(shards: list[Shard]) -> int:
    return sum(file.bytes for shard in shards for file in shard.files)


def _notes(stored: Recipe, recipe: Recipe, changes: Changes) -> list[str]:
    """What a user may expect of this refresh, and it does not do."""
    budgets = {source.name: source.token_budget for source in stored.sources}
    notes = [
        f'the new token_budget of source "{source.name}" applies to new and changed files only. Build anew to resample.'
        for source in recipe.sources
        if budgets.get(source.name, source.token_budget) != source.token_budget
    ]
    digests = {source.name: source.apply_digest for source in stored.sources}
    notes += [
        f'the new code of {source.apply} applies to new and changed files of source "{source.name}" only. '
        "`tokenmill verify --sources` tells whether it gives the same for the others."
        for source in recipe.sources
        if digests.get(source.name, source.apply_digest) != source.apply_digest
    ]
    if held := [file.url for _, file in changes.to_read() if file.split]:
        notes.append(f"held-out splits are frozen, so new rows of {listed(held, 3)} are dropped as held_out_copy.")
    if changes.missing:
        notes.append(
            f"the dataset lacks all or part of {listed(changes.missing, 3)}, so its input files are read again."
        )
    return notes


def _unplaced(settings: Any) -> Any:
    """Without the places of held-out files and of a donor, which may move as sources do."""
    if isinstance(settings, dict):
        return {
            key: bool(value) if key in ("files", "validation_from") else _unplaced(value)
            for key, value in settings.items()
        }
    return list(map(_unplaced, settings)) if isinstance(settings, list) else settings


def _check_names(stored: Recipe, recipe: Recipe, parent: Manifest) -> None:
    """Ids count within a source, so under a new name edits of its held-out and excluded documents would train."""
    old, new = set(stored.sources_with_ids), set(recipe.sources_with_ids)
    gone, added = sorted(old - {s.name for s in recipe.sources}), sorted(new - {s.name for s in stored.sources})
    if gone and added and (stored.held_out() or parent.splits.keys() - {TRAIN} or parent.ledger.exclusions):
        raise UsageError(
            f'if source "{added[0]}" is "{gone[0]}", it must keep that name, to which its ids belong. '
            "If it is another corpus, add it in one refresh and remove the old one in the next."
        )


def _check_refreshable(stored: Recipe, recipe: Recipe, parent: Manifest, tokenizer: str | None) -> None:
    if any(source.is_collection for source in stored.sources):
        raise DatasetError(f"{stored.out} was written from a PCollection, which cannot be read again.")
    for source in (source for source in stored.sources if source.is_spooled):
        raise DatasetError(
            f'{stored.out} cannot be refreshed: source "{source.name}" came from memory or standard input, and cannot '
            "be read again. Build anew, with --validation-from to keep the held-out splits."
        )
    kept_out = {source.name for source in stored.decontaminate if source.is_spooled}
    for source in (*recipe.sources, *(each for each in recipe.decontaminate if each.name not in kept_out)):
        if source.is_spooled:
            raise UsageError(f'a refresh does not read standard input. Write "{source.name}" to a file.')
    if limited := [source.name for source in recipe.sources if source.limit_docs]:
        raise DatasetError(f"a sample cannot be refreshed, and {listed(limited)} has limit_docs. Build anew.")
    if recipe.conversation_sources and not parent.tokenizer.chat:
        raise UsageError(f"{stored.out} stores no chat template, so conversations cannot be added to it. Build anew.")
    _check_names(stored, recipe, parent)
    old, new = _unplaced(stored.deciding()), _unplaced(recipe.deciding())
    old |= {name: new[name] for name in ("near_copies", "decontaminate", "phases")}
    known = {source["name"]: source for source in old.pop("sources")}
    found: list[str] = []
    for source in new.pop("sources"):
        if source["name"] in known:
            moved = {name: source[name] for name in _MOVABLE}
            found += differences(known[source["name"]] | moved, source, f"sources.{source['name']}")
        elif source["validation"] and source["validation"]["docs"] != 0:
            raise UsageError(f'the new source "{source["name"]}" cannot have a validation quota: validation is frozen.')
    if tokenizer in (None, old["tokenizer"]) or find_tokenizer(recipe.tokenizer).sha256 == parent.tokenizer.sha256:
        new["tokenizer"] = old["tokenizer"]
    if found := [*found, *differences(old, new)]:
        raise UsageError(
            f"a refresh can add, move and remove sources, but not change settings: {listed(found, 5, width=500)}. "
            "Build a new dataset for that."
        )


def _check_present(stored: Recipe, recipe: Recipe, listing: Listing, max_removed: float) -> None:
    """A source with no file at all is a missing mount more often than not, however small its share."""
    known = {path for source in stored.sources for path in source.paths}
    known |= {path for split in stored.held_out() for path in split.files}
    if unknown := [path for path in listing.unmatched if path not in known]:
        raise InputError(f"there is no file at {listed(unknown, 3)}. Check the path.")
    present = {file.source for file in listing.files}
    if max_removed < 100 and (absent := [source for source in recipe.sources if source.name not in present]):
        raise InputError(
            f'source "{absent[0].name}" has no files at {listed(absent[0].paths, 3)}. Check that it is mounted. '
            "If it is meant to go, leave it out of a --recipe, or give --max-removed 100."
        )


def _check_certain_loss(changes: Changes, max_removed: float, parent: Manifest) -> None:
    """Stop before any work if removed and emptied files alone are too many. The commit checks the rest."""
    stale, readable = changes.stale(), [file for _, file in changes.to_read() if file.size]
    names, sizes = {(file.source, file.name) for file in readable}, {file.size for file in readable}
    gone = [(row["source"], row["file"]) not in names and row["size"] not in sizes for row in stale.to_pylist()]
    check_loss(stale, column(stale, "train_documents") * np.array(gone, bool), 0, "documents", max_removed, parent)
