"""The PyTorch adapter and the distilgpt2 example, on real torch. scripts/check_trainers runs this."""

import itertools
import json
import math
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tokenmill.reader import BitsPerByte, Dataset, EvalLoader, Loader
from tokenmill.reader.pytorch import TorchLoader
from tokenmill.schemas import UsageError

DATA = Path(os.environ["TOKENMILL_TRAINER_DATA"])
EXAMPLE = Path(__file__).parents[2] / "examples" / "score_distilgpt2.py"
SHAPE = {"sequence_length": 32, "batch_size": 4}


@pytest.fixture
def dataset():
    return Dataset.open(DATA / "gpt2" / "dataset")


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "multiprocessing_context": "spawn"}])
def test_workers_give_the_loaders_batches_and_a_state_that_ignores_prefetching(dataset, options):
    first, second = (TorchLoader(Loader(dataset, packing="documents", **SHAPE), **options) for _ in range(2))
    found = list(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    found += second
    assert found[0].labels.dtype == torch.int64 and found[0].loss_mask.dtype == torch.bool
    arrays = [[None if each is None else each.numpy() for each in batch] for batch in found]
    np.testing.assert_equal(arrays, [list(batch) for batch in Loader(dataset, packing="documents", **SHAPE)])


@pytest.mark.parametrize("workers", [0, 2])
def test_each_loop_is_the_next_epoch_and_resumes_at_its_last_batch_or_after_it(dataset, workers):
    def rows(batches):
        return [row for batch in batches for row in batch.inputs[batch.rows >= 0].tolist()]

    first = TorchLoader(Loader(dataset, **SHAPE), num_workers=workers)
    at_last_batch = [first.state_dict() for _ in first][-1]
    after_loop = first.state_dict()
    rest = rows(first) + rows(first)
    assert rest == rows(Loader(dataset, epochs=3, **SHAPE))[first.loader.rows_per_epoch :]
    for state in (at_last_batch, after_loop):
        second = TorchLoader(Loader(dataset, **SHAPE), num_workers=workers)
        second.load_state_dict(state)
        assert rows(batch for _ in range(second.epoch, 3) for batch in second) == rest


def test_an_evaluation_of_tensors_can_run_twice(dataset):
    loader = EvalLoader(dataset, **SHAPE)
    batches, entry = TorchLoader(loader, num_workers=2), dataset["validation"].entry
    for _ in range(2):
        score = BitsPerByte(loader)
        for batch in batches:
            score.update(batch, torch.ones(4, 32))
        assert score.result().bits_per_byte == entry.scored_tokens / math.log(2) / entry.scored_bytes


def test_workers_that_would_keep_an_old_position_are_refused(dataset):
    with pytest.raises(UsageError, match="persistent_workers"):
        TorchLoader(Loader(dataset, **SHAPE), num_workers=1, persistent_workers=True)


def run_example(ranks, *options):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, EXAMPLE, DATA / "prose-dataset", *map(str, options)]
    settings = (os.environ | place | {"RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks))
    processes = [subprocess.Popen(command, env=each, stdout=subprocess.PIPE, text=True) for each in settings]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * ranks
    print(f"{ranks} ranks, {options}: {outputs[0].splitlines()[-1]}")
    return json.loads(outputs[0].splitlines()[-1])["bits_per_byte"]


def test_distilgpt2_scores_as_it_does_on_each_document_alone_for_any_batch_size_and_rank_count():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    split, nats = Dataset.open(DATA / "prose-dataset")["validation"], 0.0
    for document in split:
        ids = torch.tensor(document.tokens.astype(np.int64))[None]
        with torch.no_grad():
            nats += model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
    alone = nats / math.log(2) / split.entry.text_bytes
    print(f"each document alone: {alone}")
    for ranks, batch_size in [(1, 1), (1, 4), (3, 2)]:
        assert run_example(ranks, "--batch-size", batch_size, "--sequence-length", 128) == pytest.approx(
            alone, rel=1e-6
        )


@pytest.mark.parametrize("workers", [0, 2])
def test_samplers_drive_the_rows(dataset, workers):
    rows, found = Loader(dataset, **SHAPE).rows(), []
    for rank in range(2):
        sampler = torch.utils.data.DistributedSampler(rows, num_replicas=2, rank=rank)
        found += torch.utils.data.DataLoader(rows, 5, sampler=sampler, num_workers=workers)
    by_place = {int(place): batch["labels"][at].tolist() for batch in found for at, place in enumerate(batch["rows"])}
    assert by_place == {place: row["labels"].tolist() for place, row in enumerate(rows)}


def test_grain_drives_the_rows_and_resumes(dataset):
    import grain

    def batches():
        rows = Loader(dataset, packing="documents", **SHAPE).rows()
        return iter(grain.MapDataset.source(rows).shuffle(seed=1).to_iter_dataset().batch(4))

    first, second, rows = batches(), batches(), Loader(dataset, packing="documents", **SHAPE).rows()
    found = [next(first) for _ in range(3)]
    second.set_state(first.get_state())
    found += second
    by_place = [(place, batch["labels"][at].tolist()) for batch in found for at, place in enumerate(batch["rows"])]
    assert sorted(by_place) == [(place, row["labels"].tolist()) for place, row in enumerate(rows)] != by_place


def test_the_training_example_stops_resumes_as_if_it_had_not_and_learns(tmp_path):
    def train(checkpoint, steps):
        command = [sys.executable, EXAMPLE.with_name("train_tiny_model.py"), DATA / "python-dataset"]
        output = subprocess.check_output([*command, tmp_path / checkpoint, "--steps", str(steps)], text=True)
        print(output, end="")
        return [float(line.split()[2]) for line in output.splitlines()]

    (start, stopped), (resumed, end) = train("a.pt", 100), train("a.pt", 200)
    assert start > stopped == resumed > end
    assert train("b.pt", 200) == [start, end]
