"""Which files hold a table's current rows. Its folder also keeps rows that were deleted, or never committed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenmill.formats.tables import delta, spark
from tokenmill.formats.tables.folders import names_in, unreadable
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.layout import Layout
from tokenmill.storage import urls

_PARTITION_FOLDERS = re.compile(r"(/[^/=]+=[^/]*)+$")
_ICEBERG_DATA = re.compile(r"(.*)/data/")
_ICEBERG_METADATA = re.compile(r".*\.metadata\.json(\.gz)?")
_HUDI_MARKS = (".hoodie", ".hoodie_partition_metadata")
_ON_THE_WEB = ("http://", "https://")


@dataclass
class Tables:
    """What the tables among a source's files say about those files. Files go by their URLs."""

    not_in_table: set[str] = field(default_factory=set)
    """The files in a Delta table's folder that are no part of its latest version."""
    uncommitted: set[str] = field(default_factory=set)
    """The files that a Spark job wrote and did not commit, or that a later job replaced."""
    layouts: dict[str, Layout] = field(default_factory=dict)
    """The columns and partition values of each file in a Delta table."""


@dataclass
class Search:
    """What the listing of some paths has seen."""

    hidden: set[str]
    """The hidden files and folders that it passed over."""
    folders: set[str] = field(default_factory=set)
    """The folders of which it took every file."""
    unsearched: set[str] = field(default_factory=set)
    """The folders in and above which it may have missed hidden files."""


def find_tables(found: Iterable[str], parquet: Iterable[str], search: Search) -> Tables:
    """Look for the tables that the files `found` belong to. `parquet` has those of them that are Parquet.

    Raises:
        InputError: A table's current rows cannot be told, or one of its files is missing.
    """
    # A web server cannot be asked what lies beside a file.
    parquet = [url for url in parquet if not url.startswith(_ON_THE_WEB)]
    parts = [url for url in found if spark.is_part(url) and not url.startswith(_ON_THE_WEB)]
    wanted_marks = []
    if parquet:
        wanted_marks += [delta.LOG, _HUDI_MARKS[0]]
    if parts:
        wanted_marks += [spark.STREAM_LOG, spark.TEMPORARY]
    marks = set(search.hidden)
    roots = {_PARTITION_FOLDERS.sub("", folder) for folder in search.unsearched if not folder.startswith(_ON_THE_WEB)}
    for root in roots:
        candidates = [urls.join(root, name) for name in wanted_marks]
        marks.update(mark for mark in candidates if names_in(mark, deep=mark.endswith(spark.TEMPORARY)))

    _refuse_iceberg(parquet)
    tables = Tables()
    for mark in sorted(mark for mark in marks if urls.base_name(mark) in (delta.LOG, *_HUDI_MARKS)):
        root = urls.parent(mark)
        inside = {url for url in parquet if url.startswith(f"{root}/")}
        if not inside:
            continue
        if urls.base_name(mark) != delta.LOG:
            raise unreadable(root, "a Hudi table")
        current = delta.current_files(root)
        _check_present(current.keys() - inside, search.folders)
        tables.layouts |= {url: current[url] for url in inside & current.keys()}
        tables.not_in_table |= inside - current.keys()
    # A Delta table's log has the last word, also where the table was converted from Spark's plain output.
    plain_parts = [url for url in parts if url not in tables.layouts and url not in tables.not_in_table]
    tables.uncommitted = spark.uncommitted(plain_parts, marks)
    return tables


def _check_present(not_found: set[str], folders: set[str]) -> None:
    """Refuse a table that lacks a file. Only a glob or a list of files may leave some out."""
    prefixes = tuple(f"{folder}/" for folder in folders)
    if missing := sorted(url for url in not_found if url.startswith(prefixes)):
        raise InputError(
            f"{missing[0]} is missing, though its Delta table lists it. Copy the table again, or name the files "
            "that are there with a glob."
        )


def _refuse_iceberg(parquet: list[str]) -> None:
    roots = {match[1] for match in map(_ICEBERG_DATA.match, parquet) if match}
    for root in sorted(roots):
        if any(map(_ICEBERG_METADATA.fullmatch, names_in(urls.join(root, "metadata")))):
            raise unreadable(root, "an Iceberg table")
