"""tokenmill build."""

import argparse
import itertools
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tokenmill.cli import flags, text
from tokenmill.cli.progress import Progress
from tokenmill.cli.runner_flags import add_runner, runner_of
from tokenmill.schemas.errors import UsageError, counted
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.recipe_parsing import parse_recipe
from tokenmill.schemas.source import STREAM, Source
from tokenmill.schemas.splits import Quota
from tokenmill.schemas.token_settings import TokenSettings
from tokenmill.storage import files, urls

if TYPE_CHECKING:
    from tokenmill.pipelines import Outcome

SOURCE_FLAGS = [
    name
    for name in Source.__struct_fields__
    if name not in ("name", "paths", "data", "validation", "apply_digest", "weight", "repeats")
]
READING_FLAGS = [
    name
    for name in SOURCE_FLAGS
    if name not in ("token_budget", "id_field", "group_field", "keep_field", "markers_in_fields")
]
_TOKEN_FLAGS = [name for name in TokenSettings.__struct_fields__ if name != "tokenizer"]


def register(commands: flags.Commands) -> None:
    parser = flags.add_command(commands, "build", command, "Build a dataset, or resume its build.")
    parser.usage = (
        "%(prog)s (INPUT... | --dataset NAME | --recipe FILE) --tokenizer T --out DIR [options] [-- BEAM_OPTIONS]"
    )
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="Files, folders or globs, as paths or fsspec URLs; - for stdin."
    )
    flags.add_settings(parser, Recipe, ("tokenizer", "out"))
    parser.add_argument("--recipe", metavar="FILE", help="Settings and named sources, in TOML. Flags go over it.")
    parser.add_argument("--dry-run", action="store_true", help="List what would be read, and estimate tokens and disk.")
    flags.add_json(parser)
    reading = parser.add_argument_group("reading")
    flags.add_settings(reading, Source, SOURCE_FLAGS)
    flags.add_settings(reading, Recipe, ("max_bad_rows", "max_document_bytes"))
    tokens = parser.add_argument_group("tokens, conversations and word streams")
    flags.add_settings(tokens, Recipe, (*_TOKEN_FLAGS, "nul", "lossy", "engine"))
    splits = parser.add_argument_group(
        "splits and shards", "By default, validation is 1% of the documents, at most 50,000."
    )
    flags.add_settings(splits, Quota, Quota.__struct_fields__, prefix="validation_")
    flags.add_settings(splits, Recipe, ("validation_from",))
    flags.add_settings(
        splits, Recipe, ("near_copies", "split_seed", "sample_seed", "shuffle_seed", "dedup", "shard_tokens")
    )
    add_decontaminate(splits)
    add_runner(parser)


def add_decontaminate(parser: Any) -> None:
    summary = "Keep the texts of this file, folder or glob out of train. Repeatable. A --recipe can name their fields."
    parser.add_argument("--decontaminate", action="append", default=[], metavar="PATH", help=summary)


def with_decontaminate(tables: list[dict[str, Any]], paths: Sequence[str]) -> list[dict[str, Any]]:
    """A recipe's `decontaminate` tables, and one more for each of these paths that none has, named after it."""
    for url in map(urls.absolute, paths):
        if not any(url in table.get("paths", ()) for table in tables):
            stem, taken = urls.base_name(files.fixed_part(url)), [table["name"] for table in tables]
            names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
            tables = [*tables, {"name": next(name for name in names if name not in taken), "paths": [url]}]
    return tables


