"""MosaicML's StreamingDataset reads the mds export, by the code that it printed. scripts/check_trainers runs this."""

import pytest
from advice import run_advice
from trainers.cases import WEIGHTS, case, shares_in, usage_of  # noqa: F401


def loaded(usage, cache):
    return run_advice("MosaicML", usage, cache=str(cache), batch_size=4)["data"]


def test_documents(case, tmp_path):
    samples = list(loaded(case.usage("mds"), tmp_path)[case.split])
    for name in ("tokens", "byte_lengths", "text_mask"):
        assert [each[name].tolist() for each in samples[: len(case.documents)]] == [
            getattr(document, name).tolist() for document in case.documents
        ]
    assert [(each["source"], each["id"]) for each in samples] == [
        (document.source, document.id or document.hash.hex()) for document in case.documents
    ]


def test_rows_of_one_length_in_a_data_loader(case, tmp_path):
    import torch
    from streaming import StreamingDataLoader

    batches = StreamingDataLoader(loaded(case.usage("mds32"), tmp_path)[case.split], batch_size=4)
    tokens, bos = torch.cat([batch["tokens"] for batch in batches]), case.tokenizer.bos_id
    assert tokens.shape[1] == 32 and (tokens[:, 0] == bos).all()
    assert tokens[tokens != bos].tolist() == [token for d in case.documents for token in d.tokens[1:].tolist()]


@pytest.mark.parametrize("kind", ["mds", "mds32"])
def test_an_epoch_has_the_recipes_weights(kind, tmp_path):
    samples = loaded(usage_of("mixed", kind), tmp_path)["train"]
    assert shares_in(each["tokens"] for each in samples) == pytest.approx(WEIGHTS, abs=0.02)
