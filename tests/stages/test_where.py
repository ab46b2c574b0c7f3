"""--where: which rows an expression keeps, and what it is refused."""

import datetime
import decimal
import random

import pyarrow as pa
import pytest
from inputs import WRITERS, kept, parquet, staged

from tokenmill.schemas import InputError, UsageError
from tokenmill.stages.expression import FUNCTIONS, connect, parse
from tokenmill.tokenization import bounded

from support import jsonl, write

NESTED = [
    {"text": "a", "meta": {"score": 3.5}, "tags": ["x", "y"], "turns": [{"role": "user"}], "day": "2021-03-04"},
    {"text": "b", "meta": {"score": 3}, "tags": [], "turns": [], "day": "2019-01-01T10:00:00Z"},
    {"text": "c", "meta": {"score": float("nan")}, "tags": ["y", None], "turns": [{"other": 1}], "hash": 2**63},
    {"text": "d", "meta": None, "hash": 1, "Hash": 7, "a b": True},
    {"text": "é\0é", "meta.score": 1},
]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(tmp_path, name):
    rows = [("long enough", "en", 10), ("too low", "en", 2.5), ("1984", "en", 3), ("deutsch", "de", 9), ("no", "en", 4)]
    records = [dict(zip(("text", "language", "score"), row, strict=True)) for row in [*rows, ("unset", "en", None)]]
    where = "language = 'en' AND score >= 3 AND length(text) > 2"
    (batch,) = staged(tmp_path / name, WRITERS[name](records), where=where)
    assert (batch.texts, batch.dropped["filtered"]) == (["long enough", "", "1984", "", "", ""], [1, 3, 4, 5])


@pytest.mark.parametrize(
    ("where", "texts"),
    [
        ("meta.score >= 3", "ab"),
        ("NOT meta.score >= 3", "éé"),
        ("meta['score'] > 3", "a"),
        ("meta.score IS NULL", "cd"),
        ("meta IS NOT NULL", "abc"),
        ("coalesce(meta.score, 9) BETWEEN 3.1 AND 9", "acd"),
        ("'y' IN tags", "ac"),
        ("len(turns) = 0 OR turns[1].role = 'user'", "ab"),
        ("tags[-1] = 'y'", "a"),
        ("year(day) > 2020", "a"),
        ("day < '2020'", "b"),
        ("hash > 1", "c"),
        ('Hash = 7 AND "a b"', "d"),
        ("length(text) = 2 AND strlen(text) = 4 -- after cleaning", "éé"),
        ("text ~ '[ab]' OR upper(text) LIKE 'D%'", "abd"),
        ("CASE text WHEN 'a' THEN true WHEN 'b' THEN NULL ELSE text NOT IN ('c', 'd') END", "aéé"),
        ("current_date IS NOT NULL", ""),
        ("1 < 2", "abcdéé"),
    ],
)
def test_expressions_over_json(tmp_path, where, texts):
    assert "".join(kept(tmp_path / "a.jsonl", jsonl(NESTED), where=where)) == texts


@pytest.mark.parametrize(
    ("where", "texts"),
    [
        ("code = 7", "ab"),
        ("code = '007'", "a"),
        ("code IN ('7', '')", "bd"),
        ("code IN [7, 8]", "ab"),
        ("code LIKE '0%' AND code < 8", "a"),
        ("code > size", "c"),
        ("size IS NULL", "d"),
        ("ok AND size / 2 > 4", "ac"),
        ("country = 'NA'", "a"),
        ("coalesce(country, '') != 'NA'", "bcd"),
    ],
)
def test_a_cell_of_csv_is_a_number_unless_it_is_used_as_text(tmp_path, where, texts):
    data = b"text,code,size,ok,country\na,007,9,True,NA\nb,7, 10 ,false,1\nc,1e2,20.5,TRUE,de\nd,,NaN,,\n"
    assert "".join(kept(tmp_path / "a.csv", data, where=where)) == texts


def test_parquet_keeps_its_types(tmp_path):
    table = pa.table(
        {
            "text": ["a", "b"],
            "score": pa.array([0.7, 0.1], pa.float32()),
            "price": [decimal.Decimal("10.50"), decimal.Decimal("9.00")],
            "at": pa.array([datetime.datetime(2021, 1, 1), None], pa.timestamp("ns", "Asia/Tokyo")),
            "meta": [{"day": datetime.date(2020, 1, 2)}, {"day": datetime.date(2010, 1, 2)}],
            "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
        }
    )
    write(tmp_path / "a.parquet", parquet(table))
    for where in (
        "score >= 0.7",
        "price > 9.5",
        "\"at\" = '2021-01-01'",
        "meta.day > DATE '2015-01-01'",
        "map['k'] = 1",
    ):
        assert kept(tmp_path / "a.parquet", where=where) == ["a"], where


def test_parquet_reads_no_other_column(tmp_path):
    data = parquet(
        [{"text": "a", "meta": {"score": 1, "html": "X" * 40}}], compression="none", write_page_checksum=True
    )
    path = write(tmp_path / "a.parquet", data.replace(b"X" * 40, b"Y" * 40))
    assert kept(path, where="meta.score = 1") == ["a"]
    with pytest.raises(InputError, match="corrupt"):
        kept(path, where="meta.html = ''")


def test_text_is_the_documents_in_any_source(tmp_path):
    assert kept(tmp_path / "a.txt", b"a\nbb\n", format="lines", where="length(text) > 1 AND absent IS NULL") == ["bb"]
    path = write(tmp_path / "a.jsonl", [{"q": "a", "r": "b"}, {"q": "c", "r": "d"}])
    assert kept(path, template="{q}-{r}", where="text = 'a-b' AND q = 'a'") == ["a-b"]
    assert kept(path, text_field="r", where="text = 'd' AND r = 'd'") == ["d"]


