"""A loader's saved state, and how it carries over to other weights or to a version with more documents."""

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenmill.reader.dataset import Dataset, SplitReader
from tokenmill.reader.mixing import rows_of
from tokenmill.reader.order import MOST_UNITS
from tokenmill.reader.schedule import Mix, Progress, Schedule, fresh_cursors
from tokenmill.reader.streams import Cursor, Cutter, Stream, next_lap
from tokenmill.schemas.errors import UsageError, listed
from tokenmill.schemas.manifest import fingerprint_line
from tokenmill.schemas.settings import Count, Positive
from tokenmill.schemas.stored_recipe import differences

_MAY_CHANGE = {"fingerprint": None, "weights": None}


class State(msgspec.Struct, frozen=True, kw_only=True):
    rows: Count
    """How many rows all ranks have used."""
    epoch: Count | None = None
    """Between two epochs, only this tells whether the loop had ended. Release 0.1 left it out."""
    version: Positive
    settings: dict[str, Any]
    progress: Progress | None = None
    """Release 0.1 left it out too."""
    checksum: str | None = None
    """Of the rows and the progress. They say the same in two ways, so a change to one would repeat or skip rows."""

    def sealed(self) -> "State":
        place = msgspec.json.encode([self.rows, self.epoch, self.progress], order="sorted")
        return replace(self, checksum=hashlib.sha256(place).hexdigest()[:16])


def parse_state(state: object, settings: Mapping[str, Any]) -> State:
    """Check a state against a loader's settings. Raises a UsageError if it is none, or of another order of rows."""
    try:
        parsed = msgspec.convert(state, State)
        msgspec.convert(parsed.settings.get("weights"), dict[str, Positive] | None)
        is_edited = bool(parsed.progress or parsed.checksum) and parsed != parsed.sealed()
        found = list(differences(parsed.settings | _MAY_CHANGE, {**settings, **_MAY_CHANGE}))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"this is not a loader's state: {error}. Pass what its state_dict() returned.") from None
    if is_edited:
        raise UsageError("this state has been changed since it was saved. Pass just what state_dict() returned.")
    if found:
        raise UsageError(
            f"the state is from another order of rows: {listed(found, 5)}. Use the same settings, or start afresh."
        )
    return parsed


def saved_progress(state: State, dataset: Dataset, split: SplitReader, cut: Cutter) -> Progress:
    """The state's progress in the version that it is from. Raises a UsageError unless `dataset` has all of that."""
    shards = _shards_before(state, dataset, split)
    if state.progress:
        return state.progress
    # A run of release 0.1 never changed its weights or version, so its number of rows tells all.
    units = state.settings["weights"]
    mix = Mix(dict(sorted(units.items()))) if units else None
    start = Progress(cursors=list(fresh_cursors(mix, shards).items()))
    return Schedule(cut, state.settings["seed"], mix, 0, start).progress_at(state.rows)


def _shards_before(state: State, dataset: Dataset, split: SplitReader) -> int:
    """How many of the split's first shards the state's version had. That version itself need not exist any more."""
    wanted = state.settings.get("fingerprint")
    if wanted == dataset.manifest.fingerprint:
        return split.entry.shard_count
    lines = {name: [fingerprint_line(name, shard) for shard in each.entries()] for name, each in dataset.splits.items()}
    before = b"".join(line for name in sorted(lines) if name < split.name for line in lines[name])
    after = b"".join(line for name in sorted(lines) if name > split.name for line in lines[name])
    so_far = hashlib.sha256(before)
    for count, line in enumerate(lines[split.name], 1):
        so_far.update(line)
        (whole := so_far.copy()).update(after)
        if whole.hexdigest() == wanted:
            return count
    raise UsageError(
        f"the state is from other data: version {dataset.manifest.version} of {dataset.root} is not its version "
        f"{state.version} with only files added. Open the dataset with version={state.version}, or start afresh."
    )


def after_the_loop(progress: Progress, rows: int, seed: int | None, cut: Cutter) -> Progress:
    """The progress of a run whose loop has ended, at the start of the next epoch."""
    cursors = [
        (source, cursor if Stream(cut, source, seed, cursor).rest.up_to(1) else next_lap(cursor))
        for source, cursor in progress.cursors
    ]
    since = progress.since + sum((progress.owed or {}).values())
    return Progress(cursors=cursors, since=since, epoch=progress.epoch + 1, epoch_start=rows)


def carried_over(
    progress: Progress, rows: int, split: SplitReader, mix: Mix | None, seed: int | None, cut: Cutter
) -> Progress:
    """The progress after so many rows, for another mix or version. Each stream goes on to the split's last shard."""
    shards = split.entry.shard_count
    cursors, fresh = dict(progress.cursors), fresh_cursors(mix, shards)
    if joint := cursors.pop(None, None) if mix else None:
        cursors = {name: _own_cursor(joint, fresh.get(name), len(split.entry.sources)) for name in split.entry.sources}
    cursors = fresh | {source: _extended(cursor, shards) for source, cursor in cursors.items()}
    progress = replace(progress, cursors=list(cursors.items()), since=rows, owed=None)
    if not (mix and mix.repeats and mix.epoch_rows < MOST_UNITS and rows > progress.epoch_start):
        return progress
    drawn, owed = dict(progress.drawn), {}
    for source, due in mix.units.items():
        unused = Stream(cut, source, seed, cursors[source]).rest.up_to()
        if joint:  # One stream for all sources did not count each one's rows.
            drawn[source] = rows_of(split, source, cut) - unused
        owed[source] = unused if mix.repeats[source] == 1 else max(due - drawn.get(source, 0), 0)
    return replace(progress, drawn=drawn, owed=owed)


def _own_cursor(joint: Cursor, fresh: Cursor | None, sources: int) -> Cursor:
    """The cursor of a source that gets a stream of its own, in a run that had one stream for all."""
    if sources == 1:
        return joint
    cursor = replace(fresh or joint, shards=joint.shards[-1:], lap=joint.lap, pool=0, row=0)
    return cursor if joint.is_unused else replace(cursor, joint=joint)


def _extended(cursor: Cursor, shards: int) -> Cursor:
    if cursor.is_unused:
        return replace(cursor, shards=(shards,))
    return replace(cursor, shards=(*cursor.shards, shards)) if cursor.shards[-1] < shards else cursor
