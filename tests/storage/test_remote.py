"""Buckets and web servers, against stand-ins on 127.0.0.1."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from inputs import TEXTS, batches_of, every_form, parquet, read, records_of, rows_in

from tokenmill.pipelines import refresh, verify
from tokenmill.reader import Dataset
from tokenmill.schemas import InputError, Quota, Source, StorageError
from tokenmill.storage import files, rate_limits, remote

from servers import gcs, s3, web  # noqa: F401
from support import TOKENMILL, build_from, digests, hub, jsonl, make_texts, recipe_for, texts_of, write

BUCKETS = ["gcs", pytest.param("s3", marks=pytest.mark.slow)]


@pytest.fixture
def server(request, monkeypatch):
    monkeypatch.setattr(remote.Remote, "retry_seconds", (0, 0, 0))
    return request.getfixturevalue(request.param)


def on(*kinds):
    return pytest.mark.parametrize("server", kinds, indirect=True)


def upload(folder, url):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            files.write(f"{url}/{path.relative_to(folder)}", path.read_bytes())


def download(url, folder):
    for entry in files.walk(url):
        write(folder / entry.url.removeprefix(f"{url}/"), files.read(entry.url))
    return folder


def failing(server, times, status, method="GET", part=""):
    """Answer so many requests with a status. Returns the list of those that were."""
    failed = []

    def intercept(verb, path):
        if verb in method and part in path and len(failed) < times:
            failed.append(path)
            return status
        return None

    server.intercept = intercept
    return failed


@pytest.mark.slow
@on("gcs", "s3")
def test_a_bucket_gives_the_dataset_that_the_disk_gives_and_refreshes_and_verifies(server, tmp_path):
    for name, data in every_form(TEXTS).items():
        write(tmp_path / "in" / name, data)
    write(tmp_path / "in" / "a space+%20#é.jsonl", make_texts(9, seed=1))
    write(tmp_path / "in" / "_SUCCESS", b"")
    gpt2, source, out = hub("gpt2"), f"{server.url}/in", f"{server.url}/in/out"
    upload(tmp_path / "in", source)
    upload(gpt2, f"{server.url}/gpt2")
    command = [TOKENMILL, "build", source, "--tokenizer", f"{server.url}/gpt2", "--out", out, "--workers", "2"]
    command += ["--validation-docs", "5", "--shard-tokens", "50000", "--shuffle-seed", "1"]
    ran = subprocess.run(command, capture_output=True, env=os.environ | {"TOKENMILL_DEBUG": "1"})
    assert ran.returncode == 0, ran.stderr.decode()[-3000:]

    settings = {"tokenizer": gpt2, "validation": Quota(docs=5), "shard_tokens": 50_000, "shuffle_seed": 1}
    sources = (Source(name="in", paths=(str(tmp_path / "in"),)),)
    local = build_from("-", tmp_path / "out", sources=sources, **settings)
    copy = download(out, tmp_path / "copy")
    ours, theirs = ({p: d for p, d in digests(root).items() if ".json" not in p} for root in (copy, tmp_path / "out"))
    assert ours == theirs
    assert Dataset.open(out).manifest.fingerprint == local.manifest.fingerprint
    secret = getattr(server, "secret", "anon").encode()
    assert secret not in ran.stdout + ran.stderr
    assert not any(secret in path.read_bytes() for path in copy.rglob("*.json") if "tokenizer" not in path.parts)

    assert refresh(out).status == "unchanged"
    for place in (str(tmp_path / "in"), source):
        files.write(f"{place}/new.jsonl", jsonl(["new"]))
        files.write(f"{place}/a.jsonl", jsonl([*TEXTS, "longer"]))
    outcome = refresh(out)
    assert (outcome.added, outcome.changed) == (["in/new.jsonl"], ["in/a.jsonl"])
    assert outcome.manifest.fingerprint == refresh(str(tmp_path / "out")).manifest.fingerprint
    assert verify(out, sources=True).ok
    assert not files.walk(f"{out}/work")


@on(*BUCKETS)
def test_files_are_written_listed_read_and_removed(server, tmp_path):
    url, large = server.url, os.urandom(6 << 20) + b"\r"
    for name, data in {"d/a[1]": b"0123456789", "d/e/large": large, "d/empty": b"", "d2/x": b"x", "d/a1": b"1"}.items():
        files.write(f"{url}/{name}", data)
    assert [entry.url for entry in files.walk(f"{url}/d", depth=1)] == [f"{url}/d/{n}" for n in ("a1", "a[1]", "empty")]
    assert len(files.walk(url)) == 5
    assert files.walk(f"{url}/d/a1") == files.walk(f"{url}/absent") == []
    assert (files.stat(f"{url}/d"), files.stat(f"{url}/absent"), files.stat(url)) == (None, None, None)
    assert files.stat(f"{url}/d/e/large") == files.walk(f"{url}/d/e")[0]
    assert (files.read(f"{url}/d/e/large"), files.read(f"{url}/d/empty")) == (large, b"")
    assert (files.read(f"{url}/d/a[1]", 2, 5), files.read(f"{url}/d/a[1]", 8, 99)) == (b"234", b"89")
    assert [files.create(f"{url}/once", data) for data in (b"a", b"a", b"b")] == [True, True, False]
    files.remove([f"{url}/d/a[1]", f"{url}/absent", f"{url}/d/empty"])
    assert [entry.url for entry in files.walk(f"{url}/d", depth=1)] == [f"{url}/d/a1"]
    files.remove_folder(f"{url}/d")
    assert [entry.url for entry in files.walk(url)] == [f"{url}/d2/x", f"{url}/once"]


@on("gcs")
def test_a_failed_write_publishes_nothing_and_a_grown_file_is_never_read_short(server):
    url = f"{server.url}/d/a"
    with pytest.raises(ZeroDivisionError), files.publishing(url) as draft:
        draft.write(b"half")
        raise ZeroDivisionError
    assert not files.walk(f"{server.url}/d")
    files.write(url, b"short")
    files.walk(f"{server.url}/d")
    # Another client's write, of which this one's caches know nothing.
    filesystem, path = remote.locate(url)
    type(filesystem)(skip_instance_cache=True).pipe_file(path, b"much longer")
    assert (files.stat(url).size, files.read(url)) == (11, b"much longer")


@on("gcs")
def test_large_files_in_a_bucket_are_read_in_ranges_and_downloaded_about_once(server):
    texts = [f"{n} {os.urandom(2000).hex()}" for n in range(3000)]
    for name, data in {"a.jsonl": jsonl(texts), "a.parquet": parquet(records_of(texts), row_group_size=500)}.items():
        files.write(f"{server.url}/{name}", data)
        server.requests.clear()
        batches = batches_of(recipe_for(f"{server.url}/{name}", "/nowhere"))
        assert (rows_in(batches), len(batches) > 2) == (texts, name == "a.jsonl")
        ranges = [headers["Range"][6:].split("-") for _, _, headers in server.requests if headers["Range"]]
        assert sum(int(last) - int(first) + 1 for first, last in ranges) <= len(data) + (3 << 20) * len(batches)


@on("web")
def test_transient_errors_are_retried_and_a_lasting_one_is_reported(server):
    server.files["/a.jsonl"], url = jsonl(["a"]), f"{server.endpoint}/a.jsonl"
    for method, times in (("GET", 3), ("HEAD GET", 5)):
        failed = failing(server, times, 500, method)
        assert (read(url), len(failed)) == (["a"], times)
    failing(server, 99, 500, "HEAD GET")
    with pytest.raises(StorageError, match=r"cannot read .*a\.jsonl: 500"):
        read(url)
    failed = failing(server, 99, 403, "HEAD GET")
    with pytest.raises(StorageError, match="403"):
        read(url)
    assert len(failed) == 2
    failing(server, 0, 0)
    with pytest.raises(InputError, match="there is no file at"):
        read(f"{server.endpoint}/absent.jsonl")


@pytest.mark.slow
@on("gcs")
def test_a_build_outlasts_a_bucket_that_fails_each_request_at_first(server, monkeypatch):
    # gcsfs would retry these by itself, after a second or more each.
    monkeypatch.setattr("gcsfs.retry.errs", set())
    files.write(f"{server.url}/in/a.jsonl", jsonl(TEXTS))
    failed, uploads = set(), []

    def intercept(method, path):
        key = method, path, len(uploads) // 2 if method == "POST" else 0
        uploads.extend([path] * (method == "POST"))
        if key in failed:
            return None
        failed.add(key)
        return 500

    server.intercept = intercept
    monkeypatch.setattr(remote.Remote, "retry_seconds", (0,) * 6)
    assert texts_of(build_from(f"{server.url}/in", f"{server.url}/out")) == TEXTS
    assert {method for method, *_ in failed} == {"GET", "POST", "DELETE"}


@on("web")
def test_a_server_that_ignores_ranges_is_named_as_the_cause(server):
    server.files["/a.jsonl"], server.ranges = jsonl(["x" * 1000] * 5000), False
    with pytest.raises(StorageError, match="sends the whole file when asked for a part"):
        read(f"{server.endpoint}/a.jsonl")


@on("gcs")
def test_an_object_that_is_replaced_during_a_build_fails_it(server):
    url, replaced = f"{server.url}/in/a.jsonl", []
    files.write(url, jsonl(["old"]))

    def intercept(method, path):
        if "a.jsonl?alt=media" in path and not replaced:
            replaced.append(path)
            files.write(url, jsonl(["new"]))

    server.intercept = intercept
    with pytest.raises(InputError, match=r"a\.jsonl changed while it was being read"):
        build_from(url, f"{server.url}/out")
    assert not files.walk(f"{server.url}/out/versions")


def test_any_fsspec_file_system_serves(tmp_path):
    root = f"memory://{tmp_path.name}"
    files.write(f"{root}/in/a.jsonl", jsonl(TEXTS))
    assert texts_of(build_from(f"{root}/in/*.jsonl", f"{root}/out")) == TEXTS
    files.remove_folder(root)


@pytest.mark.slow
def test_a_delete_that_s3_refuses_is_an_error(s3):  # noqa: F811
    urls = [f"{s3.url}/folder/{name}" for name in ("free", "locked")]
    for url in urls:
        files.write(url, b"text")
    denial = {
        "Effect": "Deny",
        "Principal": "*",
        "Action": "s3:DeleteObject",
        "Resource": "arn:aws:s3:::bucket/*/locked",
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [denial]})
    fsspec.filesystem("s3").call_s3("put_bucket_policy", Bucket="bucket", Policy=policy)
    with pytest.raises(StorageError, match="cannot delete"):
        files.remove(urls)
    assert [entry.url for entry in files.walk(s3.url)] == urls[1:]


@on("gcs")
def test_a_bucket_with_customer_managed_keys_is_read_and_a_change_in_it_is_seen(server):
    server.has_customer_key, url = True, f"{server.url}/in/a.jsonl"
    files.write(url, jsonl(["old"]))
    assert read(f"{server.url}/in") == ["old"]
    (before,) = files.walk(f"{server.url}/in")
    files.write(url, jsonl(["new"]))
    assert files.stat(url).stamp != before.stamp


@pytest.mark.slow
@on("s3")
def test_minio_holds_a_dataset(server, tmp_path):
    server.is_minio = True
    assert [files.create(f"{server.url}/once", data) for data in (b"a", b"b")] == [True, False]
    assert texts_of(build_from(write(tmp_path / "a.jsonl", ["text"]), f"{server.url}/out")) == ["text"]


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each wait for a limit on requests. No time passes."""
    found = []
    monkeypatch.setattr(rate_limits, "time", SimpleNamespace(sleep=found.append, time=lambda: 0))
    return found


