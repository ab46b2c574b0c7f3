"""Buckets and mounts that differ from the usual: each works, or is refused before any work is done."""

import errno
import gzip
import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import gcsfs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from inputs import TEXTS, parquet, read, records_of
from pyarrow.fs import LocalFileSystem

from tokenmill.pipelines import export, gc, refresh, verify
from tokenmill.schemas import Export, InputError, StorageError
from tokenmill.storage import files, remote
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.write import clear

from servers import configure, gcs  # noqa: F401
from support import ROOT, TOKENMILL, build_from, build_texts, digests, hub, jsonl, make_texts, texts_of, write


@pytest.fixture
def bucket(gcs):  # noqa: F811
    return gcs


def test_the_tests_use_the_class_that_gcsfs_gives_a_user(bucket):
    assert type(remote.locate(bucket.url)[0]) is gcsfs.GCSFileSystem is gcsfs.extended_gcsfs.ExtendedGcsFileSystem


@pytest.mark.parametrize(("kind", "message"), [("is_zonal", "zonal bucket"), ("ignores_conditions", "create-only")])
def test_a_bucket_that_cannot_commit_is_refused_and_left_empty(bucket, tmp_path, kind, message):
    setattr(bucket, kind, True)
    with pytest.raises(StorageError, match=f"gs://bucket/out cannot hold a dataset: .*{message}"):
        build_from(write(tmp_path / "a.jsonl", ["text"]), "gs://bucket/out")
    assert files.walk(bucket.url) == []


def test_an_export_to_a_zonal_bucket_is_refused_before_the_build(bucket, tmp_path):
    bucket.is_zonal, settings = True, Export(format="llmc", out="gs://bucket/llmc")
    with pytest.raises(StorageError, match="cannot hold an export: in a zonal bucket"):
        build_from(write(tmp_path / "a.jsonl", ["text"]), tmp_path / "new", exports=(settings,))
    with pytest.raises(StorageError, match="cannot hold an export: in a zonal bucket"):
        export(build_texts(tmp_path, ["text"]).root, settings)
    assert not files.walk(bucket.url) and not (tmp_path / "new").exists()


def test_a_client_that_writes_in_place_as_that_of_hdfs_does_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "locate", lambda url: (ArrowFSWrapper(LocalFileSystem()), url.removeprefix("hdfs://")))
    with pytest.raises(StorageError, match="shows a file before it is whole"):
        files.check_can_commit(f"hdfs://{tmp_path}", f"hdfs://{tmp_path}/work")


def test_a_mount_without_hard_links_takes_no_dataset_and_any_export(tmp_path, monkeypatch):
    dataset, settings = build_texts(tmp_path, make_texts(9)), Export(format="llmc", out=str(tmp_path / "llmc"))
    before = digests(dataset.root)

    def no_link(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "link", no_link)
    write(tmp_path / "in/b.jsonl", ["more"])
    for action in (lambda: build_from(tmp_path / "in", tmp_path / "new"), lambda: refresh(dataset.root)):
        with pytest.raises(StorageError, match=r"no hard links.* give the bucket's own URL"):
            action()
    assert (digests(dataset.root), digests(tmp_path / "new")) == (before, {})

    done = export(dataset.root, settings)
    shared = Path(done.lists["train"]).read_text().split()[0]
    copy = Path(done.folder, "data_train_000000.bin")
    assert copy.read_bytes() == Path(shared).read_bytes()
    inode = copy.stat().st_ino
    export(dataset.root, settings)
    assert copy.stat().st_ino == inode


def test_a_glob_lists_only_the_folders_that_it_can_match(bucket):
    for name in ("a.jsonl", "2026/01/b.jsonl", "2026/02/c.jsonl", "2026/02/deep/d.jsonl", "other/01/e.jsonl"):
        files.write(f"gs://bucket/{name}", jsonl([name]))

    def listed(glob):
        bucket.requests.clear()
        texts = read(f"gs://bucket/{glob}")
        queries = [parse_qs(urlsplit(path).query) for _, path, _ in bucket.requests if "/o?" in path]
        assert all("delimiter" in query or "*" in query["prefix"][0] for query in queries)
        return texts, {
            query.get("prefix", [""])[0]
            for query in queries
            if "maxResults" not in query or int(query["maxResults"][0]) > 1
        }

    assert listed("*.jsonl")[0] == ["a.jsonl"]
    texts, prefixes = listed("2*/*/*.jsonl")
    assert texts == ["2026/01/b.jsonl", "2026/02/c.jsonl"]
    assert {prefix for prefix in prefixes if "*" not in prefix} == {"", "2026/", "2026/01/", "2026/02/"}


