"""llm.c's token files, which modded-nanogpt reads too: a header of 256 int32, then the tokens as stored."""

import glob
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np

from tokenmill.exports import advice
from tokenmill.exports.file_sets import FileSet, Splits, file_set, joined, part_of
from tokenmill.exports.layout import Append, Layout
from tokenmill.formats.readers.token_files import LLMC_HEADER_BYTES, LLMC_TYPES
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.ragged import offsets_of
from tokenmill.schemas.splits import TRAIN, VALIDATION
from tokenmill.schemas.tables import column
from tokenmill.storage.dataset.shard_reader import read_documents_table
from tokenmill.storage.files import Draft

# llm.c aborts on a file that is shorter than one batch for all its processes, which is often half a million tokens.
LEAST_TOKENS = 1 << 22
# It seeks with a 32-bit offset.
_MOST_TOKENS = (2**31 - LLMC_HEADER_BYTES) // 2
# modded-nanogpt scores so many, and moves on to another file unless two more follow.
_VALIDATION_TOKENS = 10_485_760
_MAGIC_AND_VERSION = {np.dtype(kind).itemsize: pair for pair, kind in LLMC_TYPES.items()}


def header(itemsize: int, count: int) -> bytes:
    return np.array([*_MAGIC_AND_VERSION[itemsize], count], "<i4").tobytes().ljust(LLMC_HEADER_BYTES, b"\0")


def file_name(prefix: str, split: str, number: str) -> str:
    """Name a split's file, so that a split called `val` or `train_2` does not match the globs of the main splits."""
    label = {TRAIN: "train_", VALIDATION: "val_"}.get(split, f"heldout.{split}.")
    return f"{prefix}_{label}{number}.bin"


class Llmc(Layout):
    options = ("name",)
    reads_in_order = True

    @property
    def name(self) -> str:
        return self.settings.name or "data"

    def divide(self, split: str, shards: list[Shard]) -> list[FileSet]:
        """Short shards are joined. The loaders skip the end of each file, so a held-out split gets few."""
        least = max(self.recipe.shard_tokens // 2, LEAST_TOKENS) if split == TRAIN else _MOST_TOKENS // 4
        groups = list(joined(([shard] for shard in shards), None, least))
        # modded-nanogpt opens its second train file before it reads the first.
        halved = split == TRAIN and len(groups) == 1
        return [self.checked(each, _MOST_TOKENS) for group in groups for each in self._cut(split, group, halved)]

    def _cut(self, split: str, shards: list[Shard], halved: bool) -> list[FileSet]:
        """One set of these shards or, if that is too large or is to be `halved`, several of about one size."""
        whole = file_set(split, shards)
        count = 1 + halved if whole.tokens <= _MOST_TOKENS else -(-2 * whole.tokens // _MOST_TOKENS)
        if count == 1:
            return [whole]
        tables = (read_documents_table(self.root, shard, columns=("exact",)) for shard in shards)
        offsets = offsets_of(np.concatenate([column(table, "tokens") for table in tables]))
        edges = sorted({int(np.abs(offsets - whole.tokens * nth // count).argmin()) for nth in range(count + 1)})
        parts = [part_of(whole, *ends, int(offsets[ends[1]] - offsets[ends[0]])) for ends in pairwise(edges)]
        # Beside one giant document, the other half would be too short for a batch.
        return [whole] if count == 2 and min(part.tokens for part in parts) < whole.tokens // 8 else parts

    def checked(self, files: FileSet, most: int) -> FileSet:
        if files.tokens > most:
            raise UsageError(
                f"a {self.settings.format} file holds at most {most:,} tokens, and that of shard {files.shards[0]} "
                f"would have {files.tokens:,}. Build with a lower --shard-tokens, and shorter documents."
            )
        return files

    def paths(self, files: FileSet) -> list[str]:
        return [f"shards/{files.split}/{files.stem}.bin"]

    def links(self, sets: list[FileSet]) -> dict[str, str]:
        return {
            file_name(self.name, each.split, f"{index:06d}"): self.paths(each)[0] for index, each in enumerate(sets)
        }

    def token_file_bytes(self, files: FileSet) -> int:
        return LLMC_HEADER_BYTES + files.tokens * self.dtype.itemsize

    @contextmanager
    def writer(self, files: FileSet, drafts: list[Draft]) -> Iterator[Append]:
        drafts[0].write(header(self.dtype.itemsize, files.tokens))
        yield lambda chunk: drafts[0].write(self.tokens_of(chunk))

    def loader_warnings(self, splits: Splits) -> Iterator[str]:
        if self.dtype.itemsize > 2:
            return
        if len(splits.get(TRAIN, ())) == 1:
            yield "train is mostly one document, so it has one file, and modded-nanogpt needs two. Split the text."
        if VALIDATION not in splits:
            yield "the dataset has no validation split, which llm.c and modded-nanogpt need."
        elif (tokens := sum(each.tokens for each in splits.get(VALIDATION, ()))) < _VALIDATION_TOKENS + 2:
            yield (
                f"validation has {tokens:,} tokens, and modded-nanogpt reads a fixed {_VALIDATION_TOKENS:,}. Lower "
                "its val_tokens and val_batch_size, or build with more --validation-bytes."
            )

    def usage(self, splits: Splits) -> list[str]:
        def given(form: str, quote: Callable[[str], str], *names: str) -> list[str]:
            folder, pairs = glob.escape(advice.on_disk(self, "")), zip(names, (TRAIN, VALIDATION), strict=True)
            return [form.format(n, quote(folder + file_name(self.name, s, "*"))) for n, s in pairs if s in splits]

        most = min((each.tokens for split in (TRAIN, VALIDATION) for each in splits.get(split, ())), default=1) - 1
        batches = f"with batches of at most {most:,} tokens over all processes:"
        if self.dtype.itemsize > 2:
            return [
                *advice.download(self, "llm.c"),
                "these ids have 32 bits, which modded-nanogpt and llm.c's GPT-2 trainers cannot read",
                f"llm.c's train_llama3.py, {batches}",
                " " + "".join(given(" {} {}", shlex.quote, "--input_bin", "--input_val_bin")),
            ]
        return [
            *advice.download(self, "llm.c"),
            f"llm.c's train_gpt2cu, {batches}",
            " " + "".join(given(" {} {}", shlex.quote, "-i", "-j")),
            "modded-nanogpt, in train_gpt.py:",
            *given("  {}: str = {}", repr, "train_files", "val_files"),
            f"  BOS_ID = {self.tokenizer.bos_id}",
        ]
