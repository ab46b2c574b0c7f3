"""Starts a new leg of a run where the last leg ended, so that no row is repeated or missed.

A leg is a stretch of a run in which the data and the mixture stay the same (see `legs.py`).
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from tokenmill.reader import order
from tokenmill.reader.corpus import Corpora, Corpus, StreamName
from tokenmill.reader.layout import Span
from tokenmill.reader.legs import Leg, Progress
from tokenmill.reader.mixing import Mix, Mixture
from tokenmill.reader.returns import Returns
from tokenmill.reader.streams import Cursor, Stream


def opened_data(corpora: Corpora) -> dict[str, Span]:
    """Return all shards of the opened version of each dataset."""
    return {name: corpus.editions.whole for name, corpus in corpora.items()}


def fresh_cursors(streams: Sequence[StreamName], data: Mapping[str, Span]) -> dict[StreamName, Cursor]:
    """Return cursors for streams that have read nothing yet. The limit on open shards is divided among them."""
    pool_shards = max(order.POOL_SHARDS // len(streams), 2)
    return {
        name: Cursor(key=key, pool_shards=pool_shards, spans=(data[name.dataset],)) for key, name in enumerate(streams)
    }


def next_leg(
    corpora: Corpora, seed: int | None, mixture: Mixture, place: int, progress: Progress, returns: Returns
) -> Leg:
    """Return the leg that goes on from a place, with the opened versions and the mixture's shares for that place.

    `returns` are those of the leg before it.
    """
    data = opened_data(corpora)
    fresh = fresh_cursors(mixture.streams, data)
    cursors = dict(progress.cursors)
    apart = {name.dataset for name in mixture.streams if name.source is not None}
    just_apart = {dataset for dataset in apart if StreamName(dataset, None) in cursors}
    for dataset in sorted(just_apart):
        joint = cursors.pop(StreamName(dataset, None))
        for source in corpora[dataset].sources:
            name = StreamName(dataset, source)
            cursors[name] = _own_cursor(corpora[dataset], joint, fresh.get(name, joint))
    cursors = fresh | {name: _with_added_shards(corpora[name.dataset], cursor) for name, cursor in cursors.items()}
    progress = replace(progress, cursors=list(cursors.items()))
    leg = Leg(start=place, progress=progress, data=data, mix=mixture.at(place), turns_start=place)
    if _counts_each_row(leg.mix) and place > progress.epoch_start:
        return _completing_the_epoch(corpora, seed, leg, just_apart, returns.after(leg))
    return leg


def after_the_epoch(
    corpora: Corpora, seed: int | None, leg: Leg, place: int, progress: Progress, returns: Returns
) -> Progress:
    """Return the progress at the start of the epoch that begins at `place`.

    A stream that has used all its rows starts a new lap, so documents added later join the new epoch.
    """
    cursors = []
    for name, cursor in progress.cursors:
        whole = leg.data[name.dataset]
        used = returns.used(name, cursor.lap)
        has_rows_left = Stream(corpora[name.dataset], name.source, seed, cursor, whole, used).rest.up_to(1)
        cursors.append((name, cursor if has_rows_left else cursor.later_lap(whole)))
    return Progress(cursors=cursors, epoch=progress.epoch + 1, epoch_start=place)


def _own_cursor(corpus: Corpus, joint: Cursor, fresh: Cursor) -> Cursor:
    """Return the cursor of a source that gets a stream of its own, where its dataset had one stream for all."""
    if len(corpus.editions.layout(joint.spans[0].edition).sources) == 1:
        return joint
    cursor = Cursor(
        key=fresh.key, pool_shards=fresh.pool_shards, spans=(joint.spans[-1]._replace(first=0),), lap=joint.lap
    )
    return cursor if joint.is_unused else replace(cursor, joint=joint)


def _with_added_shards(corpus: Corpus, cursor: Cursor) -> Cursor:
    if cursor.is_unused:
        return replace(cursor, spans=(corpus.editions.whole,))
    added = corpus.editions.added_after(cursor.spans[-1])
    return replace(cursor, spans=(*cursor.spans, added)) if added.first < added.stop else cursor


def _counts_each_row(mix: Mix) -> bool:
    """Tell whether an epoch has an exact number of each stream's rows."""
    return bool(mix.repeats) and sum(mix.units) == mix.epoch_rows


def _completing_the_epoch(
    corpora: Corpora, seed: int | None, leg: Leg, just_apart: Collection[str], returns: Returns
) -> Leg:
    """Return the leg with the shares in which each stream gets the rows that this epoch still owes it."""
    cursors = dict(leg.progress.cursors)
    drawn = dict(leg.progress.drawn)
    owed = []
    for name, due, repeats in zip(leg.mix.streams, leg.mix.units, leg.mix.repeats, strict=True):
        corpus = corpora[name.dataset]
        used = returns.used(name, cursors[name].lap)
        unused = Stream(corpus, name.source, seed, cursors[name], corpus.editions.whole, used).rest.up_to()
        if name.dataset in just_apart:  # The stream of all sources did not count each source's rows.
            drawn[name] = corpus.row_count(name.source) - unused
        owed.append(unused if repeats == 1 else max(due - drawn.get(name, 0), 0))
    return replace(leg, owed=owed, progress=replace(leg.progress, drawn=list(drawn.items())))
