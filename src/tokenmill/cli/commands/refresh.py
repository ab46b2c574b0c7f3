"""tokenmill refresh and tokenmill gc."""

import argparse
import time
from typing import Any

from tokenmill.cli import flags, text
from tokenmill.cli.lasting_flags import add_allow_code, add_benchmarks, add_decontaminate, add_takedowns, takedowns_of
from tokenmill.cli.outcomes import changes, report
from tokenmill.cli.progress import Progress
from tokenmill.cli.runner_flags import add_runner, runner_of
from tokenmill.schemas.errors import UsageError, counted, listed
from tokenmill.schemas.recipe import SELECTING, Recipe
from tokenmill.schemas.settings import plain
from tokenmill.schemas.source import Source
from tokenmill.storage import urls
from tokenmill.storage.dataset.versions import read_manifest

_SOURCE_FLAGS = ("where", "apply", "apply_files", "keep_field", "allow_unused", "token_budget")
_TOP_LEVEL_KEYS = (*SELECTING, "phases", "exports")


def register(commands: flags.Commands) -> None:
    parser = flags.add_command(commands, "refresh", command, "Commit a new version from the sources as they are now.")
    flags.add_dataset(parser, version=False)
    parser.add_argument("--recipe", metavar="FILE", help="A recipe with other sources or settings. Flags go over it.")
    parser.add_argument("--dry-run", action="store_true", help="Show what would enter and leave, and commit nothing.")
    parser.add_argument("--no-sources", action="store_true", help="Do only what needs nothing but the dataset.")
    parser.add_argument(
        "--max-removed",
        type=float,
        default=5,
        metavar="PERCENT",
        help="Stop if train would lose more of its documents or bytes. Default: 5.",
    )
    add_takedowns(parser)
    parser.add_argument("--drop-carried", action="store_true", help="Remove held-out documents whose source is gone.")
    changing = parser.add_argument_group("changing settings", "A source's setting applies to every source.")
    flags.add_settings(changing, Source, _SOURCE_FLAGS)
    flags.add_settings(changing, Recipe, (*SELECTING, "max_bad_rows", "max_document_bytes", "engine"))
    add_decontaminate(changing)
    changing.add_argument(
        "--forget-benchmark",
        action="append",
        default=[],
        metavar="NAME",
        help="No longer keep this benchmark out of train.",
    )
    changing.add_argument(
        "--unset",
        action="append",
        default=[],
        metavar="KEY",
        help="Give a setting its default again, as in --unset dedup.",
    )
    changing.add_argument("--resample", action="store_true", help="Give exactly the documents of a fresh build.")
    changing.add_argument(
        "--accept-new-code", action="store_true", help="Call --apply's function, as it is now, on all rows again."
    )
    add_allow_code(parser)
    flags.add_json(parser)
    add_runner(parser)

    parser = flags.add_command(commands, "gc", collect, "Remove old versions, and the data that no kept one needs.")
    flags.add_dataset(parser, version=False)
    parser.add_argument("--keep", type=int, required=True, metavar="N", help="How many of the newest versions to keep.")
    parser.add_argument("--dry-run", action="store_true", help="List what would be removed.")
    parser.add_argument("--follow-links", action="store_true", help="Also remove files from folders that are links.")
    flags.add_json(parser)


def command(arguments: argparse.Namespace) -> int:
    from tokenmill.pipelines import refresh
    from tokenmill.pipelines.jobs.submit import ExportsBehind

    settings, allowed = _settings_of(arguments)
    takedowns = takedowns_of(arguments)
    error = None
    with Progress("reading") as progress:
        try:
            outcome = refresh(
                arguments.root,
                runner_of(arguments),
                settings=settings,
                max_removed=arguments.max_removed,
                drop_carried=arguments.drop_carried,
                accept_new_code=arguments.accept_new_code,
                forget_benchmarks=arguments.forget_benchmark,
                resample=arguments.resample,
                no_sources=arguments.no_sources,
                allow_code=allowed,
                dry_run=arguments.dry_run,
                watcher=progress,
                **takedowns,
            )
        except ExportsBehind as behind:
            outcome, error = behind.outcome, str(behind)
    if not arguments.json:
        text.say(*changes(outcome, arguments.dry_run))
    report(outcome, time.monotonic() - progress.began, arguments.json, error)
    return 1 if error else 0


