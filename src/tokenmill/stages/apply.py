"""Apply: call the user's function on each record. What it returns is the document's text."""

import hashlib
from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Self

import msgspec
import numpy as np

from tokenmill.formats.batching import place_of
from tokenmill.schemas.batch import WHOLE_RECORD, RawBatch, TextBatch
from tokenmill.schemas.errors import InputError, UsageError, listed
from tokenmill.schemas.keys import Array, hash_texts
from tokenmill.schemas.reasons import DropReason
from tokenmill.schemas.source import Source
from tokenmill.stages.clean import Clean
from tokenmill.stages.conversations import OpenConversations
from tokenmill.stages.expression import TEXT
from tokenmill.stages.records import open_rows
from tokenmill.stages.stage import Stage
from tokenmill.stages.user_code import UserCode
from tokenmill.storage import files, urls

_BLOCK_BYTES = 1 << 24


def code_of(source: Source) -> UserCode:
    """Return the code of a source's function as it is now, with a digest that also covers its `apply_files`.

    Raises:
        UsageError: The source was read with other code, or with other data in those files.
    """
    assert source.apply
    code = UserCode.find(source.apply)
    if source.apply_files:
        digests = [code.digest, *map(_digest_of_file, source.apply_files)]
        code = msgspec.structs.replace(code, digest=hashlib.sha256(" ".join(digests).encode()).hexdigest()[:32])
    if source.apply_digest not in (None, code.digest):
        paths = [*(module.path for module in code.modules.values()), *(source.apply_files or ())]
        what = f"the code of {source.apply}"
        if source.apply_files:
            what += ", or a file that it reads,"
        raise UsageError(
            f'{what} has changed since source "{source.name}" was read with it (in {listed(paths, 5, 500)}). '
            "Restore it, or run `tokenmill refresh --accept-new-code`, which applies the new code to all rows."
        )
    return code


def _digest_of_file(path: str) -> str:
    url = urls.absolute(path)
    entry = files.stat(url)
    if entry is None:
        raise InputError(f"--apply-files names {url}, which is not a file. Name each file that the function reads.")
    digest = hashlib.sha256()
    for start in range(0, entry.size, _BLOCK_BYTES):
        digest.update(files.read(url, start, min(start + _BLOCK_BYTES, entry.size)))
    return digest.hexdigest()


def with_digest(source: Source) -> Source:
    """The source with its `apply_digest`, by which a resume and a refresh notice new code. The function must load."""
    if not source.apply:
        return source
    code = code_of(source)
    code.load()
    return msgspec.structs.replace(source, apply_digest=code.digest)


class Apply(Stage, frozen=True, kw_only=True):
    sources: dict[str, tuple[Source, UserCode]]
    """Each source that has a function, by its name."""
    clean: Clean
    opening: OpenConversations | None = None
    """Opens the conversations that a function returns."""

    reasons = (DropReason("filtered_by_function", "got None from the function of --apply", deliberate=True),)

    @classmethod
    def for_sources(cls, sources: Iterable[Source], clean: Clean, opening: OpenConversations | None = None) -> Self:
        own = {source.name: (source.reading_only(), code_of(source)) for source in sources if source.apply}
        return cls(sources=own, clean=clean, opening=opening)

    def optional_columns(self, source: Source) -> tuple[str, ...]:
        return (WHOLE_RECORD,) * (source.name in self.sources)

    def apply(self, batch: TextBatch) -> TextBatch:
        if batch.origin.source not in self.sources:
            return batch
        source, code = self.sources[batch.origin.source]
        batch = batch.replace(source_hashes=_source_hashes(batch))
        results = {row: _call(code, batch, row, source) for row in open_rows(batch, source)}
        changed = {row: text for row, text in results.items() if text is not None and text is not batch.texts[row]}
        batch = self._with_texts(batch, changed)
        return batch.drop([row for row, text in results.items() if text is None], self.reasons[0].name)

    def _with_texts(self, batch: TextBatch, texts: dict[int, str]) -> TextBatch:
        """The batch with new texts in these rows, which are cleaned and hashed as those from a file are."""
        rows, cleaned = list(texts), self.clean.apply(RawBatch(origin=batch.origin, texts=list(texts.values())))
        columns = {name: getattr(batch, name).copy() for name in ("texts", "utf8", "text_bytes", "identities")}
        for name in ("texts", "utf8"):
            for row, value in zip(rows, getattr(cleaned, name), strict=True):
                columns[name][row] = value
        columns["text_bytes"][rows], columns["identities"][rows] = cleaned.text_bytes, cleaned.identities
        columns["nul_stripped"] = batch.nul_stripped.copy()
        columns["nul_stripped"][rows] |= cleaned.nul_stripped
        dropped = {
            reason: [*(row for row in own if row not in texts), *(rows[at] for at in cleaned.dropped.get(reason, ()))]
            for reason, own in batch.dropped.items()
        }
        return batch.replace(dropped=dropped, **columns)


def _source_hashes(batch: TextBatch) -> Array:
    """Each row's identity as it was read. A record without a text is known by all of its fields."""
    hashes: Array = batch.identities.copy()
    records = batch.columns[WHOLE_RECORD]
    textless = [row for row in np.flatnonzero(batch.text_bytes == 0).tolist() if records[row]]
    hashes[textless] = hash_texts([msgspec.msgpack.encode(records[row], order="sorted") for row in textless])
    return hashes


def _call(code: UserCode, batch: TextBatch, row: int, source: Source) -> str | None:
    function = code.load()
    # Beam may give a batch to a stage twice, so the function gets a copy that it is free to change.
    record: dict[str, Any] = deepcopy(batch.columns[WHOLE_RECORD][row] or {})
    if batch.texts[row]:
        record[TEXT] = batch.texts[row]
    names, cause = list(record), None
    try:
        text = function(record)
    except (Exception, SystemExit) as error:
        cause = error
        fault = f"raised {code.describe(error)}" + f". The record has {listed(names)}" * isinstance(error, KeyError)
    else:
        if text is None:
            return None
        if not isinstance(text, str):
            fault = f"returned the {type(text).__name__} {text!r:.60}. It must return the text, or None to drop the row"
        elif text is batch.texts[row] or _is_valid(text):
            return text if type(text) is str else "".join(text)
        else:
            fault = "returned a text that holds a lone surrogate"
    raise InputError(f"{place_of(batch, row, source)}: {code.reference} {fault}.") from cause


def _is_valid(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
