"""Whatever a parser is given, it answers or raises an error of tokenmill's. Some seeds must end each way."""

import datetime
import io
import itertools
import json
import random
from contextlib import suppress
from types import SimpleNamespace

import duckdb
import polars
import pytest
from chat_support import chat, chat_tokenizer
from fuzzing import SEEDS, damaged_bytes, damaged_value
from inputs import (
    WRITERS,
    arrow,
    delta_add,
    delta_commit,
    delta_remove,
    delta_start,
    fill,
    kept,
    parquet,
    read,
    records_of,
    table_of,
)
from tokenization_support import codec_of, counted
from tokenizer_folders import END, NEXT, folder_of, like_gpt2, pair, token

from tokenmill.reader import Loader
from tokenmill.schemas import InputError, TokenmillError
from tokenmill.storage.rate_limits import asked_seconds

from support import build_from, build_texts, make_texts, sources_in, write


def by_polars(records, **options):
    polars.DataFrame(records).write_parquet(sink := io.BytesIO(), row_group_size=7, **options)
    return sink.getvalue()


RECORDS = records_of(make_texts(9, words=6))
PAGE = b"WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Target-URI: a\r\nContent-Length: 11\r\n\r\nHello\nthere\r\n\r\n"
FILES = {name: writer(RECORDS) for name, writer in WRITERS.items()} | {
    "a.wet": PAGE * 3,
    "wrapped.json": json.dumps({"version": 1, "result": {"tags": ["a"], "hits": RECORDS}, "next": None}).encode(),
    "polars.parquet": by_polars(RECORDS * 3, compression="uncompressed"),
    "zstd.parquet": by_polars(RECORDS, compression="zstd"),
    "zstd.arrow": arrow(RECORDS, compression="zstd"),
}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CONVERSATIONS = [
    chat("Hi", "Hello", "More?", "No.", system="Be brief."),
    {
        "messages": [{"from": "human", "value": "Hi"}, {"from": "function_call", "value": json.dumps(CALL)}],
        "system": "a",
    },
    {
        "tools": [CALL],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Add"}]},
            {"role": "assistant", "content": None, "tool_calls": [CALL], "weight": 1},
            {"role": "tool", "content": "1"},
            {"role": "assistant", "function_call": CALL["function"], "reasoning_content": "Hm."},
        ],
    },
]


def fuzz(seeds, attempt):
    """Call `attempt` with a generator for each seed."""
    refused = 0
    for seed in seeds:
        try:
            attempt(random.Random(seed))
        except TokenmillError as error:
            refused += 1
            assert str(error), seed
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert 0 < refused < len(seeds)


@SEEDS
@pytest.mark.parametrize("name", FILES)
def test_input_files(tmp_path, name, seeds):
    fuzz(seeds, lambda rng: read(tmp_path / name, damaged_bytes(FILES[name], rng), max_bad_rows=1))


def test_a_cut_off_object_of_records_does_not_pass_for_one_bad_row(tmp_path):
    with pytest.raises(InputError, match="broken or cut off"):
        read(tmp_path / "a.json", FILES["wrapped.json"][:-60], max_bad_rows=1)


@SEEDS
def test_a_delta_log(tmp_path, seeds):
    """A commit that is read at all has removed and added the files that it names."""
    fill(tmp_path, {f"{name}.parquet": parquet([{"text": name}]) for name in "abc"})
    fill(tmp_path, delta_commit(0, *delta_start(), delta_add("a.parquet"), delta_add("b.parquet")))
    actions = [{"commitInfo": {"operation": "MERGE"}}, delta_remove("a.parquet"), delta_add("c.parquet")]

    def attempt(rng):
        damaged = damaged_value(actions, rng)
        write(tmp_path / f"_delta_log/{1:020}.json", "\n".join(map(json.dumps, damaged)).encode())
        texts = read(tmp_path)
        added, removed = (named_files(damaged, kind) for kind in ("add", "remove"))
        current = ({"a.parquet", "b.parquet"} - removed) | added
        # The protocol does not allow one commit to add and remove the same file, so that may end either way.
        assert current - (added & removed) <= {f"{text}.parquet" for text in texts} <= current

    fuzz(seeds, attempt)


def named_files(actions, kind):
    bodies = [action.get(kind) for action in actions if isinstance(action, dict)]
    return {str(body.get("path")) for body in bodies if isinstance(body, dict)}


