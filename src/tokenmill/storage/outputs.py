"""Telling tokenmill's own output from a corpus in which it lies."""

import re
from collections.abc import Iterable

from tokenmill.storage.dataset.versions import versions
from tokenmill.storage.urls import Entry

EXPORT_STATE = "tokenmill-export.json"
_MARK = re.compile(rf"(.*)/({re.escape(EXPORT_STATE)}|work/000001/started|vocabulary\.parquet)", re.DOTALL)
_NAMES = (EXPORT_STATE, "started", "vocabulary.parquet")


def output_folders(entries: Iterable[Entry], *, exports: bool) -> list[str]:
    """The folders among these files that hold a dataset, an unfinished build or, if asked, an export."""
    marks = filter(None, (_MARK.fullmatch(entry.url) for entry in entries if entry.url.endswith(_NAMES)))
    folders = set()
    for folder, name in map(re.Match.groups, marks):
        if (exports or name != EXPORT_STATE) and (name != "vocabulary.parquet" or versions(folder)):
            folders.add(folder)
    return sorted(folders)
