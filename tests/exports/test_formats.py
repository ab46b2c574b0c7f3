"""The bytes of each format. scripts/check_trainers reads them with the trainers' own code."""

import csv
import gzip
import json
import struct
from pathlib import Path

import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from advice import code_for
from exports.support import layout_of, sets_of, written
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.exports import llmc
from tokenmill.exports.fixed_rows import fixed_rows
from tokenmill.reader import Dataset
from tokenmill.schemas import DatasetError, Quota, UsageError

from support import build_texts, hub, joined


def megatron_documents(sets):
    found = []
    for tokens, index in sets:
        data = index.read_bytes()
        magic, version, code, count, edges = struct.unpack_from("<9sQBQQ", data)
        assert (magic, version, edges, len(data)) == (b"MMIDIDX\0\0", 1, count + 1, 34 + 20 * count + 8)
        assert np.frombuffer(data, "<i8", edges, 34 + 12 * count).tolist() == list(range(edges))
        places = zip(
            np.frombuffer(data, "<i4", count, 34), np.frombuffer(data, "<i8", count, 34 + 4 * count), strict=True
        )
        found += [np.fromfile(tokens, {8: "<u2", 4: "<i4"}[code], size, offset=at).tolist() for size, at in places]
    return found, code


def test_where_bos_and_eos_are_one_id_the_boundary_moves_to_the_end(gpt2, tmp_path):
    wanted = [[*document.tokens[1:].tolist(), 50256] for document in gpt2["train"]]
    assert megatron_documents(written(gpt2, "megatron", tmp_path)) == (wanted, 8)


@pytest.mark.parametrize(("vocab_size", "code"), [(65_499, 8), (65_500, 4)])
def test_an_eos_of_its_own_is_added_and_megatron_widens_at_65500(masked, tmp_path, vocab_size, code):
    sets = written(masked, "megatron", tmp_path, tokenizer={"eos_id": 300, "vocab_size": vocab_size})
    assert megatron_documents(sets) == ([[256, *b"a<b>c", 300]], code)


def test_a_stored_eos_is_not_doubled(tmp_path):
    dataset = build_texts(tmp_path, ["a b", "c"], tokenizer=hub("gpt2"), eos=True)
    assert megatron_documents(written(dataset, "megatron", tmp_path / "one"))[0] == [[64, 275, 50256], [66, 50256]]
    sets = written(dataset, "megatron", tmp_path / "two", tokenizer={"bos_id": 7})
    assert megatron_documents(sets)[0] == [[7, 64, 275, 50256], [7, 66, 50256]]


@pytest.mark.parametrize(("dtype", "magic"), [("uint16", [20240520, 1]), ("uint32", [20240801, 7])])
def test_llmc_files_hold_a_header_and_the_tokens_as_stored(gpt2, tmp_path, dtype, magic):
    paths = [path for (path,) in written(gpt2, "llmc", tmp_path, tokenizer={"dtype": dtype})]
    arrays = [np.fromfile(path, dtype, offset=1024) for path in paths]
    for path, array in zip(paths, arrays, strict=True):
        assert np.fromfile(path, "<i4", 256).tolist() == [*magic, len(array), *[0] * 253]
    assert len(paths) > 1 and np.concatenate(arrays).tolist() == joined(gpt2, "tokens").tolist()


def llmc_sizes(dataset, out, split="train"):
    sets = written(dataset, "llmc", out, split)
    arrays = [np.fromfile(path, "<u2", offset=1024) for (path,) in sets]
    assert np.concatenate(arrays).tolist() == joined(dataset, "tokens", split).tolist()
    assert {array[0] for array in arrays} == {dataset.manifest.tokenizer.bos_id}
    return list(map(len, arrays))


def test_llmc_gets_no_short_file_at_least_two_of_train_and_none_too_long(tmp_path, monkeypatch):
    texts = [f"{n:09}" for n in range(41)]
    dataset = build_texts(tmp_path, texts, shard_tokens=100, validation=Quota(first=20))
    assert [shard.tokens for shard in dataset["train"].entries()] == [100, 100, 10]
    assert (llmc_sizes(dataset, tmp_path / "a"), llmc_sizes(dataset, tmp_path / "a", "validation")) == (
        [100, 110],
        [200],
    )
    monkeypatch.setattr(llmc, "LEAST_TOKENS", 10**6)
    assert llmc_sizes(dataset, tmp_path / "b") == [100, 110]
    monkeypatch.setattr(llmc, "_MOST_TOKENS", 60)
    assert llmc_sizes(dataset, tmp_path / "c") == [30] * 7


