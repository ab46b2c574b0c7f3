"""The memory of the launcher and of each step that one worker does alone, for 100 TB in a million files.

The listing and the workers' summaries are synthetic, and the code that takes them is the product's. Each step runs
in a process of its own: python suite_planning.py STEP FOLDER FILES.
"""

import itertools
import pickle
import resource
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import synthetic
from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner
from harness import Bench, print_table

from tokenmill.formats.batching import BATCH_CHARACTERS
from tokenmill.overlap.matcher import Matcher, common_texts
from tokenmill.overlap.measure import Meter
from tokenmill.overlap.texts import describe_texts
from tokenmill.overlap.words import Words
from tokenmill.pipelines import Runner, build, refresh
from tokenmill.reader import Dataset
from tokenmill.schemas import Recipe, Source
from tokenmill.schemas.keys import mix
from tokenmill.selection import near_duplicates, tangles
from tokenmill.selection.held_out import CANDIDATES, HeldOut
from tokenmill.selection.job import Job
from tokenmill.selection.tally import Tally
from tokenmill.stages.signatures import BAND_VALUES, SIGNATURE_BYTES
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.grouping import PrefixSums
from tokenmill.transforms.review.review import review
from tokenmill.transforms.write import commit, file_ledger

FILE_BYTES = 100_000_000
PARTS_PER_FILE = FILE_BYTES // BATCH_CHARACTERS
SHARD_DOCUMENTS, HELD_OUT = 100_000, 50_000
DRY_RUN = ("--project=example", "--region=us-central1", "--temp_location=gs://example/tmp", "--dry_run=true")


def launch(job) -> str:
    """Make a job's graph for Dataflow, and submit nothing."""
    with patch.object(DataflowRunner, "run_pipeline", autospec=True, side_effect=DataflowRunner.run_pipeline) as spy:
        job(Runner(name="dataflow", beam_options=DRY_RUN, wait=False, shared_paths=True))
    return f"graph {spy.call_args.args[0].proto_pipeline.ByteSize() / 1e3:,.0f} KB"


def workspace_in(root: Path, version: int = 1) -> Workspace:
    return Workspace(str(root), version, next(root.glob(f"work/{version:06d}/runs/*")).name)


def imports(root: Path, files: int) -> str:
    """Imports alone"""
    return ""


def plan(root: Path, files: int) -> str:
    """Launcher of a build with --fuzzy-dedup and --shuffle-seed"""
    sources = (Source(name="web", paths=(synthetic.mount(files, FILE_BYTES),)),)
    recipe = Recipe(sources=sources, tokenizer="bytes", out=str(root), fuzzy_dedup=True, shuffle_seed=1)
    return launch(lambda runner: build(recipe, runner))


def hand_out(root: Path, files: int) -> str:
    """Handing out the units"""
    sizes = [len(pickle.dumps(unit)) for unit in plans.read_units(workspace_in(root))]
    return f"{len(sizes):,} units, {sum(sizes) / 1e6:,.0f} MB"


def table(root: Path, files: int) -> str:
    """A worker's copy of the table of files"""
    return f"{plans.read_inputs(workspace_in(root)).nbytes / 1e6:,.0f} MB"


def sums(root: Path, files: int) -> str:
    """Prefix sums over the parts"""
    total = PrefixSums.of((position, 5_000_000) for position in range(files * PARTS_PER_FILE))
    return f"{len(total.positions):,} parts, side input {len(pickle.dumps(total)) / 1e6:,.0f} MB"


