"""A benchmark's fields are told from their names, and its items become the texts to look for."""

import numpy as np
import pytest

from tokenmill.overlap.item_fields import Item, item_of, tell_fields
from tokenmill.overlap.items import texts_to_look_for
from tokenmill.overlap.matcher import Matcher
from tokenmill.overlap.texts import describe_texts
from tokenmill.overlap.words import words_of
from tokenmill.schemas.benchmark import Benchmark
from tokenmill.schemas.errors import InputError, UsageError

CHAT = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]


def read(record, **settings):
    return item_of(record, tell_fields(Benchmark(name="exam", paths=("-",), **settings), [record]))


@pytest.mark.parametrize(
    ("record", "questions", "answers"),
    [
        ({"question": "Q", "answer": "A"}, "Q", "A"),
        ({"question": "Q", "subject": "S", "choices": ["A", "B"], "answer": 1}, "Q", "AB"),
        ({"task_id": "T", "prompt": "Q", "entry_point": "E", "canonical_solution": "A", "test": "T"}, "Q", "A"),
        ({"question": "Q", "choices": {"text": ["A", "B"], "label": ["1", "2"]}, "answerKey": "1"}, "Q", "AB"),
        ({"ctx_a": "C", "ctx": "Q", "endings": ["A", "B"], "label": "0"}, "Q", "AB"),
        ({"goal": "Q", "sol1": "A", "sol2": "B", "label": 0}, "Q", "AB"),
        ({"Question": "Q", "A": "A", "B": "B", "Answer": "B"}, "Q", "AB"),
        ({"context": "C", "question": "Q", "answers": {"text": ["A"], "answer_start": [3]}}, "Q", "A"),
        ({"problem": "Q", "level": "L", "answer": 7}, "Q", "7"),
        ({"text": "Q", "code": "A", "test_list": ["T"]}, "Q", "A"),
        ({"instruction": "Q", "input": "R", "output": "A"}, "QR", "A"),
        ({"turns": ["Q", "R"], "category": "C"}, "QR", ""),
        ({"messages": CHAT}, "Q", "A"),
        ({"prompt": CHAT[:2], "completion": CHAT[2:]}, "Q", "A"),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, "Q", "A"),
    ],
)
def test_published_layouts(record, questions, answers):
    assert read(record) == Item(list(questions), list(answers))


def test_settings_name_other_fields_and_errors_name_a_setting_that_works():
    record = {"nr": "1", "frage": "Wie weit ist es?", "meta": {"antwort": "A"}}
    with pytest.raises(InputError, match="--question-field frage"):
        read(record)
    assert read(record, question_field="frage", answer_field=("meta.antwort",)) == Item([record["frage"]], ["A"])
    with pytest.raises(InputError, match=r'no field "fraeg".*frage'):
        read(record, question_field="fraeg")
    with pytest.raises(UsageError, match="Keep only one kind"):
        read(record, question_field="frage", template="{frage}")


def test_a_csv_without_a_header_is_not_advised_to_lose_its_first_item():
    with pytest.raises(InputError, match="Add a first line"):
        read({"Which river is the longest one?": "Which sea is the deepest?", "Nile": "Red"})


def found(items, *documents):
    """For each document, the items that it holds when it is put inside a page."""
    texts, words, owners = texts_to_look_for(items)
    matcher = Matcher(describe_texts(words, np.arange(len(texts)), {"hash": [bytes(16)] * len(texts)}))
    pairs = matcher.find(words_of([f"Posted: {each} Reply".encode() for each in documents]), np.arange(len(documents)))
    return [set(owners[pairs[pairs[:, 0] == row, 1]].tolist()) for row in range(len(documents))]


def test_a_question_alone_is_a_leak_and_its_answer_alone_is_none():
    item = Item(
        ["How many legs do three spiders and two beetles have?"], ["Three spiders have 24 and two beetles have 12."]
    )
    assert found([item], *item.questions, f"{item.questions[0]} No idea.", *item.answers) == [{0}, {0}, set()]


def test_a_short_question_counts_only_with_its_answers():
    question = "Which of the following is true?"
    items = [Item([question], ["Whales breathe air", "Ice sinks"]), Item([question], ["Mars is red", "Bats lay eggs"])]
    documents = [question, f"{question} Cats can fly", f"{question}\nA) Whales breathe air\nB) Ice sinks"]
    assert found(items, *documents, f"{question}\nAnswer: Bats lay eggs") == [set(), set(), {0}, {1}]


def test_a_common_question_counts_only_with_its_answers():
    stem = "Which one of the following statements is the most accurate"
    items = [Item([f"{stem} about topic{n}?"], [f"x{n} y{n} z{n}"]) for n in range(10)] + [Item([stem], ["It is so"])]
    assert found(items, stem, f"{stem} about cheese?", f"{stem} It is so") == [set(), set(), {10}]


def test_single_digits_identify_nothing():
    choices = ["1,3,4", "2,3,4", "1,2,3", "1,2,4"]
    assert found([Item(["Demand reduction."], choices)], " ".join(choices)) == [set()]


def test_an_instruction_that_every_item_has_is_no_leak():
    instruction = " ".join(f"rule{n}" for n in range(100))
    own = [" ".join(f"q{item}w{n}" for n in range(10)) for item in range(10)]
    items = [Item([f"{instruction} {each}"], []) for each in own]
    assert found(items, instruction, items[3].questions[0], own[4]) == [set(), {3}, {4}]
    assert found([Item([instruction, each], []) for each in own], instruction, own[4]) == [set(), {4}]


def test_an_item_that_nothing_identifies_keeps_one_text_without_words():
    texts, words, owners = texts_to_look_for([Item(["Why?"], ["Because"]), Item([], [])])
    assert (len(texts), len(words.hashes), owners.tolist()) == (1, 0, [0])


def test_the_docstring_of_a_coding_task_is_a_leak_without_the_code_before_it():
    code = "from typing import List, Tuple\n\ndef rolling_max(numbers: List[int]) -> List[int]:\n"
    docstring = "From a list of integers, make a list of the largest element found until each moment."
    item = Item([f'{code}    """{docstring}\n    """\n'], ["return list(accumulate(numbers, max))"])
    assert found([item], f"{docstring}\n{item.answers[0]}", code) == [{0}, set()]
