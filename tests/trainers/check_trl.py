"""TRL's SFTTrainer on plain and packed hf exports, by the code that they print. scripts/check_trainers runs this."""

import os
from pathlib import Path

import pytest
import torch
import transformers
from advice import run_advice

DATA = Path(os.environ["TOKENMILL_TRAINER_DATA"])


def trainer_for(export, folder, spread=0.02):
    """A trainer of a tiny model, whose weights are drawn with this standard deviation."""
    usage = (DATA / f"{export}.usage").read_text().splitlines()
    tokenizer = transformers.AutoTokenizer.from_pretrained(DATA / "chats-dataset" / "tokenizer")
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=spread, **sizes)
    options = {
        "output_dir": folder,
        "max_steps": 20,
        "learning_rate": 0.05,
        "per_device_train_batch_size": 2,
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    names = {"model": transformers.LlamaForCausalLM(config), "tokenizer": tokenizer, "options": options}
    return run_advice("TRL, with", usage, data=run_advice("datasets", usage)["data"], **names)["trainer"]


@pytest.mark.parametrize("export", ["chats-hf", "chats-packed", "texts-hf", "texts-packed"])
def test_a_tiny_model_learns(export, tmp_path):
    trainer = trainer_for(export, tmp_path)
    labels = torch.cat([batch["labels"].ravel() for batch in trainer.get_eval_dataloader()])
    scored = trainer.processing_class.decode(labels[labels != -100])
    if export.startswith("chats"):
        assert scored == "The wheel turns.<|im_end|>" * 4
    else:
        assert scored.count("The mill stands where the river narrows") == 4
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    print(f"{export}: validation loss {before:.2f} before, {after:.2f} after 20 steps")
    assert after < before / 2


def test_packed_conversations_do_not_see_each_other(tmp_path):
    """With large weights, a token's loss depends much on its context. Each evaluation is one batch."""
    plain, packed = (trainer_for(export, tmp_path, spread=1.0) for export in ("chats-hf", "chats-packed"))
    assert len(packed.eval_dataset) < len(plain.eval_dataset)
    wanted = plain.evaluate()["eval_loss"]
    assert packed.evaluate()["eval_loss"] == pytest.approx(wanted, rel=1e-4)
    run_together = packed.eval_dataset.remove_columns("seq_lengths")
    assert packed.evaluate(run_together)["eval_loss"] != pytest.approx(wanted, rel=1e-4)
