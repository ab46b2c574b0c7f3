"""Parquet for `datasets.load_dataset`: a row for each document, or rows of one length that start with a BOS."""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from tokenmill.exports.layout import Layout, Splits
from tokenmill.schemas import ragged
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.fields import FIELDS
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.tables import column
from tokenmill.storage.files import Draft
from tokenmill.storage.work.segments import Documents

# The label that PyTorch's cross-entropy skips.
_IGNORED = -100


def _split_name(split: str) -> str:
    """`datasets` allows no hyphen, and keeps `all` for itself."""
    return "all_" if split == "all" else split.replace("-", "_")


def _card(data_files: object, text: str) -> bytes:
    # JSON is YAML too.
    configs = msgspec.json.encode([{"config_name": "default", "data_files": data_files}]).decode()
    return f"---\nconfigs: {configs}\n---\n\n{text}\n".encode()


def _document_rows(chunk: Documents) -> pa.Table:
    offsets = pa.array(ragged.offsets_of(column(chunk.table, "tokens")), pa.int32())
    arrays = {
        "tokens": chunk.tokens.astype(np.int32),
        "byte_lengths": chunk.byte_lengths.astype(np.int32),
        "text_mask": chunk.text_mask,
    }
    lists = {name: pa.ListArray.from_arrays(offsets, pa.array(values)) for name, values in arrays.items()}
    names = ("text_bytes", "exact", "source", "file", "row", "id", FIELDS)
    return pa.table(lists | {name: chunk.table[name] for name in names if name in chunk.table.column_names})


def fixed_rows(chunks: Iterable[Array], length: int, bos: int) -> Iterator[pa.Table]:
    """Cut tokens into rows of one length. A row that starts within a document gets a BOS, and BOS ids pad the last."""

    def table(rows: list[Array]) -> pa.Table:
        tokens = np.full((len(rows), length), bos, np.int32)
        for target, row in zip(tokens, rows, strict=True):
            target[1 : 1 + len(row)] = row
        sizes = pa.array([1 + len(row) for row in rows], pa.int32())
        return pa.table({"tokens": pa.FixedSizeListArray.from_arrays(tokens.ravel(), length), "length": sizes})

    rest = np.empty(0, np.int32)
    for chunk in chunks:
        rest, rows = np.concatenate([rest, chunk]), []
        while len(rest) >= length:
            start = int(rest[0] == bos)
            rows.append(rest[start : start + length - 1])
            rest = rest[start + length - 1 :]
        if rows:
            yield table(rows)
    if len(rest):
        yield table([rest[int(rest[0] == bos) :]])


class HuggingFace(Layout):
    options = ("sequence_length",)
    splits_at_boundary_id = False
    keeps_mask = True

    @property
    def keeps_fields(self) -> bool:  # type: ignore[override]
        return not self.settings.sequence_length

    def paths(self, split: str, shard: Shard) -> list[str]:
        # `datasets` needs one schema in all files, so they are written anew when a refresh changes the fields' type.
        kind = f"-{xxhash.xxh32_hexdigest(self.fields_schema)}" if self.fields_schema else ""
        return [f"shards/{split}/{shard.stem}{kind}.parquet"]

    def token_file_bytes(self, shard: Shard) -> None:
        return None

    def fill(self, drafts: list[Draft], shard: Shard, table: pa.Table) -> None:
        chunks, length = self.chunks(shard, table), self.settings.sequence_length
        tables: Iterator[pa.Table] = map(_document_rows, chunks)
        if self.tokenizer.chat:
            tables = map(self._training_rows, chunks)
        if length:
            tables = fixed_rows((chunk.tokens for chunk in chunks), length, self.tokenizer.bos_id)
        first = next(tables)
        with pq.ParquetWriter(drafts[0], first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for rows in tables:
                writer.write_table(rows)

    def _training_rows(self, chunk: Documents) -> pa.Table:
        """Documents with the columns that transformers' Trainer and TRL take as well.

        A conversation has the ids of `apply_chat_template`, and so no boundary that its template did not write.
        """
        assert self.tokenizer.chat and chunk.text_mask is not None
        sizes, is_chat = column(chunk.table, "tokens"), self.are_conversations(chunk)
        offsets, mask = ragged.offsets_of(sizes), chunk.text_mask.copy()
        mask[offsets[1:][~is_chat & self.stored_eos] - 1] = True
        skipped = (is_chat & (not self.tokenizer.chat.writes_bos)).astype(np.int64)
        starts, sizes = offsets[:-1] + skipped, sizes - skipped - (is_chat & self.stored_eos)
        ids, mask = (ragged.take(values, starts, sizes) for values in (chunk.tokens.astype(np.int32), mask))
        arrays = {"input_ids": ids, "labels": np.where(mask, ids, _IGNORED), "assistant_masks": mask.astype(np.int8)}
        table, edges = _document_rows(chunk), pa.array(ragged.offsets_of(sizes), pa.int32())
        for name, values in arrays.items():
            table = table.append_column(name, pa.ListArray.from_arrays(edges, pa.array(values)))
        return table

    def constants(self) -> dict[str, bytes]:
        """A placeholder dataset card. Without a card, `datasets` would load all versions' files as one dataset."""
        card = _card([{"split": "train", "path": ["load-the-folder-named-in-latest.txt"]}], "See latest.txt.")
        return {"README.md": card}

    def descriptions(self, splits: Splits, up: str) -> dict[str, bytes]:
        """The card names each file, since a glob would also find those of other versions."""
        if len(set(map(_split_name, splits))) < len(splits):
            raise UsageError('`datasets` reads "-" in a split\'s name as "_", which makes two names one. Rename one.')
        data_files = [
            {"split": _split_name(split), "path": [up + self.paths(split, shard)[0] for shard in shards]}
            for split, shards in splits.items()
        ]
        about = f"Token ids below {self.tokenizer.vocab_size}, with BOS {self.tokenizer.bos_id}"
        return {"README.md": _card(data_files, f"{about}, from version {self.version} of a tokenmill dataset.")}

    def usage(self, splits: Splits) -> list[str]:
        folder = self.version_url("").removesuffix("/")
        return [f"datasets: load_dataset({folder!r}), with the splits {', '.join(map(_split_name, splits))}"]
