"""Each trainer's loader returns our documents, by the code that was printed. scripts/check_trainers runs this."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import xxhash
import yaml
from advice import code_for, run_advice
from trainers.cases import WEIGHTS, case, shares_in, usage_of  # noqa: F401


def test_megatron(case):
    from megatron.core.datasets.indexed_dataset import DType, IndexedDataset

    found = []
    for prefix in case.paths("megatron"):
        indexed = IndexedDataset(prefix)
        assert indexed.document_indices.tolist() == list(range(len(indexed) + 1))
        assert indexed[0].dtype == DType.optimal_dtype(case.tokenizer.vocab_size)
        found += [indexed[index].tolist() for index in range(len(indexed))]
    assert sorted(found) == sorted(case.framed)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    import torch.distributed

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def blended(usage, sizes, cache):
    """Megatron's train and validation sets, made as its pretrain_gpt.py makes them from the printed flag."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list
    from megatron.core.tokenizers import MegatronTokenizer

    flag, path = shlex.split(code_for("Megatron", usage))
    assert flag == "--per-split-data-args-path"
    (heading,) = (line for line in usage if line.startswith("Megatron"))
    eod = int(heading.rstrip(":").split()[-1])
    with open(path) as file:
        blend = json.load(file)
    tokenizer = MegatronTokenizer.from_pretrained(metadata_path={"library": "null"}, vocab_size=300_000)
    flags = dict.fromkeys(
        ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"), False
    )
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=64,
        blend_per_split=[get_blend_from_list(blend[split]) for split in ("train", "valid", "test")],
        tokenizer=tokenizer,
        path_to_cache=str(cache),
        **flags,
    )
    train, validation, test = BlendedMegatronDatasetBuilder(GPTDataset, [*sizes, 0], lambda: True, config).build()
    assert test is None
    return {"train": train, "validation": validation}, eod


def test_megatrons_blend_goes_on_for_three_epochs_in_which_every_document_comes(case, tmp_path, one_rank):
    size = 3 * sum(map(len, case.framed)) // 64 + 1
    data, eod = blended(case.usage("megatron"), [size, size], tmp_path)
    assert len(data[case.split]) >= size and eod == case.eos
    seen = np.concatenate([data[case.split][index]["tokens"] for index in range(size)])
    found, once = np.bincount(seen, minlength=300_000), np.bincount(np.concatenate(case.framed), minlength=300_000)
    assert (found >= 2 * once).all() and (found <= 4 * once).all()


def test_megatrons_blend_has_the_recipes_weights(tmp_path, one_rank):
    data, _ = blended(usage_of("mixed", "megatron"), [2000, 50], tmp_path)
    assert shares_in(data["train"][index]["tokens"] for index in range(2000)) == pytest.approx(WEIGHTS, abs=0.02)
    assert len(data["validation"][49]["tokens"]) == 64


