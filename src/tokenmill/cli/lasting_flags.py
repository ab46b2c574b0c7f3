"""The flags that add to a dataset's lasting facts, and the one that allows its code."""

import argparse
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from tokenmill.cli import text
from tokenmill.storage import files, urls


def add_allow_code(parser: Any) -> None:
    summary = "Run this module's code if a dataset names it, as its function, tokenizer or word rule. Repeatable."
    parser.add_argument("--allow-code", action="append", default=[], metavar="MODULE", help=summary)


def add_takedowns(parser: Any) -> None:
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="FILE",
        help="Take down the documents with these ids or text hashes, one a line, for good. Repeatable.",
    )
    parser.add_argument(
        "--exclude-prefix",
        action="append",
        default=[],
        metavar="PREFIX",
        help="Take down the documents whose id starts with this, such as a site's address, for good. Repeatable.",
    )


def takedowns_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords by which `build` and `refresh` take these flags."""
    from tokenmill.pipelines.planning.takedowns import read_entries

    entries = []
    for path in arguments.exclude:
        lines = read_entries(path)
        if not "".join(lines).strip():
            text.note(f"{path} lists nothing to exclude.")
        entries += lines
    return {"exclude": entries, "exclude_prefixes": arguments.exclude_prefix}


def add_decontaminate(parser: Any) -> None:
    summary = "Keep the texts of this file, folder or glob out of train. Repeatable. A --recipe can name their fields."
    parser.add_argument("--decontaminate", action="append", default=[], metavar="PATH", help=summary)


def with_decontaminate(
    tables: list[dict[str, Any]], paths: Sequence[str], taken: Iterable[str] = ()
) -> list[dict[str, Any]]:
    """Add a table for each path that none has. It is named after its file, with a name that is not `taken`."""
    tables = list(tables)
    for url in map(urls.absolute, paths):
        if not any(url in table.get("paths", ()) for table in tables):
            stem, used = urls.base_name(files.fixed_part(url)), {*taken, *(table["name"] for table in tables)}
            names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
            tables.append({"name": next(name for name in names if name not in used), "paths": [url]})
    return tables


def add_benchmarks(settings: dict[str, Any], paths: Sequence[str], stored: Sequence[dict[str, Any]] = ()) -> None:
    """Add the benchmarks of --decontaminate to a recipe's settings, as lasting ones.

    `stored` has a dataset's tables. One of those that has the path is used again, and the others' names are avoided.
    """
    if not paths:
        return
    wanted = set(map(urls.absolute, paths))
    tables = list(settings.get("decontaminate", stored))
    names = {table["name"] for table in tables}
    tables += [table for table in stored if table["name"] not in names and wanted & set(table.get("paths", ()))]
    settings["decontaminate"] = with_decontaminate(tables, paths, [table["name"] for table in stored])
    lasting = [table["name"] for table in settings["decontaminate"] if wanted & set(table.get("paths", ()))]
    settings["lasting_benchmarks"] = sorted({*settings.get("lasting_benchmarks", ()), *lasting})
