"""Train a tiny recurrent model on the CPU, and report its bits per byte. Run it again with more --steps to resume.

    python examples/train_tiny_model.py DATASET CHECKPOINT --steps 200

It needs torch, and is quickest on a dataset with a small vocabulary, such as one built with --tokenizer bytes.
"""

import argparse
import itertools
from pathlib import Path

import torch

from tokenmill.reader import Batch, BitsPerByte, Dataset, EvalLoader, Loader
from tokenmill.reader.pytorch import TorchLoader

LENGTH = 64
WIDTH = 128


class Model(torch.nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(vocab_size, WIDTH)
        self.recurrence = torch.nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = torch.nn.Linear(WIDTH, vocab_size)

    def forward(self, batch: Batch) -> torch.Tensor:
        """The loss of each label."""
        logits = self.head(self.recurrence(self.embedding(batch.inputs))[0])
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch.labels, reduction="none")


def report(step: int, model: Model, dataset: Dataset) -> None:
    loader = EvalLoader(dataset, sequence_length=LENGTH, batch_size=64)
    score = BitsPerByte(loader)
    with torch.no_grad():
        for batch in TorchLoader(loader):
            score.update(batch, model(batch))
    print(f"step {step}: {score.result().bits_per_byte:.4f} bits per byte")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=100, help="Stop after this many in all.")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    dataset = Dataset.open(arguments.dataset)
    model = Model(dataset.manifest.tokenizer.vocab_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    batches = TorchLoader(Loader(dataset, sequence_length=LENGTH, batch_size=32, epochs=None))
    parts = {"model": model, "optimizer": optimizer, "data": batches}
    if arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    report(batches.step, model, dataset)
    steps_left = max(arguments.steps - batches.step, 0)
    for batch in itertools.islice(batches, steps_left):
        optimizer.zero_grad()
        (model(batch)[batch.loss_mask].sum() / max(batch.loss_mask.sum(), 1)).backward()
        optimizer.step()
    torch.save({name: part.state_dict() for name, part in parts.items()}, arguments.checkpoint)
    report(batches.step, model, dataset)


if __name__ == "__main__":
    main()
