"""--keep-field: the types and values that are stored."""

import datetime
import decimal
import itertools
import uuid

import pyarrow as pa
import pytest
from inputs import arrow, parquet, staged

from tokenmill.schemas import InputError
from tokenmill.schemas.fields import MAX_KEYS, common_type, converted
from tokenmill.schemas.tables import parquet_bytes, parse_parquet

from support import jsonl, write

NOON = datetime.datetime(2020, 1, 2, 12, 0, 0, 5)
DECLARED = {
    "small": pa.array([1], pa.int8()),
    "score": pa.array([0.7], pa.float32()),
    "flag": pa.array([True]),
    "raw": pa.array([b"\xff"]),
    "price": pa.array([decimal.Decimal("1.50")]),
    "day": pa.array([NOON.date()]),
    "naive": pa.array([1_600_000_000_123_456_789], pa.timestamp("ns")),
    "zoned": pa.array([NOON], pa.timestamp("us", "Asia/Tokyo")),
    "tags": pa.array([["a", None]]),
    "inner": pa.array([{"at": [NOON], "price": decimal.Decimal("2.5"), "zoned": NOON.replace(tzinfo=datetime.UTC)}]),
    "unset": pa.array([None], pa.string()),
}


def fields_of(path, data, *names, **source):
    """The fields as a shard would give them back."""
    (batch,) = staged(path, data, keep_field=names, **source)
    return parse_parquet(parquet_bytes(pa.table({"fields": batch.fields})))["fields"].combine_chunks()


@pytest.mark.parametrize(("name", "writer"), [("a.parquet", parquet), ("a.arrow", arrow)])
def test_declared_types_stay(tmp_path, name, writer):
    fields = fields_of(tmp_path / name, writer(pa.table(DECLARED | {"text": ["a"]})), *DECLARED)
    assert {key: fields.field(key) for key in DECLARED} == DECLARED


def test_other_layouts_become_the_plain_ones(tmp_path):
    identity = uuid.UUID(int=7)
    columns = {
        "coded": pa.array(["en"]).dictionary_encode(),
        "large": pa.array([["x"]], pa.large_list(pa.large_string())),
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int64())),
        "time": pa.array([datetime.time(1, 2)], pa.time32("s")),
        "uuid": pa.array([identity.bytes], pa.uuid()),
    }
    fields = fields_of(tmp_path / "a.arrow", arrow(pa.table(columns | {"text": ["a"]})), *columns)
    plain = {
        "coded": "en",
        "large": ["x"],
        "map": [{"key": "k", "value": 1}],
        "time": "01:02:00",
        "uuid": str(identity),
    }
    assert fields == pa.array([plain])


def test_json_has_the_types_of_its_values_and_csv_is_text(tmp_path):
    rows = [
        {"text": "a", "n": 1, "meta": {"b": [], "empty": {}}, "hash": 1},
        {"text": "", "n": "of a dropped row"},
        {"text": "b", "n": 0.5, "meta": {"a": True, "b": [1]}, "hash": 2**63},
    ]
    fields = fields_of(tmp_path / "a.jsonl", jsonl(rows), "n", "meta", "meta.a", "hash")
    assert fields.to_pylist() == [
        {"hash": 1, "meta": {"a": None, "b": [], "empty": None}, "meta.a": None, "n": 1},
        None,
        {"hash": 2**63, "meta": {"a": True, "b": [1], "empty": None}, "meta.a": True, "n": 0.5},
    ]
    assert (fields.field("n").type, fields.field("hash").type) == (pa.float64(), pa.uint64())
    assert fields_of(tmp_path / "a.csv", b"text,zip\na,007\n", "zip").to_pylist() == [{"zip": "007"}]


def test_the_type_does_not_depend_on_how_rows_fall_into_batches(tmp_path):
    values = [{"n": 1, "l": []}, {"n": 2.5, "h": 2**63}, None, {"h": 3, "l": [{"k": "v"}]}, {}]
    rows = [{"text": "a", "v": value} for value in values]
    whole = fields_of(tmp_path / "all.jsonl", jsonl(rows), "v")
    alone = [staged(tmp_path / "one.jsonl", jsonl([row]), keep_field=("v",))[0].fields for row in rows]
    assert {common_type(each.type for each in order) == whole.type for order in itertools.permutations(alone)} == {True}
    assert [converted(each, whole.type).to_pylist()[0] for each in alone] == whole.to_pylist()


def test_files_of_several_formats_in_one_batch(tmp_path):
    write(tmp_path / "in" / "a.jsonl", [{"text": "a", "n": 1}])
    write(tmp_path / "in" / "b.parquet", parquet(pa.table({"text": ["b"], "n": pa.array([0.5], pa.float32())})))
    write(tmp_path / "in" / "c.jsonl", ["c", {"text": "d", "n": 3}])
    assert fields_of(tmp_path / "in", None, "n").field("n").to_pylist() == [1, 0.5, None, 3]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, None, "x", 2], 'row 2: the kept field "v" is int64 in some rows and string in others'),
        ([1.5, True], "row 1: .* is bool in some rows and double in others"),
        ([{"a": [1]}, {"a": ["x"]}], 'row 1: the kept field "v.a" is int64'),
        ([0.5, 2**53 + 1], "row 1: .* does not fit its column"),
        ([{str(n): 1} for n in range(MAX_KEYS + 5)], f"row {MAX_KEYS}: .* more than the limit of 1,000 different keys"),
    ],
)
def test_values_that_fit_no_one_column(tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        fields_of(tmp_path / "a.jsonl", jsonl([{"text": "a", "v": value} for value in values]), "v")