def random_texts(count: int) -> pa.Table:
    """A table of the words of documents of the usual size, made a part at a time."""
    length, rng = synthetic.DOCUMENT_BYTES // 6, np.random.default_rng(0)
    parts = (
        Words(rng.integers(2**32, size=1000 * length, dtype=np.uint32), np.arange(1001) * length)
        for _ in range(count // 1000)
    )
    columns = {"named": np.zeros(1000, bool), "split": ["validation"] * 1000}
    return pa.concat_tables(describe_texts(words, np.arange(1000), columns) for words in parts)


def candidates(root: Path, files: int) -> str:
    """Comparing the candidates for validation with each other"""
    texts = random_texts(2 * min(HELD_OUT, files) + 1000)
    assert not common_texts(texts, 100).any()
    return f"{len(texts):,} texts, {texts.nbytes / 1e6:,.0f} MB"


def search(root: Path, files: int) -> str:
    """A worker's indexes of the held-out texts"""
    texts = random_texts(min(HELD_OUT, 1000 + files)).combine_chunks()
    Matcher(texts), Meter(texts)
    return f"{len(texts):,} texts, {texts.nbytes / 1e6:,.0f} MB"


def band_bucket(root: Path, files: int) -> str:
    """Pairing the rows in one bucket of bands"""
    documents = files * FILE_BYTES // synthetic.DOCUMENT_BYTES
    rule = near_duplicates.Rule(recipe=plans.read_plan(workspace_in(root)).recipe, resamples=False, trusts_parent=False)
    keys = 1 + BAND_VALUES // rule.band_width
    buckets = Job.band_buckets.fget(SimpleNamespace(weight=files * FILE_BYTES, parent_rows=0))
    entries = np.zeros(documents * keys // buckets, near_duplicates.PLACED_ENTRY)
    # A third of the entries share their key with another.
    entries["key"] = mix(
        np.random.default_rng(0).integers(len(entries) * 5 // 2, size=len(entries), dtype=np.uint64), 0
    )
    entries["rank"] = entries["index"] = np.arange(len(entries))
    pairs = near_duplicates.candidate_pairs(entries)
    shuffled, stored = documents * keys * near_duplicates.ENTRY.itemsize, documents * SIGNATURE_BYTES
    return (
        f"{len(entries):,} entries and {len(pairs):,} pairs in each of {buckets:,} buckets; "
        f"in all {shuffled / 1e12:,.1f} TB of entries and {stored / 1e12:,.1f} TB of signatures"
    )


def tangled(root: Path, files: int) -> str:
    """Numbering the tangles, if one document in 2,000 is in one"""
    links = np.zeros(files * FILE_BYTES // synthetic.DOCUMENT_BYTES // 2000, near_duplicates.PAIR)
    rows = np.arange(len(links))
    links["position"], links["index"] = np.divmod(rows, 100)
    links["other_position"], links["other_index"] = np.divmod(rows - rows % 5, 100)
    return f"{len(tangles.members_of(tangles.spanning([links]))):,} rows, {links.nbytes / 1e6:,.0f} MB"


def manifest(root: Path, files: int) -> str:
    """Review and commit"""
    workspace, documents = workspace_in(root), files * FILE_BYTES // synthetic.DOCUMENT_BYTES - HELD_OUT
    sent = 0

    def arriving(elements):
        nonlocal sent
        for data in map(pickle.dumps, elements):
            sent += len(data)
            yield pickle.loads(data)

    # The runner merges the tallies a few at a time.
    tallies, merged = map(synthetic.tally, plans.read_units(workspace)), []
    while some := list(itertools.islice(tallies, 1000)):
        merged.append(Tally.merged(some))
    numbers = np.arange(files)
    in_file = np.full(files, FILE_BYTES // synthetic.DOCUMENT_BYTES)
    in_shard = numbers * in_file // SHARD_DOCUMENTS
    in_train = pa.table([numbers, in_file, in_shard, in_shard], schema=file_ledger.IN_TRAIN)
    train = (
        ("train", synthetic.shard("train", number, min(SHARD_DOCUMENTS, documents - first)))
        for number, first in enumerate(range(0, documents, SHARD_DOCUMENTS))
    )
    shards = itertools.chain(train, [("validation", synthetic.shard("validation", 0, HELD_OUT))])
    row = {"split": "validation", "source": "web", "file": "0/crawl-segment-00000000.jsonl", "state": "present"}
    rows = [row | {"row": number, "identity": np.int64(number).tobytes() * 2} for number in range(HELD_OUT)]
    held_out = [HeldOut(pa.Table.from_pylist(rows, CANDIDATES))]
    for split in ("train", "validation"):
        (root / split).mkdir()
    reviewed = review(workspace, arriving([Tally.merged(merged)]), held_out)
    results = commit.Results(
        reviewed=arriving([reviewed]),
        held_out=held_out,
        shards=arriving(shards),
        in_train=arriving([in_train]),
        new_pages=[],
    )
    commit.commit(workspace, results)
    return f"side inputs {sent / 1e6:,.0f} MB, manifest {(root / 'manifest.json').stat().st_size / 1e3:,.0f} KB"


def clear(root: Path, files: int) -> str:
    """Removing the parts, a folder at a time"""
    synthetic.mount(files * PARTS_PER_FILE, 1, "dataset/work/000001/parts")
    Workspace("synthetic://dataset", 1, "run").clear_parts()
    assert len(synthetic.SyntheticFileSystem.removed) == len(synthetic.SyntheticFileSystem.subfolders)
    return f"{files * PARTS_PER_FILE:,} objects"


def load(root: Path, files: int) -> str:
    """A loader that finds the last token"""
    dataset = Dataset.open(root)
    entry = dataset.manifest.splits["train"]
    assert dataset["train"].locate_token(entry.tokens - 1)[0] == entry.shard_count - 1
    return f"{entry.shard_count:,} shards in {len(entry.shard_pages)} pages"


def replan(root: Path, files: int) -> str:
    """Launcher of a refresh with 1% more files"""
    synthetic.mount(files + files // 100, FILE_BYTES)
    # The shards exist only in the manifest.
    with (
        patch("tokenmill.pipelines.planning.changes.missing_files", return_value=[]),
        patch("tokenmill.pipelines.jobs.refresh.add_held_out"),
        patch("tokenmill.storage.files.sync_tree"),
    ):
        return launch(lambda runner: refresh(str(root), runner))


STEPS = (imports, plan, hand_out, table, sums, candidates, search, band_bucket, tangled, manifest, clear, load, replan)


def run(bench: Bench, files: int = 1_000_000) -> None:
    command = [sys.executable, __file__]
    rows = [
        subprocess.check_output([*command, step.__name__, bench.out, str(files)], text=True).rstrip("\n").split("\t")
        for step in STEPS
    ]
    title = f"Planning {files * FILE_BYTES / 1e12:,.0f} TB in {files:,} files"
    print_table(title, ("Step", "Peak MB", "CPU seconds", "Sizes"), rows)


if __name__ == "__main__":
    step = globals()[sys.argv[1]]
    detail = step(Path(sys.argv[2]), int(sys.argv[3]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(step.__doc__, f"{peak / 1e6:,.0f}", f"{time.process_time():,.0f}", detail, sep="\t")
