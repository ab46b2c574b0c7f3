"""datatrove's files, which nanotron reads: bare tokens, the documents' ends, a summary, and perhaps a loss mask."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tokenmill.exports import advice
from tokenmill.exports.file_sets import FileSet, Splits, by_folder, folder_of
from tokenmill.exports.layout import Append, Layout
from tokenmill.schemas.errors import printable
from tokenmill.schemas.splits import TRAIN
from tokenmill.storage.files import Draft
from tokenmill.storage.work.segments import Documents


def _in_metadata(name: str) -> str:
    return printable(name).replace("|", "_")


class Datatrove(Layout):
    options = ("eos_token", "tokenizer_name")
    reads_in_order = True
    keeps_mask = True
    mixes = True

    @property
    def tokenizer_name(self) -> str:
        """nanotron gives this to AutoTokenizer, which takes a Hub name without a revision, or a folder."""
        name = self.recipe.tokenizer
        own = name.partition("@")[0] if self.tokenizer.revision else name.removesuffix("/tokenizer.json")
        return _in_metadata(self.settings.tokenizer_name or own)

    @property
    def variant(self) -> str | None:
        return None if self.tokenizer_name == _in_metadata(self.recipe.tokenizer) else self.tokenizer_name

    def _set(self, prefix: str) -> list[str]:
        return [f"{prefix}.ds{suffix}" for suffix in ("", ".index", ".metadata", *[".loss"] * self.masked)]

    def paths(self, files: FileSet) -> list[str]:
        return self._set(f"shards/{files.split}/{files.stem}")

    def links(self, sets: list[FileSet]) -> dict[str, str]:
        return {
            name: path
            for folder, own in by_folder(sets).items()
            for index, each in enumerate(own)
            for name, path in zip(self._set(f"{folder}/{index:06d}"), self.paths(each), strict=True)
        }

    @contextmanager
    def writer(self, files: FileSet, drafts: list[Draft]) -> Iterator[Append]:
        tokens, index, metadata, *losses = drafts

        def append(chunk: Documents) -> None:
            index.write((tokens.size // self.dtype.itemsize + self.offsets(chunk.table)[1:]).astype("<u8"))
            tokens.write(self.tokens_of(chunk))
            for loss in losses:
                loss.write(self.mask_of(chunk))

        yield append
        count = self.exported_tokens(files)
        metadata.write(f"{self.tokenizer_name}|{self.dtype.itemsize}\n{count}\n{count / 1e6:.2f} MT".encode())

    def loader_warnings(self, splits: Splits) -> Iterator[str]:
        is_folder = self.tokenizer.kind == "huggingface" and not self.tokenizer_name.endswith(".json")
        if not (self.settings.tokenizer_name or self.tokenizer.revision or is_folder):
            yield (
                f'nanotron loads the tokenizer "{self.tokenizer_name}" with AutoTokenizer, which cannot. For nanotron, '
                "give --tokenizer-name with a Hub name or a folder that has the same vocabulary."
            )
        if self.masked:
            yield "the mask is in the .ds.loss files, which neither DatatroveFolderDataset nor nanotron reads."

    def usage(self, splits: Splits) -> list[str]:
        def loading(split: str) -> str:
            return f"DatatroveFolderDataset({self.version_url(folder_of(split))!r}, seq_len, token_size={size})"

        size, revision = self.dtype.itemsize, None if self.settings.tokenizer_name else self.tokenizer.revision
        weights: dict[Any, float] = {name: share.weight for name, share in self.mixture.items()} or {None: 1.0}
        folders = [advice.on_disk(self, folder_of(TRAIN, name)) for name in weights]
        shares = ", ".join(f"{weight:.9f}" for weight in weights.values())  # YAML reads 1e-05 as a string.
        tokenizer = {"tokenizer_name_or_path": self.tokenizer_name, "tokenizer_revision": revision}
        nanotron = [
            *advice.download(self, "nanotron"),
            "nanotron, in its configuration, with `dataset` in the `data` of a stage:",
            # JSON is YAML too.
            f"  tokenizer: {json.dumps(tokenizer)}",
            f'  dataset: {{"dataset_folder": {json.dumps(folders)}, "dataset_weights": [{shares}]}}',
        ]
        return [
            "datatrove, with each source once:" if self.mixture else "datatrove:",
            "  from datatrove.utils.dataset import DatatroveFolderDataset",
            f"  data = {{{', '.join(f'{split!r}: {loading(split)}' for split in splits)}}}",
            *nanotron * (TRAIN in splits),
        ]
