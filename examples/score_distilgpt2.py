"""Score distilgpt2 on the validation split of a dataset built with --tokenizer openai-community/gpt2.

    python examples/score_distilgpt2.py DIR
    torchrun --nproc-per-node 3 examples/score_distilgpt2.py DIR --batch-size 2

It needs torch and transformers. The batch size and the number of ranks change the result only by float32 rounding.
"""

import argparse
import dataclasses
import json
import os
import sys

import torch
import torch.distributed as distributed
from transformers import AutoModelForCausalLM

from tokenmill.reader import Batch, BitsPerByte, Dataset, EvalLoader
from tokenmill.reader.pytorch import TorchLoader
from tokenmill.schemas import TokenmillError


@torch.no_grad()
def losses_of(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    # Each token attends to the earlier ones of its own document, so that packing changes nothing.
    visible = (batch.segment_ids[:, :, None] == batch.segment_ids[:, None, :]).tril()
    mask = torch.where(visible, 0, torch.finfo(torch.float32).min)[:, None]
    logits = model(batch.inputs, position_ids=batch.position_ids, attention_mask=mask).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.labels.flatten(), reduction="none")


def main() -> None:
    parser = argparse.ArgumentParser(description="Score distilgpt2 in bits per byte.")
    parser.add_argument("dataset")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--sequence-length", type=int, default=1024, help="At most 1024.")
    arguments = parser.parse_args()
    rank = int(os.environ.get("RANK", 0))
    world_size = int(os.environ.get("WORLD_SIZE", 1))

    dataset = Dataset.open(arguments.dataset)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    if dataset.manifest.tokenizer.vocab_size != model.config.vocab_size:
        sys.exit("error: this dataset does not have GPT-2's ids. Build it with --tokenizer openai-community/gpt2.")
    if arguments.sequence_length > model.config.n_positions:
        sys.exit(f"error: distilgpt2 takes at most {model.config.n_positions} positions.")
    shape = {"sequence_length": arguments.sequence_length, "batch_size": arguments.batch_size}
    loader = EvalLoader(dataset, packing="documents", rank=rank, world_size=world_size, **shape)
    score = BitsPerByte(loader)
    for batch in TorchLoader(loader):
        score.update(batch, losses_of(model, batch))

    if world_size > 1:
        distributed.init_process_group("gloo")
        distributed.all_reduce(torch.from_numpy(score.totals))
        distributed.destroy_process_group()
    if rank == 0:
        print(json.dumps(dataclasses.asdict(score.result())))


if __name__ == "__main__":
    try:
        main()
    except TokenmillError as error:
        sys.exit(f"error: {error}")
