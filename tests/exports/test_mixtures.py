"""Sources get files of their own where a format can mix them, and the printed code gives the recipe's shares."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from advice import code_for, run_advice
from exports.support import layout_of, sets_of
from msgspec.structs import replace

from tokenmill.exports import megatron
from tokenmill.exports.file_sets import folder_of
from tokenmill.pipelines import export, refresh
from tokenmill.reader import Dataset
from tokenmill.schemas import Export, Quota

from servers import gcs  # noqa: F401
from support import build_from, hub, make_texts, sources_in, write

WEIGHTS = {"web": 1, "Code/é": 3, "unused": 0}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    sources = sources_in(folder, a=make_texts(60), b=make_texts(40, 1, 5), c=make_texts(3, 2))
    sources = [replace(each, name=name, weight=WEIGHTS[name]) for each, name in zip(sources, WEIGHTS, strict=True)]
    settings = {"tokenizer": hub("gpt2"), "validation": Quota(docs=6), "shard_tokens": 300, "shuffle_seed": 1}
    return build_from(folder, folder / "out", sources=tuple(sources), **settings)


@pytest.fixture(autouse=True)
def datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def framed(dataset, source=None, split="train"):
    return [token for d in dataset[split] if source in (None, d.source) for token in (*d.tokens[1:].tolist(), 50256)]


def blend_in(path):
    blends = json.loads(Path(path).read_text()).items()
    return {split: words and dict(zip(words[1::2], map(float, words[::2]), strict=True)) for split, words in blends}


def test_megatrons_blend_has_each_sources_weight_and_validation_has_one_prefix(mixed, tmp_path, monkeypatch):
    monkeypatch.setattr(megatron, "LEAST_TOKENS", 500)
    done = export(mixed.root, Export(format="megatron", out=str(tmp_path)))
    blend = blend_in(code_for("Megatron", done.usage).removeprefix("--per-split-data-args-path "))
    mixture = json.loads(Path(done.folder, "mixture.json").read_text())
    assert {each["source"]: len(each["paths"]) for each in mixture} == {"web": 2, "Code/é": 1}
    for each in mixture:
        tokens = [np.fromfile(f"{prefix}.bin", "<u2") for prefix in each["paths"]]
        assert np.concatenate(tokens).tolist() == framed(mixed, each["source"])
        shares = np.array(list(map(len, tokens))) / sum(map(len, tokens)) * WEIGHTS[each["source"]] / 4
        assert [blend["train"].pop(prefix) for prefix in each["paths"]] == pytest.approx(shares)
    (validation,) = blend["valid"]
    assert np.fromfile(f"{validation}.bin", "<u2").tolist() == framed(mixed, split="validation")
    assert (blend["train"], blend["test"]) == ({}, None)


def test_a_refresh_writes_only_megatrons_last_prefix_again_and_none_is_tiny(tmp_path, monkeypatch):
    monkeypatch.setattr(megatron, "LEAST_TOKENS", 30)
    corpus = write(tmp_path / "in/a.jsonl", [f"{n:09}" for n in range(17)]).parent
    dataset = build_from(corpus, tmp_path / "out", shard_tokens=10)
    settings = Export(format="megatron", out=str(tmp_path / "export"), eos_token="<|bos|>")
    before = blend_in(f"{export(dataset.root, settings).folder}/blend.json")["train"]
    write(corpus / "b.jsonl", [f"b{n:08}" for n in range(3)])
    refresh(dataset.root)
    done = export(dataset.root, settings)
    after = blend_in(f"{done.folder}/blend.json")["train"]
    assert ([*before.values()], [*after.values()]) == ([80, 90], [80, 80, 40])
    assert (len(before.keys() & after), done.skipped_shards) == (1, 8)
    assert done.usage[-1].endswith("--eval-iters 0")

    monkeypatch.setattr(megatron, "_MOST_PREFIXES", 2)
    later = Dataset.open(dataset.root)
    assert [each.tokens for each in sets_of(layout_of(later, "megatron", tmp_path, eos_token="<|bos|>"), later)] == [
        160,
        40,
    ]


def token_shares(rows):
    tokens = Counter()
    for row in rows:
        tokens[row["source"]] += len(row["tokens"])
    return {name: count / tokens.total() for name, count in tokens.items()}


def test_the_code_for_datasets_gives_the_weights_in_tokens(mixed, tmp_path):
    data = run_advice("datasets", export(mixed.root, Export(format="hf", out=str(tmp_path / "hf"))).usage)["data"]
    assert token_shares(data["train"]) == pytest.approx({"web": 0.25, "Code/é": 0.75}, abs=0.03)
    in_use = sum(totals.tokens for name, totals in mixed["train"].entry.sources.items() if WEIGHTS[name])
    assert sum(map(len, data["train"]["tokens"])) == pytest.approx(in_use, rel=0.05)
    assert len(data["validation"]) == 6


def test_no_two_sources_share_a_folder_and_none_leaves_its_splits():
    folders = [folder_of("train", name).lower() for name in ("web", "Web", "a/b", "a_b", "..", "é", "è")]
    assert len(set(folders)) == 7 and {str(Path(folder).parent) for folder in folders} == {"data/train"}


@pytest.mark.slow
def test_the_code_for_datasets_and_for_texts_reads_a_bucket(gpt2, gcs):  # noqa: F811
    usage = {kind: export(gpt2.root, Export(format=kind, out=f"{gcs.url}/{kind}")).usage for kind in ("hf", "jsonl")}
    data, documents = run_advice("datasets", usage["hf"])["data"], run_advice("Python", usage["jsonl"])["documents"]
    for name, split in gpt2.splits.items():
        assert list(data[name]["row"]) == [each["row"] for each in documents(name)] == [each.row for each in split]


@pytest.mark.slow
def test_the_printed_command_brings_a_buckets_export_to_where_megatrons_blend_says(gpt2, gcs, tmp_path, monkeypatch):  # noqa: F811
    usage = export(gpt2.root, Export(format="megatron", out=f"{gcs.url}/some/export")).usage
    monkeypatch.chdir(tmp_path)
    subprocess.run(code_for("Megatron needs", usage).replace("python", sys.executable, 1), shell=True, check=True)
    blend = blend_in(code_for("Megatron, with", usage).removeprefix("--per-split-data-args-path "))
    assert [token for prefix in blend["train"] for token in np.fromfile(f"{prefix}.bin", "<u2")] == framed(gpt2)
