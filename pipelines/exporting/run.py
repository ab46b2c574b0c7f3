"""One export of one version, in three steps: claim the folder and plan, write on workers, and publish."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import msgspec

from tokenmill.exports import LAYOUTS
from tokenmill.exports.file_sets import FileSet, Task
from tokenmill.exports.folder import Folder
from tokenmill.exports.layout import Layout, Review, check_mask
from tokenmill.exports.state import read_state
from tokenmill.pipelines.exporting.lost_texts import read_lost_texts, store_lost_texts
from tokenmill.schemas.errors import ConflictError, DatasetError, JobError, MissingFileError
from tokenmill.schemas.export import Export
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.verdict import Audit, Exported, Verdict
from tokenmill.storage import urls
from tokenmill.storage.dataset.versions import read_manifest, shards_of, versions
from tokenmill.storage.work.workspace import Workspace


def layout_for(root: str, manifest: Manifest, settings: Export, run: str) -> tuple[Layout, Workspace]:
    """All that a worker needs for a run's tasks."""
    layout = LAYOUTS[settings.format](root, manifest, settings)
    workspace = Workspace(layout.out, 0, run)
    layout.lost_texts = partial(read_lost_texts, workspace)
    return layout, workspace


class Begun(msgspec.Struct, frozen=True, kw_only=True):
    """What the last step needs to know of the first."""

    tasks: int
    written_shards: int
    rewritten: set[str]
    audited: str | None
    was_used: bool


class ExportRun:
    """The first and the last step. They may run in different processes.

    Args:
        root: The dataset's folder.
        version: None for the current one.
        settings: The format, and the export's folder.
        run: The run's name, which is that of its workspace in that folder.
        top_level: Whether the export's top-level names are to show this version.
        take_over: Make the export this dataset's, though it belongs to the same dataset at another place.
        allow_lossy: Accept that the tokenizer changed texts.
        is_retried: Whether a runner repeats a step that fails.

    Raises:
        UsageError: The format cannot take these settings or this dataset.
    """

    def __init__(
        self,
        root: str,
        version: int | None,
        settings: Export,
        run: str,
        *,
        top_level: bool = False,
        take_over: bool = False,
        allow_lossy: bool = False,
        is_retried: bool = False,
    ) -> None:
        self._root, self._manifest, self._is_current = root, read_manifest(root, version), version is None
        self._top_level, self._take_over, self._allow_lossy = top_level, take_over, allow_lossy
        layout, self.workspace = layout_for(root, self._manifest, settings, run)
        self.layout = layout
        # An export that exists has been asked for as it is.
        masked = layout.masked and not read_state(layout.out)
        check_mask(settings, type(layout), masked=masked, conversations=bool(layout.tokenizer.chat))
        with self._naming_gc():
            self._shards = {name: list(shards_of(root, split)) for name, split in self._manifest.splits.items()}
            self._splits = {name: layout.file_sets(name, shards) for name, shards in self._shards.items()}
        self._folder = Folder(layout, self._splits, self._manifest, self.workspace)
        self._folder.turn.is_retried = is_retried

    def is_published(self) -> bool:
        """Whether the export's pointer has reached this version."""
        self._folder.read(take_over=self._take_over)
        return self._folder.latest >= self.layout.version

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """For all that follows `begin`: after a failure, clear the run's work and name any deeper cause."""
        with self._naming_gc(), self._folder.turn.ending_on_error():
            yield

    @contextmanager
    def _naming_gc(self) -> Iterator[None]:
        try:
            yield
        except (DatasetError, MissingFileError):
            if (version := self._manifest.version) not in versions(self._root):
                raise ConflictError(
                    f"gc removed version {version} of {self._root} during its export. Export a later one."
                ) from None
            raise

    def begin(self) -> tuple[list[Task], Begun]:
        """Claim the folder, and return the tasks for the files that it lacks."""
        layout, folder = self.layout, self._folder
        folder.claim(take_over=self._take_over)
        with self.guarded():
            sets = [each for own in self._splits.values() for each in own]
            absent = {each for each in sets if not folder.holds(each)}
            is_new = self._top_level or absent or folder.latest != layout.version
            audited = layout.audited_split if is_new else None
            tasks = self._tasks([each for each in sets if each in absent or each.split == audited], absent, audited)
            written = {(each.split, number) for each in absent for number in each.shards}
            shards = [shard for task in tasks for shard in task.shards] * layout.needs_texts
            lost = store_lost_texts(self._root, self._manifest, shards, self.workspace, allow_lossy=self._allow_lossy)
            folder.begin([path for each in absent for path in layout.paths(each)], bool(lost))
        begun = {"rewritten": folder.rewritten, "audited": audited, "was_used": folder.used}
        return tasks, Begun(tasks=len(tasks), written_shards=len(written), **begun)  # type: ignore[arg-type]

    def _tasks(self, sets: list[FileSet], absent: set[FileSet], audited: str | None) -> list[Task]:
        shards = {(split, shard.number): shard for split, own in self._shards.items() for shard in own}
        together: dict[tuple[str, int], list[FileSet]] = {}
        for each in sets:
            together.setdefault((each.split, each.task), []).append(each)
        return [
            Task(
                shards=[shards[split, number] for number in sorted({n for each in own for n in each.shards})],
                write=[each for each in own if each in absent],
                audit=own if split == audited else [],
            )
            for (split, _), own in together.items()
        ]

    def finish(self, begun: Begun, verdict: Verdict, *, prune: bool = False) -> Exported:
        """Publish the version, once the workers have given this sum of their verdicts."""
        layout, folder, audit = self.layout, self._folder, verdict.audit.get(begun.audited or "")
        with self.guarded():
            if verdict.shards != begun.tasks:
                raise JobError(f"the runner did {verdict.shards:,} of {begun.tasks:,} tasks. Run the command again.")
            folder.read(take_over=self._take_over)
            folder.rewritten = begun.rewritten
            # Validation is frozen, so a loss that was accepted for one version holds for the next.
            allow_lossy = self._allow_lossy or begun.was_used
            review = layout.review(audit or Audit(), allow_lossy=allow_lossy) if begun.audited else Review()
            if review.error:
                folder.publish(review.reports if self._top_level else {})
                raise review.error
            folder.add_version(review.reports)
            if self._top_level and layout.has_top_level:
                folder.show_version(review.reports)
            pruned = folder.prune() if prune else 0
        folder.turn.end()
        warnings = list(layout.warnings(self._splits))
        if folder.has_inexact_texts:
            warnings.append('some of its texts have "exact": false. If their sources are back, export to a new folder.')
        if folder.latest > layout.version and self._is_current:
            warnings.append(f"its latest.txt names the later version {folder.latest}.")
        if folder.shown not in (None, layout.version):
            warnings.append(
                f"its top-level names still show version {folder.shown}. Only `tokenmill export` changes them."
            )
        return Exported(
            out=layout.out,
            folder=urls.join(layout.out, layout.version_folder),
            version=layout.version,
            vocab_size=layout.tokenizer.vocab_size,
            written_shards=begun.written_shards,
            skipped_shards=sum(map(len, self._shards.values())) - begun.written_shards,
            lists={name: layout.list_path(name) for name in self._splits},
            usage=layout.usage(self._splits),
            warnings=[*warnings, *review.warnings],
            pruned_files=pruned,
            audit=audit,
        )
