"""Reads the states that releases 0.1 and 0.2 saved, and turns them into legs."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from tokenmill.reader import order, states
from tokenmill.reader.corpus import UNNAMED, Corpora, Corpus, StreamName
from tokenmill.reader.handover import fresh_cursors
from tokenmill.reader.layout import Span
from tokenmill.reader.legs import Leg, Progress, Turns
from tokenmill.reader.mixing import Mix, OwnWeights, mixture_for
from tokenmill.reader.steps import Pace
from tokenmill.reader.streams import Cursor
from tokenmill.schemas.errors import DatasetError
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.mixture import mixture_of
from tokenmill.schemas.settings import Count, Positive
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.weights import Phase
from tokenmill.storage.dataset.versions import read_manifest


class _Cursor(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    key: Count
    pool_shards: Positive
    shards: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)]
    """Where each span stops."""
    lap: Count = 0
    pool: Count = 0
    row: Count = 0
    joint: "_Cursor | None" = None


class _Progress(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    cursors: list[tuple[str | None, _Cursor]]
    since: Count = 0
    epoch: Count = 0
    epoch_start: Count = 0
    drawn: dict[str, int] = {}
    owed: dict[str, Count] | None = None


class ReleasedState(msgspec.Struct, frozen=True, kw_only=True):
    """A state of release 0.2. Release 0.1 had no epoch, progress or checksum."""

    rows: Count
    epoch: Count | None = None
    version: Positive
    settings: dict[str, Any]
    progress: _Progress | None = None
    checksum: str | None = None

    @property
    def units(self) -> dict[str, int]:
        """Each source's share of the rows. This is empty for a run without weights."""
        units = msgspec.convert(self.settings.get("weights"), dict[str, Positive] | None)
        return dict(sorted((units or {}).items()))

    @property
    def dataset_version(self) -> states.DatasetVersion:
        return states.DatasetVersion(self.version, str(self.settings.get("fingerprint")))


def is_released(state: object) -> bool:
    return isinstance(state, Mapping) and "run" not in state


def parse_released(state: object) -> ReleasedState:
    """Return a state of release 0.1 or 0.2. Raises a UsageError if it is none, or has been edited."""
    try:
        parsed = msgspec.convert(state, ReleasedState)
        msgspec.convert(parsed.settings.get("weights"), dict[str, Positive] | None)
        checksum = states.checksum_of([parsed.rows, parsed.epoch, parsed.progress])
    except (msgspec.ValidationError, UnicodeError) as error:
        raise states.not_a_state(error) from None
    if (parsed.progress or parsed.checksum) and parsed.checksum != checksum:
        raise states.edited_state()
    return parsed


def _own_weights(state: ReleasedState, corpus: Corpus) -> OwnWeights | None:
    """Return the weights that the caller had given, or None if the run followed the recipe.

    The state holds only the shares, so they are compared with those of its version's recipe. If that version is gone,
    the opened one stands in, and shares that differ from its recipe's count as the caller's.
    """
    units = state.units
    if units and not order.are_weight_units(list(units.values())):
        return None  # Only a recipe's repeats give such units.
    saved_manifest = _saved_manifest(state, corpus)
    manifest = saved_manifest or corpus.dataset.manifest
    shares = mixture_of(manifest) if corpus.split.name == TRAIN else {}
    if not units:
        return OwnWeights([]) if shares and saved_manifest else None
    recipe_units = order.weight_units([shares[source].weight for source in sorted(shares)])
    if units == dict(zip(sorted(shares), recipe_units, strict=True)):
        return None
    weights = dict.fromkeys(manifest.splits[corpus.split.name].sources, 0.0) | units
    return OwnWeights([Phase(weights={source: float(weight) for source, weight in weights.items()})])


def _saved_manifest(state: ReleasedState, corpus: Corpus) -> Manifest | None:
    if state.version == corpus.dataset.manifest.version:
        return corpus.dataset.manifest
    try:
        manifest = read_manifest(corpus.dataset.root, state.version)
    except DatasetError:
        return None
    return manifest if manifest.fingerprint == state.dataset_version.fingerprint else None


