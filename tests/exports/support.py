"""Short ways to write an llm.c export, and to read it as a trainer would."""

import numpy as np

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
