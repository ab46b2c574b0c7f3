"""Telling tokenmill's own output from a corpus in which it lies."""

import re
from collections.abc import Iterable

from tokenmill.storage import files
from tokenmill.storage.dataset.versions import versions
from tokenmill.storage.urls import Entry, base_name

EXPORT_STATE = "tokenmill-export.json"
_MARK = re.compile(rf"(.*)/({re.escape(EXPORT_STATE)}|work/000001/started|vocabulary\.parquet)", re.DOTALL)
_NAMES = (EXPORT_STATE, "started", "vocabulary.parquet")

REPORT_MARK = '<meta name="generator" content="tokenmill report">'
REPORT_HEAD_BYTES = 500
"""A report has its mark within this many bytes of its start."""
_HTML_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<!doctype html>", re.IGNORECASE)
_MOST_PAGES_OPENED = 32


def output_folders(entries: Iterable[Entry], *, exports: bool) -> list[str]:
    """The folders among these files that hold a dataset, an unfinished build or, if asked, an export."""
    folders = set()
    for entry in entries:
        mark = _MARK.fullmatch(entry.url) if entry.url.endswith(_NAMES) else None
        if not mark:
            continue
        folder, name = mark.groups()
        if name == EXPORT_STATE and not exports:
            continue
        # A corpus may have a vocabulary.parquet of its own, but then it has no versions.
        if name == "vocabulary.parquet" and not versions(folder):
            continue
        folders.add(folder)
    return sorted(folders)


def is_report(head: bytes) -> bool:
    """Whether a file that begins with these bytes is a page that `tokenmill report` wrote."""
    return REPORT_MARK.encode() in head[:REPORT_HEAD_BYTES] and bool(_HTML_PAGE.match(head))


def reports_among(entries: Iterable[Entry]) -> list[str]:
    """The URLs of tokenmill's reports among these files.

    Opening every page of a crawl would take as long as reading it, so only the likeliest files are opened. The readers
    pass over any other report, whatever its name.
    """
    pages = [entry for entry in entries if entry.size and entry.url.lower().endswith((".html", ".htm"))]
    pages.sort(key=lambda entry: "report" not in base_name(entry.url).lower())
    likeliest = [entry.url for entry in pages[:_MOST_PAGES_OPENED]]
    if not likeliest:
        return []
    heads = files.map_requests(likeliest[0], lambda url: files.read(url, 0, REPORT_HEAD_BYTES), likeliest)
    return [url for url, head in zip(likeliest, heads, strict=True) if is_report(head)]
