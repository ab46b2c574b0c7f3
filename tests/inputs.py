"""Writing one set of records in every format, and reading files as a build would, without Beam."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from tokenmill.formats.planning import plan_units
from tokenmill.pipelines.inputs.reading import unit_readers
from tokenmill.pipelines.jobs.build import list_sources
from tokenmill.stages.registry import apply_all, text_stages
from tokenmill.storage.work.workspace import new_workspace

from support import jsonl, make_texts, recipe_for, write

SEPARATOR = "\n<|end|>\n"
AWKWARD = ["NA", "007", " padded ", 'a "quote", a\ttab', '"', "two\nlines", "crlf\r\nkept", "\u2028\x85\x1c", "\\n\\"]
TEXTS = [*make_texts(40), *AWKWARD, "mark \ufeff inside"]


def delimited(records, **dialect):
    sink = io.StringIO(newline="")
    writer = csv.DictWriter(sink, list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return sink.getvalue().encode()


def table_of(records):
    return records if isinstance(records, pa.Table) else pa.Table.from_pylist(records)


def parquet(records, **options):
    sink = io.BytesIO()
    pq.write_table(table_of(records), sink, **{"row_group_size": 7} | options)
    return sink.getvalue()


def arrow(records, opener=pa.ipc.new_file, rows=7, **options):
    sink, table = io.BytesIO(), table_of(records)
    with opener(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return sink.getvalue()


def llmc(ids, wide=False):
    header = np.zeros(256, "<i4")
    header[:3] = (20240801, 7, len(ids)) if wide else (20240520, 1, len(ids))
    return header.tobytes() + np.array(ids, "<u4" if wide else "<u2").tobytes()


WRITERS = {
    "a.jsonl": jsonl,
    "lines.json": jsonl,
    "array.json": lambda records: json.dumps(records).encode(),
    "indented-array.json": lambda records: json.dumps(records, indent=2, ensure_ascii=False).encode(),
    "indented.json": lambda records: "\n".join(json.dumps(record, indent=2) for record in records).encode(),
    "a.csv": delimited,
    "a.tsv": lambda records: delimited(records, delimiter="\t"),
    "a.parquet": parquet,
    "file.arrow": arrow,
    "lz4.feather": lambda records: arrow(records, compression="lz4"),
    "stream.arrow": lambda records: arrow(records, pa.ipc.new_stream),
}
COMPRESSORS = {
    "": bytes,
    ".gz": lambda data: gzip.compress(data, mtime=0),
    ".zst": zstandard.ZstdCompressor(write_checksum=True).compress,
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
}


def records_of(texts):
    return [{"id": str(number), "text": text} for number, text in enumerate(texts)]


def every_form(texts):
    """For each file name, the texts in that format and compression."""
    plain = {name: writer(records_of(texts)) for name, writer in WRITERS.items()}
    return {name + end: pack(data) for name, data in plain.items() for end, pack in COMPRESSORS.items()}


def batches_of(recipe, stages=()):
    """The batches that a build would read. The recipe's paths must be absolute."""
    files = list_sources(recipe).files
    units = plan_units(list(enumerate(files)), recipe.sources, {source.name: "" for source in recipe.sources})
    with tempfile.TemporaryDirectory() as folder:
        readers = unit_readers(recipe, stages, new_workspace(folder, 0), files, recipe.max_bad_rows)
        return [batch for unit in units for batch in readers[unit.pieces[0].file.source].batches(unit)]


def rows_in(batches):
    """Each row's text, or its BadRow."""
    return [batch.bad.get(index, text) for batch in batches for index, text in enumerate(batch.texts)]


def read(path, data=None, *, max_bad_rows=0, limit=256_000_000, **source):
    """The rows at a path, to which `data` is written first."""
    if data is not None:
        write(path, data)
    recipe = recipe_for(path, "/nowhere", source=source, max_bad_rows=max_bad_rows, max_document_bytes=limit)
    return rows_in(batches_of(recipe))


def staged(path, data=None, **source):
    """The batches of the files at a path, after the stages that need no tokenizer."""
    if data is not None:
        write(path, data)
    recipe = recipe_for(path, "/nowhere", source=source)
    stages = text_stages(recipe)
    return [apply_all(stages, batch) for batch in batches_of(recipe, stages)]


def kept(path, data=None, **source):
    """The texts that those stages leave."""
    return [text for batch in staged(path, data, **source) for text in batch.texts if text]


def fill(folder, contents):
    """Write files below a folder. A string is a link to that path."""
    for name, content in contents.items():
        if isinstance(content, str):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(content)
        else:
            write(folder / name, content)
    return folder


def delta_commit(number, *actions):
    """A file of a Delta table's log, for what the library cannot write or would name at random."""
    return {f"_delta_log/{number:020}.json": jsonl(actions)}


def delta_start(columns=None, mode="none", **protocol):
    """The actions that create a table. `columns` maps each name to the one in the files, or to a field id."""
    fields = []
    for number, (name, stored) in enumerate((columns or {"text": "text"}).items(), 1):
        mapping = (
            {"physicalName": stored, "id": number} if mode == "name" else {"physicalName": "x" + name, "id": stored}
        )
        metadata = {f"delta.columnMapping.{key}": value for key, value in mapping.items() if mode != "none"}
        fields.append({"name": name, "type": "string", "nullable": True, "metadata": metadata})
    table = {
        "id": "1",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": [],
        "configuration": {"delta.columnMapping.mode": mode},
    }
    return {"protocol": {"minReaderVersion": 2, "minWriterVersion": 5} | protocol}, {"metaData": table}


def delta_add(path, **more):
    return {"add": {"path": path, "size": 1, "partitionValues": {}, "modificationTime": 1, "dataChange": True} | more}


def delta_remove(path):
    return {"remove": {"path": path, "dataChange": True}}


DELTA = {
    "day=1 2/old.parquet": parquet(records_of(["stays", "deleted"])),
    "day=1 2/new.parquet": parquet(records_of(["stays"])),
    "day=1 2/never-committed.parquet": parquet(records_of(["orphan"])),
    **delta_commit(0, *delta_start(), delta_add("day=1%202/old.parquet")),
    **delta_commit(1, delta_add("day=1%202/new.parquet"), delta_remove("day=1%202/old.parquet")),
}
