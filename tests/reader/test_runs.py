"""Phases, a run's own weights, tracing, skipping, and several datasets in one loader."""

import itertools
import json
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from reader.support import assert_traced, labels_of, rows_of, stream

from tokenmill.pipelines import build
from tokenmill.reader import Dataset, EvalLoader, Loader
from tokenmill.reader import dataset as dataset_module
from tokenmill.reader.rows import pack
from tokenmill.schemas import DatasetError, Phase, UsageError
from tokenmill.schemas.document_sizes import size_counts
from tokenmill.schemas.packed_rows import count_rows

from support import build_from, build_texts, make_texts, recipe_for, sources_in

SHAPE = {"sequence_length": 20, "batch_size": 4}
PACKINGS = ("concatenate", "documents")
PHASES = [
    {"tokens": 800, "weights": {"web": 3, "code": 1}},
    {"tokens": 190, "weights": {"web": 0, "code": 1}},
    {"tokens": 4e2, "weights": {"web": 1, "code": 1}},
]


def resumed(dataset, loader, **options):
    after = Loader(dataset, **SHAPE | options)
    after.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return after


def sources_of(loader, batches):
    return [loader.sources[row["source_ids"][0]] for row in rows_of(batches)]


def test_one_loop_goes_through_the_phases_and_the_last_ones_weights_then_hold(plain):
    loader = Loader(plain, phases=PHASES, **SHAPE)
    assert (loader.rows_per_epoch, loader.steps, loader.phase) == (70, 18, 0)
    sources = sources_of(loader, loader)
    assert [Counter(each) for each in (sources[:40], sources[40:50], sources[50:])] == [
        {"web": 30, "code": 10},
        {"code": 10},
        {"web": 10, "code": 10},
    ]
    assert (loader.epoch, loader.phase, Counter(sources_of(loader, loader))) == (1, 2, {"web": 10, "code": 10})


@settings(max_examples=12)
@given(steps=st.integers(0, 17), ranks=st.integers(1, 3), packing=st.sampled_from(PACKINGS))
def test_phases_resume_anywhere_on_any_ranks_without_being_given_again(plain, steps, ranks, packing):
    first = Loader(plain, phases=PHASES, packing=packing, **SHAPE)
    batches = list(itertools.islice(first, steps))
    for rank in range(ranks):
        batches += resumed(plain, first, packing=packing, batch_size=3, rank=rank, world_size=ranks)
    assert rows_of(batches) == rows_of(Loader(plain, phases=PHASES, packing=packing, **SHAPE))


def test_a_run_can_be_given_an_annealing_phase_later(plain):
    first = Loader(plain, epochs=None, **SHAPE)
    first.advance(5)
    phases = [Phase(tokens=600, weights={"web": 1, "code": 0}), Phase(tokens=100, weights={"web": 0, "code": 1})]
    after = resumed(plain, first, phases=phases)
    assert sources_of(after, after) == ["web"] * 10 + ["code"] * 5


def test_a_recipes_phases_are_the_default(tmp_path):
    sources = sources_in(tmp_path, web=make_texts(5), code=make_texts(5, 1))
    phases = (Phase(tokens=40, weights={"web": 1, "code": 0}), Phase(weights={"web": 0, "code": 1}))
    build(recipe_for(tmp_path, tmp_path / "out", sources=sources, phases=phases))
    dataset = Dataset.open(tmp_path / "out")
    loader = Loader(dataset, **SHAPE)
    code_rows = Loader(dataset, weights={"web": 0, "code": 1}, **SHAPE).rows_per_epoch
    assert sources_of(loader, loader) == ["web"] * 2 + ["code"] * code_rows
    with pytest.raises(UsageError, match='name each of its sources, such as "a/code"'):
        Loader({"a": dataset}, **SHAPE)
    assert Loader({"a": dataset}, weights={"a/code": 1, "a/web": 0}, **SHAPE).rows_per_epoch == code_rows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"phases": PHASES, "weights": None}, "weights or phases, not both"),
        ({"phases": []}, "is empty"),
        ({"phases": [(5, {"web": 1})]}, "phases takes a list such as"),
        ({"phases": [{"weights": {"web": 1, "code": 1}}] * 2}, "phase 1 has no tokens"),
        ({"phases": [*PHASES, {"weights": {"web": 1}}]}, "phase 4 does not name code"),
        ({"skip_steps": 3}, "a list or a range"),
        ({"skip_steps": [-1]}, "each of skip_steps"),
        ({"skip_documents": ["page-7"]}, "show --id"),
        ({"skip_documents": "0" * 32}, "not a single one"),
    ],
)
def test_wrong_phases_and_skips_are_named(plain, options, message):
    with pytest.raises(UsageError, match=message):
        Loader(plain, **SHAPE | options)