def _leg_and_progress(state: ReleasedState, corpus: Corpus, whole: Span) -> tuple[Leg, Progress]:
    """Return the leg that a state is in, from as far back as the state tells, and where that leg stands."""
    data = {UNNAMED: whole}
    mix, is_known = _mix_of(state, corpus, whole)
    fresh = Progress(cursors=list(fresh_cursors(mix.streams, data).items()))
    first = Leg(start=0, progress=fresh, data=data, mix=mix, turns_start=0)
    saved = state.progress
    if saved is None:  # A run of release 0.1 never changed its weights or its version.
        turns = Turns({UNNAMED: corpus}, state.settings.get("seed"), first, used=lambda stream, lap: None)
        return first, turns.progress_at(state.rows)
    progress = Progress(
        cursors=[(StreamName(UNNAMED, source), _cursor(cursor, whole.edition)) for source, cursor in saved.cursors],
        epoch=saved.epoch,
        epoch_start=saved.epoch_start,
        drawn=[(StreamName(UNNAMED, source), rows) for source, rows in saved.drawn.items()],
    )
    last = Leg(start=state.rows, progress=progress, data=data, mix=mix, turns_start=saved.since)
    if is_known and saved.owed is not None:
        last = replace(last, owed=[saved.owed.get(str(stream.source), 0) for stream in mix.streams])
    rewound = [(name, replace(cursor, lap=0, pool=0, slot=0)) for name, cursor in progress.cursors]
    has_never_changed = saved.since == 0 and saved.owed is None and rewound == fresh.cursors
    return (first if is_known and has_never_changed else last), progress


def _mix_of(state: ReleasedState, corpus: Corpus, whole: Span) -> tuple[Mix, bool]:
    """Return the state's mix, and whether all of it is known. One that is not known is never gone on with."""
    units = state.units
    saved_sources: list[str | None] = [source for source, _ in state.progress.cursors] if state.progress else [None]
    sources: list[str | None] = [*units] if units else saved_sources
    mix = Mix(streams=[StreamName(UNNAMED, each) for each in sources], units=[*units.values()] or [1] * len(sources))
    if sources == [None] or order.are_weight_units(mix.units):
        return mix, True
    # The units count rows, by the recipe's repeats or once for each source. The same shards give the same mix again.
    if whole == corpus.editions.whole:
        counted = mixture_for({UNNAMED: corpus}, None if units else OwnWeights([]), [UNNAMED]).at(0)
        if not units or (counted.streams, counted.units) == (mix.streams, mix.units):
            return counted, True
    return mix, False


def _cursor(saved: _Cursor, edition: int) -> Cursor:
    firsts = (0, *saved.shards[:-1])
    return Cursor(
        key=saved.key,
        pool_shards=saved.pool_shards,
        spans=tuple(Span(edition, first, stop) for first, stop in zip(firsts, saved.shards, strict=True)),
        lap=saved.lap,
        pool=saved.pool,
        slot=saved.row,
        joint=_cursor(saved.joint, edition) if saved.joint else None,
    )


def upgraded(released: ReleasedState, corpora: Corpora, pace: Pace) -> states.State:
    """Return a released state in today's form. It has no steps, so those count as if `pace` had always held.

    Raises:
        UsageError: None of the datasets follows from the state's version.
    """
    for corpus in corpora.values():
        whole = states.find_version(corpus, released.dataset_version)
        if whole:
            return _upgraded(released, corpus, whole, pace)
    raise states.other_data(next(iter(corpora.values())), released.dataset_version)


def _upgraded(released: ReleasedState, corpus: Corpus, whole: Span, pace: Pace) -> states.State:
    leg, progress = _leg_and_progress(released, corpus, whole)
    run = states.Run(
        datasets={UNNAMED: released.dataset_version},
        legs=[leg],
        progress=progress,
        own_weights=_own_weights(released, corpus),
        cuts_texts=corpus.cuts_texts,
        per_loop=True,
        paces=[pace],
        pace=pace._replace(step=pace.steps_before(released.rows), place=released.rows),
        skips=[],
    )
    return states.State(
        rows=released.rows, epoch=released.epoch or 0, version=released.version, settings=released.settings, run=run
    )
