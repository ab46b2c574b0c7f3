"""A run's plan in the workspace: its spec, its units, and its input files beside those of the parent version."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import count

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.exclusions import Exclusions
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.plan import InputFile, JobSpec, Unit
from tokenmill.schemas.tables import FILES, parquet_bytes, parse_parquet
from tokenmill.storage import files
from tokenmill.storage.work.workspace import Workspace

# Row n is file number n. A file that this run does not read has the parent ledger's values, and the others nulls.
INPUTS = pa.schema([*FILES, ("stamp", pa.string()), ("input", pa.binary())])
_UNITS_PER_PAGE = 1000


def write_plan(workspace: Workspace, spec: JobSpec, units: list[Unit], inputs: pa.Table, stale: pa.Table) -> None:
    """`stale` is the parent ledger's rows for the files that have changed or gone."""
    contents = {
        "spec.json": msgspec.json.encode(spec),
        "inputs.parquet": parquet_bytes(inputs),
        "stale.parquet": parquet_bytes(stale),
    }
    for name, data in contents.items():
        files.write(workspace.own(name), data, workspace.scratch, durable=False)
    write_units(workspace, units)


def write_units(workspace: Workspace, units: list[Unit], name: str = "units") -> None:
    # The local runner hands units out in order, so the largest go first.
    ordered = sorted(units, key=lambda unit: -unit.size)
    # An empty page ends the list, so that a page that has been deleted is missed.
    for page, start in enumerate(range(0, len(units) + _UNITS_PER_PAGE, _UNITS_PER_PAGE)):
        data = msgspec.msgpack.encode(ordered[start : start + _UNITS_PER_PAGE])
        files.write(workspace.own(f"{name}/{page:06d}"), data, workspace.scratch, durable=False)


def read_units(workspace: Workspace, name: str = "units") -> Iterator[Unit]:
    for page in count():
        if not (units := msgspec.msgpack.decode(files.read(workspace.own(f"{name}/{page:06d}")), type=list[Unit])):
            return
        yield from units


def read_spec(workspace: Workspace) -> JobSpec:
    return msgspec.json.decode(files.read(workspace.own("spec.json")), type=JobSpec)


@lru_cache(1)
def read_inputs(workspace: Workspace) -> pa.Table:
    return parse_parquet(files.read(workspace.own("inputs.parquet")))


@lru_cache(1)
def read_stale(workspace: Workspace) -> pa.Table:
    return parse_parquet(files.read(workspace.own("stale.parquet")))


def write_exclusions(workspace: Workspace, exclusions: Exclusions) -> None:
    files.write(workspace.own("exclusions.parquet"), parquet_bytes(exclusions.table), workspace.scratch, durable=False)


@lru_cache(1)
def read_exclusions(workspace: Workspace) -> Exclusions:
    return Exclusions(parse_parquet(files.read(workspace.own("exclusions.parquet"))))


def input_file(workspace: Workspace, number: int) -> InputFile:
    return msgspec.msgpack.decode(read_inputs(workspace)["input"][number].as_py(), type=InputFile)


def encode_inputs(inputs: Iterable[InputFile]) -> list[bytes]:
    return list(map(msgspec.msgpack.encode, inputs))


def file_index(rows: pa.Table, within: pa.Table) -> Array:
    """For each row, the index of its source and file in another table, or -1."""

    def keys(table: pa.Table) -> pa.ChunkedArray:
        return pc.binary_join_element_wise(table["source"], table["file"], "\0")

    found: Array = pc.index_in(keys(rows), keys(within).combine_chunks()).fill_null(-1).to_numpy()
    return found


def is_stale(workspace: Workspace, rows: pa.Table) -> Array:
    return file_index(rows, read_stale(workspace)) >= 0


def in_range(ledger: pa.Table, shard: Shard) -> Array:
    """Which of these input files may have documents in a train shard."""
    number = shard.number
    within = pc.and_(pc.less_equal(ledger["first_shard"], number), pc.greater_equal(ledger["last_shard"], number))
    found: Array = within.fill_null(False).to_numpy()
    return found


def may_hold(ledger: pa.Table, shard: Shard) -> bool:
    return bool(in_range(ledger, shard).any())
