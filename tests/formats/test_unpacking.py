"""Small files that unpack to much: what is never unpacked, what is refused from its headers, and how batches fill."""

import struct

import numpy as np
import pyarrow as pa
import pytest
from inputs import arrow, batches_of, parquet, read, rows_in

from tokenmill.formats.batching import BATCH_CHARACTERS
from tokenmill.schemas import InputError

from support import recipe_for, write

MB = 1_000_000
OPENERS = [pa.ipc.new_file, pa.ipc.new_stream]
REFUSAL = r"unpacks to [\d,]+ bytes at once.*limit of 258,097,152.*--max-document-bytes"


def zeros(rows, size):
    offsets = pa.py_buffer(np.arange(rows + 1, dtype=np.int32) * size)
    return pa.StringArray.from_buffers(rows, offsets, pa.py_buffer(np.zeros(rows * size, np.uint8)))


def repeated(indices, values):
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int32()), values)


def claiming(data, size, claimed):
    """An Arrow file in which the buffer of this size says that it has another, so that unpacking it would fail."""
    old, new = (struct.pack("<q", each) + b"\x28\xb5\x2f\xfd" for each in (size, claimed))
    assert data.count(old) == 1
    return data.replace(old, new)


@pytest.mark.parametrize("opener", OPENERS)
def test_unused_arrow_columns_are_never_unpacked_and_a_huge_wanted_one_is_refused(tmp_path, opener):
    others = {
        "null": pa.nulls(2),
        "views": pa.array(["a" * 20, None], pa.string_view()),
        "nested": pa.array([{"a": [1], "b": "c"}, None]),
        "map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        "coded": repeated([0, 0], ["a"]),
        "runs": pa.RunEndEncodedArray.from_arrays([2], ["a"]),
        "sparse": pa.UnionArray.from_sparse(pa.array([0, 0], pa.int8()), [pa.array([1, 2])]),
        "dense": pa.UnionArray.from_dense(
            pa.array([0, 0], pa.int8()), pa.array([0, 1], pa.int32()), [pa.array([1, 2])]
        ),
        "uuid": pa.array([bytes(16)] * 2, pa.uuid()),
    }
    table = pa.table({**others, "huge": zeros(2, 4000), "text": ["a", "b"]})
    write(tmp_path / "a.arrow", claiming(arrow(table, opener, compression="zstd"), 8000, 5000 * MB))
    assert read(tmp_path / "a.arrow") == ["a", "b"]
    with pytest.raises(InputError, match=f"a record batch {REFUSAL}"):
        read(tmp_path / "a.arrow", text_field="huge")
    with pytest.raises(InputError, match='has no field "body"'):
        read(tmp_path / "a.arrow", text_field="body")


@pytest.mark.parametrize("opener", OPENERS)
def test_a_huge_arrow_dictionary_is_refused(tmp_path, opener):
    data = arrow(pa.table({"huge": repeated([0], zeros(1, 8000)), "text": ["a"]}), opener, compression="zstd")
    with pytest.raises(InputError, match=REFUSAL):
        read(tmp_path / "a.arrow", claiming(data, 8000, 5000 * MB))


@pytest.mark.parametrize(
    "options", [{}, {"use_dictionary": False}, {"use_dictionary": False, "data_page_version": "2.0"}]
)
def test_a_huge_parquet_page_is_refused_wherever_it_lies(tmp_path, options):
    late = "use_dictionary" in options
    column = pa.chunked_array([pa.array(["a" * 1100] * 1024 * late, pa.string()), zeros(1, 260 * MB), zeros(99, 0)])
    data = parquet(
        pa.table({"text": column}), row_group_size=None, compression="zstd", write_statistics=False, **options
    )
    with pytest.raises(InputError, match=f"a page {REFUSAL}"):
        read(tmp_path / "a.parquet", data)


@pytest.mark.parametrize("typed", [True, False])
def test_a_repeated_text_after_many_short_rows_is_read_in_ordinary_batches(tmp_path, typed):
    table = pa.table({"text": repeated([0] * 5461 + [1] * 4096, ["a", "b" * MB])})
    path = write(tmp_path / "a.parquet", parquet(table, row_group_size=None, store_schema=typed, compression="zstd"))
    batches = batches_of(recipe_for(path, "/nowhere", source={"limit_docs": 5491}))
    assert [len(batch.texts) for batch in batches] == [5481, 10]
    assert rows_in(batches) == ["a"] * 5461 + ["b" * MB] * 30


@pytest.mark.parametrize("others", [0, 1000])
def test_a_tiny_file_that_repeats_a_text_for_gigabytes_is_refused(tmp_path, others):
    table = pa.table({"text": repeated([0] * 5461 + [1] * 2000, ["a", "b" * MB, *map(str, range(others))])})
    write(tmp_path / "a.arrow", arrow(table, rows=None, compression="zstd"))
    for typed in (True, False):
        write(
            tmp_path / f"{typed}.parquet", parquet(table, row_group_size=None, store_schema=typed, compression="zstd")
        )
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"repeats its values.*limit of 1,024,000,000 bytes.*--as-is"):
            read(path)


def test_a_row_of_too_many_token_ids_is_refused(tmp_path):
    table = pa.table({"text": pa.ListArray.from_arrays([0, 2 * MB], np.ones(2 * MB, np.int8))})
    for name, writer in (("a.parquet", parquet), ("a.arrow", arrow)):
        with pytest.raises(InputError, match="larger than the limit of 1,000 bytes"):
            read(tmp_path / name, writer(table), limit=1000, source_tokenizer="bytes")


@pytest.mark.parametrize("value", [["a"], {"a": "b"}, [{"role": "user"}]], ids=str)
def test_a_column_of_lists_or_objects_is_refused_by_its_type(tmp_path, value):
    with pytest.raises(InputError, match=r'"text" holds .*, not text'):
        read(tmp_path / "a.parquet", parquet([{"text": value}]), max_bad_rows=9)


@pytest.mark.parametrize("line", [b"x" * 1000, b'{"text": "a", "id": "%s"}' % (b"x" * 1000)], ids=["bad", "id"])
def test_bad_rows_and_ids_fill_a_batch_as_texts_do(tmp_path, line):
    path = write(tmp_path / "a.jsonl", (line + b"\n") * 25_000)
    batches = batches_of(recipe_for(path, "/nowhere", source={"id_field": "id"}, max_bad_rows=MB))
    assert len(rows_in(batches)) == 25_000
    assert max(len(batch.texts) for batch in batches) <= BATCH_CHARACTERS // 1000
