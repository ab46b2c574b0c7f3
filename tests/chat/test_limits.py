"""The bound on the memory and time of a chat template and of --where."""

import os
import resource
import time

import psutil
import pytest
from chat_support import TEMPLATE, build_chats, chat
from inputs import kept

from tokenmill.schemas import InputError
from tokenmill.tokenization import bounded

from support import jsonl

slow = pytest.mark.slow
DOUBLING = "{% set n = namespace(x='ab') %}{% for i in range(99) %}{% set n.x = n.x ~ n.x %}{% endfor %}"


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(bounded, "MOST_BYTES", 400_000_000)


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("{{ range(200)|map('string')|map('center', 27000000)|list|length }}", "GB of memory"),
        (
            "{% for i in range(200) %}{% set x = (messages[0].content ~ ' ') * 300000 %}"
            "{% set y = x | wordcount %}{% endfor %}",
            "CPU-seconds",
        ),
        pytest.param(DOUBLING, "GB of memory", marks=slow),
        pytest.param("{{ 'a'.ljust(10**12) }}", "GB of memory", marks=slow),
        pytest.param("{{ 9 ** (9 ** 9) }}", "CPU-seconds", marks=slow),
    ],
)
def test_a_template_is_stopped_at_either_limit(tmp_path, monkeypatch, little_memory, source, limit):
    monkeypatch.setattr(bounded, "MOST_SECONDS", 0.3 if limit == "CPU-seconds" else 10)
    with pytest.raises(InputError, match=f"the chat template needs more than the limit of .* {limit}"):
        build_chats(tmp_path, [chat("a", "b")], source + TEMPLATE)


def test_the_row_that_passes_a_limit_is_named_and_is_never_set_aside(tmp_path):
    template = "{% if messages[0].content == 'big' %}{{ messages[0].content * 10**12 }}{% endif %}" + TEMPLATE
    with pytest.raises(InputError, match=r"row 1: the chat template needs more than the limit of 1\.0 GB"):
        build_chats(tmp_path, [chat("a", "b"), chat("big", "b")], template, max_bad_rows=9)


@pytest.mark.parametrize(
    "where",
    [
        "length(" + "replace(" * 4 + "text" + ", 'a', text)" * 4 + ") > 0",
        pytest.param("nullif(" * 26 + "text" + ", 'b')" * 26 + " IS NULL", marks=slow),
    ],
    ids=["replace", "nullif"],
)
def test_an_expression_is_stopped_and_the_next_one_runs(tmp_path, little_memory, where):
    rows = [{"text": "a" * 200}] * 20
    with pytest.raises(InputError, match=r"row 0: --where .* needs more than the limit of"):
        kept(tmp_path / "a.jsonl", jsonl(rows), where=where)
    assert len(kept(tmp_path / "a.jsonl", where="text LIKE 'a%'")) == 20


def test_the_caller_is_not_limited_and_an_idle_helper_ends(monkeypatch):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    helper = bounded.call(os.getpid)
    assert helper != os.getpid()
    monkeypatch.setattr(bounded, "_IDLE_SECONDS", 0)
    assert bounded.call(os.getpid) == helper
    assert resource.getrlimit(resource.RLIMIT_DATA) == before
    deadline = time.monotonic() + 30
    while psutil.pid_exists(helper):
        assert time.monotonic() < deadline
        time.sleep(0.01)
