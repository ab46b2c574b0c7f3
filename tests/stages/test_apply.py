"""--apply: what the function gets and may return, and which code counts as its own."""

import importlib
import itertools
import shutil
import sys

import msgspec
import pytest
from inputs import WRITERS, kept, parquet, staged

from tokenmill.schemas import InputError, UsageError
from tokenmill.schemas.keys import hash_texts
from tokenmill.schemas.source import Source
from tokenmill.stages.apply import code_of, with_digest
from tokenmill.stages.user_code import UserCode

from support import jsonl, write

_numbers = itertools.count()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A folder on the module path."""
    (tmp_path / "code").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    return tmp_path / "code"


def save(folder, **modules):
    for name, source in modules.items():
        write(folder / f"{name.replace('__', '/', 1)}.py", source.encode())
    importlib.invalidate_caches()


def function(folder, result):
    save(folder, **{(name := f"users{next(_numbers)}"): f"def run(record):\n    return {result}\n"})
    return f"python:{name}:run"


@pytest.mark.parametrize("name", WRITERS)
def test_the_function_gets_every_field_in_every_format(tmp_path, folder, name):
    apply = function(folder, "repr(sorted(record.items()))")
    data = WRITERS[name]([{"body": "a\0b", "url": "u"}, {"body": "", "url": "v"}])
    texts = kept(tmp_path / name, data, apply=apply, text_field="body")
    assert texts == [repr([("body", "a\0b"), ("text", "ab"), ("url", "u")])]


def test_nested_fields_that_other_stages_read_stay_nested(tmp_path, folder):
    data, apply = parquet([{"text": "a", "meta": {"n": 1}}]), function(folder, "repr(record)")
    assert kept(tmp_path / "a.parquet", data, apply=apply, where="meta.n = 1") == ["{'text': 'a', 'meta': {'n': 1}}"]
    assert kept(tmp_path / "a.txt", b"plain", apply=apply) == ["{'text': 'plain'}"]


def test_results_are_cleaned_hashed_and_counted(tmp_path, folder):
    results = ["new", None, "", "a\0", "not asked"]
    rows = [*({"text": "old", "n": n, "result": each} for n, each in enumerate(results)), {"text": None, "n": 0}]
    (batch,) = staged(tmp_path / "a.jsonl", jsonl(rows), apply=function(folder, "record['result']"), where="n < 4")
    assert (batch.texts, batch.utf8[:1]) == (["new", "", "", "a", "", ""], [b"new"])
    assert batch.dropped == {"missing": [5], "nul": [], "empty": [2], "filtered": [4], "filtered_by_function": [1]}
    assert (batch.identities[[0, 3]] == hash_texts([b"new", b"a"])).all()
    assert (batch.text_bytes[[0, 3]].tolist(), batch.nul_stripped[[0, 3]].tolist()) == ([3, 1], [False, True])


def test_it_may_make_the_text_of_records_that_have_none(tmp_path, folder):
    rows = [{"turns": ["hi", "there"], "ok": True}, {"turns": ["no"], "ok": False}, {"turns": [], "ok": True}]
    apply = function(folder, "' '.join(record.pop('turns')) or None")
    for name in ("a.jsonl", "a.parquet"):
        (batch,) = staged(tmp_path / name, WRITERS[name](rows), apply=apply, where="ok")
        assert batch.texts == ["hi there", "", ""]
        assert {name: own for name, own in batch.dropped.items() if own} == {
            "filtered": [1],
            "filtered_by_function": [2],
        }


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("record['body']", r"raised KeyError: 'body' \(at .*users\d+.py, line 2\). The record has text"),
        ("exit(3)", "raised SystemExit: 3"),
        ("True", "returned the bool True. It must return the text, or None"),
        (r"'\ud800'", "returned a text that holds a lone surrogate"),
    ],
)
def test_a_fault_names_the_file_and_row(tmp_path, folder, result, message):
    with pytest.raises(InputError, match=rf"a.jsonl, row 1: python:users\d+:run {message}"):
        kept(tmp_path / "a.jsonl", jsonl(["", "b"]), apply=function(folder, result))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_rows_count_from_the_start_of_a_file_that_is_cut(tmp_path, folder, name):
    rows = [{"text": f"{n} " + "x" * 100_000} for n in range(60)]
    path = write(tmp_path / name, jsonl(rows) if name == "a.jsonl" else parquet(rows, compression="none"))
    assert len(staged(path)) > 1
    with pytest.raises(InputError, match=f"{name}, row 57: .*ZeroDivisionError"):
        kept(path, apply=function(folder, "str(1 / (int(record['text'].split()[0]) - 57))"))


def test_the_digest_follows_the_code_and_the_users_modules_that_it_imports(folder):
    main = "import numpy\nfrom . import near\ndef run(record):\n    import far\n    return far.WORD + near.WORD\n"
    save(folder, pack__main=main, pack__near="WORD = 'a'", far="WORD = 'b'", pack__unused="")
    code = UserCode.find("python:pack.main:run")
    assert list(code.modules) == ["far", "pack", "pack.main", "pack.near"]
    assert code.load()({}) == "ba"

    save(
        folder,
        pack__main=f'"""About."""\n# Why\n\n{main}'.replace("\n", "\r\n"),
        far='\ufeffWORD  =  "b"',
        pack__unused="1 / 0",
    )
    assert UserCode.find(code.reference).digest == code.digest
    # The size and the second of the last change are the same, so cached bytecode would pass for current.
    for edit, result in (({"pack__near": "WORD = 'c'"}, "bc"), ({"far": "WORD = 'dd'"}, "ddc")):
        save(folder, **edit)
        assert (edited := UserCode.find(code.reference)).digest != code.digest
        assert (code := edited).load()({}) == result


def test_a_module_that_the_caller_imported_before_an_edit_is_not_used(folder):
    save(folder, edited="def run(record): return 'old'")
    module = importlib.import_module("edited")
    save(folder, edited="def run(record): return 'new'")
    finders = list(sys.meta_path)
    assert UserCode.find("python:edited:run").load()({}) == "new"
    assert (sys.modules["edited"], sys.meta_path) == (module, finders)


def test_a_worker_needs_none_of_the_files(folder):
    save(folder, sent__main="def run(record):\n    from .late import WORD\n    return WORD", sent__late="WORD = 'w'")
    code = UserCode.find("python:sent.main:run")
    shutil.rmtree(folder / "sent")
    assert code.load()({}) == "w"


@pytest.mark.parametrize(
    ("reference", "error", "message"),
    [
        ("clean.py", UsageError, "takes python:MODULE:FUNCTION"),
        ("python:__main__:run", UsageError, "a module of its own"),
        ("python:string:capwords", UsageError, "Python's own module"),
        ("python:absent:run", InputError, "put its folder on PYTHONPATH"),
        ("python:odd:nothing", InputError, "has no attribute 'nothing'"),
        ("python:odd:VALUE", InputError, "is not a function of yours"),
        ("python:odd:string.capwords", InputError, "is not a function of yours"),
        ("python:broken:run", InputError, "broken.py is not valid Python"),
        ("python:failing:run", InputError, r"No module named 'absent' \(at .*failing.py, line 1\)"),
    ],
)
def test_a_function_that_cannot_be_used(folder, reference, error, message):
    save(folder, odd="import string\nVALUE = 1", broken="def", failing="import absent")
    with pytest.raises(error, match=message):
        UserCode.find(reference).load()


def test_a_declared_data_file_counts_as_code(tmp_path, folder):
    words = write(tmp_path / "words.txt", b"old")
    save(folder, reads_words=f"WORD = open({str(words)!r}).read()\ndef run(record):\n    return WORD\n")
    settings = {"apply": "python:reads_words:run", "apply_files": (str(words),)}
    source = with_digest(Source(name="a", paths=("a",), **settings))
    assert kept(tmp_path / "a.txt", b"text", **settings) == ["old"]
    write(words, b"new")
    with pytest.raises(UsageError, match=r"or a file that it reads, has changed .*words.txt.* --accept-new-code"):
        code_of(source)
    # The module is imported again, so that it reads the new data.
    assert kept(tmp_path / "a.txt", **settings) == ["new"]
    with pytest.raises(InputError, match="which is not a file"):
        code_of(msgspec.structs.replace(source, apply_files=(str(folder),)))
    with pytest.raises(UsageError, match="Give --apply too"):
        msgspec.structs.replace(source, apply=None)


def test_a_row_keeps_the_hash_that_it_had_before_the_function_ran(tmp_path, folder):
    rows = [{"text": "old"}, {"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 2}]
    (batch,) = staged(tmp_path / "a.jsonl", jsonl(rows), apply=function(folder, "'new'"))
    old, first, same, other = batch.source_hashes.tolist()
    assert old == hash_texts([b"old"]).tolist()[0]
    assert first == same != other
