"""Tables of named plug-ins, which are imported only when they are used.

The tables of input and export formats stand here, because their names are values of a recipe's settings: the flags,
the error for a wrong name, the JSON Schema and the reference page all follow from them.
"""

import pkgutil
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_resolve = cache(pkgutil.resolve_name)


class Registry(Mapping[str, T]):
    """A read-only mapping from names to objects. Listing or testing its names imports nothing.

    Args:
        package: The package that holds the modules, such as "tokenmill.exports".
        entries: For each name, where its object is in that package, as "module:object".
    """

    def __init__(self, package: str, entries: Mapping[str, str]) -> None:
        self._places = {name: f"{package}.{place}" for name, place in entries.items()}

    def __getitem__(self, name: str) -> T:
        found: T = _resolve(self._places[name])
        return found

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


INPUT_FORMATS: Registry[Any] = Registry(
    "tokenmill.formats.readers",
    {
        "jsonl": "json_records:JSON_LINES",
        "json": "json_records:JSON",
        "parquet": "parquet:PARQUET",
        "arrow": "arrow:ARROW",
        "csv": "delimited:CSV",
        "tsv": "delimited:TSV",
        "text": "plain_text:TEXT",
        "lines": "plain_text:LINES",
        "wet": "wet:WET",
        "llmc": "token_files:LLMC",
        "tokenmill": "token_files:TOKENMILL",
    },
)

EXPORT_FORMATS: Registry[Any] = Registry(
    "tokenmill.exports",
    {
        "megatron": "megatron:Megatron",
        "llmc": "llmc:Llmc",
        "parameter-golf": "parameter_golf:ParameterGolf",
        "datatrove": "datatrove:Datatrove",
        "olmo": "olmo:Olmo",
        "hf": "hugging_face:HuggingFace",
        "mds": "mds:Mds",
        "jsonl": "json_lines:JsonLines",
        "parquet": "parquet_texts:ParquetTexts",
    },
)
