"""The allowed SentencePiece models: BPE with byte fallback, as Llama 2, Mistral and Gemma have it."""

import struct
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from tokenmill.tokenization.engines import form
from tokenmill.tokenization.engines.form import SPACE_MARK, Form
from tokenmill.tokenization.families.sentence_piece import SentencePieceTokenizer

# Field numbers and values of sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_CHARACTER_MAP, _DUMMY_PREFIX, _REMOVE_EXTRA_SPACES, _MARK_SPACES = 2, 3, 4, 5
_BPE = 2
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)


def form_of(tokenizer: SentencePieceTokenizer) -> Form | None:
    fields = _fields(tokenizer.definition)
    trainer, normalizer = (dict(_fields(dict(fields).get(number, b""))) for number in (_TRAINER, _NORMALIZER))
    if trainer.get(_MODEL_TYPE) != _BPE or not trainer.get(_BYTE_FALLBACK):
        return None
    if trainer.get(_SPACE_AS_SUFFIX) or not normalizer.get(_MARK_SPACES, True):
        return None
    ids: dict[int, dict[str, int]] = {kind: {} for kind in range(_NORMAL, _BYTE + 1)}
    scores = {}
    for index, piece in enumerate(dict(_fields(data)) for number, data in fields if number == _PIECES):
        text = piece[_TEXT].decode()
        ids[piece.get(_TYPE, _NORMAL)][text] = index
        (scores[text],) = struct.unpack("<f", struct.pack("<I", piece.get(_SCORE, 0)))
    normal, whole = ids[_NORMAL], ids[_USER_DEFINED]
    # The library splits an unused piece up again, and gives a control symbol of one character for that character.
    if ids[_UNUSED] or any(len(text) == 1 for text in ids[_CONTROL] | ids[_UNKNOWN]):
        return None
    if not {SPACE_MARK, *"".join(normal)} <= normal.keys() | whole.keys() or " " in "".join(normal | whole):
        return None
    merged = sorted((text for text in normal if len(text) > 1), key=lambda text: (-scores[text], -len(text)))
    if not _ties_are_spaces(merged, scores):
        return None
    if normalizer.get(_CHARACTER_MAP) or normalizer.get(_REMOVE_EXTRA_SPACES, True):
        prepare: Callable[[bytes], bytes] | None = partial(_normalized, tokenizer)
    else:
        prepare = form.after_space if normalizer.get(_DUMMY_PREFIX, True) else None
    added = {text.replace(SPACE_MARK, " "): index for text, index in whole.items()}
    return form.byte_fallback(normal | ids[_BYTE], form.merges_of(merged, normal), added, prepare)


def _normalized(tokenizer: SentencePieceTokenizer, text: bytes) -> bytes:
    return tokenizer.normalize(text).replace(SPACE_MARK.encode(), b" ")


def _ties_are_spaces(merged: list[str], scores: dict[str, float]) -> bool:
    """Whether only runs of spaces share a score, and all the same one.

    Of merges with one score, the library takes the leftmost and the engine the longest. Within a run of spaces, the
    leftmost is the longest.
    """
    counts = Counter(scores[text] for text in merged)
    tied = [text for text in merged if counts[scores[text]] > 1]
    return set("".join(tied)) <= {SPACE_MARK} and len({scores[text] for text in tied}) <= 1


def _fields(message: bytes) -> list[tuple[int, Any]]:
    """A protobuf message's fields by number. The library's own classes need a newer runtime than Beam allows."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    return [(field.field_number, field.data) for field in UnknownFieldSet(Empty.FromString(message))]
