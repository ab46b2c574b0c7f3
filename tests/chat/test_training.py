"""Conversations in the loader and in the exports."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from chat_support import START, STOP, build_chats, chat, chat_tokenizer

from tokenmill.pipelines import export
from tokenmill.reader import BitsPerByte, EvalLoader, Loader
from tokenmill.schemas import Export, UsageError

from support import build_from, sources_in

ROWS = [chat(*["a", "b" * size] * turns) for size, turns in ((1, 1), (9, 2), (5, 3), (30, 1))]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Its template writes the BOS's id at every turn."""
    return build_chats(tmp_path_factory.mktemp("chats"), ROWS, config={"bos_token": START})


def segments(loader):
    for batch in loader:
        for inputs, ids, positions in zip(batch.inputs, batch.segment_ids, batch.position_ids, strict=True):
            for segment in range(1, ids.max() + 1):
                assert positions[ids == segment].tolist() == list(range((ids == segment).sum()))
                yield inputs[ids == segment].tolist()


@pytest.mark.parametrize(("packing", "length"), [(None, 100), ("concatenate", 999)])
def test_documents_are_found_by_the_table_and_only_the_assistant_is_trained_on(dataset, packing, length):
    loader = Loader(dataset, sequence_length=length, batch_size=2, packing=packing)
    assert sorted(segments(loader)) == sorted(document.tokens.tolist() for document in dataset["train"])
    batches = list(loader)
    assert all(np.array_equal(batch.loss_mask, batch.text_mask) for batch in batches)
    assert sum(batch.loss_mask.sum() for batch in batches) == dataset["train"].entry.scored_tokens


def test_a_conversation_that_is_too_long_is_an_error_or_is_left_out(dataset):
    sizes = sorted(len(document.tokens) for document in dataset["train"])
    with pytest.raises(UsageError, match=f"2 documents of more than {sizes[1]} tokens.* to {sizes[-1]}, leave them"):
        Loader(dataset, sequence_length=sizes[1], batch_size=1)
    loader = Loader(dataset, sequence_length=sizes[1], batch_size=1, skip_long=True)
    assert (sorted(map(len, segments(loader))), loader.skipped_documents) == (sizes[:2], 2)
    with pytest.raises(UsageError, match="4 documents"):
        Loader(dataset, sequence_length=5, batch_size=1, skip_long=True)


def test_plain_texts_beside_conversations_are_cut_as_needed(tmp_path):
    sources = sources_in(tmp_path, chats=(ROWS, {"chat_field": "messages"}), texts=["c" * 500])
    dataset = build_from(tmp_path, tmp_path / "out", sources=sources, tokenizer=chat_tokenizer(tmp_path))
    batches = Loader(dataset, sequence_length=100, batch_size=2)
    assert sum(batch.text_mask.sum() for batch in batches) == dataset["train"].entry.scored_tokens


def test_bits_per_byte_count_the_assistants_bytes(dataset):
    score = BitsPerByte(loader := EvalLoader(dataset, "train", sequence_length=100, batch_size=2))
    for batch in loader:
        score.update(batch, np.ones(batch.labels.shape))
    assert score.result().scored_bytes == 1 + 18 + 15 + 30 + 7 * len(STOP)


@pytest.mark.parametrize("bos", [START, "<|endoftext|>"])
def test_the_hf_export_has_the_templates_ids_and_labels(tmp_path, bos):
    sources = sources_in(tmp_path, chats=([chat("a", "b")], {"chat_field": "messages"}), texts=["c"])
    tokenizer = chat_tokenizer(tmp_path, bos_token=bos)
    dataset = build_from(tmp_path, tmp_path / "out", sources=sources, tokenizer=tokenizer, eos=True)
    export(dataset.root, Export(format="hf", out=str(tmp_path / "hf")))
    first, second = pq.read_table(tmp_path / "hf/shards/train").to_pylist()

    def spelt(ids):
        return b"".join(dataset.vocabulary["bytes"][each].as_py() for each in ids if each != -100).decode()

    assert spelt(first["input_ids"]) == f"{START}user\na{STOP}\n{START}assistant\nb{STOP}\n"
    assert [spelt(first["labels"]), spelt(second["labels"]), spelt(second["input_ids"])] == [
        f"b{STOP}",
        f"c{STOP}",
        f"{bos}c{STOP}",
    ]
    assert first["assistant_masks"] == [int(label != -100) for label in first["labels"]]

    (batch,) = Loader(dataset, sequence_length=99, batch_size=1)
    assert spelt(batch.labels[batch.loss_mask]).startswith(f"b{STOP}c{STOP}")


def test_an_export_that_would_lose_the_mask_is_refused_unless_it_is_asked_for(dataset, tmp_path):
    out = str(tmp_path / "export")
    with pytest.raises(UsageError, match="cannot hold this dataset's mask"):
        export(dataset.root, Export(format="megatron", out=out))
    with pytest.raises(UsageError, match="cannot keep conversations whole"):
        export(dataset.root, Export(format="mds", out=out, sequence_length=8, discard_mask=True))
    with pytest.raises(UsageError, match="cannot hold this dataset's mask"):
        build_chats(tmp_path, ROWS, exports=(Export(format="llmc", out=out),))
    assert not (tmp_path / "out").exists() and not (tmp_path / "export").exists()
    assert (
        "discards the mask" in export(dataset.root, Export(format="megatron", out=out, discard_mask=True)).warnings[0]
    )

    export(dataset.root, Export(format="olmo", out=str(tmp_path / "olmo")))
    (mask,) = (tmp_path / "olmo/shards/train").glob("*.mask")
    assert sum(mask.read_bytes()) == dataset["train"].entry.scored_tokens
