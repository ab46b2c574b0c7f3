"""Records that are wrapped in a JSON object, as in {"version": 1, "data": [{"text": …}, …]}."""

import re
from collections.abc import Iterator

from tokenmill.formats.peers import is_field_of_peers
from tokenmill.formats.readers.json_stream import JsonStream
from tokenmill.formats.reading import Reading
from tokenmill.formats.records import TEXT_NAMES
from tokenmill.schemas.errors import InputError, listed, suggestion

# An object with more fields than this is itself the data.
_MOST_FIELDS = 10_000
_TEXT_NAME = re.compile(f"({TEXT_NAMES})$", re.IGNORECASE)
# A string under such a name is taken for a status or a language's code unless it is longer than this.
_SHORTEST_TEXT = 20
# A string under any other name is taken for a remark about the file unless it is longer than this.
_LONGEST_REMARK = 2000


def _fields(stream: JsonStream, prefix: str = "") -> Iterator[str]:
    """The dotted name of each field in the next object, at any depth outside lists.

    The caller takes each one's value, unless that is an object.
    """
    for key in stream.names():
        is_object = stream.peek() == "{"
        yield prefix + key
        if is_object:
            yield from _fields(stream, f"{prefix}{key}.")


def _pass_value(stream: JsonStream, name: str, lists: dict[str, list[str]]) -> None:
    """Take a value that is no object. If it is a list with objects or lists in it, note the first one's keys."""
    if stream.peek() != "[":
        stream.value()
        return
    for item, _ in stream.items():
        if name not in lists and isinstance(item, dict | list):
            lists[name] = list(item) if isinstance(item, dict) else []


def _hold_texts(lists: dict[str, list[str]], wanted: list[str]) -> bool:
    """Whether the first record of any of these lists has the text's field."""
    return any(wanted[0].partition(".")[0] in keys for keys in lists.values())


def _may_be_text(name: str, size: int, wanted: list[str]) -> bool:
    """Whether a string beside the records may be a document, which reading only the records would lose."""
    key = name.rpartition(".")[2]
    return key in wanted or size > (_SHORTEST_TEXT if _TEXT_NAME.search(key) else _LONGEST_REMARK)


def find_records_field(reading: Reading, stream: JsonStream) -> str | None:
    """The list that holds a file's records, if the file is one object that is not itself a record.

    Raises:
        InputError: Only the user can tell which part of the object is the corpus.
    """
    wanted = reading.selector.fields
    names: list[str] = []  # The fields that are no objects.
    texts: list[str] = []  # The strings among them that may be a document.
    lists: dict[str, list[str]] = {}  # The lists among them that may hold records, each with its first record's keys.
    try:
        for count, name in enumerate(_fields(stream)):
            if name in wanted or count > _MOST_FIELDS:
                return None
            if (opening := stream.peek()) == "{":
                continue
            before = stream.passed
            _pass_value(stream, name, lists)
            if opening == '"' and _may_be_text(name, stream.passed - before, wanted):
                texts.append(name)
            names.append(name)
    except (InputError, RecursionError) as error:
        # The object may be a bad first row of JSON Lines, unless it is too long for a row or has begun to list records.
        if isinstance(error, InputError) and (stream.passed > reading.limit or _hold_texts(lists, wanted)):
            raise
        return None
    if stream.peek() or not lists:
        return None
    field = next(iter(lists))
    # If the source's other records have such a list too, then this is one more record, whose text is null.
    if is_field_of_peers(reading, field):
        return None
    # A stage that takes whole records may be making the text out of the list, as from a chat's turns.
    if reading.selector.wants_all and not _hold_texts(lists, wanted):
        return None
    if texts or len(lists) > 1:
        own = f", or --text-field {texts[0][:160]} if the object is one document" if texts else ""
        raise InputError(
            f'{reading.url} is one JSON object, which has no field "{wanted[0]}" and may hold records in '
            f"{listed(lists)}. Give --records-field with the list to read{own}."
        )
    reading.selector.note_fields([*lists[field], *(name for name in names if name != field)])
    return field


def wrapped_records(reading: Reading, field: str) -> Iterator[tuple[object, int]]:
    """The items of this field in each of a file's objects, with their lines."""
    stream = JsonStream(reading)
    while stream.peek():
        line = reading.lines + 1
        others: dict[str, list[str]] = {}
        is_found = False
        try:
            for name in _fields(stream):
                if name == field and stream.peek() == "[":
                    is_found = True
                    yield from stream.items()
                elif stream.peek() != "{":
                    _pass_value(stream, name, others if len(others) < _MOST_FIELDS else {})
        except RecursionError:
            raise stream.broken("it is nested too deeply") from None
        if not is_found:
            raise InputError(
                f'{reading.place(line)}: the object has no list "{field}" (found: {listed(others) or "none"}).'
                f"{suggestion(field, others)} Check --records-field."
            )
