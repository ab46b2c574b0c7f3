"""Tells a published benchmark's question and answers from the names of its fields, and picks them out of a record."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenmill.schemas.benchmark import Benchmark
from tokenmill.schemas.errors import InputError, listed, suggestion

# Names are compared in lower case, without separators. The first that a benchmark has is its question.
_QUESTION_NAMES = (
    *("question", "questionstem", "questiontext", "questioncontent", "problem", "problemstatement", "prompt"),
    *("messages", "conversations", "conversation", "turns", "instruction", "query", "goal", "ctx", "sentence"),
    *("input", "inputs", "text"),
)
_CHOICES_NAME = re.compile(r"choices|options|endings|mc1targets|(option|choice|ending|sol|answer)?[a-j1-9]")
_ANSWER_NAME = re.compile(
    r"(correct|best|final|gold)?answers?|(canonical)?solution|completion|response|output|targets?|code|reference"
)
_ID_NAME = re.compile(r"(task|question|problem|instance|unique|q)?id")
_MOST_WORDS_IN_A_NAME = 3
_ASKING_ROLES = ("user", "human")
_ANSWERING_ROLES = ("assistant", "gpt", "model")


class Item(NamedTuple):
    """What a benchmark asks in one row."""

    questions: list[str]
    """Usually one. A conversation has one for each of the user's turns."""
    answers: list[str]
    """The choices in order, or else the answers."""


class ItemFields(NamedTuple):
    questions: tuple[str, ...]
    answers: tuple[str, ...]
    id: str | None

    def described(self) -> str:
        answers = f"the answers from {listed(self.answers)}" if self.answers else "no answers"
        return f"the question from {listed(self.questions)} and {answers}"


def tell_fields(benchmark: Benchmark, records: Sequence[Mapping[str, Any]]) -> ItemFields:
    """The fields of a benchmark's items: those that its settings name, or else the usual ones among its records'.

    Raises:
        InputError: No field is known to hold the question, or a named one is absent.
    """
    names = list(dict.fromkeys(name for record in records for name in record))
    with_text = [name for name in names if any(_strings(record.get(name)) for record in records)]
    by_plain_name = {_plain(name): name for name in reversed(with_text)}
    for name in filter(None, (benchmark.question_field, *(benchmark.answer_field or ()))):
        if all(_value(record, name) is None for record in records):
            found = f"(found: {listed(names)}).{suggestion(name, names)}"
            raise InputError(f'benchmark "{benchmark.name}" has no field "{name}" {found}')

    usual = [by_plain_name[name] for name in _QUESTION_NAMES if name in by_plain_name]
    if benchmark.question_field:
        questions = [benchmark.question_field]
    elif usual:
        # An instruction is often the same for many items, whose `input` then tells them apart. A field named `text`
        # is what any source gives.
        others = ("input", "text") if _plain(usual[0]) == "instruction" else ("text",)
        questions = [usual[0], *(name for name in usual[1:] if _plain(name) in others)]
    else:
        raise InputError(_cannot_tell(benchmark, records, names, with_text))

    rest = [name for name in names if name not in questions]
    choices = [name for name in rest if _CHOICES_NAME.fullmatch(_plain(name))]
    answers = benchmark.answer_field or choices or [name for name in rest if _ANSWER_NAME.fullmatch(_plain(name))]
    ids = [name for name in names if _ID_NAME.fullmatch(_plain(name))]
    return ItemFields(tuple(questions), tuple(answers), ids[0] if ids else None)


def _cannot_tell(
    benchmark: Benchmark, records: Sequence[Mapping[str, Any]], names: list[str], with_text: list[str]
) -> str:
    if not with_text:
        return f'"{benchmark.name}" has no text to keep out of train. Check its files and fields.'
    if len(names[0].split()) > _MOST_WORDS_IN_A_NAME:
        return (
            f'benchmark "{benchmark.name}" seems to start with an item, where the names of its columns belong. '
            "Add a first line that names them, such as question,A,B,C,D,answer."
        )
    longest = max(with_text, key=lambda name: sum(len("".join(_strings(record.get(name)))) for record in records))
    value = records[0].get(longest)
    if len(records) == 1 and isinstance(value, list) and isinstance(value[0], dict) and not _is_conversation(value):
        return (
            f'benchmark "{benchmark.name}" is one object, which seems to list its items in "{longest}". '
            f"Put --items-field {shlex.quote(longest)} after its path, or give records_field in a recipe."
        )
    return (
        f'benchmark "{benchmark.name}" has no field that is known to hold a question (found: {listed(names)}). '
        f"Put --question-field {shlex.quote(longest)} after its path, or give question_field in a recipe."
    )


def item_of(record: Mapping[str, Any], fields: ItemFields) -> Item:
    questions, answers = [], []
    for name in fields.questions:
        value = _value(record, name)
        if _is_conversation(value):
            asked, answered = item_of_messages(value)
            questions += asked
            answers += answered
        else:
            questions += _strings(value)
    for name in fields.answers:
        value = _value(record, name)
        answers += [str(value)] if type(value) in (int, float) else _strings(value)
    return Item(questions, answers)


def item_of_messages(messages: Sequence[Mapping[str, Any]]) -> Item:
    """The item of a conversation in OpenAI's or ShareGPT's form. A system prompt is no part of it."""
    item = Item([], [])
    for message in messages:
        role = message.get("role") or message.get("from")
        said = "\n".join(_strings(message.get("content") or message.get("value")))
        if said and role in _ASKING_ROLES:
            item.questions.append(said)
        elif said and role in _ANSWERING_ROLES:
            item.answers.append(said)
    return item


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _value(record: Mapping[str, Any], name: str) -> Any:
    """A name with a dot is a top-level field of that name, or else a nested one."""
    if name in record:
        return record[name]
    value: Any = record
    for key in name.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _is_conversation(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(each, Mapping) and ("role" in each or "from" in each) for each in value)


def _strings(value: Any) -> list[str]:
    """The texts in a value. Of an object that has a usual key for its text, the labels and offsets are left out."""
    if isinstance(value, str):
        return [value] if value.strip() else []
    if isinstance(value, bytes):
        return _strings(value.decode(errors="replace"))
    if isinstance(value, dict):
        keys = [key for key in ("stem", "text", "choices", "value", "content") if key in value]
        return _strings(value[keys[0]] if keys else list(value.values()))
    if isinstance(value, list):
        return [text for each in value for text in _strings(str(each) if type(each) in (int, float) else each)]
    return []
