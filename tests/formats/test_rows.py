"""Fields, templates, ids and bad rows."""

import datetime
import decimal
import json

import pyarrow as pa
import pytest
from inputs import WRITERS, arrow, batches_of, parquet, read

from tokenmill.formats.batching import BATCH_CHARACTERS, BATCH_ROWS
from tokenmill.schemas import InputError

from support import jsonl, recipe_for, write

NESTING = [name for name in WRITERS if not name.endswith("sv")]
BAD_LINES = {
    rb'{"text": "a\ud800b"}': "lone surrogate",
    rb'{"text": "a\udc00"}': "lone surrogate",
    b'{"text": "caf\xe9"}': "not valid utf-8",
    b'{"text": "\xed\xa0\x80"}': "not valid utf-8",
    b'{"text": "cut': "not valid JSON",
    b'{"text": "a"} {"text": "b"}': "not valid JSON",
    b'{"text": 7}': "is a number, not text",
    b'{"text": NaN}': "is NaN, not text",
    b'{"text": ["a"]}': "is a list, not text",
    b'{"text": {"a": 1}}': "is an object, not text",
    b'"text"': "not a JSON object",
    b'{"text": ' + b"[" * 100_000: "not valid JSON",
}


def ids_of(path, **source):
    return [identity for batch in batches_of(recipe_for(path, "/nowhere", source=source)) for identity in batch.ids]


@pytest.mark.parametrize("line", BAD_LINES, ids=lambda line: repr(line[:30]))
def test_a_bad_row_gives_its_file_line_and_cause_or_is_set_aside(tmp_path, line):
    data = b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}\n'
    with pytest.raises(InputError, match=rf"a\.jsonl, line 3: .*{BAD_LINES[line]}.*--max-bad-rows"):
        read(tmp_path / "a.jsonl", data)
    first, bad, last = read(tmp_path / "a.jsonl", max_bad_rows=1)
    assert (first, bad.line, last) == ("a", 3, "b")
    assert bad.excerpt


def test_raw_line_separators_inside_a_json_string_stay_in_one_document(tmp_path):
    text = "a\u2028b\u2029c\x85d"
    assert text.encode() in jsonl([text])
    assert read(tmp_path / "a.jsonl", [text]) == [text]


def test_other_fields_never_spoil_a_row(tmp_path):
    others = [b"9" * 5000, b"NaN", b"-Infinity", b'"\\ud800"', b'"\xff"', b"1e999"]
    for other in others:
        assert read(tmp_path / "a.jsonl", b'{"x": %s, "text": "a"}\n{"text": 1}' % other, max_bad_rows=1)[0] == "a"


@pytest.mark.parametrize("name", NESTING)
def test_nested_fields_and_ids(tmp_path, name):
    records = [{"meta": {"body": "a", "key": 7}}, {"meta": {"body": None, "key": None}}, {"meta": None}]
    assert read(tmp_path / name, WRITERS[name](records), text_field="meta.body") == ["a", None, None]
    assert ids_of(tmp_path / name, text_field="meta.body", id_field="meta.key") == ["7", None, None]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("field", ["meta.body", "the text", "texte_é", 'a"b\\c'])
def test_a_field_may_have_any_name(tmp_path, name, field):
    assert read(tmp_path / name, WRITERS[name]([{field: "a", "text": "no"}]), text_field=field) == ["a"]


@pytest.mark.parametrize("name", WRITERS)
def test_a_template_joins_columns_and_leaves_braces_in_them_alone(tmp_path, name):
    data = WRITERS[name]([{"question": "{answer}?", "answer": 42}])
    assert read(tmp_path / name, data, template="{{{question}}}\n{answer}") == ["{{answer}?}\n42"]
    with pytest.raises(InputError, match=r'no field "anwser".*Did you mean "answer"'):
        read(tmp_path / name, template="{question}{anwser}")


def test_a_template_with_a_null_is_missing_and_never_says_none(tmp_path):
    rows = [{"q": "a", "a": "b"}, {"q": "a", "a": None}, {"q": "a"}, {"q": "a", "a": float("nan")}]
    *good, bad = read(tmp_path / "a.jsonl", rows, template="{q} {a}", max_bad_rows=1)
    assert good == ["a b", None, None]
    assert "NaN" in bad.cause


@pytest.mark.parametrize("name", WRITERS)
def test_a_wrong_field_lists_those_found(tmp_path, name):
    data = WRITERS[name]([{"content": "a", "url": "b"}])
    with pytest.raises(InputError, match=r'no field "text" \(found: content, url\). Try --text-field content\.'):
        read(tmp_path / name, data, max_bad_rows=9)
    with pytest.raises(InputError, match='no field "link"'):
        read(tmp_path / name, text_field="content", id_field="link")


