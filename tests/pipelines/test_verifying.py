"""Each check of `verify` fails when it should: on damage, and on wrong data whose checksums are right."""

import hashlib
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenmill.pipelines import verify
from tokenmill.schemas import Quota
from tokenmill.schemas.manifest import fingerprint, parse_manifest

from support import build_texts, make_texts


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    build_texts(folder, [*make_texts(200), ""], validation=Quota(docs=3), shard_tokens=1500)
    return folder / "out"


@pytest.fixture
def out(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "out")


def manifest_in(out):
    return json.loads((out / "versions/000001.json").read_text())


def forge(out, manifest):
    """Store the manifest with right checksums for whatever the files now hold."""
    for shard in manifest["splits"]["train"]["shards"]:
        for file in shard["files"].values():
            data = (out / file["path"]).read_bytes()
            file.update(bytes=len(data), sha256=hashlib.sha256(data).hexdigest())
    splits = parse_manifest(json.dumps(manifest).encode(), "").splits
    manifest["fingerprint"] = fingerprint((name, split.shards) for name, split in splits.items())
    (out / "versions/000001.json").write_text(json.dumps(manifest))


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_every_shard_file_that_is_deleted_cut_or_flipped_is_named(out, cli):
    assert cli("verify", out)[:2] == (0, f"version 1 is sound: 15 shards, 200 documents, {_tokens(out):,} tokens\n")
    shards, damaged = iter(manifest_in(out)["splits"]["train"]["shards"]), []
    for damage in (flip, lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-1])):
        for name in ("tokens", "byte_lengths", "text_mask", "documents"):
            damaged.append(out / next(shards)["files"][name]["path"])
            damage(damaged[-1])
    status, stdout, stderr = cli("verify", out)
    assert (status, stdout) == (1, "version 1 FAILED verification\n")
    assert [line.split()[1] for line in stderr.splitlines()] == sorted(map(str, damaged))


def _tokens(out):
    return sum(split["tokens"] for split in manifest_in(out)["splits"].values())


@pytest.mark.parametrize(
    "pattern",
    ["vocabulary.parquet", "tokenizer/*", "ledger/files*", "ledger/held_out-*", "ledger/*ids*", "ledger/drop*"],
)
def test_damage_to_the_tokenizer_or_the_ledger_is_named(out, pattern):
    (path,) = out.glob(pattern)
    flip(path)
    assert verify(str(out)).problems == [f"{path} is damaged: its checksum is not the one in the manifest."]


def test_wrong_arrays_are_found_though_their_checksums_are_right(out):
    faults = {
        "has id 257, outside the vocabulary": ("tokens", {1: 257}),
        "does not start with the BOS": ("tokens", {0: 97}),
        "has a special or unused id": ("tokens", {1: 256}),
        "do not spell the text with its hash": ("tokens", {1: 97}),
        "do not sum to its bytes": ("byte_lengths", {1: 2}),
        "has a length that is not its token's": ("byte_lengths", {1: 2, 2: 0}),
        "counts bytes for a boundary": ("byte_lengths", {0: 1}),
        "scores a boundary": ("text_mask", {0: True}),
        "masks text": ("text_mask", {1: False}),
    }
    manifest, paths = manifest_in(out), {}
    for shard, (fault, (name, values)) in zip(manifest["splits"]["train"]["shards"], faults.items(), strict=False):
        paths[fault] = out / shard["files"][name]["path"]
        array = np.load(paths[fault])
        array[list(values)] = list(values.values())
        np.save(paths[fault], array)
    forge(out, manifest)
    problems = verify(str(out)).problems
    for fault, path in paths.items():
        assert any(problem.startswith(f"{path}: document 0") and fault in problem for problem in problems), fault


def test_a_null_in_a_table_is_named(out):
    manifest = manifest_in(out)
    path = out / manifest["splits"]["train"]["shards"][0]["files"]["documents"]["path"]
    table = pq.read_table(path)
    pq.write_table(table.set_column(table.column_names.index("exact"), "exact", pa.nulls(len(table), pa.bool_())), path)
    forge(out, manifest)
    assert verify(out).problems == [f"{path} is damaged: it has nulls in exact."]


def test_a_held_out_text_in_train_is_found(out):
    manifest = manifest_in(out)
    train, held = (
        out / manifest["splits"][name]["shards"][0]["files"]["documents"]["path"] for name in manifest["splits"]
    )
    table = pq.read_table(train)
    hashes = pa.chunked_array([*table["hash"][:-1].chunks, *pq.read_table(held)["hash"][:1].chunks])
    pq.write_table(table.set_column(table.column_names.index("hash"), "hash", hashes), train)
    forge(out, manifest)
    assert any("has 1 held-out texts in train" in problem for problem in verify(str(out)).problems)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest["counts"].update(read=202), "count of rows read as 202"),
        (lambda manifest: manifest["counts"].update(dropped={}), "count of dropped rows"),
        (lambda manifest: manifest["splits"]["train"].update(scored_bytes=1), "train's scored_bytes as 1"),
        (lambda manifest: manifest["splits"]["train"]["shards"].pop(), "train's documents"),
    ],
)
def test_a_manifest_that_miscounts_is_found(out, change, message):
    manifest = manifest_in(out)
    change(manifest)
    forge(out, manifest)
    assert any(message in problem for problem in verify(str(out)).problems)
