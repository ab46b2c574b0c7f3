"""The usual way to tokenize conversations, in batches and on every core: TOKENIZER OUT FILE..."""

import os
import sys

from datasets import load_dataset
from transformers import AutoTokenizer

if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer, cores = AutoTokenizer.from_pretrained(sys.argv[1]), os.cpu_count()
    rows = load_dataset("json", data_files=sys.argv[3:], split="train", cache_dir=sys.argv[2], num_proc=cores)
    rows.map(
        lambda batch: {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)},
        batched=True,
        num_proc=cores,
        remove_columns=["messages"],
    )
