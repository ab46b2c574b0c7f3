"""Flags made from the recipe's settings, and others that commands share."""

import argparse
import re
import typing
from collections.abc import Collection
from decimal import Decimal
from typing import Any

import msgspec

from tokenmill.schemas.settings import Settings

Commands = Any
"""What `add_subparsers` returns."""

_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}
_ESCAPED = ("template", "prompt_template", "separator", "delimiter", "unscored_span")
_LISTS = ("files", "data_files", "extensions")


class _StoreOnce(argparse.Action):
    """The action of every flag that takes one value. argparse's own would silently keep only the last one given."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        earlier = vars(namespace).setdefault("first_values", {}).setdefault(self.dest, values)
        if earlier != values:
            cure = 'Join the conditions, as in --where "(A) AND (B)".' if flag == "--where" else "Give it once."
            # The values are not repeated, since a URL may hold a secret.
            raise argparse.ArgumentError(self, f"given twice, with different values. {cure}")
        setattr(namespace, self.dest, values)


def add_command(commands: Commands, name: str, command: object, summary: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.register("action", None, _StoreOnce)
    parser.set_defaults(command=command)
    return parser


def count(text: str) -> int:
    """A whole number, also as 1e8, 100M or 100_000_000."""
    power = {"k": 3, "m": 6, "g": 9, "b": 9, "t": 12}.get(text[-1:].lower(), 0)
    try:
        value = Decimal(text[:-1] if power else text).scaleb(power)
        if abs(value) < 2**64 and value == int(value):
            return int(value)
    except ArithmeticError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 5000, 1e8 or 100M")


def byte_count(text: str) -> int:
    """As `count`, but B stands for bytes and not for billions: 256MB."""
    return count(text.removesuffix("B").removesuffix("b"))


def unescaped(text: str) -> str:
    r"""A shell passes \n and \x0e on as they are typed."""
    pattern = r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[ntr\\])"
    return re.sub(pattern, lambda match: _ESCAPES.get(match[1]) or chr(int(match[1][1:], 16)), text)


def add_settings(group: Any, settings: type[Settings], names: Collection[str], prefix: str = "") -> None:
    """A flag for each named setting. One that is not given stays out of the parsed arguments."""
    hints = typing.get_type_hints(settings, include_extras=True)
    for field in msgspec.structs.fields(settings):
        if field.name not in names:
            continue
        about = hints[field.name].__metadata__[-1]
        kind = _kind(msgspec.inspect.type_info(field.type))
        shown = not field.required and field.default not in (None, ()) and field.default is not False
        options: dict[str, Any] = {
            "dest": f"{settings.__name__}.{field.name}",
            "default": argparse.SUPPRESS,
            "help": (about.description + (f" Default: {field.default}." if shown else "")).replace("%", "%%"),
        }
        if isinstance(kind, msgspec.inspect.BoolType):
            options["action"] = "store_true"
        elif isinstance(kind, msgspec.inspect.LiteralType):
            options["choices"] = kind.values
        else:
            options["metavar"] = about.extra["metavar"]
            if isinstance(kind, msgspec.inspect.IntType):
                options["type"] = byte_count if field.name.endswith("bytes") else count
            elif isinstance(kind, msgspec.inspect.FloatType):
                options["type"] = float
            elif field.name in _ESCAPED:
                options["type"] = unescaped
            if isinstance(kind, msgspec.inspect.VarTupleType):
                options |= {"action": "extend", "nargs": "+"} if field.name in _LISTS else {"action": "append"}
            if isinstance(options["metavar"], tuple):
                options["nargs"] = len(options["metavar"])
        group.add_argument(f"--{prefix}{field.name}".replace("_", "-"), **options)


def _kind(info: msgspec.inspect.Type) -> msgspec.inspect.Type:
    if isinstance(info, msgspec.inspect.Metadata):
        return _kind(info.type)
    return _kind(info.types[0]) if isinstance(info, msgspec.inspect.UnionType) else info


def given(arguments: argparse.Namespace, settings: type[Settings]) -> dict[str, Any]:
    prefix = f"{settings.__name__}."
    return {name.removeprefix(prefix): value for name, value in vars(arguments).items() if name.startswith(prefix)}


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")


def add_dataset(parser: argparse.ArgumentParser, *, version: bool = True) -> None:
    parser.add_argument("root", metavar="DIR", help="The dataset's folder, as a path or an fsspec URL.")
    if version:
        parser.add_argument("--version", type=int, metavar="N", help="A version other than the current one.")
