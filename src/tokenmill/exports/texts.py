"""What the formats that hold texts share: each document's exact text, from its tokens or else from its source."""

from itertools import pairwise

import pyarrow as pa
import xxhash

from tokenmill.exports.file_sets import FileSet
from tokenmill.exports.layout import Layout
from tokenmill.schemas.errors import DatasetError
from tokenmill.schemas.fields import FIELDS
from tokenmill.schemas.manifest import Shard
from tokenmill.storage.work.segments import Documents
from tokenmill.tokenization.codec import Codec
from tokenmill.tokenization.pinning import PinnedTokenizer

# While a shard is read, this column has the text of each lossy document that the sources still have.
_LOST_TEXT = "lost_text"


class TextLayout(Layout):
    """The base class of formats that hold each document's text in place of its tokens."""

    splits_at_boundary_id = False
    needs_texts = True

    def token_file_bytes(self, files: FileSet) -> None:
        return None

    def read_table(self, shard: Shard) -> pa.Table:
        table = super().read_table(shard)
        texts = self.lost_texts(shard)
        lost = [texts.get(digest) for digest in table["hash"].to_pylist()]
        return table.append_column(_LOST_TEXT, pa.array(lost, pa.large_binary()))

    def load_codec(self) -> Codec:
        codec = PinnedTokenizer(self.root, self.tokenizer, tuple(self.recipe.allow_special)).load()
        return codec.with_controls if self.tokenizer.chat else codec

    def text_rows(self, chunk: Documents, codec: Codec) -> pa.Table:
        """Return each document's text, with its id, origin and kept fields. Every text is checked against its hash."""
        # A damaged id must not fail the lookup. The hash below or the file's checksum reports the damage.
        ids = chunk.tokens.clip(max=len(codec.vocabulary.pieces) - 1)
        spans = pairwise(self.offsets(chunk.table).tolist())
        rows = chunk.table.select(["id", "hash", "exact", _LOST_TEXT]).to_pylist()
        texts = []
        are_exact = []
        for row, (start, stop) in zip(rows, spans, strict=True):
            text = row[_LOST_TEXT] or codec.text_of(ids[start + 1 : stop - self.stored_eos])
            is_exact = xxhash.xxh3_128_digest(text) == row["hash"]
            if row["exact"] and not is_exact:
                raise DatasetError(
                    f"{self.root} is damaged: the tokens of the document with hash {row['hash'].hex()} do not spell "
                    "its text. Run `tokenmill verify`."
                )
            texts.append(text.decode(errors="replace"))
            are_exact.append(is_exact)
        columns = {
            "id": pa.array([row["id"] or row["hash"].hex() for row in rows], pa.string()),
            "text": pa.array(texts, pa.large_string()),
            "hash": pa.array([row["hash"].hex() for row in rows], pa.string()),
            "source": chunk.table["source"],
            "file": chunk.table["file"],
            "row": chunk.table["row"],
            "exact": pa.array(are_exact, pa.bool_()),
        }
        if self.fields_schema:
            columns[FIELDS] = chunk.table[FIELDS]
        return pa.table(columns)
