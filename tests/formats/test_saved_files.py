"""Files as Windows and spreadsheets save them give the clean file's rows, or a message that names the cause."""

import codecs

import pytest
from inputs import read

from tokenmill.schemas import InputError

TEXTS = ["café", "two words"]
CLEAN = {
    "jsonl": '{"text": "café"}\n{"text": "two words"}\n',
    "json": '[\n{"text": "café"},\n{"text": "two words"}\n]\n',
    "csv": "text,id\ncafé,1\ntwo words,2\n",
    "tsv": "text\tid\ncafé\t1\ntwo words\t2\n",
    "lines": "café\ntwo words\n",
}


@pytest.mark.parametrize("kind", CLEAN)
class TestEachFormat:
    def test_a_byte_order_mark_crlf_and_no_final_newline(self, tmp_path, kind):
        text = CLEAN[kind]
        for saved in (
            "\ufeff" + text,
            text.replace("\n", "\r\n"),
            text[:-1],
            "\ufeff" + text[:-1].replace("\n", "\r\n"),
        ):
            assert read(tmp_path / "a", saved.encode(), format=kind) == TEXTS

    def test_blank_lines_give_no_document(self, tmp_path, kind):
        rows = read(tmp_path / "a", ("\n" + CLEAN[kind].replace("\n", "\n\r\n")).encode(), format=kind)
        assert (list(filter(None, rows)) if kind == "lines" else rows) == TEXTS

    @pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-32"])
    def test_another_encoding_is_named_in_the_message_and_read_with_the_flag(self, tmp_path, kind, encoding):
        with pytest.raises(InputError, match="ive --encoding" + ("" if encoding == "cp1252" else f" {encoding}")):
            read(tmp_path / "a", CLEAN[kind].encode(encoding), format=kind)
        assert read(tmp_path / "a", format=kind, encoding=encoding) == TEXTS

    def test_a_mark_is_never_part_of_a_text(self, tmp_path, kind):
        marked = codecs.BOM_UTF16_BE + CLEAN[kind].encode("utf-16-be")
        assert read(tmp_path / "a", marked, format=kind, encoding="UTF-16BE") == TEXTS
        with pytest.raises(InputError, match="byte-order mark of utf-8"):
            read(tmp_path / "a", CLEAN[kind].encode("utf-8-sig"), format=kind, encoding="cp1252")

    def test_carriage_returns_alone(self, tmp_path, kind):
        data = CLEAN[kind].replace("\n", "\r").encode()
        if kind in ("jsonl", "lines"):
            with pytest.raises(InputError, match="CR alone"):
                read(tmp_path / "a", data, format=kind)
        else:
            assert read(tmp_path / "a", data, format=kind) == TEXTS


def test_json_lines_joined_from_files_with_marks(tmp_path):
    assert read(tmp_path / "a.jsonl", CLEAN["jsonl"].encode("utf-8-sig") * 2) == TEXTS * 2


def test_a_text_file_keeps_its_line_ends_and_a_separator_matches_crlf(tmp_path):
    assert read(tmp_path / "a.txt", b"\xef\xbb\xbfa\r\nb\r\n") == ["a\r\nb\r\n"]
    for end in ("\n", "\r\n"):
        assert read(tmp_path / "a.txt", f"a{end}b{end}{end}c".encode(), separator="\n\n") == [f"a{end}b", "c"]
    with pytest.raises(InputError, match="CR alone"):
        read(tmp_path / "a.txt", b"a\r\rb", separator="\n\n")


def test_csv_cells_stay_the_strings_that_they_are(tmp_path):
    data = b'text\nNA\n007\n"a\nb\r\nc"\nnull\n1e3\nTRUE\n""\n"say ""hi"""\n 5" disk \n'
    assert read(tmp_path / "a.csv", data) == [
        "NA",
        "007",
        "a\nb\r\nc",
        "null",
        "1e3",
        "TRUE",
        "",
        'say "hi"',
        ' 5" disk ',
    ]


