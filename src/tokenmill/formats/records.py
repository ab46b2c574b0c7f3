"""Turns a parsed record into a row: its text, its id and the further columns that stages ask for."""

import codecs
import difflib
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import msgspec

from tokenmill.formats.conversations import SYSTEM, TOOLS, NotAConversation, conversation_text
from tokenmill.schemas.batch import WHOLE_RECORD, BadRow
from tokenmill.schemas.errors import listed, suggestion
from tokenmill.schemas.ids import id_text
from tokenmill.schemas.markup import parse_template
from tokenmill.schemas.source import Source


class Row(msgspec.Struct, gc=False):
    """One row of a file. A format with fields gets it from `Selector.row`."""

    text: str | BadRow | None
    """None where the text is missing."""
    id: str | None = None
    columns: bytes = b""
    """The values of the further columns, as a MessagePack array. Empty if there are none."""


class Block(list[str | None]):
    """Many texts with their rows' ids, and with the further columns as a MessagePack array of arrays."""

    ids: list[str | None]
    columns: bytes

    def rows(self) -> Iterator[Row]:
        columns = msgspec.msgpack.decode(self.columns)
        for at, text in enumerate(self):
            yield Row(text, self.ids[at], _pack([column[at] for column in columns]) if columns else b"")


Rows = Iterator[Row | list[str | None]]
"""What a reader yields. A list is many texts at once, valid and within the size limit. Only a Block has more."""

TEXT_NAMES = "text|content|body|document|code"
"""How the names of fields that hold a document's text usually end."""

_pack = msgspec.msgpack.Encoder(enc_hook=str).encode
_ABSENT: Any = object()
_KINDS = {int: "a number", float: "a number", bool: "true or false", list: "a list", dict: "an object"}
_UNPACKABLE: dict[type, str] = {
    UnicodeEncodeError: "is not valid text. For another encoding, give --encoding",
    OverflowError: "is a whole number of more than 64 bits",
    RecursionError: "is nested too deeply",
}

