"""Refusing a Hub dataset whose card reads it in a way that the source's settings do not."""

import csv
import re
from typing import Any

from tokenmill.schemas.errors import InputError
from tokenmill.schemas.source import Source

# The options of a card that change a dataset's texts without an error, and their usual values.
_USUAL_OPTIONS = {
    "filters": None,
    "escapechar": None,
    "comment": None,
    "skiprows": None,
    "nrows": None,
    "lineterminator": None,
    "names": None,
    "column_names": None,
    "skipfooter": 0,
    "quotechar": '"',
    "doublequote": True,
    "skipinitialspace": False,
}
_UTF8 = re.compile(r"utf[-_]?8([-_]sig)?|ascii", re.IGNORECASE)


def check_card(config: Any, source: Source) -> None:
    """Raise InputError for such a dataset. `config` is the card's configuration, as `datasets` has parsed it."""
    if source.as_is:
        return
    for name, usual in _USUAL_OPTIONS.items():
        if getattr(config, name, usual) != usual:
            cure = "Export it with `datasets`, or give --as-is to read its files without that option"
            raise _refusal(source, name, cure)
    if getattr(config, "quoting", None) == csv.QUOTE_NONE and not source.quoting:
        raise _refusal(source, "quoting", "Give --quoting none")
    encoding = getattr(config, "encoding", None) or "utf-8"
    if source.is_utf8 and not _UTF8.fullmatch(encoding):
        raise _refusal(source, "encoding", f"Give --encoding {encoding}")


def _refusal(source: Source, option: str, cure: str) -> InputError:
    return InputError(f'the card of the dataset "{source.dataset}" sets the reading option {option}. {cure}.')
