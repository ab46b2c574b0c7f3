"""A file that changes between its listing and the end of its reading."""

import pytest
from inputs import WRITERS, records_of

from tokenmill.formats.batching import UnitReader
from tokenmill.formats.planning import plan_units
from tokenmill.pipelines.jobs.build import list_sources
from tokenmill.schemas import InputError

from support import make_texts, recipe_for, write

CHANGES = {
    "appended": lambda path, data: path.write_bytes(data + data),
    "cut": lambda path, data: path.write_bytes(data[:50]),
    "edited": lambda path, data: path.write_bytes(data.replace(b"doc", b"dog")),
    "garbled": lambda path, data: path.write_bytes(b"\xff" * len(data)),
    "removed": lambda path, data: path.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize("batches_before", [0, 1])
def test_it_fails_as_changed_and_not_as_broken(tmp_path, monkeypatch, change, name, batches_before):
    monkeypatch.setattr("tokenmill.formats.batching.BATCH_ROWS", 5)
    data = WRITERS[name](records_of(make_texts(20)))
    path = write(tmp_path / name, data)
    recipe = recipe_for(path, "/nowhere")
    (unit,) = plan_units(list(enumerate(list_sources(recipe).files)), recipe.sources, {"corpus": ""})
    batches = UnitReader(recipe.sources[0], 10**6, 0).batches(unit)
    for _ in range(batches_before):
        next(batches)
    # A file system's clock ticks more slowly than this test runs.
    while path.exists() and path.stat().st_ctime_ns == int(unit.pieces[0].file.stamp.split()[1]):
        CHANGES[change](path, data)
    with pytest.raises(InputError, match="changed while it was being read"):
        list(batches)