def put_encoded(name, data):
    """As `gcloud storage cp --gzip-local` stores a file."""
    filesystem, path = remote.locate(f"gs://bucket/in/{name}")
    filesystem.pipe_file(path, gzip.compress(data), fixed_key_metadata={"content_encoding": "gzip"})


def test_objects_with_a_content_encoding_give_the_texts_of_plain_ones(bucket):
    large = [os.urandom(2000).hex() for _ in range(5000)]
    for name, data, texts in (
        ("small.txt", b"a", ["a"]),
        ("named.jsonl.gz", jsonl(TEXTS), TEXTS),
        ("a.parquet", parquet(records_of(TEXTS)), TEXTS),
        ("large.jsonl", jsonl(large), large),
    ):
        put_encoded(name, data)
        assert read(f"gs://bucket/in/{name}") == texts
    assert files.read("gs://bucket/in/small.txt") == b"a"
    put_encoded("twice.jsonl.zst", b"")
    with pytest.raises(InputError, match="Content-Encoding: gzip"):
        read("gs://bucket/in/twice.jsonl.zst")


@pytest.mark.slow
def test_a_requester_pays_bucket_says_what_to_set_and_then_serves_every_command(bucket, monkeypatch):
    files.write("gs://bucket/in/a.jsonl", jsonl(["one"]))
    bucket.requester_pays = True
    with pytest.raises(StorageError, match="Name the project to bill in FSSPEC_GS_REQUESTER_PAYS"):
        build_from("gs://bucket/in", "gs://bucket/out")
    command = [TOKENMILL, "build", "gs://bucket/in", "--tokenizer=bytes", "--validation-docs=0", "--workers=2"]
    subprocess.run(
        [*command, "--out=gs://bucket/out"], env=os.environ | {"FSSPEC_GS_REQUESTER_PAYS": "mine"}, check=True
    )
    configure(monkeypatch, "gs", token="anon", requester_pays="mine")
    files.write("gs://bucket/in/b.jsonl", jsonl(["two"]))
    assert refresh("gs://bucket/out").manifest.counts.kept == 2
    export("gs://bucket/out", Export(format="llmc", out="gs://bucket/llmc"))
    assert gc("gs://bucket/out", 1).removed_versions == [1] and verify("gs://bucket/out", sources=True).ok


@pytest.mark.slow
def test_in_a_bucket_the_parts_are_deleted_in_shares_after_the_commit(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(clear, "FILES_AT_ONCE", 2)
    left, remove = [], Workspace.clear
    monkeypatch.setattr(Workspace, "clear", lambda self: left.extend(files.walk(self.folder)) or remove(self))
    files.write("gs://bucket/out/work/000001/started", b"")
    for number in range(5):
        files.write(f"gs://bucket/out/work/000001/parts/0/old-{number}", b"")
    shares, delete = [], remote.Remote.remove

    def noting(self, urls):
        shares.extend([len(urls)] * all("/parts/0/" in url for url in urls))
        assert "/parts/" not in urls[0] or files.stat("gs://bucket/out/versions/000001.json")
        delete(self, urls)

    monkeypatch.setattr(remote.Remote, "remove", noting)
    assert texts_of(build_from(write(tmp_path / "a.jsonl", ["text"]), "gs://bucket/out")) == ["text"]
    assert left and not [entry for entry in left if "/parts/" in entry.url]
    assert sorted(shares) in ([1, 2, 2], [2, 2, 2]) and not files.walk("gs://bucket/out/work")


@pytest.mark.slow
def test_a_build_runs_where_only_its_own_folder_can_be_written(tmp_path):
    write(tmp_path / "in/a.jsonl", make_texts(40))
    # In a mount namespace of its own, the installation and the home folder become read-only.
    script = (
        'for f in "$1" "$HOME"; do mount --rbind "$f" "$f" && mount -o remount,ro,bind "$f" || exit; done; shift; "$@"'
    )
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", ROOT]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("it needs a mount namespace, from unshare")
    assert subprocess.run([*command, "touch", ROOT / ".cache/written"]).returncode
    build = [TOKENMILL, "build", tmp_path / "in", "--tokenizer", hub("gpt2"), "--out", tmp_path / "out", "--where=true"]
    subprocess.run([*command, *build], check=True, env={k: v for k, v in os.environ.items() if "CACHE" not in k})
    assert verify(str(tmp_path / "out")).ok