def test_one_giant_document_stays_in_one_llmc_file_with_a_warning(tmp_path):
    dataset = build_texts(tmp_path, ["a" * 500, "b"])
    assert llmc_sizes(dataset, tmp_path / "llmc") == [503]
    layout = layout_of(dataset, "llmc", tmp_path)
    assert "modded-nanogpt needs two" in " ".join(layout.warnings({"train": sets_of(layout, dataset)}))


@pytest.mark.parametrize(
    ("given", "revision", "option", "wanted"),
    [
        ("owner/name@v2", "abc", None, "owner/name"),
        ("/models/a@b/tokenizer.json", None, None, "/models/a@b"),
        ("/models/folder", None, "owner/name", "owner/name"),
    ],
)
def test_datatroves_metadata_has_the_name_that_nanotron_is_told(gpt2, tmp_path, given, revision, option, wanted):
    manifest = msgspec.structs.replace(gpt2.manifest, recipe=gpt2.manifest.recipe | {"tokenizer": given})
    dataset, options = Dataset(gpt2.root, manifest), {"tokenizer": {"revision": revision}, "tokenizer_name": option}
    (*_, metadata), *_ = written(dataset, "datatrove", tmp_path, **options)
    assert metadata.read_text().startswith(f"{wanted}|2\n")
    # Release 0.1 wrote the name as it was given, to a file with the shard's stem.
    assert gpt2["train"].entry_of(0).stem not in metadata.name
    usage = layout_of(dataset, "datatrove", tmp_path, **options).usage({"train": []})
    assert yaml.safe_load(code_for("nanotron, in", usage))["tokenizer"] == {
        "tokenizer_name_or_path": wanted,
        "tokenizer_revision": revision,
    }


def test_datatrove_keeps_the_mask_and_trains_on_the_eos(masked, tmp_path):
    ((tokens, index, metadata, loss),) = written(masked, "datatrove", tmp_path, eos_token="<|bos|>")
    assert np.fromfile(tokens, "<u2").tolist() == [*b"a<b>c", 256]
    assert np.fromfile(index, "<u8").tolist() == [6]
    assert metadata.read_text().splitlines()[:2] == ["bytes|2", "6"]
    assert list(loss.read_bytes()) == [1, 1, 0, 0, 1, 1]


def test_olmo_has_no_numpy_header_and_a_line_for_each_document(tmp_path):
    rows = [{"text": "ab", "id": "one,\ntwo"}, {"text": "c", "id": "3"}]
    dataset = build_texts(tmp_path, rows, source={"id_field": "id"})
    ((tokens, table),) = written(dataset, "olmo", tmp_path / "olmo", eos_token="<|bos|>")
    assert np.fromfile(tokens, "<u2").tolist() == [97, 98, 256, 99, 256]
    assert gzip.decompress(table.read_bytes()) == b'0,3,"one,\\ntwo",corpus/a.jsonl,1\n3,5,3,corpus/a.jsonl,2\n'


def test_olmos_table_holds_no_formula_and_keeps_ids_apart(tmp_path):
    ids = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "'=1+1", "a=1"]
    rows = [{"text": f"text {n}", "id": each} for n, each in enumerate(ids)]
    dataset = build_texts(tmp_path, rows, source={"id_field": "id"})
    ((_, table),) = written(dataset, "olmo", tmp_path / "olmo", eos_token="<|bos|>")
    cells = [row[2] for row in csv.reader(gzip.decompress(table.read_bytes()).decode().splitlines())]
    assert cells == ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", "\\t=1", "''=1+1", "a=1"]


def test_hf_has_a_row_for_each_document(gpt2, tmp_path):
    rows = [row for (path,) in written(gpt2, "hf", tmp_path) for row in pq.read_table(path).to_pylist()]
    for row, document in zip(rows, gpt2["train"], strict=True):
        ids = document.tokens.tolist()
        assert (row.pop("input_ids"), row.pop("labels")) == (ids, [-100, *ids[1:]])
        assert (row.pop("attention_mask"), row.pop("copies")) == ([1] * len(ids), None)
        assert row == {name: np.asarray(getattr(document, name)).tolist() for name in row}
    layout = layout_of(gpt2, "hf", tmp_path)
    sets = layout.file_sets("a-b", list(gpt2["train"].entries()))
    card = layout.descriptions({"a-b": sets}, "")["README.md"]
    (listed,) = json.loads(card.splitlines()[1].removeprefix(b"configs: "))[0]["data_files"]
    assert listed == {"split": "a_b", "path": [f"shards/a-b/{files.stem}.parquet" for files in sets]}


