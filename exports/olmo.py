"""OLMo's files: a raw array that is named .npy but has no header, a table of documents, and perhaps a label mask."""

import csv
import gzip
import io

import pyarrow as pa

from tokenmill.exports.layout import Layout, Splits
from tokenmill.schemas.errors import printable
from tokenmill.schemas.manifest import Shard
from tokenmill.storage.files import Draft


def _escaped(text: str) -> str:
    """Escape a CSV field: OLMo splits the table at every line break, and a spreadsheet would run a formula.

    A leading apostrophe is doubled, so that no two ids become one.
    """
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "'")) else text


class Olmo(Layout):
    options = ("eos_token",)
    keeps_mask = True

    def paths(self, split: str, shard: Shard) -> list[str]:
        part = f"shards/{split}/part-{shard.stem}-00000"
        return [f"{part}.npy", f"{part}.csv.gz", *[f"{part}.npy.mask"] * self.masked]

    def fill(self, drafts: list[Draft], shard: Shard, table: pa.Table) -> None:
        tokens, documents, *masks = drafts
        self.write_tokens(shard, table, tokens, *masks)
        offsets, text = self.offsets(table).tolist(), io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        for index, row in enumerate(table.select(["id", "hash", "source", "file", "row"]).to_pylist()):
            name = _escaped(row["id"] or row["hash"].hex())
            place = _escaped(f"{row['source']}/{row['file'] or ''}")
            writer.writerow((offsets[index], offsets[index + 1], name, place, (row["row"] or 0) + 1))
        documents.write(gzip.compress(text.getvalue().encode(), 1, mtime=0))

    def usage(self, splits: Splits) -> list[str]:
        masks = ", label_mask_paths=[path + '.mask' for path in paths]" * self.masked
        bos = f", bos_token_id={self.tokenizer.bos_id}" * self.keeps_bos
        return [
            f"OLMo: NumpyFSLDatasetConfig(paths=paths, dtype=NumpyDatasetDType.{self.dtype.name}{masks}, ...)",
            f"with the lines of {self.list_path('SPLIT')} as paths",
            f"with TokenizerConfig(vocab_size={self.tokenizer.vocab_size}, eos_token_id={self.eos_id}{bos}, ...)",
        ]
