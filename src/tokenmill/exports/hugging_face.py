"""Parquet for `datasets.load_dataset`: a row for each document, or rows of one length that start with a BOS."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.exports import advice
from tokenmill.exports.file_sets import FileSet, Splits
from tokenmill.exports.fixed_rows import fixed_rows
from tokenmill.exports.layout import Append, Layout
from tokenmill.schemas import ragged
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.fields import FIELDS
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.tables import column
from tokenmill.storage.files import Draft, backend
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


def _fixed_table(tokens: Array, sizes: Array) -> pa.Table:
    return pa.table({"tokens": pa.FixedSizeListArray.from_arrays(tokens.ravel(), tokens.shape[1]), "length": sizes})


class HuggingFace(Layout):
    options = ("sequence_length",)
    splits_at_boundary_id = False
    keeps_mask = True
    keeps_fields = True
    mixes = True

    def divide(self, split: str, shards: list[Shard]) -> list[FileSet]:
        if any(other != split and _split_name(other) == _split_name(split) for other in self.split_names):
            raise UsageError('`datasets` reads "-" in a split\'s name as "_", which makes two names one. Rename one.')
        return super().divide(split, shards)

    def paths(self, files: FileSet) -> list[str]:
        return [f"shards/{files.split}/{files.stem}.parquet"]

    def token_file_bytes(self, files: FileSet) -> None:
        return None

    @contextmanager
    def writer(self, files: FileSet, drafts: list[Draft]) -> Iterator[Append]:
        with ExitStack() as stack:
            writers: list[pq.ParquetWriter] = []

            def write(table: pa.Table) -> None:
                if not writers:  # Only now is the schema known.
                    writers.append(stack.enter_context(pq.ParquetWriter(drafts[0], table.schema, compression="zstd")))
                writers[0].write_table(table)

            if length := self.settings.sequence_length:
                with fixed_rows(length, self.tokenizer.bos_id, lambda *rows: write(_fixed_table(*rows))) as add:
                    yield lambda chunk: add(chunk.tokens)
            else:
                yield lambda chunk: write(self._training_rows(chunk) if self.tokenizer.chat else _document_rows(chunk))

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
        data_files = [
            {"split": _split_name(split), "path": [up + self.paths(each)[0] for each in sets]}
            for split, sets in splits.items()
        ]
        about = f"Token ids below {self.tokenizer.vocab_size}, with BOS {self.tokenizer.bos_id}"
        return {"README.md": _card(data_files, f"{about}, from version {self.version} of a tokenmill dataset.")}

    def usage(self, splits: Splits) -> list[str]:
        lines = ["datasets:", "  import datasets, fsspec, json"]
        if backend(self.out).is_disk:
            lines.append(f"  data = datasets.load_dataset({self.version_url('').removesuffix('/')!r})")
        else:  # `datasets` takes a bucket's files by their names, and not its folder.
            lists = ", ".join(f"{_split_name(split)!r}: {advice.lines_of(self.list_path(split))}" for split in splits)
            lines.append(f"  data = datasets.load_dataset('parquet', data_files={{{lists}}})")
        if self.follows_mixture:
            lines += [
                f"  mixture = {advice.mixture(self)}",
                "  parts = [datasets.load_dataset('parquet', data_files=s['paths'], split='train') for s in mixture]",
                "  import numpy",
                "  orders = [numpy.random.default_rng(0).permutation(len(part)) for part in parts]",
                "  rows = [numpy.resize(order, round(len(order) * s['repeats'])) for order, s in zip(orders, mixture)]",
                "  parts = [part.select(chosen) for part, chosen in zip(parts, rows)]",
                "  data['train'] = datasets.concatenate_datasets(parts).shuffle(0)",
            ]
        return lines