def sources_of(inputs: Sequence[str], settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Each folder or glob is a source, named after its folder. Single files together are one more."""
    if dataset := settings.get("dataset"):
        if inputs:
            raise UsageError("give input files or --dataset, not both. A --recipe can mix them.")
        return [{"name": urls.base_name(dataset), **settings}]
    paths: dict[str | None, list[str]] = {}
    for url in (each if each == STREAM else urls.absolute(each) for each in inputs):
        paths.setdefault(None if url != STREAM and files.stat(url) else url, []).append(url)
    sources: dict[str, dict[str, Any]] = {}
    repeats: Counter[str] = Counter()
    for place, own in paths.items():
        name = stem = "stdin" if place == STREAM else urls.base_name(files.fixed_part(place or "")) or "files"
        while name in sources:
            repeats[stem] += 1
            name = f"{stem}-{repeats[stem] + 1}"
        sources[name] = {"name": name, "paths": own, **settings}
    return list(sources.values())


def recipe_of(arguments: argparse.Namespace) -> Recipe:
    from tokenmill.pipelines.recipes import read_settings

    settings = (read_settings(arguments.recipe) if arguments.recipe else {}) | flags.given(arguments, Recipe)
    if missing := [f"--{name}" for name in ("tokenizer", "out") if name not in settings]:
        raise UsageError(f"build needs {' and '.join(missing)}. See tokenmill build --help.")
    if quota := flags.given(arguments, Quota):
        settings["validation"] = quota
    settings["decontaminate"] = with_decontaminate(settings.get("decontaminate", []), arguments.decontaminate)
    reading = flags.given(arguments, Source)
    if "sources" not in settings:
        settings["sources"] = sources_of(arguments.inputs, reading)
    elif arguments.inputs or "dataset" in reading:
        raise UsageError(f"{arguments.recipe} names the sources. Add any others there.")
    else:
        settings["sources"] = [source | reading for source in settings["sources"]]
    return parse_recipe(settings, "the settings")


def command(arguments: argparse.Namespace) -> None:
    from tokenmill.pipelines import build

    recipe = recipe_of(arguments)
    if arguments.dry_run:
        _dry_run(recipe, arguments.json)
        return
    with Progress("tokenizing") as progress:
        outcome = build(recipe, runner_of(arguments), watcher=progress)
    report(outcome, time.monotonic() - progress.began, arguments.json)


def report(outcome: "Outcome", seconds: float, as_json: bool) -> None:
    manifest = outcome.manifest
    text.note(*outcome.notes)
    if as_json:
        fields = {name: value for name, value in vars(outcome).items() if name != "manifest"}
        text.print_json(fields | {name: getattr(manifest, name, None) for name in ("version", "fingerprint", "counts")})
    elif outcome.status == "submitted" or not manifest:
        text.say(f"submitted job {outcome.job_id or ''}, which will commit to {outcome.root} by itself")
    elif outcome.status == "unchanged":
        text.say(f"{outcome.root} is up to date at version {manifest.version}: nothing to do")
    elif outcome.status == "committed":
        speed = f"{text.size(outcome.input_bytes)} in {seconds:.1f} s, {outcome.input_bytes / 1e6 / seconds:,.1f} MB/s"
        if any(source.limit_docs for source in manifest.settings.sources):
            speed = f"{seconds:.1f} s"  # Only some of the files' bytes were read.
        text.say(f"committed version {manifest.version} of {outcome.root} ({speed})")
        text.say(*text.summary(manifest), *text.warnings(manifest))


def _dry_run(recipe: Recipe, as_json: bool) -> None:
    from tokenmill.pipelines.jobs.estimate import estimate

    found = estimate(recipe)
    text.note(*found.notes)
    if as_json:
        text.print_json(found)
        return
    for source in found.sources:
        count = counted(len(source.files), "file")
        text.say(f"{source.name}: {count}, {text.size(sum(file.size for file in source.files))}")
        for file in source.files[:10]:
            facts = (file.format, file.compression, text.size(file.size), file.split and f"for {file.split}")
            text.say(f"  {file.url}  {', '.join(filter(None, facts))}")
        text.say(*[f"  and {len(source.files) - 10:,} more, which --json lists"] * (len(source.files) > 10))
    for source in found.sources:
        if source.kept_share is not None:
            text.say(f"{source.name}: the filters keep about {source.kept_share:.1%} of the rows")
    text.say(
        *text.table(("estimate", "documents", "tokens"), [(s.name, s.documents, s.tokens) for s in found.sources]),
        f"about {text.size(found.dataset_bytes)} on disk, and {text.size(found.peak_bytes)} during the build",
    )
