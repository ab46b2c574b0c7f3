"""parameter-golf's bundle: llm.c files, a manifest, a table of each id's bytes, and byte sidecars."""

import io
import shlex
import zipfile

import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.exports.layout import Splits
from tokenmill.exports.llmc import Llmc, file_name, header
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.recipe import TRAIN, VALIDATION
from tokenmill.schemas.tables import column
from tokenmill.storage import urls
from tokenmill.storage.dataset.versions import read_listed
from tokenmill.storage.files import Draft

# Its scripts look for this prefix, whatever the dataset's name.
_PREFIX = "fineweb"


class ParameterGolf(Llmc):
    def check(self, shard: Shard) -> None:
        super().check(shard)
        if self.dtype.itemsize > 2:
            raise UsageError(
                f"parameter-golf reads 16-bit ids, and this tokenizer has {self.tokenizer.vocab_size:,}. "
                "Use --format llmc, or a smaller vocabulary."
            )

    @property
    def table_path(self) -> str:
        return f"tokenizers/{self.name}.meta.npz"

    def paths(self, split: str, shard: Shard) -> list[str]:
        return super().paths(split, shard) + [f"shards/{split}/{shard.stem}.bytes"] * (split != TRAIN)

    def links(self, split: str, index: int) -> list[str]:
        prefixes = [_PREFIX] + [f"{_PREFIX}_bytes"] * (split != TRAIN)
        return [f"datasets/{self.name}/{file_name(prefix, split, f'{index:06d}')}" for prefix in prefixes]

    def fill(self, drafts: list[Draft], shard: Shard, table: pa.Table) -> None:
        for draft in drafts:
            draft.write(header(2, shard.tokens))
        for chunk in self.chunks(shard, table):
            drafts[0].write(self.tokens_of(chunk))
            for sidecar in drafts[1:]:
                if (longest := int(chunk.byte_lengths.max())) > 0xFFFF:
                    raise UsageError(
                        f"a token of shard {shard.stem} stands for {longest:,} bytes, and parameter-golf's sidecar "
                        "holds at most 65,535. Use --format llmc, or a tokenizer that skips no text."
                    )
                sidecar.write(chunk.byte_lengths.astype("<u2"))

    def byte_table(self) -> dict[str, Array]:
        """The format takes a leading space off after a boundary, which is right only where that space is a dummy."""
        vocabulary = self.vocabulary()
        boundary = column(vocabulary, "special") | column(vocabulary, "unknown") | column(vocabulary, "gap")
        special = self.special_ids()
        boundary[[special[token] for token in self.recipe.allow_special]] = False
        boundary[self.tokenizer.bos_id] = True
        pieces = [b"" if skip else piece for piece, skip in zip(vocabulary["bytes"].to_pylist(), boundary, strict=True)]
        spaced = np.array([self.tokenizer.dummy_prefix and piece.startswith(b" ") for piece in pieces], bool)
        return {
            "base_bytes": (np.array(list(map(len, pieces))) - spaced).astype("<i2"),
            "has_leading_space": spaced,
            "is_boundary_token": boundary,
        }

    def _tokenizer_paths(self) -> list[str]:
        return [f"tokenizers/{urls.base_name(file.path)}" for file in self.tokenizer.files]

    def constants(self) -> dict[str, bytes]:
        scalars = {
            "format_version": 1,
            "tokenizer_kind": self.tokenizer.kind,
            "source_model_name": urls.base_name(self.recipe.tokenizer),
            "vocab_size": self.tokenizer.vocab_size,
        }
        table = io.BytesIO()
        # numpy.savez would stamp each member with the time.
        with zipfile.ZipFile(table, "w") as archive:
            for name, value in (scalars | self.byte_table()).items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                    np.save(member, np.asarray(value))
        copies = zip(self._tokenizer_paths(), self.tokenizer.files, strict=True)
        return {self.table_path: table.getvalue()} | {path: read_listed(self.root, file) for path, file in copies}

    def descriptions(self, splits: Splits, up: str) -> dict[str, bytes]:
        entry, folder = self.tokenizer, f"datasets/{self.name}"
        shares = {"train": splits.get(TRAIN, []), "val": splits.get(VALIDATION, [])}
        stats = {}
        for label, shards in {"total": shares["train"] + shares["val"], **shares}.items():
            stats[f"docs_{label}"] = sum(shard.documents for shard in shards)
            stats[f"files_{label}"] = len(shards)
            stats[f"tokens_{label}"] = sum(shard.tokens for shard in shards)
        ids = {
            "vocab_size": entry.vocab_size,
            "bos_id": entry.bos_id,
            "eos_id": -1 if entry.eos_id is None else entry.eos_id,
        }
        model = {
            "model_path" if entry.kind == "sentencepiece" else "path": path for path in self._tokenizer_paths()[:1]
        }
        manifest = {
            "version": f"{self.name}-{self.version}",
            "num_docs": stats["docs_total"],
            "num_val_docs": stats["docs_val"],
            "shuffle_seed": self.recipe.shuffle_seed,
            "shard_size": self.recipe.shard_tokens,
            "append_eos": self.stored_eos,
            "tokenizers": [{"name": self.name, "kind": entry.kind, **ids, **model, "meta_path": self.table_path}],
            "datasets": [
                {
                    "name": self.name,
                    "tokenizer_name": self.name,
                    "tokenizer_kind": entry.kind,
                    "path": folder,
                    "train_glob": f"{folder}/{file_name(_PREFIX, TRAIN, '*')}",
                    "val_glob": f"{folder}/{file_name(_PREFIX, VALIDATION, '*')}",
                    "val_bytes_glob": f"{folder}/{file_name(f'{_PREFIX}_bytes', VALIDATION, '*')}",
                    **ids,
                    "stats": stats,
                }
            ],
        }
        return {"manifest.json": msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"}

    def usage(self, splits: Splits) -> list[str]:
        paths = {"DATA_PATH": f"datasets/{self.name}", "TOKENIZER_META_PATH": self.table_path}
        if copies := self._tokenizer_paths():
            paths["TOKENIZER_PATH"] = copies[0]
        variables = " ".join(f"{name}={shlex.quote(self.version_url(path))}" for name, path in paths.items())
        return [f"parameter-golf: {variables} VOCAB_SIZE={self.tokenizer.vocab_size}"]
