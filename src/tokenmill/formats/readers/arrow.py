"""Arrow's file and stream formats."""

import io

import pyarrow as pa

from tokenmill.formats.input_format import InputFormat
from tokenmill.formats.readers import columnar
from tokenmill.formats.readers.arrow_messages import batch_sizes
from tokenmill.formats.reading import Reading
from tokenmill.formats.records import Row, Rows
from tokenmill.schemas.errors import InputError


def read_arrow(reading: Reading) -> Rows:
    """The rows of each record batch, of which only the wanted columns are unpacked."""
    with columnar.opened(reading, "Arrow", b"ARROW1", b"\xff" * 4) as stream:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        opener = pa.ipc.open_file if is_file else pa.ipc.open_stream
        schema = opener(stream).schema
        paths, start = columnar.find_fields(reading, schema), 0
        columns = sorted({schema.get_field_index(path[0]) for path in paths.values()})
        stream.seek(0)
        reader = opener(stream, options=pa.ipc.IpcReadOptions(included_fields=columns))
        for index, size in enumerate(batch_sizes(stream, schema, columns, is_file)):
            if size.rows and not columns:
                # pyarrow would read all columns. One row is enough to have the file refused for lack of the field.
                yield Row(None)
                return
            columnar.check_unpacked(
                reading, size.unpacked, size.stored, "a record batch", "smaller batches or fewer columns"
            )
            batch = reader.get_batch(index) if is_file else reader.read_next_batch()
            batch.validate()
            wanted = columnar.picked(batch, paths)
            _check_offsets(wanted)
            columnar.check_repeats(reading, [wanted], size.rows * (size.unpacked + 1))
            stretch = columnar.Stretch(start, start := reading.raw.tell(), batch.num_rows)
            reading.position = stretch.position
            yield from stretch.read(reading, wanted)
            del batch, wanted
        if not is_file:
            # A stream that is cut between two batches parses without an error, and so does the first of two.
            if next(reader, None) is not None or stream.read(1):
                raise InputError(
                    f"{reading.url} goes on after its Arrow stream ends. Keep each stream in its own file."
                )
            stream.seek(-8, io.SEEK_END)
            if stream.read() != b"\xff" * 4 + bytes(4):
                raise InputError(f"{reading.url} is cut off: the Arrow stream has no end marker.")


def _check_offsets(batch: pa.RecordBatch) -> None:
    """Validate the offsets, which Arrow trusts. Text is checked as bytes, so that invalid UTF-8 spoils only its row."""
    for column in batch.columns:
        as_bytes = column.view(columnar.TEXT_TYPES[column.type]) if column.type in columnar.TEXT_TYPES else column
        as_bytes.validate(full=True)


ARROW = InputFormat(read=read_arrow, extensions=(".arrow", ".arrows", ".feather", ".ipc"), token_ids="optional")
