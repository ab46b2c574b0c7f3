"""Each trainer's own reader returns our documents. scripts/check_trainers runs this."""

import os
from pathlib import Path

import numpy as np
import pytest

from tokenmill.reader import Dataset

DATA = Path(os.environ["TOKENMILL_TRAINER_DATA"])


class Case:
    def __init__(self, name, split):
        self.folder, self.split = DATA / name, split
        dataset = Dataset.open(self.folder / "dataset")
        self.tokenizer, self.documents = dataset.manifest.tokenizer, list(dataset[split])
        self.eos = {"gpt2": 50256, "wide": 2, "masked": 256}[name]
        self.masked = name == "masked"
        # Only "wide" has a BOS of its own, and stores the EOS.
        self.framed = [
            d.tokens.tolist() if name == "wide" else [*d.tokens[1:].tolist(), self.eos] for d in self.documents
        ]
        assert dataset.manifest.version == 2 and len(self.documents) >= 9

    def latest(self, kind):
        return self.folder / kind / (self.folder / kind / "latest.txt").read_text().strip()

    def paths(self, kind):
        return (self.latest(kind) / f"{self.split}.txt").read_text().splitlines()

    def loss_mask(self):
        return [flag for document in self.documents for flag in (*document.text_mask[1:].tolist(), True)]


@pytest.fixture(params=[f"{name} {split}" for name in ("gpt2", "wide", "masked") for split in ("train", "validation")])
def case(request):
    return Case(*request.param.split())


def test_megatron(case):
    from megatron.core.datasets.indexed_dataset import DType, IndexedDataset

    found = []
    for prefix in case.paths("megatron"):
        indexed = IndexedDataset(prefix)
        assert indexed.document_indices.tolist() == list(range(len(indexed) + 1))
        assert indexed[0].dtype == DType.optimal_dtype(case.tokenizer.vocab_size)
        found += [indexed[index].tolist() for index in range(len(indexed))]
    assert found == case.framed


def test_datatrove(case):
    from datatrove.tools.check_dataset import load_dataset_bytes, load_doc_ends
    from datatrove.utils.dataset import DatatroveFolderDataset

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
    folder = DatatroveFolderDataset(str(case.latest("datatrove") / "data" / case.split), 15, token_size=dtype.itemsize)
    assert [folder[index]["input_ids"].tolist() for index in range(len(folder))] == windows


def test_olmo(case, tmp_path):
    from olmo_core.data import NumpyDatasetDType, NumpyFSLDatasetConfig, TokenizerConfig
    from olmo_core.data.utils import iter_document_indices, load_array_slice

    paths, dtype, found = case.paths("olmo"), np.dtype(case.tokenizer.dtype).type, []
    for path in paths:
        spans = list(iter_document_indices(path, eos_token_id=case.eos, dtype=dtype))
        assert spans == list(iter_document_indices(path, use_array_if_local=False, dtype=dtype))
        found += [load_array_slice(path, start, end, dtype).tolist() for start, end in spans]
    assert found == case.framed
    windows = NumpyFSLDatasetConfig(
        paths=paths,
        dtype=NumpyDatasetDType(case.tokenizer.dtype),
        label_mask_paths=[f"{path}.mask" for path in paths] if case.masked else None,
        tokenizer=TokenizerConfig(vocab_size=case.tokenizer.vocab_size, eos_token_id=case.eos, pad_token_id=case.eos),
        sequence_length=1,
        work_dir=str(tmp_path),
    ).build()
    items = [windows[index] for index in range(len(windows))]
    assert [item["input_ids"].item() for item in items] == [token for tokens in case.framed for token in tokens]
    assert not case.masked or [item["label_mask"].item() for item in items] == case.loss_mask()


def test_datasets_by_document(case, tmp_path):
    from datasets import load_dataset

    rows = load_dataset(str(case.latest("hf")), split=case.split, cache_dir=str(tmp_path))
    for name in ("tokens", "byte_lengths", "text_mask", "source", "file", "row", "id"):
        assert list(rows[name]) == [np.asarray(getattr(document, name)).tolist() for document in case.documents]


def test_datasets_in_rows_as_transformer_lens_takes_them(case, tmp_path):
    from datasets import load_dataset

    rows = load_dataset(str(case.folder / "hf32"), split=case.split, cache_dir=str(tmp_path))
    rows.set_format("torch", columns=["tokens"])
    tokens, bos = rows[:]["tokens"], case.tokenizer.bos_id
    assert tokens.shape == (len(rows), 32) and (tokens[:, 0] == bos).all()
    assert tokens[tokens != bos].tolist() == [token for d in case.documents for token in d.tokens[1:].tolist()]
