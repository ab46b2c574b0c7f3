"""parameter-golf's audit. It reads the exported files, and of the dataset only each source text's size and hash."""

import io
from collections.abc import Callable

import msgspec
import numpy as np
import xxhash

from tokenmill.exports.layout import Review
from tokenmill.exports.llmc import header
from tokenmill.exports.parameter_golf import ParameterGolf
from tokenmill.formats.readers.token_files import LLMC_HEADER_BYTES
from tokenmill.schemas.errors import DatasetError, counted, listed
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.recipe import VALIDATION
from tokenmill.schemas.verdict import Audit
from tokenmill.storage import files, urls
from tokenmill.storage.dataset.shard_reader import read_documents_table
from tokenmill.tokenization.pinning import PinnedTokenizer

# The share of validation's bytes by which the table's count may differ from the sources'.
_MOST_LOSS = 0.001
_FIGURES = (
    "source_bytes",
    "meta_bytes",
    "decoded_bytes",
    "bad_docs",
    "lossy_docs",
    "meta_overcount_frac",
    "decoded_drift_frac",
)
_COLUMNS = ("base_bytes", "has_leading_space", "is_boundary_token")


def read_byte_table(layout: ParameterGolf) -> dict[str, Array]:
    url = urls.join(layout.out, layout.table_path)
    data = files.read(url)
    try:
        with np.load(io.BytesIO(data)) as archive:
            return {name: archive[name].reshape(layout.tokenizer.vocab_size) for name in _COLUMNS}
    except Exception as error:  # A broken archive fails in zipfile, in zlib or in NumPy.
        raise DatasetError(f"{url} is damaged: {error}. Delete it, and export again.") from None


def table_bytes(table: dict[str, Array], tokens: Array) -> Array:
    """The format's rule: `base_bytes`, and one more for a leading space unless the previous token is a boundary."""
    counts: Array = table["base_bytes"][tokens]
    counts[1:] += table["has_leading_space"][tokens[1:]] & ~table["is_boundary_token"][tokens[:-1]]
    return counts


def _read_values(url: str, count: int) -> Array:
    data = files.read(url)
    if data[:LLMC_HEADER_BYTES] != header(2, count) or len(data) != LLMC_HEADER_BYTES + 2 * count:
        raise DatasetError(f"{url} is damaged: it should hold {count:,} values. Delete it, and export again.")
    return np.frombuffer(data, "<u2", offset=LLMC_HEADER_BYTES)


def _audit_shard(layout: ParameterGolf, shard: Shard, decode: Callable[[Array], bytes]) -> Audit:
    token_url, sidecar_url = (urls.join(layout.out, path) for path in layout.paths(VALIDATION, shard))
    tokens, sidecar = _read_values(token_url, shard.tokens), _read_values(sidecar_url, shard.tokens)
    if tokens.max() >= layout.tokenizer.vocab_size:
        raise DatasetError(f"{token_url} is damaged: it holds the id {tokens.max()}. Delete it, and export again.")
    counts = table_bytes(read_byte_table(layout), tokens)
    # Documents are found as the format's readers find them. An EOS with the BOS's id starts none.
    is_bos = tokens == layout.tokenizer.bos_id
    starts = np.flatnonzero(is_bos[:-1] & ~is_bos[1:]).tolist()
    sources = read_documents_table(layout.root, shard).select(["text_bytes", "hash", "exact"]).to_pylist()
    audit = Audit(
        source_docs=len(sources),
        stored_docs=len(starts),
        source_bytes=shard.text_bytes,
        meta_bytes=int(counts.sum(dtype=np.int64)),
        bad_docs=abs(len(sources) - len(starts)),
    )
    for source, start, stop in zip(sources, starts, [*starts[1:], len(tokens)], strict=False):
        text = decode(tokens[start + 1 : stop - layout.stored_eos])
        audit.decoded_bytes += len(text)
        counted = int(sidecar[start:stop].sum(dtype=np.int64)) == source["text_bytes"]
        tabled = int(counts[start:stop].sum(dtype=np.int64)) == source["text_bytes"]
        if not (counted and tabled and xxhash.xxh3_128_digest(text) == source["hash"]):
            audit.bad_docs += 1
            audit.lossy_docs += counted and not source["exact"]
    return audit


class AuditedParameterGolf(ParameterGolf):
    audited_split = VALIDATION

    def audit(self, shard: Shard) -> Audit:
        codec = PinnedTokenizer(self.root, self.tokenizer, tuple(self.recipe.allow_special)).load()
        return _audit_shard(self, shard, codec.decode)

    def review(self, audit: Audit, *, allow_lossy: bool) -> Review:
        found, right = read_byte_table(self), self.byte_table()
        # The sums cannot see a wrong entry for an id that validation lacks.
        wrong = np.flatnonzero(np.any([found[name] != right[name] for name in _COLUMNS], axis=0)).tolist()
        record = {
            "source_val_docs": audit.source_docs,
            "bundle_val_docs": audit.stored_docs,
            **{name: getattr(audit, name) for name in _FIGURES},
            "bad_table_entries": len(wrong),
        }
        reports = {"audit.json": msgspec.json.format(msgspec.json.encode(record)) + b"\n"}
        totals = (
            f"the sources have {audit.source_bytes:,} bytes, the table counts {audit.meta_bytes:,} and the tokens "
            f"decode to {audit.decoded_bytes:,}"
        )
        if wrong:
            fault = (
                f"the audit failed: {urls.join(self.out, self.table_path)} is wrong for id {listed(map(str, wrong))}; "
                f"{totals}. Delete that file, and export again."
            )
        elif audit.bad_docs > audit.lossy_docs:
            fault = (
                f"the audit failed on {counted(audit.bad_docs - audit.lossy_docs, 'document')} marked exact: {totals}. "
                f"If {urls.join(self.out, 'shards/validation')} may be damaged, delete it and export again. "
                "Otherwise no table of ids can count this tokenizer's bytes: use --format llmc."
            )
        elif abs(audit.meta_overcount_frac) > _MOST_LOSS and not allow_lossy:
            fault = (
                f"the audit failed: the tokenizer changes the validation text, so bits per byte would mislead: "
                f"{totals}. Use a tokenizer that keeps the text, or run `tokenmill export --allow-lossy` once."
            )
        else:
            warning = f"the audit finds {counted(audit.bad_docs, 'lossy validation document')}: {totals}."
            return Review(reports, (warning,) if audit.bad_docs else ())
        return Review(reports, error=DatasetError(fault))
