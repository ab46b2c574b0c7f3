"""Python's CSV parser, without its limit on the size of a cell."""

import csv
import importlib.util
from typing import Any


def _own_parser() -> Any:
    """A second instance of the module behind `csv`. Its limit on a cell's size is its own, so the caller's stays."""
    spec = importlib.util.find_spec(csv.reader.__module__)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


PARSER = _own_parser()


def quoting_mode(quoting: str | None) -> int:
    """The parser's setting for a source's `quoting`."""
    return csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL
