"""Printing what came of a build, a refresh or a subset."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tokenmill.cli import text
from tokenmill.schemas.errors import counted, listed

if TYPE_CHECKING:
    from tokenmill.pipelines import Outcome

_MOST_FILES = 20
_MOST_ROWS = 10


def report(outcome: "Outcome", seconds: float, as_json: bool, error: str | None = None) -> None:
    """Print an outcome. `error` is a failure that came after it, such as that of an export."""
    manifest = outcome.manifest
    text.note(*outcome.notes)
    if as_json:
        fields = {name: value for name, value in vars(outcome).items() if name != "manifest"}
        if error:
            fields["error"] = error
        text.print_json(fields | {name: getattr(manifest, name, None) for name in ("version", "fingerprint", "counts")})
    elif outcome.status == "submitted" or not manifest:
        text.say(f"submitted job {outcome.job_id or ''}, which will commit to {outcome.root} by itself")
    elif outcome.status == "unchanged":
        text.say(f"{outcome.root} is up to date at version {manifest.version}: nothing to do")
    elif outcome.status == "committed":
        speed = f"{seconds:.1f} s"
        # With a limit, only some of the files' bytes were read.
        if outcome.input_bytes and not any(source.limit_docs for source in manifest.settings.sources):
            speed = f"{text.size(outcome.input_bytes)} in {speed}, {outcome.input_bytes / 1e6 / seconds:,.1f} MB/s"
        text.say(f"committed version {manifest.version} of {outcome.root} ({speed})")
        text.say(*text.summary(manifest), *text.warnings(manifest))
    if error:
        sys.stdout.flush()
        print(f"error: {error}", file=sys.stderr)


def changes(outcome: "Outcome", dry_run: bool) -> Iterator[str]:
    """Say what a refresh changes. A dry run lists every file, and a real run only the first few."""
    yield from outcome.settings
    for how in ("added", "changed", "removed"):
        if names := getattr(outcome, how):
            yield f"{how} {len(names):,}: {listed(names, len(names) if dry_run else _MOST_FILES)}"
    if outcome.status in ("planned", "committed"):
        yield from _documents(outcome, dry_run)
        cost = f"{counted(outcome.rewritten_shards, 'train shard')} ({text.size(outcome.rewritten_bytes)})"
        if dry_run:
            yield f"a refresh reads {text.size(outcome.input_bytes)}, and rewrites or removes {cost}"
        else:
            yield f"rewrote or removed {cost}"
    if dry_run:
        yield f"a refresh writes to {listed(outcome.writes_to, len(outcome.writes_to), 1000)}"


def _documents(outcome: "Outcome", lists_files: bool) -> Iterator[str]:
    if lists_files:
        for each in outcome.removals:
            place = f"{each.source}/{each.file}" if each.file else each.source
            if each.rows:
                place += f", row{'s' if len(each.rows) > 1 else ''} {listed(map(str, each.rows), _MOST_ROWS)}"
            yield f"{each.split} loses {counted(each.documents, 'document')} of {place} ({each.reason})"
    entered = ", ".join(f"{count:,} from {source}" for source, count in outcome.entered.items())
    yield f"entering train: {counted(sum(outcome.entered.values()), 'document')}" + (f" ({entered})" if entered else "")
    leaving = {"train": Counter[str]()}
    for each in outcome.removals:
        leaving.setdefault(each.split, Counter())[each.reason] += each.documents
    for split, reasons in leaving.items():
        detail = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
        yield f"leaving {split}: {counted(reasons.total(), 'document')}" + (f" ({detail})" if detail else "")