def test_datatrove(case):
    from datatrove.tools.check_dataset import load_dataset_bytes, load_doc_ends

    dtype, found, windows, losses = np.dtype(case.tokenizer.dtype), [], [], []
    for path in case.paths("datatrove"):
        with open(f"{path}.index", "rb") as index, open(path, "rb") as tokens:
            ends = load_doc_ends(index)
            own = [np.frombuffer(data, dtype).tolist() for data in load_dataset_bytes(tokens, ends, dtype.itemsize)]
        found += own
        flat = np.concatenate(own)
        windows += flat[: len(flat) // 16 * 16].reshape(-1, 16).tolist()
        if case.masked:
            with open(f"{path}.loss", "rb") as file:
                losses += [bool(flag) for data in load_dataset_bytes(file, ends, 1) for flag in data]
    assert found == case.framed
    assert not case.masked or losses == case.loss_mask()
    folder = run_advice("datatrove", case.usage("datatrove"), seq_len=15)["data"][case.split]
    assert [folder[index]["input_ids"].tolist() for index in range(len(folder))] == windows


def test_nanotrons_settings_name_a_tokenizer_that_loads_and_a_folder_for_each_source():
    from datatrove.utils.dataset import DatatroveFolderDataset
    from transformers import AutoTokenizer

    settings = yaml.safe_load(code_for("nanotron", usage_of("mixed", "datatrove")))
    name, dataset = settings["tokenizer"]["tokenizer_name_or_path"], settings["dataset"]
    assert len(AutoTokenizer.from_pretrained(name)) == 50257
    found = {}
    for folder, weight in zip(dataset["dataset_folder"], dataset["dataset_weights"], strict=True):
        assert {path.read_text().split("|")[0] for path in Path(folder).glob("*.metadata")} == {name}
        rows = DatatroveFolderDataset(folder, 7, recursive=False)
        (source,) = shares_in(rows[index]["input_ids"] for index in range(len(rows)))
        found[source] = weight
    assert found == pytest.approx(WEIGHTS)


def test_olmos_mixture_has_the_recipes_weights(tmp_path):
    sizes = {"sequence_length": 4, "requested_tokens": 8000, "global_batch_size": 40}
    rows = run_advice("OLMo", usage_of("mixed", "olmo"), work_dir=str(tmp_path), **sizes)["configs"]["train"].build()
    rows.prepare()
    assert shares_in(rows[index]["input_ids"] for index in range(len(rows))) == pytest.approx(WEIGHTS, abs=0.03)


def test_olmo(case, tmp_path):
    from olmo_core.data.utils import iter_document_indices, load_array_slice

    paths, dtype, found = case.paths("olmo"), np.dtype(case.tokenizer.dtype).type, []
    for path in paths:
        spans = list(iter_document_indices(path, eos_token_id=case.eos, dtype=dtype))
        assert spans == list(iter_document_indices(path, use_array_if_local=False, dtype=dtype))
        found += [load_array_slice(path, start, end, dtype).tolist() for start, end in spans]
    assert found == case.framed
    made = run_advice("OLMo", case.usage("olmo"), sequence_length=1, work_dir=str(tmp_path))
    windows = made["configs"][case.split].build()
    items = [windows[index] for index in range(len(windows))]
    assert [item["input_ids"].item() for item in items] == [token for tokens in case.framed for token in tokens]
    assert not case.masked or [item["label_mask"].item() for item in items] == case.loss_mask()


def test_datasets_and_datatrove_read_the_texts(case):
    from datasets import load_dataset
    from datatrove.pipeline.readers import JsonlReader

    wanted = [document.hash for document in case.documents]
    rows = load_dataset("json", data_files=case.paths("jsonl"), split="train")
    assert [xxhash.xxh3_128_digest(text.encode()) for text in rows["text"]] == wanted
    paths = map(Path, case.paths("jsonl"))
    documents = [each for path in paths for each in JsonlReader(str(path.parent), glob_pattern=path.name)()]
    assert [(each.id, each.text) for each in documents] == list(zip(rows["id"], rows["text"], strict=True))


def test_datasets_by_document(case):
    rows = run_advice("datasets", case.usage("hf"))["data"][case.split]
    for name in ("tokens", "byte_lengths", "text_mask", "source", "file", "row", "id"):
        assert list(rows[name]) == [np.asarray(getattr(document, name)).tolist() for document in case.documents]


def test_datasets_in_rows_as_transformer_lens_takes_them(case, tmp_path):
    from datasets import load_dataset

    rows = load_dataset(str(case.folder / "hf32"), split=case.split, cache_dir=str(tmp_path))
    rows.set_format("torch", columns=["tokens"])
    tokens, bos = rows[:]["tokens"], case.tokenizer.bos_id
    assert tokens.shape == (len(rows), 32) and (tokens[:, 0] == bos).all()
    assert tokens[tokens != bos].tolist() == [token for d in case.documents for token in d.tokens[1:].tolist()]