@given(sizes=st.lists(st.integers(1, 12), min_size=1, max_size=12), length=st.integers(2, 9))
def test_fixed_rows_start_with_one_bos_and_lose_no_token(sizes, length):
    documents = [np.array([0, *range(100 * n + 1, 100 * n + size + 1)]) for n, size in enumerate(sizes)]
    found = []
    with fixed_rows(length, 0, lambda tokens, sizes: found.extend(zip(tokens.tolist(), sizes, strict=True))) as add:
        list(map(add, documents))
    rows = [{"tokens": tokens, "length": size} for tokens, size in found]
    assert all(len(row["tokens"]) == length and row["tokens"][0] == 0 != row["tokens"][1] for row in rows)
    assert all(row["length"] == length for row in rows[:-1]) and not any(rows[-1]["tokens"][rows[-1]["length"] :])
    kept = [token for row in rows for token in row["tokens"][: row["length"]]]
    assert list(filter(None, kept)) == [token for document in documents for token in document[1:]]
    assert all(kept[kept.index(document[1]) - 1] == 0 for document in documents)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("megatron", {}, r"declares none. Name one with --eos-token .*<\|bos\|>"),
        ("olmo", {"eos_token": "<|bso|>"}, r'Did you mean "<\|bos\|>"'),
        ("llmc", {"eos_token": "<|bos|>"}, "no use for --eos-token"),
        ("llmc", {"name": "../up"}, "cannot be part of a file name"),
        ("hf", {"sequence_length": 1}, "at least 2"),
    ],
)
def test_wrong_settings_are_named(masked, tmp_path, kind, options, message):
    with pytest.raises(UsageError, match=message):
        layout_of(masked, kind, tmp_path, **options)


def test_what_a_format_cannot_hold_is_refused(masked, tmp_path):
    (shard,) = masked["train"].entries()
    with pytest.raises(UsageError, match="lower --shard-tokens"):
        layout_of(masked, "parameter-golf", tmp_path).divide("train", [msgspec.structs.replace(shard, tokens=2**31)])
    with pytest.raises(UsageError, match="16-bit ids"):
        layout_of(masked, "parameter-golf", tmp_path, {"dtype": "uint32"}).divide("train", [shard])


def test_warnings_come_only_where_they_apply(gpt2, masked, tmp_path):
    def warned(dataset, kind, validation=None, **options):
        layout = layout_of(dataset, kind, tmp_path, **options)
        splits = {name: sets_of(layout, dataset, name) for name in dataset.splits}
        if validation:
            splits["validation"] = [msgspec.structs.replace(splits["validation"][0], tokens=validation)]
        text = " ".join(layout.warnings(splits))
        return [word for word in ("discards the mask", "not shuffled", "10,485,760") if word in text]

    assert warned(gpt2, "llmc") == ["not shuffled", "10,485,760"]
    assert warned(masked, "llmc", validation=10_485_762) == ["discards the mask"]
    assert (
        warned(masked, "megatron", eos_token="<|bos|>")
        == warned(masked, "hf", sequence_length=8)
        == ["discards the mask"]
    )
    assert warned(gpt2, "megatron") == warned(masked, "hf") == warned(masked, "datatrove", eos_token="<|bos|>") == []


def test_no_other_split_falls_into_the_globs_of_train_and_validation(masked, tmp_path):
    layout = layout_of(masked, "parameter-golf", tmp_path)
    splits = [
        layout.divide(split, list(masked["train"].entries())) for split in ("train", "validation", "val", "train_2")
    ]
    names = [Path(name) for sets in splits for name in layout.links(sets)]
    globs = (
        "data/fineweb_train_*",
        "data/fineweb_val_*",
        "data_bytes/fineweb_train_*",
        "data_bytes/fineweb_val_bytes_*",
    )
    assert [sum(name.match(f"{glob}.bin") for name in names) for glob in globs] == [1, 1, 1, 1]


def test_a_damaged_shard_is_not_published(tmp_path):
    dataset = build_texts(tmp_path, ["some text"])
    path = Path(dataset.root, dataset["train"].shard(0).entry.files.tokens.path)
    path.write_bytes(path.read_bytes()[:-2] + b"x\0")
    with pytest.raises(DatasetError, match="checksum"):
        written(dataset, "llmc", tmp_path / "export")
    assert list((tmp_path / "export").iterdir()) == []