@SEEDS
def test_where_expressions(tmp_path, seeds):
    """An expression that is accepted keeps the rows that DuckDB keeps from a table of the same rows."""
    rows = [
        {"text": "a", "m": {"n": 3.5}, "tags": ["x"], "day": datetime.date(2021, 3, 4)},
        {"text": "b", "m": None, "tags": [], "day": None},
        {"text": "c", "m": {"n": 1.0}, "tags": ["y"], "day": datetime.date(2020, 1, 1)},
        {"text": "d", "m": {"n": 1.0}, "tags": ["xy"], "day": datetime.date(2020, 1, 1)},
    ]
    sound = "m . n >= 3 AND length ( text ) > 0 OR 'x' IN tags OR NOT tags [ 1 ] LIKE 'x%' OR year ( day ) = 2021"
    odd = "text tags m day * , ; :: -> || / % ~ - NULL 1e999 '[' '\\' \"\" $1 ? CASE lambda INT FROM COLUMNS -- é \0"
    path, words = write(tmp_path / "a.parquet", parquet(rows)), sound.split()
    database = duckdb.connect()
    database.register("records", table_of(rows))
    compared = set()

    def attempt(rng):
        changed, at = list(words), rng.randrange(len(words))
        changed[at : at + rng.randint(0, 2)] = rng.choices([*words, *odd.split()], k=rng.randint(0, 2))
        texts = kept(path, where=" ".join(changed))
        # tokenmill also takes some expressions for which DuckDB wants a cast, such as year(NULL).
        with suppress(duckdb.Error):
            wanted = database.sql(f"SELECT text FROM records WHERE {' '.join(changed)}").fetchall()
            assert texts == [text for (text,) in wanted]
            compared.add(tuple(texts))

    fuzz(seeds, attempt)
    assert len(compared) > 1


@SEEDS
def test_conversations(tmp_path, seeds):
    tokenizer = chat_tokenizer(tmp_path)
    rows = [damaged_value(random.Random(seed).choice(CONVERSATIONS), random.Random(seed)) for seed in seeds]
    data = "\n".join(map(json.dumps, rows)).encode()
    source = {"chat_field": "messages", "allow_unused": ["weight", "reasoning_content"]}
    settings = {"tokenizer": tokenizer, "source": source, "max_bad_rows": len(rows)}
    dataset = build_texts(tmp_path, data, **settings)
    counts = dataset.manifest.counts
    assert 0 < counts.kept < counts.read == len(rows)
    assert all(document.text_mask.any() for document in dataset["train"])


@SEEDS
def test_a_tokenizers_side_files(tmp_path, seeds):
    seeds = seeds[: len(seeds) // 2]  # Each loads a tokenizer.
    added = {str(NEXT): token("<call>"), str(NEXT + 1): token("<pad>", special=True)}
    config = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": False, "added_tokens_decoder": added}
    side = {
        "tokenizer_config.json": config | {"bos_token": END, "eos_token": token(END), "extra_special_tokens": ["<a>"]},
        "special_tokens_map.json": {"pad_token": token("<pad>"), "additional_special_tokens": ["<b>"]},
        "added_tokens.json": {"<call>": NEXT},
        "config.json": {"model_type": "gpt2", "bos_token_id": NEXT - 1},
    }
    numbers = itertools.count()

    def attempt(rng):
        model = {"tokenizer.json": like_gpt2()} if rng.random() < 0.5 else pair()
        folder = folder_of(tmp_path / str(next(numbers)), side=model | damaged_value(side, rng))
        assert sum(counted(codec_of(folder), "the <call> é")[1]) == 13

    fuzz(seeds, attempt)


@SEEDS
def test_a_loaders_state_is_refused_or_goes_on_with_the_same_rows(tmp_path, seeds):
    sources = sources_in(tmp_path, web=make_texts(9), code=make_texts(7, 1))
    dataset = build_from(tmp_path, tmp_path / "out", sources=sources, shard_tokens=400)

    def loader(**settings):
        return Loader(dataset, sequence_length=16, batch_size=2, **settings)

    before, after = loader(), loader(weights={"web": 2, "code": 1})
    before.advance(3)
    after.load_state_dict(before.state_dict())
    after.advance(2)
    state, wanted = after.state_dict(), after.batch(0).inputs.tolist()

    def attempt(rng):
        (resumed := loader(weights={"web": 2, "code": 1})).load_state_dict(damaged_value(state, rng))
        assert resumed.batch(0).inputs.tolist() == wanted

    fuzz(seeds, attempt)


@SEEDS
def test_the_headers_of_a_rate_limit(seeds):
    sound = [("Retry-After", "Wed, 21 Oct 2026 07:28:00 GMT"), ("Retry-After", "120"), ("RateLimit", '"api";r=0;t=55')]
    for rng in map(random.Random, seeds):
        name, value = rng.choice(sound)
        error = OSError()
        headers = {name: damaged_bytes(value.encode() + b" " * 60, rng).decode("latin-1")}
        error.response = SimpleNamespace(status_code=429, headers=headers)
        assert asked_seconds(error) >= 1
