"""build: the first version of a dataset."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import msgspec

from tokenmill.formats import planning
from tokenmill.formats.listing import Listing, list_inputs
from tokenmill.pipelines import recipes
from tokenmill.pipelines.changes import Changes, find_changes
from tokenmill.pipelines.donor import find_donor
from tokenmill.pipelines.job import locations, operating_settings, prepare
from tokenmill.pipelines.jobs.export import check_exports, update_exports
from tokenmill.pipelines.launcher import Launcher, Watcher
from tokenmill.pipelines.protected_texts import known_texts
from tokenmill.pipelines.reading import copy_tokenizer
from tokenmill.pipelines.runners import Runner
from tokenmill.pipelines.spooling import Data, detached, spool
from tokenmill.pipelines.submit import Outcome, submit
from tokenmill.schemas.errors import DatasetError, InputError, JobLeftRunning, StorageError, UsageError, listed
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.recipe_parsing import parse_recipe
from tokenmill.schemas.settings import plain
from tokenmill.schemas.stored_recipe import differences, upgraded
from tokenmill.schemas.tokenizer_entry import TokenizerEntry
from tokenmill.storage import files, urls
from tokenmill.storage.dataset import history
from tokenmill.storage.dataset.versions import read_manifest, versions
from tokenmill.storage.work.workspace import Workspace, new_workspace
from tokenmill.tokenization.engines.choice import engine_notes, pin_with_engine
from tokenmill.tokenization.finding import find_tokenizer
from tokenmill.tokenization.pinning import pin


def build(recipe: Recipe, runner: Runner | None = None, *, watcher: Watcher | None = None) -> Outcome:
    """Build a dataset, or resume its unfinished build. Into a finished one of the same inputs, do nothing.

    Args:
        recipe: The sources, the tokenizer, the folder and all other settings. A source's `data` is read once, in
            order, and written to the dataset's `work/`.
        runner: Where the job runs. By default on this machine.
        watcher: Called now and then with the progress.

    Returns:
        What was read, and the manifest unless the job is still running.

    Raises:
        UsageError: The settings are wrong.
        InputError: A source or the tokenizer cannot be used.
        DatasetError: The folder holds something else.
        JobError: The runner or a worker failed. The same call resumes.
    """
    recipe, data = detached(recipe)
    recipe, runner = recipes.checked(recipe), runner or Runner()
    check_exports(recipe)
    runner.check_reachable(locations(recipe))
    if versions(recipe.out):
        outcome, exported = _already_built(recipe, data), update_exports(recipe, runner)
        return replace(outcome, notes=exported, is_exporting=bool(exported) and not runner.wait)
    if donor := find_donor(recipe):
        runner.check_reachable([donor.root])
    workspace, readable = new_workspace(recipe.out, 1), recipe
    if data:
        # A stream can be read only once, so the tokenizer and the folder are checked first.
        with claiming(workspace, recipe, pin(find_tokenizer(recipe.tokenizer), recipe)[0]):
            listing = list_sources(readable := spool(recipe, data, workspace))
    else:
        listing = list_sources(recipe)
    with Launcher(runner, sum(map(planning.weight, listing.files))) as launcher:
        found = find_tokenizer(recipe.tokenizer)
        entry, contents, engine = launcher.load(found, pin_with_engine, recipe, words=recipe.compares_words)
        with claiming(workspace, recipe, entry, runner.wait):
            tokenizer = copy_tokenizer(workspace, entry, contents, recipe.allow_special, "pinned")
            changes = Changes.from_nothing(listing.files)
            job = prepare(
                recipe,
                workspace,
                tokenizer,
                changes,
                runner=runner.name,
                engine=engine,
                listing=listing,
                known=known_texts(readable),
                donor=donor,
            )
            manifest, job_id = submit(job, launcher, watcher)
    return Outcome(
        status="committed" if manifest else "submitted",
        root=recipe.out,
        manifest=manifest,
        input_bytes=job.input_bytes,
        notes=[
            *found.notes,
            *engine_notes(entry, engine),
            *listing.notes(),
            *(donor.notes(recipe) if donor else ()),
            *(update_exports(recipe, runner) if manifest else ()),
        ],
        job_id=job_id,
        **changes.names(),  # type: ignore[arg-type]
    )


def list_sources(recipe: Recipe) -> Listing:
    if not recipe.sources:
        raise UsageError("there is nothing to read. Name files, folders or globs, a --dataset, or a --recipe.")
    listing = list_inputs(recipe)
    if listing.unmatched:
        raise InputError(f"there is no file at {listed(listing.unmatched, 3)}. Check the path.")
    if listing.ownerless:
        raise UsageError(
            f"no source lists the held-out file {listed(listing.ownerless, 3)}, so it is not clear whose fields and "
            "ids it has. Add it to a source's paths, or name it in that source's own validation in a --recipe."
        )
    return listing


def identity(recipe: dict[str, Any], tokenizer: TokenizerEntry) -> dict[str, Any]:
    """The settings that two builds must share. A tokenizer is its content, wherever it was found."""
    names = ("sha256", "probe_digest", "bos_id", "eos_id")
    content = {name: getattr(tokenizer, name) for name in names}
    chat = tokenizer.chat and [file.sha256 for file in tokenizer.chat.files]
    return recipe | {"tokenizer": content, "chat_template": chat, "word_rule": plain(tokenizer.words)}


@contextmanager
def claiming(workspace: Workspace, recipe: Recipe, tokenizer: TokenizerEntry, wait: bool = True) -> Iterator[None]:
    """Take an empty folder, or an unfinished build of the same settings. A first build's marker says which."""
    root, started, marker = workspace.root, workspace.url("started"), workspace.url("recipe.json")
    if not files.stat(started):
        others = [entry.url for entry in files.walk(root, skip=lambda url: urls.base_name(url).startswith("."))]
        if files.stat(root) or (others and not files.stat(started)):
            raise DatasetError(
                f"{root} is not empty and is not a tokenmill dataset (found: {listed(others or [root], 3)}). "
                "tokenmill never deletes: choose another --out."
            )
        files.check_can_commit(root, workspace.folder)
        files.write(started, b"", workspace.scratch)
    wanted = identity(recipe.deciding(), tokenizer)
    if not files.create(marker, msgspec.json.encode(wanted), workspace.scratch):
        begun = upgraded(msgspec.json.decode(files.read(marker)))
        if found := list(differences(begun, recipes.read_as_before(wanted, begun))):
            raise DatasetError(
                f"{root} holds an unfinished build with other settings: {listed(found, 5, width=500)}. "
                "Resume it with those settings, delete the folder, or choose another --out."
            )
    with leaving_parts(workspace, wait):
        try:
            yield
        except (InputError, UsageError):
            # The cure for these is often another setting, so the folder stays open to one.
            files.remove([marker])
            raise