@pytest.mark.parametrize("own", [None, {"web": 1, "code": 4}])
def test_a_state_keeps_its_callers_weights_unless_others_are_given(plain, own):
    sources = [source | {"weight": float(source["name"] == "web")} for source in plain.manifest.recipe["sources"]]
    dataset = Dataset(plain.root, replace(plain.manifest, recipe=plain.manifest.recipe | {"sources": sources}))
    first = Loader(dataset, weights=own, **SHAPE)
    first.advance(2)
    kept, back = resumed(dataset, resumed(dataset, first)), resumed(dataset, first, weights="recipe")
    assert set(sources_of(back, back)) == {"web"}
    np.testing.assert_equal(list(kept), list(first))


@pytest.mark.parametrize("packing", PACKINGS)
def test_rows_by_index_follow_a_run_through_a_change_of_weights(plain, packing):
    first = Loader(plain, packing=packing, **SHAPE)
    batches = list(itertools.islice(first, 9))
    after = resumed(plain, first, packing=packing, weights={"web": 1, "code": 3})
    rows = after.rows()
    for batch in [*batches, *after]:
        real = batch.rows >= 0
        assert [row["labels"].tolist() for row in rows.__getitems__(batch.rows[real])] == batch.labels[real].tolist()
    assert repr(rows) != repr(first.rows()) == repr(resumed(plain, first, packing=packing).rows())


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("weights", [None, {"web": 1, "code": 2}])
def test_a_batchs_documents_are_where_they_are_said_to_be(dataset, packing, weights):
    loader = Loader(dataset, sequence_length=50, batch_size=64, packing=packing, weights=weights)
    for batch in loader:
        assert_traced(loader, batch)


def test_any_step_of_any_rank_is_traced_across_loops_and_changes_of_ranks(plain):
    shape, served = {"sequence_length": 100, "batch_size": 3, "world_size": 2}, {}
    loaders = [Loader(plain, rank=rank, **shape) for rank in range(2)]
    for rank, loader in enumerate(loaders):
        for batch in itertools.chain(loader, itertools.islice(loader, 2)):
            served[loader.step - 1, rank] = loader.documents(batch)
    shape |= {"batch_size": 5, "world_size": 3, "weights": {"web": 1, "code": 1}}
    onlooker = resumed(plain, loaders[0], **shape)
    for rank in range(3):
        loader = resumed(plain, loaders[0], rank=rank, **shape)
        for batch in itertools.chain(loader, loader, loader):
            served[loader.step - 1, rank] = loader.documents(batch)
    assert sorted({step for step, _ in served}) == list(range(loader.step))
    for tracer in (onlooker, resumed(plain, loader, sequence_length=100)):
        assert {key: tracer.documents_at(*key) for key in served} == served
    assert any(onlooker.documents_at(10**12))
    with pytest.raises(UsageError, match="rank must be a whole number from 0 to 1"):
        onlooker.documents_at(0, 2)


