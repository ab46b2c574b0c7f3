"""The spelling of URLs, and that no secret in one is stored or shown."""

import traceback

import pytest

from tokenmill.schemas import StorageError, UsageError
from tokenmill.storage import files, urls

from support import write

WITH_SECRETS = [
    "s3://key:SECRET@bucket/a.jsonl",
    "s3://key:a/SECRET+b@bucket/a.jsonl",
    "ftp://me:SECRET@127.0.0.1/a.jsonl",
    "https://SECRET@127.0.0.1/a.jsonl",
    "HTTPS://127.0.0.1/a.jsonl?SECRET",
    "az://container/a.jsonl?sig=SECRET",
    "simplecache::s3://key:SECRET@bucket/a.jsonl",
]


@pytest.mark.parametrize("url", WITH_SECRETS)
def test_a_url_with_a_secret_is_refused_without_repeating_it_wherever_it_is_given(url, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("fsspec.core.url_to_fs", lambda url, **_: pytest.fail("the URL was used"))
    corpus = write(tmp_path / "a.jsonl", ["a"])
    recipe = write(tmp_path / "a.toml", f'[[sources]]\nname = "a"\npaths = ["{url}"]'.encode())
    clean = write(tmp_path / "b.toml", b'[[sources]]\nname = "a"\npaths = ["a.jsonl"]')
    flags = ("--out", "--tokenizer", "--source-tokenizer", "--validation-files", "--recipe")
    for words in (
        [url],
        ["--dataset", url],
        ["--recipe", recipe],
        [url, "--recipe", clean],
        *([corpus, flag, url] for flag in flags),
    ):
        usual = {"--tokenizer": "bytes", "--out": tmp_path / "out"}
        others = [f"{flag}={value}" for flag, value in usual.items() if flag not in words]
        status, out, error = cli("build", *others, "--json", *words)
        assert status == 2
        assert "SECRET" not in out + error
    assert not (tmp_path / "out").exists()


def test_a_signed_url_in_a_clients_error_reaches_neither_the_message_nor_the_traceback():
    signed = "https://me:SEC" + "RET@127.0.0.1/blob?Signature=SEC" + "RET&x=1"

    def denied():
        raise PermissionError(f"403 for url '{signed}'")

    with pytest.raises(StorageError, match=r"403 for url 'https://127\.0\.0\.1/blob'") as raised:
        files.attempt("read", "hf://datasets/a/b/c", denied)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("url", "base", "expected"),
    [
        ("gcs://bucket/a/", ".", "gs://bucket/a"),
        ("file:///a/../b/", ".", "/b"),
        ("../a/*.jsonl", "gs://bucket/recipes/x", "gs://bucket/recipes/a/*.jsonl"),
        ("/a", "gs://bucket", "/a"),
        ("gs://bucket/part-?.jsonl", "/x", "gs://bucket/part-?.jsonl"),
        ("gs://bucket/day=1/part-?.jsonl", "/x", "gs://bucket/day=1/part-?.jsonl"),
        ("gs://bucket/part-?/day=1/*.jsonl", "/x", "gs://bucket/part-?/day=1/*.jsonl"),
        ("hf://datasets/a/b@main/c", "/x", "hf://datasets/a/b@main/c"),
        ("abfs://container@account/a", "/x", "abfs://container@account/a"),
        ("http://127.0.0.1:80/a@b", "/x", "http://127.0.0.1:80/a@b"),
    ],
)
def test_one_spelling(url, base, expected):
    assert urls.absolute(url, base) == expected


def test_an_unknown_protocol_and_a_file_in_an_archive_are_usage_errors():
    with pytest.raises(UsageError, match="cannot use nosuch://a"):
        files.stat("nosuch://a")
    with pytest.raises(UsageError, match="Unpack the archive"):
        urls.absolute("zip://*.jsonl::/a.zip")
