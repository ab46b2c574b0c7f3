"""Numbers, tables and summaries for the terminal."""

import sys
from collections.abc import Iterable, Sequence

import msgspec

from tokenmill.schemas.errors import counted, printable
from tokenmill.schemas.manifest import Manifest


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
        shares = split.sources.items() if len(manifest.recipe.get("sources", ())) > 1 else ()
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
    return lines + [f"bad rows are in {page.rejects.path}" for page in manifest.ledger.dropped if page.rejects]


def warnings(manifest: Manifest) -> list[str]:
    found = []
    if manifest.counts.lossy:
        found.append(
            f"warning: {counted(manifest.counts.lossy, 'lossy document')}, whose tokens do not spell the text. "
            "The bytes are still counted in full. `tokenmill check-tokenizer` shows what is lost."
        )
    if straddling := sum(split.straddling_tokens for split in manifest.splits.values()):
        found.append(
            f"warning: the edges of unscored spans fall inside {counted(straddling, 'token')}, so the scored bytes "
            "depend on the tokenizer."
        )
    return found