def _settings_of(arguments: argparse.Namespace) -> tuple[dict[str, Any], set[str]]:
    """Return the settings that the recipe and the flags give, and the modules that the user has named."""
    from tokenmill.pipelines.inputs.recipes import read_settings, stored_recipe
    from tokenmill.pipelines.planning import permissions

    root = urls.absolute(arguments.root)
    manifest = read_manifest(root)
    stored = plain(stored_recipe(root, manifest))
    settings = read_settings(arguments.recipe) if arguments.recipe else {}
    for_sources = flags.given(arguments, Source)
    allowed = permissions.allowed_modules(arguments.allow_code, [settings, for_sources])
    if "tokenizer" in settings and "sources" in settings:
        # A whole recipe lists all its tables. A single setting that it lacks may have come from a flag, and stays.
        settings = {"decontaminate": [], "phases": []} | settings
    settings |= flags.given(arguments, Recipe)

    defaults = plain(Recipe(tokenizer="-", out="-")) | dict.fromkeys(_SOURCE_FLAGS)
    for key in (each.replace("-", "_") for each in arguments.unset):
        if key not in (*_TOP_LEVEL_KEYS, *_SOURCE_FLAGS):
            raise UsageError(f'--unset takes one of {listed((*_TOP_LEVEL_KEYS, *_SOURCE_FLAGS), 20)}, not "{key}".')
        if key in for_sources or key in flags.given(arguments, Recipe):
            raise UsageError(f"{key} is both given and unset. Keep one of the two flags.")
        (settings if key in _TOP_LEVEL_KEYS else for_sources)[key] = defaults[key]
    if "tokenizer" in settings and "sources" in settings:
        for key in (key for key in SELECTING if key not in settings and stored[key] != defaults[key]):
            text.note(f"the recipe does not set {key}, so it stays {stored[key]}. To change that, give --unset {key}.")

    if for_sources:
        sources = settings.get("sources", stored["sources"])
        if for_sources.get("allow_unused") and not any(map(_has_conversations, sources)):
            raise UsageError("--allow-unused applies to conversations, and no source has any. Leave it out.")
        settings["sources"] = [_with_flags(source, for_sources) for source in sources]
    add_benchmarks(settings, arguments.decontaminate, stored["decontaminate"])
    return settings, allowed


def _has_conversations(source: dict[str, Any]) -> bool:
    return bool(source.get("chat_field") or source.get("completion_field"))


def _with_flags(source: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """--keep-field and --allow-unused add to a source's list. The other flags replace its setting."""
    changed = source | given
    for key in ("keep_field", "allow_unused"):
        if given.get(key):
            changed[key] = [*(source.get(key) or ()), *given[key]]
    if "allow_unused" in given and not _has_conversations(source):
        changed["allow_unused"] = source.get("allow_unused")
    if "apply" in given and given["apply"] != source.get("apply"):
        changed["apply_files"] = given.get("apply_files")
    return changed


def collect(arguments: argparse.Namespace) -> None:
    from tokenmill.storage.dataset.gc import gc

    found = gc(arguments.root, arguments.keep, dry_run=arguments.dry_run, follow_links=arguments.follow_links)
    if arguments.json:
        text.print_json(found)
        return
    if arguments.dry_run:
        text.say(*found.removed_files, *found.removed_copies)
    verb = "would remove" if arguments.dry_run else "removed"
    text.say(
        f"{verb} {counted(len(found.removed_versions), 'version')} and "
        f"{counted(len(found.removed_files), 'file')} ({text.size(found.removed_bytes)}); "
        f"kept version{'s' if len(found.kept_versions) > 1 else ''} {listed(map(str, found.kept_versions))}"
    )
    if found.removed_copies:
        text.say(f"{verb} {counted(len(found.removed_copies), 'file')} from this machine's loader caches")
