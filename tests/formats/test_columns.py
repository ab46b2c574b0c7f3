"""The further columns that stages ask for."""

import datetime
import decimal
import math

import msgspec
import pytest
from inputs import WRITERS, arrow, parquet, staged

from tokenmill.formats.batching import BATCH_CHARACTERS, UnitReader
from tokenmill.formats.planning import plan_units
from tokenmill.pipelines.jobs.build import list_sources
from tokenmill.schemas import InputError
from tokenmill.schemas.fields import MAX_DEPTH

from support import assert_sound, build_texts, jsonl, recipe_for, write

TYPED = [name for name in WRITERS if not name.endswith("sv")]


def batches(path, data, *columns, max_bad_rows=0, **source):
    write(path, data)
    recipe = recipe_for(path, "/nowhere", source=source)
    units = plan_units(list(enumerate(list_sources(recipe).files)), recipe.sources, {"corpus": ""})
    reader = UnitReader(recipe.sources[0], 10**8, max_bad_rows, columns=columns)
    return [batch for unit in units for batch in reader.batches(unit)]


@pytest.mark.parametrize("name", WRITERS)
def test_only_the_columns_that_are_asked_for_are_carried(tmp_path, name):
    records = [{"id": f"i{n}", "text": f"t{n}", "lang": f"é{n}", "other": "x"} for n in range(20)]
    data = WRITERS[name](records)
    (batch,) = batches(tmp_path / name, data, "lang", "id", "text", "lang", id_field="id")
    assert batch.columns == {key: [record[key] for record in records] for key in ("lang", "id", "text")}
    assert (batch.texts, batch.ids) == (batch.columns["text"], batch.columns["id"])
    (batch,) = batches(tmp_path / name, data, "id")
    assert (batch.columns, batch.ids) == ({"id": [record["id"] for record in records]}, [None] * 20)
    assert batches(tmp_path / name, data)[0].columns == {}
    with pytest.raises(InputError, match=r'has no field "langs" \(found: id, text, lang, other\). Did you mean "lang"'):
        batches(tmp_path / name, data, "langs")


@pytest.mark.parametrize("name", TYPED)
def test_nested_and_absent_values(tmp_path, name):
    turns = [{"role": "user", "content": "hi"}]
    records = [{"text": "a", "meta": {"score": 0.5, "ok": True}, "turns": turns}, {"text": "b"}, {"turns": []}]
    (batch,) = batches(tmp_path / name, WRITERS[name](records), "meta.score", "meta", "turns")
    assert batch.texts == ["a", "b", None]
    assert batch.columns == {
        "meta.score": [0.5, None, None],
        "meta": [{"score": 0.5, "ok": True}, None, None],
        "turns": [turns, None, []],
    }


@pytest.mark.parametrize(("name", "writer"), [("a.parquet", parquet), ("a.arrow", arrow)])
def test_values_are_the_same_after_spooling(tmp_path, name, writer):
    day, price = datetime.date(2020, 1, 2), decimal.Decimal("1.50")
    inner = {"at": datetime.datetime(2020, 1, 2), "price": price, "took": datetime.timedelta(1)}
    record = {"text": "a", "day": day, "price": price, "raw": b"\xff", "inner": inner}
    (batch,) = batches(tmp_path / name, writer([record]), *record)
    assert [batch.columns[key] for key in ("day", "price", "raw")] == [["2020-01-02"], ["1.50"], [b"\xff"]]
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(batch.columns)) == batch.columns


def test_a_value_that_cannot_be_spooled_makes_a_bad_row(tmp_path):
    values = [b"%d" % 2**70, rb'["\ud800"]', b"oops", b"NaN", b"%d" % 2**63]
    data = b"".join(b'{"text": "t", "v": %s}\n' % value for value in values)
    (batch,) = batches(tmp_path / "a.jsonl", data, "v", max_bad_rows=3)
    assert batch.texts == [None, None, None, "t", "t"]
    assert batch.bad[0][:2] == (1, "a value of v is a whole number of more than 64 bits")
    assert "is not valid text" in batch.bad[1].cause
    assert batch.columns["v"][:3] == [None] * 3 and math.isnan(batch.columns["v"][3]) and batch.columns["v"][4] == 2**63


def test_columns_count_towards_the_size_of_a_batch(tmp_path):
    data = jsonl([{"text": "t", "v": ["x" * (BATCH_CHARACTERS // 2)]}] * 3)
    found = batches(tmp_path / "a.jsonl", data, "v", limit_docs=9)
    assert [(len(batch.texts), len(batch.columns["v"])) for batch in found] == [(2, 2), (1, 1)]


@pytest.mark.parametrize("kind", ["text", "lines"])
def test_a_format_without_fields_refuses_columns(tmp_path, kind):
    with pytest.raises(InputError, match=f'is read as {kind}, which has no fields, .* needs the field "lang"'):
        batches(tmp_path / "a.txt", b"text\n", "lang", format=kind)


def nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda value: {"a": value}, lambda value: [value]])
def test_a_kept_field_that_is_nested_too_deeply_names_its_file(tmp_path, wrap):
    rows = [{"text": "a", "deep": nested(MAX_DEPTH, wrap)}]
    assert_sound(build_texts(tmp_path, rows, source={"keep_field": ("deep",)}).root)
    for depth in (MAX_DEPTH + 1, 70, 400):
        with pytest.raises(InputError, match=r'a.jsonl, row 1: the kept field "deep" is nested more deeply than'):
            staged(
                tmp_path / "a.jsonl", [{"text": "a"}, {"text": "b", "deep": nested(depth, wrap)}], keep_field=("deep",)
            )
    with pytest.raises(InputError, match=r"a.parquet.*nested"):
        data = parquet([{"text": "a", "deep": nested(70, wrap)}], store_schema=False)
        staged(tmp_path / "a.parquet", data, keep_field=("deep",))
