"""Numbers, tables and summaries for the terminal."""

import sys
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from tokenmill.schemas.conversation import describe_remark
from tokenmill.schemas.errors import counted, printable
from tokenmill.schemas.manifest import Manifest, QuotaResult, Totals
from tokenmill.schemas.overlap import BenchmarkLeaks, SplitOverlap
from tokenmill.schemas.splits import TRAIN


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def note(*lines: str) -> None:
    for line in lines:
        print(f"note: {printable(line)}", file=sys.stderr)


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} B"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """The first column is flush left, and the others flush right."""
    cells = [[f"{cell:,}" if type(cell) is int else printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells]


def summary(manifest: Manifest) -> list[str]:
    counts = manifest.counts
    rows: list[tuple[object, ...]] = []
    for name, split in manifest.splits.items():
        rows.append((name, split.documents, split.tokens, split.text_bytes, split.lossy, split.shard_count))
        shares = split.sources.items() if len(manifest.settings.sources) > 1 else ()
        rows += [(f"  {source}", t.documents, t.tokens, t.text_bytes, t.lossy, "") for source, t in shares]
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in counts.dropped.items())
    lines = [
        *table(("split", "documents", "tokens", "text bytes", "lossy", "shards"), rows),
        f"read {counted(counts.read, 'row')}"
        + (f", carried {counts.carried:,}" if counts.carried else "")
        + f": kept {counts.kept:,}, "
        f"dropped {sum(counts.dropped.values()):,}" + (f" ({reasons})" if reasons else ""),
    ]
    if counts.nul_stripped:
        lines.append(f"NUL was removed from {counted(counts.nul_stripped, 'document')}")
    if manifest.has_mask:
        scored = (
            f"{split.scored_tokens / (split.tokens or 1):.1%} of {name}" for name, split in manifest.splits.items()
        )
        lines.append(f"scored tokens: {', '.join(scored)}")
    if words := manifest.tokenizer.words:
        lines.append(f"words of at most {counted(words.max_bytes, 'byte')}, by the rule {words.rule}")
    if lengths := manifest.lengths:
        counted_too = ", counting those dropped as too long" if manifest.counts.dropped.get("too_long") else ""
        lines.append(
            f"tokens in a train document{counted_too}: median {lengths['50']:,}, "
            f"90th percentile {lengths['90']:,}, 99th {lengths['99']:,}, longest {lengths['100']:,}"
        )
    lines += [describe_remark(name, count) for name, count in manifest.remarks.items()]
    lines += [overlap(name, each) for name, each in manifest.overlap.items()]
    lines += benchmarks(manifest)
    lines += [*map(_quota, manifest.quotas), *_budgets(manifest)]
    return lines + [f"bad rows are in {page.rejects.path}" for page in manifest.ledger.dropped if page.rejects]


def overlap(name: str, figures: SplitOverlap) -> str:
    line = (
        f"{name}: {figures.texts_with_near_copy:,} of {counted(figures.texts, 'text')} with a near copy in train "
        f"({counted(figures.near_copies, 'document')}); train has {figures.shingle_share:.1%} of their shingles"
    )
    if figures.pairs:
        line += f", and {figures.pairs[0].share:.0%} of one text's words in one document"
    return line + _too_short(figures.too_short)


def fields_taken(name: str, fields: list[str]) -> list[str]:
    return [f"{name}: took {each}" for each in fields]


def benchmarks(manifest: Manifest) -> list[str]:
    lines = []
    for name, leaks in manifest.benchmarks.items():
        lines += [*fields_taken(name, leaks.fields), _benchmark(name, leaks)]
    return lines


def _benchmark(name: str, leaks: BenchmarkLeaks) -> str:
    line = f"{name}: {leaks.found:,} of {counted(leaks.items, 'item')} found"
    if leaks.documents:
        line += f" in {counted(leaks.documents, 'document')}, which left"
    if not leaks.searched_all:
        line += " (counting only the rows that this refresh searched)"
    return line + _too_short(leaks.too_short)


def _too_short(count: int) -> str:
    if not count:
        return ""
    return f"; {count:,} {'is' if count == 1 else 'are'} too short to be looked for inside documents"


def _quota(result: QuotaResult) -> str:
    causes = {
        "with more than 100 copies or near copies": result.too_common,
        "whose copies would have taken more than 5% of the rows from train": result.too_costly,
    }
    passed = " and ".join(f"{counted(count, 'text')} {cause}" for cause, count in causes.items() if count)
    ending = "they stay in train"
    if result.taken_anyway:
        ending = f"too few were left, so it took {result.taken_anyway:,} of them after all, and their copies left train"
    elif result.taken < result.wanted:
        ending += f", and it has {counted(result.taken, 'document')} in place of {result.wanted:,}"
    quota = f"{result.split} of {result.source}" if result.source else result.split
    return f"{quota} passed over {passed}: {ending}"


def _budgets(manifest: Manifest) -> Iterator[str]:
    shares = manifest.splits[TRAIN].sources if TRAIN in manifest.splits else {}
    for source in manifest.settings.sources:
        tokens, budget = shares.get(source.name, Totals()).tokens, source.token_budget
        if budget and tokens < budget:
            yield f'source "{source.name}" fills {tokens:,} of its budget of {budget:,} tokens'


def warnings(manifest: Manifest) -> list[str]:
    found = []
    total = Totals()
    for split in manifest.splits.values():
        total.add(split)
    if total.lossy:
        share = ""
        if total.lossy_measured == total.lossy:
            share = f": {total.lost_bytes / max(total.scored_bytes, 1):.2%} of the scored bytes are lost"
        found.append(
            f"warning: {counted(total.lossy, 'lossy document')}, whose tokens do not spell the text"
            f"{share}. `tokenmill check-tokenizer` shows what is lost."
        )
    if straddling := total.straddling_tokens:
        cure = ""
        if any(source.completion_field for source in manifest.settings.sources):
            cure = (
                " A token spans a prompt's end and its answer's start when no line end stands between them, as with "
                "the plain chat template. End the prompt with one, as in --prompt-template '{question}\\n\\n'."
            )
        found.append(
            f"warning: the edges of unscored spans fall inside {counted(straddling, 'token')}, so the scored bytes "
            f"depend on the tokenizer.{cure}"
        )
    return found
