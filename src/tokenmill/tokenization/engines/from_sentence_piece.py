"""The allowed SentencePiece models: BPE with byte fallback, as Llama 2, Mistral and Gemma have it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from tokenmill.tokenization.engines import form
from tokenmill.tokenization.engines.form import SPACE_MARK, Form
from tokenmill.tokenization.families import sentence_piece_proto as proto
from tokenmill.tokenization.families.sentence_piece import SentencePieceTokenizer


def form_of(tokenizer: SentencePieceTokenizer) -> Form | None:
    model = proto.parse_model(tokenizer.definition)
    trainer = model.trainer_spec
    normalizer = model.normalizer_spec
    if trainer.model_type != proto.BPE or not trainer.byte_fallback:
        return None
    if trainer.treat_whitespace_as_suffix or not normalizer.escape_whitespaces:
        return None
    ids: dict[int, dict[str, int]] = defaultdict(dict)
    scores = {}
    for index, piece in enumerate(model.pieces):
        ids[piece.type][piece.piece] = index
        scores[piece.piece] = piece.score
    normal = ids[proto.NORMAL]
    whole = ids[proto.USER_DEFINED]
    # The library splits an unused piece up again, and gives a control symbol of one character for that character.
    if ids[proto.UNUSED] or any(len(text) == 1 for text in ids[proto.CONTROL] | ids[proto.UNKNOWN]):
        return None
    if not {SPACE_MARK, *"".join(normal)} <= normal.keys() | whole.keys() or " " in "".join(normal | whole):
        return None
    merged = sorted((text for text in normal if len(text) > 1), key=lambda text: (-scores[text], -len(text)))
    if not _ties_are_spaces(merged, scores):
        return None
    if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
        prepare: Callable[[bytes], bytes] | None = partial(_normalized, tokenizer)
    else:
        prepare = form.after_space if normalizer.add_dummy_prefix else None
    added = {text.replace(SPACE_MARK, " "): index for text, index in whole.items()}
    return form.byte_fallback(normal | ids[proto.BYTE], form.merges_of(merged, normal), added, prepare)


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