@pytest.mark.parametrize("name", NESTING)
def test_a_field_that_is_null_throughout_is_missing_rows_and_no_error(tmp_path, name):
    assert read(tmp_path / name, WRITERS[name]([{"text": None}] * 2)) == [None, None]


@pytest.mark.parametrize(("name", "writer"), [("a.parquet", parquet), ("a.arrow", arrow)])
class TestColumns:
    @pytest.mark.parametrize(
        "kind", [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int32(), pa.string())], ids=str
    )
    def test_every_type_of_string(self, tmp_path, name, writer, kind):
        texts = ["é" * 20, None, "", "é" * 20]
        assert read(tmp_path / name, writer(pa.table({"text": pa.array(texts).cast(kind)}))) == texts

    @pytest.mark.parametrize("kind", [pa.string(), pa.binary()], ids=str)
    def test_invalid_utf8_spoils_its_own_row(self, tmp_path, name, writer, kind):
        data = writer(pa.table({"text": pa.array([b"a", b"b", b"\xff", b"c"]).view(kind)}))
        with pytest.raises(InputError, match=rf"{name}, row 2: it is not valid"):
            read(tmp_path / name, data)
        assert [row for row in read(tmp_path / name, max_bad_rows=1) if isinstance(row, str)] == ["a", "b", "c"]

    def test_times_and_decimals_serve_in_templates_and_as_ids_but_not_as_the_text(self, tmp_path, name, writer):
        meta = pa.StructArray.from_arrays([pa.array(["a"]), pa.array([1], pa.timestamp("ns"))], ["body", "at"])
        data = writer(pa.table({"meta": meta, "day": [datetime.date(2020, 1, 2)], "n": [decimal.Decimal("1.10")]}))
        assert read(tmp_path / name, data, template="{meta.body} {day} {n}") == ["a 2020-01-02 1.10"]
        assert ids_of(tmp_path / name, text_field="meta.body", id_field="meta.at") == ["1970-01-01 00:00:00.000000001"]
        with pytest.raises(InputError, match='"day" holds date32'):
            read(tmp_path / name, text_field="day")

    def test_two_columns_of_one_name(self, tmp_path, name, writer):
        with pytest.raises(InputError, match='2 columns named "text"'):
            read(tmp_path / name, writer(pa.table([["a"], ["b"]], ["text", "text"])))

    def test_a_file_without_rows(self, tmp_path, name, writer):
        assert read(tmp_path / name, writer(pa.table({"text": pa.array([], pa.string())}))) == []


def test_a_broken_array_gives_the_line_of_the_break(tmp_path):
    with pytest.raises(InputError, match="line 4: the JSON is broken"):
        read(tmp_path / "a.json", b'[\n{"text": "a"},\n{"text": "b",\n "x": oops, "more": "and more and more"}]')
    with pytest.raises(InputError, match="more after the array"):
        read(tmp_path / "a.json", b'[{"text": "a"}]\n[{"text": "b"}]')
    with pytest.raises(InputError, match="give --format json"):
        read(tmp_path / "a.jsonl", json.dumps([{"text": "a"}]).encode())


@pytest.mark.parametrize("name", WRITERS)
def test_limit_docs_stops_in_the_middle_of_a_file_and_opens_no_later_one(tmp_path, name):
    for stem in "ab":
        write(tmp_path / f"{stem}-{name}", WRITERS[name]([{"text": f"{stem}{n}"} for n in range(10)]))
    write(tmp_path / f"c-{name}", b"\xff broken")
    assert read(tmp_path, limit_docs=12) == [*(f"a{n}" for n in range(10)), "b0", "b1"]
    assert len(read(tmp_path, limit_docs=20)) == 20


@pytest.mark.parametrize(("count", "size"), [(BATCH_ROWS + 9, 1), (BATCH_CHARACTERS // 5000 + 9, 5000)])
def test_batches_are_the_same_whether_rows_come_singly_or_together(tmp_path, count, size):
    path = write(tmp_path / "a.jsonl", b'{"text": "%s", "id": null}\n' % (b"x" * size) * count)
    # With a limit on its rows, a source is one unit.
    sources = ({"limit_docs": 10**6}, {"limit_docs": 10**6, "id_field": "id"})
    together, singly = (batches_of(recipe_for(path, "/nowhere", source=source)) for source in sources)
    assert [(batch.rows, batch.texts) for batch in together] == [(batch.rows, batch.texts) for batch in singly]
    assert [len(batch.texts) for batch in together] == [count - 9, 9]
    assert sum(batch.origin.input_bytes for batch in together) == path.stat().st_size
