"""Turns a parsed record into a row: its text, its id and the further columns that stages ask for."""

import codecs
import difflib
import math
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import msgspec

from tokenmill.formats.conversations import NotAConversation, conversation_text, fields_beside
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
"""What a reader yields. A list is many valid texts within the size limit, and a Block adds ids and columns."""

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
    if isinstance(head, str):
        head = head.encode(errors="backslashreplace")
    return head.decode(errors="replace")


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
        shared: The fields that every record has, unless it has its own of the same name.
    """

    def __init__(
        self,
        source: Source,
        columns: tuple[str, ...],
        decode_ids: Callable[[list[int]], str | BadRow] | None,
        optional: tuple[str, ...] = (),
        shared: Mapping[str, object] | None = None,
    ) -> None:
        self._source = source
        self._columns = columns
        self._decode_ids = decode_ids
        self._shared = dict(shared or {})
        self._template = parse_template(source.template) if source.template else None
        self._is_chat = bool(source.conversation_fields)
        self._beside = fields_beside(source)
        """The fields that belong to a conversation if its record has them."""
        self._is_made = bool(self._template or decode_ids or self._is_chat)
        """Whether the text is made from the fields, and not just taken from one."""

        template_fields = [name for _, name in self._template or () if name]
        self.fields = template_fields or source.conversation_fields or [source.text_field]
        """The fields that make up the text."""
        named = [name for name in (*self.fields, source.id_field, *columns) if name and name != WHOLE_RECORD]
        self.wanted = list(dict.fromkeys([*named, *self._beside]))
        """All the fields to read. A name with a dot is a top-level field of that name, or else a nested one."""
        self.wants_all = WHOLE_RECORD in columns
        """Whether to read every other field too."""
        self._optional = set(optional) - {*self.fields, source.id_field}
        self._unseen = dict.fromkeys(name for name in named if name not in self._shared)
        """The wanted fields that no record has had so far, in order."""
        if self.wants_all and (self._is_chat or (source.text_field == "text" and not self._template)):
            self.saw(self.fields)  # The stage that takes whole records may make the text itself.
        self._found: list[str] | None = None
        """The fields that the file has, for the message about one that it lacks."""

        self.types: dict[str, Any] = {}
        """The Arrow type of each wanted field, from a reader whose file declares them."""
        self.flattened: set[str] = set()
        """The nested fields that the reader adds to the top level of each record."""
        self.holds_json = False
        """Whether a wanted field has Arrow's JSON type. The reader then gives the values as JSON Lines would."""

        has_more = self._is_made or source.id_field or columns or source.text_field in self._shared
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
        found = list(dict.fromkeys([*(self._found or ()), *self._shared]))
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
        is_top_level_with_dot = "." in name and any(name in record for record in records)
        if name in self._unseen or name in self._shared or is_top_level_with_dot:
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
            return self._shared | {key: value for key, value in record.items() if key not in self.flattened}
        value = record.get(name, _ABSENT)
        if value is _ABSENT:
            value = record
            for key in name.split("."):
                value = value.get(key, _ABSENT) if isinstance(value, Mapping) else _ABSENT
        if value is _ABSENT:
            return self._shared.get(name)
        self._unseen.pop(name, None)
        return value

    def _text(self, record: Mapping[str, object], line: int | None) -> str | BadRow | None:
        values = {name: self._value(record, name) for name in self.fields}
        if self._is_chat:
            beside = {name: record.get(name) for name in self._beside}
            is_columnar = bool(self.types) and not self.holds_json
            try:
                return conversation_text(beside | values, self._source, is_columnar=is_columnar)
            except NotAConversation as error:
                return BadRow(line, str(error), excerpt(str(values)))
        if None in values.values():
            return None
        texts = {}
        for name, value in values.items():
            text = self._as_text(name, value, line)
            if isinstance(text, BadRow):
                return text
            texts[name] = text
        if self._template:
            return "".join(literal + (texts[name] if name else "") for literal, name in self._template)
        return texts[self._source.text_field]

    def _as_text(self, name: str, value: Any, line: int | None) -> str | BadRow:
        """The text that a field's value stands for."""
        if self._decode_ids and isinstance(value, list):
            text = self._decode_ids(value)
            return BadRow(line, text.cause, excerpt(str(value[:200]))) if isinstance(text, BadRow) else text
        if self._decode_ids and not self._template:
            cause = f'"{name}" is not a list of token ids. Check --text-field, or leave out --source-tokenizer'
            return BadRow(line, cause, excerpt(str(value)))
        if isinstance(value, str):
            return value
        if isinstance(value, bytes):
            text = value.decode(self._source.encoding, DECODING_ERRORS)
            return invalid_text(text, self._source, line) or text
        is_nan = isinstance(value, float) and math.isnan(value)
        if self._template and type(value) in (int, float) and not is_nan:
            return str(value)
        kind = "NaN" if is_nan else _KINDS.get(type(value), f"a {type(value).__name__}")
        cure = _list_cure(value) if isinstance(value, list) else ""
        return BadRow(line, f'"{name}" is {kind}, not text{cure}', excerpt(str(value)))


def _list_cure(items: list[object]) -> str:
    kinds = set(map(type, items))
    if kinds == {int}:
        return ". For token ids, give --source-tokenizer"
    if any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in items):
        return ". For a conversation, give --chat-field"
    return ". Join its strings into one first" if str in kinds else ". Check --text-field"


def _paths(record: Mapping[str, object]) -> Iterable[str]:
    """The fields to name in an error. An object is shown as its own fields."""
    for name, value in record.items():
        if isinstance(value, Mapping) and value:
            yield from (f"{name}.{inner}" for inner in value)
        else:
            yield name
