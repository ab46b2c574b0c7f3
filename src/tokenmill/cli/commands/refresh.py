"""tokenmill refresh and tokenmill gc."""

import argparse
import time

from tokenmill.cli import flags, text
from tokenmill.cli.commands.build import add_decontaminate, report, with_decontaminate
from tokenmill.cli.progress import Progress
from tokenmill.cli.runner_flags import add_runner, runner_of
from tokenmill.schemas.errors import counted, listed
from tokenmill.schemas.recipe import Recipe
from tokenmill.storage import urls
from tokenmill.storage.dataset.versions import read_manifest


def register(commands: flags.Commands) -> None:
    parser = flags.add_command(commands, "refresh", command, "Commit a new version from the sources as they are now.")
    flags.add_dataset(parser, version=False)
    parser.add_argument("--recipe", metavar="FILE", help="A recipe that adds, moves or removes sources.")
    parser.add_argument("--dry-run", action="store_true", help="Show what has changed, and what it would cost.")
    parser.add_argument(
        "--max-removed",
        type=float,
        default=5,
        metavar="PERCENT",
        help="Stop if train would lose more of its documents or bytes. Default: 5.",
    )
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="FILE",
        help="Take down the documents with these ids or text hashes, one a line, for good. Repeatable.",
    )
    parser.add_argument("--drop-carried", action="store_true", help="Remove held-out documents whose source is gone.")
    flags.add_settings(parser, Recipe, ("near_copies", "max_bad_rows", "max_document_bytes", "engine"))
    parser.add_argument(
        "--accept-new-code", action="store_true", help="Go on although the code of --apply's function has changed."
    )
    add_decontaminate(parser)
    flags.add_json(parser)
    add_runner(parser)

    parser = flags.add_command(commands, "gc", collect, "Remove old versions, and the data that no kept one needs.")
    flags.add_dataset(parser, version=False)
    parser.add_argument("--keep", type=int, required=True, metavar="N", help="How many of the newest versions to keep.")
    parser.add_argument("--dry-run", action="store_true", help="List what would be removed.")
    flags.add_json(parser)


def command(arguments: argparse.Namespace) -> None:
    from tokenmill.pipelines import refresh
    from tokenmill.pipelines.recipes import read_settings
    from tokenmill.pipelines.takedowns import read_entries

    settings = (read_settings(arguments.recipe) if arguments.recipe else {}) | flags.given(arguments, Recipe)
    if arguments.decontaminate:
        tables = (read_manifest(urls.absolute(arguments.root)).recipe | settings).get("decontaminate", [])
        settings["decontaminate"] = with_decontaminate(tables, arguments.decontaminate)
    lists = {path: read_entries(path) for path in arguments.exclude}
    text.note(*(f"{path} lists nothing to exclude." for path, lines in lists.items() if not "".join(lines).strip()))
    with Progress("tokenizing") as progress:
        outcome = refresh(
            arguments.root,
            runner_of(arguments),
            settings=settings,
            max_removed=arguments.max_removed,
            drop_carried=arguments.drop_carried,
            accept_new_code=arguments.accept_new_code,
            exclude=[entry for lines in lists.values() for entry in lines],
            dry_run=arguments.dry_run,
            watcher=progress,
        )
    if outcome.status != "unchanged" and not arguments.json:
        for how in ("added", "changed", "removed"):
            if names := getattr(outcome, how):
                text.say(f"{how} {len(names):,}: {listed(names, len(names) if arguments.dry_run else 20)}")
        for each in outcome.removals:
            rows = f", row{'s' * (len(each.rows) > 1)} {', '.join(map(str, each.rows))}" * bool(each.rows)
            place = f"{each.source}/{each.file}{rows}"
            text.say(f"{each.split} loses {counted(each.documents, 'document')} of {place} ({each.reason})")
        cost = f"{counted(outcome.rewritten_shards, 'train shard')} ({text.size(outcome.rewritten_bytes)})"
        if outcome.status == "committed":
            text.say(f"rewrote or removed {cost}")
        else:
            text.say(f"a refresh reads {text.size(outcome.input_bytes)} and rewrites at most {cost}")
    report(outcome, time.monotonic() - progress.began, arguments.json)


def collect(arguments: argparse.Namespace) -> None:
    from tokenmill.storage.dataset.gc import gc

    found = gc(arguments.root, arguments.keep, dry_run=arguments.dry_run)
    if arguments.json:
        text.print_json(found)
        return
    text.say(*found.removed_files if arguments.dry_run else ())
    text.say(
        f"{'would remove' if arguments.dry_run else 'removed'} {counted(len(found.removed_versions), 'version')} and "
        f"{counted(len(found.removed_files), 'file')} ({text.size(found.removed_bytes)}); "
        f"kept version{'s' * (len(found.kept_versions) > 1)} {listed(map(str, found.kept_versions))}"
    )
