"""The rule of selection in plain Python: a version follows from the recipe, the sources and the lasting facts."""

from collections import Counter
from dataclasses import dataclass, field

import model


@dataclass(frozen=True)
class Row:
    source: str
    file: str
    row: int
    id: str | None
    raw: str
    """The text before the source's function has run."""
    text: str
    family: str
    """Texts of one family are near copies of each other, and of no others."""
    group: str | None
    is_filtered: bool

    @property
    def place(self):
        return self.source, self.file, self.row


@dataclass
class Facts:
    held_texts: set
    held_families: set
    held_groups: set
    held_ids: set = field(default_factory=set)
    benchmark_families: set = field(default_factory=set)
    """Those of the benchmarks that flags added."""
    barred_texts: set = field(default_factory=set)
    barred_ids: set = field(default_factory=set)
    """Pairs of a source, or None for all, and an id."""
    barred_prefixes: set = field(default_factory=set)
    open_entries: list = field(default_factory=list)
    """The takedowns that have not found a row yet, each as a Facts with that one entry."""

    def bars(self, row):
        ids = {(None, row.id), (row.source, row.id)}
        has_prefix = row.id and row.id.startswith(tuple(self.barred_prefixes))
        return bool({row.text, row.raw} & self.barred_texts or ids & self.barred_ids or has_prefix)

    def bar(self, rows, with_ids):
        for row in rows:
            self.barred_texts |= {row.text, row.raw} - {""}
            if with_ids and row.id:
                self.barred_ids.add((row.source, row.id))

    def take_down(self, **entry):
        self.open_entries.append(Facts(set(), set(), set(), **entry))

    def update(self, rows, earlier_rows):
        """Learn from the rows as they are now, and from those of the parent version."""
        known = [*rows, *earlier_rows]
        for entry in list(self.open_entries):
            if any(map(entry.bars, known)):
                self.open_entries.remove(entry)
            for _ in range(2):
                entry.bar(list(filter(entry.bars, known)), with_ids=True)
            self.barred_texts |= entry.barred_texts
            self.barred_ids |= entry.barred_ids
            self.barred_prefixes |= entry.barred_prefixes
        self.bar([row for row in known if self.bars(row) and row.text not in self.barred_texts], with_ids=False)
        self.held_ids |= {(row.source, row.id) for row in rows if row.id and self.holds(row)}

    def holds(self, row):
        return bool({row.text, row.raw} & self.held_texts)


def stored_rows(rows, earlier_train, renames):
    """The rows that the parent's train has: in each file, the n-th row with a text and an id is its n-th document."""
    left = Counter(
        (row.source, renames.get((row.source, row.file), row.file), row.id, row.text) for row in earlier_train
    )
    stored = set()
    for row in rows:
        if not row.is_filtered and left[key := (row.source, row.file, row.id, row.text)]:
            left[key] -= 1
            stored.add(row)
    return stored


def first_reason(row, settings, facts):
    """The reason for which a row is dropped whatever the other rows are, if there is one."""
    reasons = {
        "empty": not row.raw,
        "filtered": row.is_filtered,
        "excluded": facts.bars(row),
        "held_out_copy": facts.holds(row) or (row.source, row.id) in facts.held_ids or row.group in facts.held_groups,
        "near_copy": settings["near_copies"] == "drop" and row.family in facts.held_families,
        "contaminated": row.family in facts.benchmark_families | settings["benchmark_families"],
        "too_long": model.tokens(row.text) > (settings["max_tokens"] or 10**9),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def select(rows, settings, facts, stored=frozenset(), unchanged_budgets=()):
    """Return "train" or a reason for each row. A held-out document's own row counts as a held_out_copy here."""
    outcomes = {row: first_reason(row, settings, facts) for row in rows}
    preferred = sorted((row for row in rows if not outcomes[row]), key=lambda row: row not in stored)
    turns = {}
    for row in preferred:
        turns.setdefault(row.text if settings["dedup"] else row, []).append(row)

    def order(copies):
        keeps_place = copies[0] in stored and copies[0].source in unchanged_budgets
        return not keeps_place, model.key(copies[0].text, model.SAMPLE, settings["sample_seed"])

    room, closed = dict(settings["budgets"]), set()
    for copies in sorted(turns.values(), key=order):
        tried, is_taken = set(), False
        for row in copies:
            if is_taken or row.source in tried:
                outcomes[row] = "duplicate"
            elif row.source in closed or model.tokens(row.text) > room.get(row.source, 10**9):
                outcomes[row] = "over_budget"
                closed.add(row.source)
            else:
                outcomes[row], is_taken = "train", True
                room[row.source] = room.get(row.source, 10**9) - model.tokens(row.text)
            tried.add(row.source)
    return outcomes