def test_empty_spreadsheet_rows_are_empty_even_with_a_template(tmp_path):
    assert read(tmp_path / "a.csv", b",,\nq,a,\n1,2,\n,,\n", template="{q}\n{a}") == ["1\n2", ""]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"id;body\n1;a\n", "Try --delimiter ';'"),
        (b"My export,\nid,body\n1,a\n", "not the header, delete the rows above the header"),
        (b"Text,\nid,text\n1,a\n", 'lines 1 and 2 both name the column "text"'),
        (b"Title\nkind,text\ntext,a\n", 'lines 2 and 3 both name the column "text"'),
        (b"id,type,body\n1,image,a\n2,text,b\n3,video,c\n", r'no field "text" \(found: id, type, body'),
        (b",type,body\n0,text,a\n1,video,b\n", r'no field "text" \(found: type, body'),
        (b'id;body\n1;"a\ntext\nb"\n', 'no field "text"'),
        (b"Title\n\nid,text\n1,a\n2\n", "line 5: it has 1 cells"),
        (b'id, text\n1, "a"\n', "a space after each delimiter"),
        (b"Text,TEXT\na,b\n", '2 columns named "text"'),
        (b"sep=,\n\nid,text\n1\n", "line 4: it has 1 cells"),
        (b"text,text\na,b\n", '2 columns named "text"'),
        (b"id,text\n1,a, b\n", "line 2: it has 3 cells and the header has 2"),
        (b'id,text\n1,"a\nb"\nid,text\n2,c\n', "line 4: it repeats the header"),
        (b'id,text\n1,a\n2,"b\n3,c\n', "line 3: the quotes do not match"),
    ],
)
def test_an_ambiguous_table_gets_a_message_that_names_the_cause(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv", data)


@pytest.mark.parametrize(
    "data",
    [
        b"id;text\n1;a, b\n",
        b'"id";"text"\r\n1;"a, b"\r\n',
        b"id\ttext\n1\ta, b\n",
        b"sep=:\r\nid:text\r\n1:a, b\r\n",
        b";;\nID;Text ;\n1;a, b;\n  \n",
        b'Text,text\nno,"a, b"\n',
    ],
)
def test_a_table_whose_header_leaves_no_doubt_needs_no_flag(tmp_path, data):
    assert read(tmp_path / "a.csv", data) == ["a, b"]


def test_other_delimiters_and_unquoted_tsv_are_read_with_their_flags(tmp_path):
    assert read(tmp_path / "a.csv", b"id^text\n1^a, b\n", delimiter="^") == ["a, b"]
    with pytest.raises(InputError, match="--quoting none"):
        read(tmp_path / "a.tsv", b'text\n"Hi" he said\n')
    assert read(tmp_path / "a.tsv", quoting="none") == ['"Hi" he said']


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "above",
    [
        "Reviews of March|\r\n|\r\n",
        "Reviews, of March\n",
        "Exported:|2026-01-02\n",
        "Author|Jane\n\n",
        '"A note\ntext\nin three lines"|\n',
        '# The 27" monitors|all\n' * 30,
    ],
)
def test_a_title_and_notes_above_the_header_are_passed_over(tmp_path, above, delimiter):
    data = f"{above}id|text\n1|Good\n2|text\n".replace("|", delimiter).encode()
    assert read(tmp_path / "a.csv", data) == ["Good", "text"]


def test_a_title_above_a_table_of_one_column_is_passed_over(tmp_path):
    assert read(tmp_path / "a.csv", b"Reviews\n\ntext\nGood\nLate\n") == ["Good", "Late"]
    assert read(tmp_path / "a.csv", b"text\nGood\ntext\nLate\n") == ["Good", "text", "Late"]


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv"])
def test_a_markdown_fence_is_named_as_the_cause(tmp_path, kind):
    with pytest.raises(InputError, match="line 1: it is a Markdown code fence"):
        read(tmp_path / "a", f"```{kind}\n{CLEAN[kind]}```\n".encode(), format=kind)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'// Reviews\n{"text": "a"}', "line 1: it is a comment"),
        ("a.json", b'[\n// Reviews\n{"text": "a"}]', "line 2: .*it is a comment"),
        ("a.jsonl", b'{"text": "a",}', "line 1: .*no comma before a closing bracket"),
        ("a.json", b'[{"text": "a"},\n]', "line 2: .*no comma before a closing bracket"),
        ("a.json", b'[{"text": "a", }]', "line 1: .*no comma before a closing bracket"),
        ("a.json", b'{"data": [{"text": "a"}],}', "line 1: .*no comma before a closing bracket"),
    ],
)
def test_what_people_add_to_json_is_named_as_the_cause(tmp_path, name, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, data)