@on("web")
@pytest.mark.parametrize("method", ["GET", "HEAD GET"])
def test_a_server_that_says_slow_down_is_waited_for_longer_each_time(server, waits, capsys, method):
    server.files["/a.jsonl"] = jsonl(["a"])
    failing(server, 20, 503, method)
    assert read(f"{server.endpoint}/a.jsonl") == ["a"]
    assert 1 <= waits[0] < waits[1] < waits[2] and 30 <= waits[-1] <= 45
    assert "a server is limiting requests" in capsys.readouterr().err


@on("web")
def test_a_server_that_says_slow_down_for_an_hour_is_an_error(server, waits):
    server.files["/a.jsonl"], server.error_headers = jsonl(["a"]), {"Retry-After": "900"}
    failing(server, 99, 503, "HEAD GET")
    with pytest.raises(StorageError, match="503"):
        read(f"{server.endpoint}/a.jsonl")
    assert waits == [900] * 4


@pytest.mark.slow
@on("gcs", "s3")
def test_a_bucket_that_says_slow_down_is_waited_for(server, waits, monkeypatch):
    # The clients' own retries would take many seconds.
    monkeypatch.setattr("gcsfs.retry.errs", set())
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    if server.url.startswith("s3"):
        monkeypatch.setitem(fsspec.config.conf["s3"], "config_kwargs", {"retries": {"total_max_attempts": 1}})
        server.error_body = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
    files.write(f"{server.url}/a", b"text")
    failing(server, 9, 503)
    assert (files.read(f"{server.url}/a"), len(waits)) == (b"text", 9)


@pytest.mark.slow
@on("s3")
def test_another_clients_file_is_seen_under_any_name_of_the_protocol(server):
    files.write("s3a://bucket/in/a", b"a")
    assert len(files.walk("s3a://bucket/in", depth=1)) == 1
    fsspec.filesystem("s3", skip_instance_cache=True).pipe_file("bucket/in/b", b"b")
    assert len(files.walk("s3a://bucket/in", depth=1)) == 2


def test_a_client_that_takes_no_option_for_its_cache_has_it_emptied():
    memory = fsspec.filesystem("memory")
    memory.dircache["/folder"] = []
    assert remote.locate("memory://folder")[0] is memory and "/folder" not in memory.dircache


@pytest.mark.slow
@on("s3")
def test_deleting_on_s3_lists_nothing(server):
    urls = [f"{server.url}/folder/{name}" for name in ("a[1]", "b", "c", "a1")]
    for url in urls:
        files.write(url, b"text")
    server.requests.clear()
    files.remove(urls[:3])
    assert [method for method, _, _ in server.requests] == ["POST"]
    assert [entry.url for entry in files.walk(server.url)] == urls[3:]