def test_a_rows_result_does_not_depend_on_its_neighbours(tmp_path):
    choose = random.Random(1).choice
    values = [None, 1, 2, 2.0, 2.5, 2**53 + 1, 2**63]
    rows = [{"text": f"t{n}"} | choose([{}, {"a": choose(values)}]) | {"b": choose(values)} for n in range(60)]
    for number, row in enumerate(rows):
        write(tmp_path / "many" / f"{number:02}.jsonl", [row])
    where = "CAST(a AS TEXT) IN ('2', '9007199254740993') OR b > 2"
    expected = [row["text"] for row in rows if str(row.get("a")) in ("2", "9007199254740993") or (row["b"] or 0) > 2]
    assert kept(tmp_path / "many", where=where) == kept(tmp_path / "one.jsonl", jsonl(rows), where=where) == expected


@pytest.mark.parametrize(
    "where",
    [
        "CAST(coalesce(a, b) AS TEXT) = '2'",
        "coalesce(a, 0.1) + 0.2 = 0.3",
        "coalesce(a, b) // 2 = 1",
        "coalesce(a, 0) + coalesce(b, 0) > 4 OR greatest(a, b) = 2",
        "b IN (a, 3) OR a IS NULL",
        "concat(a, b) = '23'",
    ],
)
def test_nulls_and_whole_numbers_give_what_they_give_alone(tmp_path, where):
    rows = [{"text": f"{a} {b}", "a": a, "b": b} for a in (None, 2, 2.5, 0.5) for b in (None, 2, 3)]
    alone = [text for row in rows for text in kept(tmp_path / "a.jsonl", jsonl([row]), where=where)]
    assert alone and kept(tmp_path / "a.jsonl", jsonl(rows), where=where) == alone


@pytest.mark.parametrize("test", ["{} > 0.9", "coalesce({}, 0) > 0.9"])
def test_optional_fields_take_one_query_whatever_their_nulls(tmp_path, monkeypatch, test):
    choose = random.Random(2).choice
    names = [f"f{number}" for number in range(14)]
    values = [None] * 6 + [0, 0.25, 0.5] * 4 + [1]
    rows = [{"text": f"t{n}"} | {name: choose(values) for name in names} for n in range(300)]
    calls = []
    real = bounded.call
    monkeypatch.setattr(bounded, "call", lambda *given, **more: calls.append(1) or real(*given, **more))
    found = kept(tmp_path / "a.jsonl", jsonl(rows), where=" OR ".join(map(test.format, names)))
    assert found == [row["text"] for row in rows if 1 in row.values()]
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("n = 3", r"row 1: .* compares text with a number. In this row, n is text \('3.4'\)"),
        ("n IN (1, 3)", "row 1: .* compares text with a number"),
        ("n > 0 AND s = 'x'", r"row 1: .* In this row, n is text \('3.4'\), s is text \('y'\)"),
        ("n = '1'", r"row 0: .* n is a number \(1\)"),
        ("s = true", "compares text with true or false"),
        ("length(text)", "its result is BIGINT, not true or false"),
        ("CAST(s AS INT) > 0", "row 0: .*Could not convert string 'x'"),
        ("regexp_matches(s, '(')", "missing"),
    ],
)
def test_wrong_types_name_the_row_and_list_its_fields(tmp_path, where, message):
    rows = [{"text": "a", "n": 1, "s": "x"}, {"text": "b", "n": "3.4", "s": "y"}]
    with pytest.raises(InputError, match=message):
        kept(tmp_path / "a.jsonl", jsonl(rows), where=where)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("random() < 0.5", "calls random, which is not one of"),
        ("now() > day", "calls now"),
        ("lenght(text) > 1", 'Did you mean "length"'),
        ("main.length(text) > 1", "calls main.length"),
        ("length(repeat(text, 9)) > 1", "calls repeat"),
        ("score > avg(score)", "calls avg"),
        ("row_number() OVER () < 3", "no window"),
        ("id IN (SELECT * FROM 'ids.csv')", "no subquery"),
        ("a = $1", "no parameter"),
        ("CAST(a AS UUID) IS NULL", "casts to uuid"),
        ("true FROM 'ids.csv'", "must be one expression"),
        ("true; SELECT 1", "must be one expression"),
        ("a > 1, b > 1", "must be one expression"),
        ("true LIMIT 1", "must be one expression"),
        ("true UNION SELECT false", "must be one expression"),
        ("a > 1 b", "must be one expression"),
        ("a = 'en", "is not valid SQL"),
        ("true\0 AND false", "is not valid SQL"),
        (" ", "is not valid SQL|must be one expression"),
        ("a" + " + 1" * 900, "nested too deeply|is not valid SQL"),
        ("a" * 100_001, "the limit is 100,000"),
    ],
    ids=lambda value: value[:25],
)
def test_an_expression_reaches_nothing_but_the_row(where, message):
    with pytest.raises(UsageError, match=message):
        parse(where)


def test_duckdb_calls_every_allowed_function_consistent():
    with connect() as connection:
        found = connection.sql("SELECT function_name, function_type, stability FROM duckdb_functions()").fetchall()
    listed = [each for each in found if each[0] in FUNCTIONS]
    assert {name for name, _, _ in listed} >= FUNCTIONS - {"ifnull"}
    assert {kind for _, kind, _ in listed} == {"scalar", "macro"}
    # These depend on the time zone, which is fixed.
    varying = {name for name, _, stability in listed if stability not in ("CONSISTENT", None)}
    assert varying <= {"year", "month", "day", "date_part", "+", "-"}