@contextmanager
def leaving_parts(workspace: Workspace, wait: bool) -> Iterator[None]:
    """When a run fails, remove its plan and heartbeats and keep its parts."""
    try:
        yield
    except BaseException as error:
        if wait and not isinstance(error, JobLeftRunning):
            with suppress(StorageError):
                workspace.end_run()
        raise


def _already_built(recipe: Recipe, data: Data) -> Outcome:
    root, manifest = recipe.out, read_manifest(recipe.out)
    before = recipes.stored_recipe(root, manifest)
    recipe, stored = parse_recipe(recipes.read_as_before(plain(recipe), plain(before))), before.deciding()
    entry, _ = pin(find_tokenizer(recipe.tokenizer), recipe)
    if found := list(differences(identity(stored, manifest.tokenizer), identity(recipe.deciding(), entry))):
        if entry.sha256 != manifest.tokenizer.sha256 and stored["tokenizer"] != recipe.tokenizer:
            found = list(differences(stored, recipe.deciding()))  # Two names say more than two digests.
        raise DatasetError(
            f"{root} holds a dataset with other settings: {listed(found, 5, width=500)}. Choose another --out; "
            "or, to add sources, run `tokenmill refresh --recipe`."
        )
    workspace = new_workspace(root, 1)
    try:
        readable = spool(recipe, data, workspace)
        changes = find_changes(recipe, manifest, list_sources(readable).files)
        has_new_texts = bool(data and len(known_texts(readable, manifest).added))
    finally:
        if data:
            workspace.clear()
    if has_new_texts or (any(source.is_spooled for source in recipe.sources) and any(changes.names().values())):
        raise DatasetError(f"{root} was built from other data, and cannot be refreshed. Choose another --out.")
    if changes.missing:
        raise DatasetError(f"{root} lacks all or part of {listed(changes.missing, 3)}. Run `tokenmill refresh {root}`.")
    names = changes.names()
    if any(names.values()):
        found = [f"{len(changed):,} {how} ({listed(changed, 3)})" for how, changed in names.items() if changed]
        raise DatasetError(
            f"{root} is built, and its input files have changed since: {', '.join(found)}. "
            f"Run `tokenmill refresh {root}` to make a new version."
        )
    history.remember_settings(root, manifest.version, operating_settings(recipe))
    history.tidy(root, manifest.version)
    return Outcome(status="unchanged", root=root, manifest=manifest)
