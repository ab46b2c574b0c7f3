"""However a file is cut into pieces, and its reads into chunks, its rows are those of the whole."""

import dataclasses
import json
import re
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from inputs import WRITERS, batches_of, parquet, read, records_of, rows_in

from tokenmill.formats.batching import UnitReader
from tokenmill.formats.input_format import FORMATS
from tokenmill.formats.planning import plan_units
from tokenmill.pipelines.jobs.build import list_sources
from tokenmill.schemas import InputError
from tokenmill.schemas.batch import BadRow
from tokenmill.schemas.plan import BLOCK_BYTES, Piece, Unit
from tokenmill.storage.input_stream import add_digests

from support import jsonl, make_texts, recipe_for, write

LINES = [b'{"text": "a"}', '{"text": "é🐕\u2028 long long long"}'.encode(), b"{}", b"", b" ", b"{", b'{"text": "\xff"}']
FILES = st.builds(
    lambda mark, lines, cut: (mark + b"".join(line + end for line, end in lines)).removesuffix(cut),
    st.sampled_from([b"", b"\xef\xbb\xbf"]),
    st.lists(st.tuples(st.sampled_from(LINES), st.sampled_from([b"\n", b"\r\n"])), min_size=1, max_size=12),
    st.sampled_from([b"", b"\n"]),
)


def read_in_pieces(path, cuts, kind, max_bad_rows=1000):
    """The rows, with bad ones by their line in the file."""
    recipe = recipe_for(path, "/nowhere", source={"format": kind})
    (file,), reader = list_sources(recipe).files, UnitReader(recipe.sources[0], 10**6, max_bad_rows)
    rows, lines = [], 0
    for start, stop in pairwise([0, *sorted({cut for cut in cuts if 0 < cut < file.size}), file.size]):
        batches = list(reader.batches(Unit(number=0, name="", pieces=[Piece(0, file, start, stop)])))
        rows += [row.line + lines if isinstance(row, BadRow) else row for row in rows_in(batches)]
        lines += batches[-1].origin.tallies[0].lines
    return rows


@settings(max_examples=200)
@given(FILES, st.sets(st.integers(1, 200), max_size=30), st.sampled_from(["jsonl", "lines"]), st.integers(1, 60))
def test_any_cut_of_lines_gives_the_whole_files_rows(tmp_path_factory, data, cuts, kind, chunk):
    path = write(tmp_path_factory.mktemp("cut") / "a", data + b'\n{"text": "z"}' * (kind == "jsonl"))
    whole = read_in_pieces(path, [], kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokenmill.formats.readers.lines._GROUP", chunk)
        patch.setattr("tokenmill.formats.readers.lines._CHUNK", chunk)
        assert read_in_pieces(path, cuts, kind) == whole
    if kind == "lines":
        assert len(whole) == len(data.removeprefix(b"\xef\xbb\xbf").splitlines())


def test_a_bad_row_in_a_later_piece_gives_its_line_in_the_file(tmp_path):
    path = write(tmp_path / "a", b"\xef\xbb\xbf" + jsonl(["a", "b", "c"]) + b"oops\n")
    for cut in range(1, path.stat().st_size):
        with pytest.raises(InputError, match="a, line 4: "):
            read_in_pieces(path, [cut], "jsonl", max_bad_rows=0)


@given(st.sets(st.integers(1, 9000), max_size=8), st.integers(1, 40), st.booleans())
def test_any_cut_of_parquet_gives_the_whole_files_rows(tmp_path_factory, cuts, group, dictionary):
    texts = make_texts(40)
    data = parquet(records_of(texts), row_group_size=group, use_dictionary=dictionary)
    assert read_in_pieces(write(tmp_path_factory.mktemp("cut") / "a", data), cuts, "parquet") == texts


@settings(max_examples=150)
@given(st.text("ab\r\n", max_size=40), st.sampled_from(["a", "ab", "aa", "\n", "\n\n", "a\nb"]), st.integers(1, 9))
def test_a_separator_is_found_across_any_chunks(tmp_path_factory, text, separator, chunk):
    text = "\n" + text
    expected = re.split(separator.replace("\n", r"\r?\n"), text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokenmill.formats.readers.plain_text._CHUNK", chunk)
        found = read(tmp_path_factory.mktemp("cut") / "a.txt", text.encode(), separator=separator)
    assert found == (expected if expected[-1] else expected[:-1])


@pytest.mark.parametrize("chunk", range(1, 24))
def test_json_is_parsed_across_any_chunks(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr("tokenmill.formats.readers.json_stream._CHUNK", chunk)
    texts = ['a"🐕\\', "\r\n", "b" * 50]
    records = [{"n": -1.5e-300, "text": text, "x": [True, None, float("-inf")]} for text in texts]
    *good, bad = read(tmp_path / "a.json", json.dumps([*records, 123456789]).encode(), max_bad_rows=1)
    assert (good, bad.excerpt) == (texts, "123456789")
    assert read(tmp_path / "a.json", WRITERS["indented.json"](records)) == texts
    assert read(tmp_path / "a.json", json.dumps({"count": 1e-9, "data": records, "n": 123456}).encode()) == texts


def test_planned_pieces_cover_a_large_file_and_their_digests_sum_to_its_own(tmp_path):
    texts = [f"{n} " + "x" * 3000 for n in range(2500)]
    for name, data in {"a.jsonl": jsonl(texts), "a.parquet": parquet(records_of(texts), compression=None)}.items():
        path = write(tmp_path / name, data)
        batches = batches_of(recipe_for(path, "/nowhere"))
        (whole,) = batches_of(recipe_for(path, "/nowhere", source={"limit_docs": 10**6}))
        assert len(batches) > 2
        assert rows_in(batches) == texts
        assert add_digests(*(batch.origin.tallies[0].digest for batch in batches)) == whole.origin.tallies[0].digest


@pytest.mark.parametrize(("place", "pieces"), [("/disk", 8), ("gs://bucket", 8), ("hf://datasets/a/b", 1)])
def test_large_row_groups_are_pieces_of_their_own_except_on_the_hub(tmp_path, monkeypatch, place, pieces):
    recipe = recipe_for(write(tmp_path / "a.parquet", parquet(records_of(["a"]))), "/nowhere")
    file = msgspec.structs.replace(list_sources(recipe).files[0], url=f"{place}/a.parquet", size=1 << 30)
    formats = {"parquet": dataclasses.replace(FORMATS["parquet"], block_size=lambda *_: 1 << 27)}
    monkeypatch.setattr("tokenmill.formats.planning.FORMATS", formats)
    assert len(plan_units(list(enumerate([file] * 40)), recipe.sources, {"corpus": ""})) == 40 * pieces


def test_parquet_is_not_cut_into_more_pieces_than_it_has_row_groups(tmp_path):
    records = records_of([f"{n} " + "x" * (BLOCK_BYTES // 4) for n in range(24)])
    for groups in (1, 2):
        path = write(tmp_path / "a.parquet", parquet(records, compression=None, row_group_size=24 // groups))
        recipe = recipe_for(path, "/nowhere")
        assert len(plan_units(list(enumerate(list_sources(recipe).files)), recipe.sources, {"corpus": ""})) == groups
