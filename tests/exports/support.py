"""Short ways to write an export, and to read an llm.c one as a trainer would."""

import msgspec
import numpy as np

from tokenmill.exports import LAYOUTS
from tokenmill.exports.file_sets import Task
from tokenmill.pipelines import export
from tokenmill.schemas import Export
from tokenmill.storage import files


def llmc(dataset, out, runner=None, **options):
    return export(dataset.root, Export(format="llmc", out=str(out)), runner, **options)


def tokens_in(paths):
    return [token for path in paths for token in np.frombuffer(files.read(str(path), 1024), "<u2").tolist()]


def listed(done):
    return files.read(done.lists["train"]).decode().splitlines()


def latest(out):
    return f"{out}/{files.read(f'{out}/latest.txt').decode().strip()}"


def shown(folder):
    """The tokens that the train glob finds in a folder."""
    return tokens_in(entry.url for entry in files.walk(str(folder), depth=1) if "/data_train_" in entry.url)


def layout_of(dataset, kind, out, tokenizer=None, **options):
    entry = msgspec.structs.replace(dataset.manifest.tokenizer, **tokenizer or {})
    manifest = msgspec.structs.replace(dataset.manifest, tokenizer=entry)
    return LAYOUTS[kind](dataset.root, manifest, Export(format=kind, out=str(out), **options))


def sets_of(layout, dataset, split="train"):
    return layout.file_sets(split, list(dataset[split].entries()))


def written(dataset, kind, out, split="train", **options):
    """Each set's files, written without a job."""
    layout = layout_of(dataset, kind, out, **options)
    sets = sets_of(layout, dataset, split)
    layout.write(Task(list(dataset[split].entries()), sets, []), str(out))
    for each in sets:
        assert layout.token_file_bytes(each) in (None, (out / layout.paths(each)[0]).stat().st_size)
    return [[out / path for path in layout.paths(each)] for each in sets]
