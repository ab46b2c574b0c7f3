"""The jsonl, parquet and mds exports. scripts/check_trainers reads the last with the real StreamingDataset."""

import json
import struct
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash
import zstandard
from advice import run_advice
from chat_support import chat
from exports.support import written

from tokenmill.exports import mds
from tokenmill.pipelines import export
from tokenmill.schemas import Export, InputError, Quota

from support import build_texts, hub, make_texts, write

AWKWARD = ["line\u2028separator\r\n", " \ttabs 🐕 \\u0041", "e\u0301 is not NFC", "ΑΣ  Upper\x04"]


def records(done, split="train"):
    return list(run_advice("Python", done.usage)["documents"](split))


@pytest.mark.parametrize("tokenizer", ["gpt2", "pythia", "bert"])
def test_jsonl_has_the_exact_texts_whatever_the_tokenizer_did_to_them(tmp_path, tokenizer):
    rows = [{"text": text, "id": f"id {n}", "meta": {"n": n}} for n, text in enumerate(AWKWARD)]
    source = {"id_field": "id", "keep_field": ("meta",)}
    dataset = build_texts(tmp_path, rows, source=source, tokenizer=hub(tokenizer), validation=Quota(first=1), eos=True)
    assert bool(dataset.manifest.counts.lossy) == (tokenizer != "gpt2")
    done = export(dataset.root, Export(format="jsonl", out=str(tmp_path / "texts")))
    assert records(done, "validation") + records(done) == [
        {"id": row["id"], "text": row["text"], "hash": xxhash.xxh3_128_hexdigest(row["text"].encode())}
        | {"source": "corpus", "file": "a.jsonl", "row": n, "exact": True, "fields": {"meta": row["meta"]}}
        for n, row in enumerate(rows)
    ]


def test_parquet_has_the_exact_texts_where_nanochat_looks_for_them(tmp_path):
    settings = {"tokenizer": hub("pythia"), "validation": Quota(first=130), "shard_tokens": 900, "near_copies": "keep"}
    texts = [*make_texts(200, words=5), *AWKWARD]
    dataset = build_texts(tmp_path, texts, **settings)
    assert dataset.manifest.counts.lossy and dataset["validation"].entry.shard_count > 1
    usage = export(dataset.root, Export(format="parquet", out=str(tmp_path / "texts"))).usage
    *train, validation = sorted(Path(run_advice("nanochat", usage)["DATA_DIR"]).iterdir())
    assert pq.read_table(validation)["text"].to_pylist() == texts[:130]
    assert [text for path in train for text in pq.read_table(path)["text"].to_pylist()] == texts[130:]
    assert pq.ParquetFile(validation).num_row_groups >= 64


def test_a_changed_text_that_the_sources_have_lost_is_an_error_or_is_marked(tmp_path):
    dataset = build_texts(tmp_path, ["plain", "e\u0301"], tokenizer=hub("pythia"))
    write(tmp_path / "in/a.jsonl", ["plain"])
    settings = Export(format="jsonl", out=str(tmp_path / "texts"))
    with pytest.raises(InputError, match=r"no longer have 1 text .* row 1 of a\.jsonl .* --allow-lossy"):
        export(dataset.root, settings)
    found = records(export(dataset.root, settings, allow_lossy=True))
    assert [(each["text"], each["exact"]) for each in found] == [("plain", True), ("é", False)]
    assert '"exact": false' in " ".join(export(dataset.root, settings).warnings)


def test_jsonl_says_which_bytes_of_a_conversation_are_scored_even_if_it_is_lossy(tmp_path):
    rows = [chat("naïve?", "Oui, naïve."), chat("skipped \x04 byte", "Yes.")]
    dataset = build_texts(tmp_path, rows, source={"chat_field": "messages"}, tokenizer=hub("smollm2"))
    found = records(export(dataset.root, Export(format="jsonl", out=str(tmp_path / "texts"))))
    scored = [[each["text"].encode()[start:stop].decode() for start, stop in each["scored"]] for each in found]
    assert scored == [["Oui, naïve.<|im_end|>"], ["Yes.<|im_end|>"]]
    assert dataset.manifest.counts.lossy == 1 and "\x04" in found[1]["text"]


def test_an_mds_shard_is_what_its_entry_says_and_large_shards_are_divided(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(mds, "SHARD_TOKENS", 400)
    sets, found = written(gpt2, "mds", tmp_path), []
    for shard, description in sets:
        raw, entry = zstandard.decompress(shard.read_bytes()), json.loads(description.read_text())
        for data, name in ((raw, "raw_data"), (shard.read_bytes(), "zip_data")):
            assert entry[name] == {"bytes": len(data), "hashes": {"xxh3_64": xxhash.xxh3_64_hexdigest(data)}}
        count, *offsets = np.frombuffer(raw, "<u4", entry["samples"] + 2).tolist()
        assert (count, offsets[-1], entry["column_names"][-1]) == (entry["samples"], len(raw), "tokens")
        for start, stop in pairwise(offsets):
            size = struct.unpack_from("<5I", raw, start)[-1]
            found.append(np.frombuffer(raw[stop - size + 5 : stop], "<u2").tolist())
    assert found == [document.tokens.tolist() for document in gpt2["train"]]
    assert len(sets) > gpt2["train"].entry.shard_count
