"""Every reading setting is applied to a source's files, or refused."""

import re

import pytest
from inputs import WRITERS, batches_of, llmc, parquet, read, rows_in

from tokenmill.formats.input_format import FORMATS
from tokenmill.formats.listing import list_inputs
from tokenmill.pipelines import refresh
from tokenmill.reader import Dataset
from tokenmill.schemas import InputError, Source, UsageError

from support import assert_sound, build_from, build_texts, recipe_for, texts_of, write

RECORDS = [{"text": "one", "body": "two"}]
FILES = {
    "jsonl": WRITERS["a.jsonl"](RECORDS),
    "json": b'{"data": %s}' % WRITERS["array.json"](RECORDS),
    "csv": WRITERS["a.csv"](RECORDS),
    "tsv": WRITERS["a.tsv"](RECORDS),
    "parquet": WRITERS["a.parquet"](RECORDS),
    "arrow": WRITERS["file.arrow"](RECORDS),
    "wet": b"WARC/1.0\r\nWARC-Type: conversion\r\nbody: two\r\nContent-Length: 3\r\n\r\none\r\n\r\n",
    "text": b"one",
    "lines": b"one\n",
    "llmc": llmc([256, *b"one"]),
}
WITH_FIELDS = {"jsonl", "json", "csv", "tsv", "parquet", "arrow", "wet"}
# Each setting, and the formats that it applies to.
SETTINGS = {
    "delimiter": (",", {"csv", "tsv"}),
    "quoting": ("none", {"csv", "tsv"}),
    "encoding": ("cp1252", {"jsonl", "json", "csv", "tsv", "wet", "text", "lines"}),
    "separator": ("\n", {"text"}),
    "records_field": ("data", {"json"}),
    "text_field": ("body", WITH_FIELDS),
    "template": ("{body}", WITH_FIELDS),
    "chat_field": ("body", WITH_FIELDS),
    "id_field": ("body", WITH_FIELDS),
    "source_tokenizer": ("bytes", {"jsonl", "json", "parquet", "arrow", "llmc"}),
    "extensions": ((".data",), set()),
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return build_texts(tmp_path_factory.mktemp("dataset"), ["one"]).root


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_is_refused_for_each_format_that_cannot_use_it(tmp_path, dataset, setting):
    value, wanted = SETTINGS[setting]
    accepted = set()
    for name in FORMATS:
        path = dataset if name == "tokenmill" else write(tmp_path / "a.data", FILES[name])
        source = {"format": name, "source_tokenizer": "bytes" if name == "llmc" else None, setting: value}
        try:
            list_inputs(recipe_for(path, "/nowhere", source=source))
            accepted.add(name)
        except (InputError, UsageError) as error:
            assert re.search(f"--{setting.replace('_', '-')}|has no fields|conversations", str(error))
    assert accepted == wanted


def test_the_refusal_names_the_source_and_the_setting(tmp_path):
    with pytest.raises(InputError, match='"corpus" is read as jsonl, and --delimiter applies to CSV and TSV only'):
        read(tmp_path / "a.jsonl", ["a"], delimiter=";")


def test_a_records_field_needs_a_file_that_is_an_object(tmp_path):
    with pytest.raises(InputError, match="--records-field applies to files that hold an object"):
        read(tmp_path / "a.json", WRITERS["array.json"](RECORDS), records_field="data")
    write(tmp_path / "b.json", FILES["json"])
    assert read(tmp_path, records_field="data") == ["one", "one"]


def test_an_encoding_applies_to_a_binary_column(tmp_path):
    assert read(tmp_path / "a.parquet", parquet([{"text": b"caf\xe9"}]), encoding="cp1252") == ["café"]


def test_a_setting_that_some_files_use_is_applied_to_those(tmp_path):
    write(tmp_path / "tables/a.csv", b"id^text\n1^a\n")
    write(tmp_path / "records/b.jsonl", ["b"])
    assert read(tmp_path, delimiter="^") == ["b", "a"]
    sources = tuple(Source(name=name, paths=(str(tmp_path / name),), delimiter="^") for name in ("tables", "records"))
    assert rows_in(batches_of(recipe_for("-", "/nowhere", sources=sources))) == ["a", "b"]


def test_a_dataset_that_has_an_unused_setting_still_refreshes_and_verifies(tmp_path):
    write(tmp_path / "in/a.csv", b"id^text\n1^a\n")
    write(tmp_path / "in/b.jsonl", ["b"])
    build_from(tmp_path / "in", tmp_path / "out", source={"delimiter": "^"})
    (tmp_path / "in/a.csv").unlink()
    refresh(tmp_path / "out", max_removed=100)
    assert texts_of(Dataset.open(tmp_path / "out")) == ["b"]
    assert_sound(tmp_path / "out", sources=True)