_SURROGATE = re.compile("[\ud800-\udfff]")
# Invalid bytes are decoded as a lone surrogate, so that they spoil one row and not the file.
DECODING_ERRORS = "tokenmill.mark"
codecs.register_error(DECODING_ERRORS, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


def excerpt(text: str | bytes) -> str:
    """The start of a bad row, as valid text for the rejects file."""
    head = text[:1000]
    return (head if isinstance(head, bytes) else head.encode(errors="backslashreplace")).decode(errors="replace")


def invalid_text(text: str, source: Source, line: int | None) -> BadRow | None:
    """A BadRow if the text came from invalid bytes or holds a lone surrogate, and otherwise None."""
    if text.isascii() or not _SURROGATE.search(text):
        return None
    cause = f"it is not valid {source.encoding}, or holds a lone surrogate. For another encoding, give --encoding"
    return BadRow(line, cause, excerpt(text))


class Selector:
    """Picks the wanted fields out of records, and notes which of them no record has had.

    Args:
        source: The settings that name the text's fields and the id's.
        columns: The further fields to pick.
        decode_ids: Turns token ids into text, for a source that holds ids.
        optional: Those of the columns that a file need not have.
    """

    def __init__(
        self,
        source: Source,
        columns: tuple[str, ...],
        decode_ids: Callable[[list[int]], str | BadRow] | None,
        optional: tuple[str, ...] = (),
    ) -> None:
        self._source, self._columns, self._decode_ids = source, columns, decode_ids
        self._template = parse_template(source.template) if source.template else None
        self._is_chat = bool(source.conversation_fields)
        self.fields = [name for _, name in self._template or () if name] or source.conversation_fields
        self.fields = self.fields or [source.text_field]
        """The fields that make up the text."""
        self._unseen = dict.fromkeys(filter(None, [*self.fields, source.id_field, *columns]))
        self._unseen.pop(WHOLE_RECORD, None)
        self._optional = set(optional) - {*self.fields, source.id_field}
        self.wanted = list(dict.fromkeys([*self._unseen, *[TOOLS, SYSTEM] * self._is_chat]))
        """All the fields to read. A name with a dot is a top-level field of that name, or else a nested one."""
        self.wants_all = WHOLE_RECORD in columns
        """Whether to read every other field too."""
        if self.wants_all and source.text_field == "text" and not self._template:
            self.saw(self.fields)  # The stage that takes whole records may make the text itself.
        self.types: dict[str, Any] = {}
        """The Arrow type of each wanted field, from a reader whose file declares them."""
        self.flattened: set[str] = set()
        """The nested fields that the reader adds to the top level of each record."""
        self._found: list[str] | None = None
        self._is_made = bool(self._template or decode_ids or self._is_chat)
        has_more = self._is_made or source.id_field or columns
        self.is_plain = source.text_field.isidentifier() and not has_more
        """Whether a row is no more than the value of one top-level field."""
        self.takes_blocks = not (self.is_plain or self._is_made or self.wants_all)
        """Whether `block` can stand in for `row`."""

    def saw(self, names: Iterable[str]) -> None:
        """Count these fields as present, for a reader that knows them from a header or takes the texts itself."""
        for name in names:
            self._unseen.pop(name, None)

    @property
    def wants_fields(self) -> bool:
        """Whether to call `note_fields` for the error message."""
        return bool(self._unseen) and self._found is None

    def note_fields(self, record: Mapping[str, object] | Iterable[str]) -> None:
        """Remember the fields that the file has, from a record or a header, to list them if a wanted one is absent."""
        self._found = list(_paths(record) if isinstance(record, Mapping) else record)

    def lacking(self, *, optional: bool = False) -> dict[str, str]:
        """For each required field, or each optional one, that no record had: what to say after the file's name."""
        names = [name for name in self._unseen if (name in self._optional) == optional]
        found = self._found or []
        shown = listed(found) or "none"
        return {name: f'has no field "{name}" (found: {shown}).{self._cure(name, found)}' for name in names}

    def _cure(self, name: str, found: list[str]) -> str:
        if len(found) == 1 and (delimiter := re.search(r"[;,|\t]", found[0])):
            return f" Try --delimiter '{delimiter[0]}'."
        if name in self._optional:
            return suggestion(name, found)
        if name not in (*self.fields, self._source.id_field):
            return f"{suggestion(name, found)} A filter or the group field needs it."
        if name == self._source.id_field or self._template or self._is_chat:
            return suggestion(name, found)
        if chat := next((field for field in found if field in ("messages", "conversations", "conversation")), None):
            return f" Try --chat-field {chat}."
        endings = "ids|tokens" if self._decode_ids else TEXT_NAMES
        usual = [field for field in found if re.search(f"({endings})$", field.lower().strip())]
        guess = [*difflib.get_close_matches(name, found, 1, 0.8), *usual]
        return f" Try --text-field {shlex.quote(guess[0][:160]) if guess else 'with one of those'}."

    def row(self, record: Mapping[str, object], line: int | None) -> Row:
        """The row that a record stands for. `line` is where a bad row is reported, in formats that have lines."""
        text = record.get(self._source.text_field)
        if type(text) is not str or self._unseen or self._is_made:
            text = self._text(record, line)
        row = Row(text, id_text(self._value(record, self._source.id_field)) if self._source.id_field else None)
        if self._columns:
            try:
                row.columns = _pack([self._value(record, name) for name in self._columns])
            except (UnicodeEncodeError, OverflowError, RecursionError) as error:
                owner = "the record" if self.wants_all else listed(self._columns)
                row.text = BadRow(line, f"a value of {owner} {_UNPACKABLE[type(error)]}")
        return row

    def block(self, values: Mapping[str, list[Any]]) -> Block | None:
        """The rows that have these values of the wanted fields, or None if any of them needs `row`'s closer look."""
        block = Block(values[self._source.text_field])
        if not set(map(type, block)) <= {str, type(None)}:
            return None
        try:
            block.columns = _pack([values[name] for name in self._columns])
        except (UnicodeEncodeError, OverflowError, RecursionError):
            return None
        block.ids = list(map(id_text, values[self._source.id_field])) if self._source.id_field else [None] * len(block)
        return block

    def values_in(self, records: list[dict[str, Any]]) -> dict[str, list[Any]]:
        """Each wanted field's value in each of the records."""
        return {name: self._values(records, name) for name in self.wanted}

    def _values(self, records: list[dict[str, Any]], name: str) -> list[Any]:
        if name in self._unseen or ("." in name and any(name in record for record in records)):
            return [self._value(record, name) for record in records]
        values: list[Any] = records
        for key in name.split("."):
            values = [value.get(key) if type(value) is dict else None for value in values]
        return values

    def checked_row(self, record: Mapping[str, object], line: int | None) -> Row:
        """As `row`, for a parser that lets invalid bytes and lone surrogates through."""
        row = self.row(record, line)
        if self.wants_fields:
            self.note_fields(record)
        if isinstance(row.text, str):
            row.text = invalid_text(row.text, self._source, line) or row.text
        return row

    def _value(self, record: Mapping[str, object], name: str) -> Any:
        if name == WHOLE_RECORD:
            return {key: value for key, value in record.items() if key not in self.flattened}
        value = record.get(name, _ABSENT)
        if value is _ABSENT:
            value = record
            for key in name.split("."):
                value = value.get(key, _ABSENT) if isinstance(value, Mapping) else _ABSENT
        if value is _ABSENT:
            return None
        self._unseen.pop(name, None)
        return value

    def _text(self, record: Mapping[str, object], line: int | None) -> str | BadRow | None:
        values = {name: self._value(record, name) for name in self.fields}
        if None in values.values():
            return None
        if self._is_chat:
            try:
                optional = {name: record.get(name) for name in (TOOLS, SYSTEM)}
                return conversation_text(optional | values, self._source, is_columnar=bool(self.types))
            except NotAConversation as error:
                return BadRow(line, str(error), excerpt(str(values)))
        for name, value in values.items():
            if self._decode_ids and not self._template and not isinstance(value, list):
                cause = f'"{name}" is not a list of token ids. Check --text-field, or leave out --source-tokenizer'
                return BadRow(line, cause, excerpt(str(value)))
            if isinstance(value, bytes):
                values[name] = value.decode(self._source.encoding, DECODING_ERRORS)
                if bad := invalid_text(values[name], self._source, line):
                    return bad
            elif self._decode_ids and isinstance(value, list):
                values[name] = self._decode_ids(value)
                if isinstance(values[name], BadRow):
                    return BadRow(line, values[name].cause, excerpt(str(value[:200])))
            elif self._template and type(value) in (int, float) and value == value:
                values[name] = str(value)
            elif not isinstance(value, str):
                cure = _list_cure(value) if isinstance(value, list) else ""
                kind = "NaN" if value != value else _KINDS.get(type(value), f"a {type(value).__name__}")
                return BadRow(line, f'"{name}" is {kind}, not text{cure}', excerpt(str(value)))
        if self._template:
            return "".join(literal + (values[name] if name else "") for literal, name in self._template)
        return str(values[self._source.text_field])


def _list_cure(items: list[object]) -> str:
    kinds = set(map(type, items))
    if kinds == {int}:
        return ". For token ids, give --source-tokenizer"
    if any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in items):
        return ". For a conversation, give --chat-field"
    return ". Join its strings into one first" if str in kinds else ". Check --text-field"


def _paths(record: Mapping[str, object]) -> Iterable[str]:
    for name, value in record.items():
        yield from (f"{name}.{inner}" for inner in value) if isinstance(value, Mapping) and value else [name]
