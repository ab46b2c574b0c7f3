"""An export of conversations in transformers' Trainer. scripts/check_trainers runs this."""

import os
from pathlib import Path

import datasets
import transformers

DATA = Path(os.environ["TOKENMILL_TRAINER_DATA"])


def test_a_tiny_model_learns_the_answers(tmp_path):
    rows = datasets.load_dataset(str(DATA / "chats-hf"), cache_dir=str(tmp_path))
    tokenizer = transformers.AutoTokenizer.from_pretrained(DATA / "chats-dataset" / "tokenizer")
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    options = {"max_steps": 20, "learning_rate": 0.02, "per_device_train_batch_size": 4, "use_cpu": True}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(tmp_path, save_strategy="no", disable_tqdm=True, **options),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        rows["train"],
        rows["validation"],
    )
    labels = next(iter(trainer.get_eval_dataloader()))["labels"][0]
    assert tokenizer.decode(labels[labels != -100]) == "The wheel turns.<|im_end|>"
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    print(f"validation loss: {before:.2f} before, {after:.2f} after 20 steps")
    assert after < before / 2