def test_the_command_traces_a_step_from_a_saved_state(plain, cli, tmp_path):
    loader = Loader(plain, rank=1, world_size=2, weights={"web": 1, "code": 3}, **SHAPE)
    traced = [loader.documents(batch) for batch in itertools.islice(loader, 3)]
    (state := tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    for step, rows in ((1, traced[1]), (3, loader.documents(loader.batch(0)))):
        status, out, _ = cli("trace", plain.root, "--state", state, "--step", step, "--rank", 1, "--json")
        found = [(each["batch_row"], each["start"], each["row"], each["hash"]) for each in json.loads(out)["documents"]]
        assert found == [(line, d.start, d.row, d.hash.hex()) for line, row in enumerate(rows) for d in row]
    status, out, _ = cli("trace", plain.root, "--state", state, "--step", 1)
    assert status == 0 and traced[1][0][0].hash.hex() in out
    assert {line.split()[0] for line in out.splitlines()} == {"rank", "0", "1"}
    assert "Remove --batch-size" in cli("trace", plain.root, "--state", state, "--step", 1, "--batch-size", 9)[2]
    state.write_bytes(b"\x80\x04")
    assert "is not JSON" in cli("trace", plain.root, "--state", state, "--step", 1)[2]


@settings(max_examples=20)
@given(skipped=st.sets(st.integers(0, 16)), stop=st.integers(0, 8), epochs=st.sampled_from(["per_loop", 2]))
def test_skipped_steps_are_passed_over_also_by_workers_and_after_resuming(plain, skipped, stop, epochs):
    options = {"sequence_length": 100, "batch_size": 7, "epochs": epochs}

    def rest_of(loader):
        return [batch for _ in (range(loader.epoch, 2) if epochs == "per_loop" else [0]) for batch in loader]

    wanted = [batch for step, batch in enumerate(rest_of(Loader(plain, **options))) if step not in skipped]
    loader = Loader(plain, skip_steps=skipped, **options)
    shares = [batch for worker in range(3) for batch in loader.share(worker, 3)]
    assert len(shares) == loader.steps and rows_of(shares) == rows_of(wanted[: len(shares)])
    batches = list(itertools.islice(loader, min(stop, len(shares))))
    np.testing.assert_equal([*batches, *rest_of(resumed(plain, loader, **options))], wanted)


def test_skipped_rows_stay_skipped_when_the_batch_size_changes(plain):
    first = Loader(plain, skip_steps=range(2, 5), **SHAPE)
    after = resumed(plain, first, batch_size=3, skip_steps=range(2, 5))
    assert after.rows()[8]["loss_mask"].sum() == 0
    places = [place for batch in after for place in batch.rows.tolist() if place >= 0]
    assert places == [place for place in range(first.rows_per_epoch) if not 8 <= place < 20]


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_skipped_document_leaves_its_rows_and_nothing_else_moves(dataset, packing):
    options = {"sequence_length": 30, "batch_size": 16, "packing": packing}
    first = Loader(dataset, **options)
    served = first.documents(next(iter(first)))
    culprits = [served[0][0], *dataset["train"][::4]]
    hashes = {each.hash for each in culprits}
    loader = resumed(dataset, resumed(dataset, first, skip_documents=culprits, **options), **options)
    assert loader.documents_at(0) == served
    for batch, whole in zip(loader, first, strict=True):
        assert_traced(loader, batch)
        for line, documents in enumerate(first.documents(whole)):
            columns = [at for each in documents if each.hash not in hashes for at in range(each.start, each.stop)]
            scored = whole.labels[line, columns][whole.text_mask[line, columns]]
            assert batch.labels[line][batch.text_mask[line]].tolist() == scored.tolist()


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return build_texts(tmp_path_factory.mktemp("other"), make_texts(15, seed=8, words=8), shard_tokens=200, eos=False)


@pytest.mark.parametrize("packing", PACKINGS)
def test_several_datasets_come_once_each_by_default(spanned_bytes, other, packing):
    loader = Loader({"b": other, "a": spanned_bytes}, packing=packing, **SHAPE)
    assert loader.sources == ["a/code", "a/web", "b/corpus"]
    batches = list(loader)
    assert Counter(labels_of(rows_of(batches))) == Counter(each[:4] for each in stream(spanned_bytes) + stream(other))
    for batch in batches[::5]:
        assert_traced(loader, batch)


@pytest.mark.parametrize(
    ("weights", "wanted"),
    [
        ({"a": 3, "b": 1}, {"a": 30, "b": 10}),
        ({"a/web": 2, "a/code": 1, "b": 1}, {"a/web": 20, "a/code": 10, "b": 10}),
    ],
)
def test_datasets_or_their_sources_have_weights(plain, other, weights, wanted):
    loader = Loader({"a": plain, "b": other}, weights=weights, **SHAPE)
    sources = sources_of(loader, itertools.islice(loader, 10))
    assert {name: sum(source.startswith(name) for source in sources) for name in wanted} == wanted


def test_a_dataset_joins_a_run_and_the_command_traces_it(plain, other, cli, tmp_path):
    first = Loader(plain, **SHAPE)
    batches = list(itertools.islice(first, 7))
    after = resumed({"new": other, "old": plain}, first)
    batches += after
    assert Counter(labels_of(rows_of(batches))) == Counter(each[:4] for each in stream(plain) + stream(other))
    (state := tmp_path / "state.json").write_text(json.dumps(after.state_dict()))
    _, out, _ = cli("trace", f"old={plain.root}", f"new={other.root}", "--state", state, "--step", 0, "--json")
    assert {each["dataset"] for each in json.loads(out)["documents"]} == {"old"}
    assert "NAME=DIR" in cli("trace", plain.root, "--state", state, "--step", 0)[2]
    with pytest.raises(UsageError, match="A weight of 0 leaves one out"):
        resumed({"old": plain}, after)


def test_datasets_that_cannot_share_batches_are_refused(plain, other, spanned_gpt2):
    for datasets, weights, message in [
        ({"a": plain, "b": spanned_gpt2}, None, "differ in their tokenizer"),
        ([plain, other], None, "or a dict of those"),
        ({"a/b": plain}, None, 'has no "/"'),
        ({"a": plain, "b": other}, {"a": 1}, "does not name b/corpus"),
        ({"a": plain, "b": other}, {"a": 1, "a/web": 1, "b": 1}, 'both "a" and "a/web"'),
    ]:
        with pytest.raises(UsageError, match=message):
            Loader(datasets, weights=weights, **SHAPE)
    with pytest.raises(UsageError, match="takes one dataset"):
        EvalLoader({"a": plain}, **SHAPE)


@given(sizes=st.lists(st.integers(1, 90), min_size=1, max_size=60), length=st.integers(1, 40))
def test_the_recorded_count_is_that_of_the_packed_rows(sizes, length):
    own_rows, rests = np.divmod(np.array(sizes) - 1, length)
    assert count_rows(size_counts(sizes), length, False) == own_rows.sum() + pack(rests + 1, length).max() + 1


@pytest.mark.parametrize(("shard_tokens", "length"), [(300, 37), (10**6, 256)])
def test_the_steps_of_an_epoch_are_known_without_reading_a_table(tmp_path, shard_tokens, length):
    sources = sources_in(tmp_path, web=make_texts(60), code=make_texts(60, 1))
    dataset = build_from(tmp_path, tmp_path / "out", sources=sources, shuffle_seed=1, shard_tokens=shard_tokens)
    for options in (
        {"packing": "documents"},
        {"packing": "documents", "weights": {"web": 1, "code": 2}},
        {"packing": "whole", "sequence_length": 1024},
    ):
        with mock.patch.object(dataset_module, "read_documents_table", side_effect=AssertionError):
            loader = Loader(Dataset.open(dataset.root), **{"sequence_length": length, "batch_size": 16} | options)
            steps = loader.steps
        assert steps == len(list(loader))


def test_a_wrong_count_in_the_manifest_stops_the_loader(other):
    dataset = Dataset.open(other.root)
    shard = dataset["train"].entry.shards[0]
    shard.packed_rows = [replace(shard.packed_rows[0], sizes={1: 1})]
    with pytest.raises(DatasetError, match="miscounts the packed rows"):
        list(Loader(dataset, packing="documents", **SHAPE))
