"""Writes the side files' settings into a SentencePiece model."""

from collections.abc import Sequence
from typing import Any

from tokenmill.schemas.errors import InputError, listed
from tokenmill.tokenization.families.sentence_piece_proto import CONTROL, MODEL, UNKNOWN, USER_DEFINED, parse_model
from tokenmill.tokenization.family import Files, needed_for_text
from tokenmill.tokenization.side_files.settings import CONFIG, Settings, is_marker, ordinary_boundary

_FOR_BARE = "For the model alone, copy it to a folder of its own."
_FOR_TRANSFORMERS = "For its ids, build with the folder that AutoTokenizer's save_pretrained() writes."


def settle(files: Files) -> tuple[Files, list[str]]:
    """Return the model to store and notes for the user. A model that needs no change keeps its bytes.

    Raises:
        InputError: The side files number the tokens in a way that the model cannot.
    """
    settings = Settings.of(files)
    if not settings.values and not settings.numbered:
        return {MODEL: files[MODEL]}, []
    model = parse_model(files[MODEL])
    notes = []
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    changes = _add_tokens(model.pieces, ids, settings)
    for role, field in (("bos_token", "bos_piece"), ("eos_token", "eos_piece")):
        if not (token := settings.role(role)):
            continue
        if is_new := token not in ids:
            ids[token] = len(model.pieces)
            model.pieces.add(piece=token, type=CONTROL)
        piece = model.pieces[ids[token]]
        retyped = _make_special(piece)
        if piece.type != CONTROL:
            notes.append(ordinary_boundary(role, token))
        elif is_new or retyped or getattr(model.trainer_spec, field) != token:
            setattr(model.trainer_spec, field, token)
            changes.append(f"{role} {token} ({ids[token]})")
    prefix = settings.values.get("add_prefix_space")
    if prefix is not None and bool(prefix) != model.normalizer_spec.add_dummy_prefix:
        model.normalizer_spec.add_dummy_prefix = bool(prefix)
        changes.append("add_prefix_space")
    notes.append(
        "the dataset has the ids of the sentencepiece library. transformers converts the model, and may give other "
        f"ids. {_FOR_TRANSFORMERS}"
    )
    if not changes:
        return {MODEL: files[MODEL]}, notes
    return {MODEL: model.SerializeToString()}, [
        f"the files beside the model set {listed(changes)}. {_FOR_BARE}",
        *notes,
    ]


def ordinary_added(files: Files) -> list[str]:
    return [piece.piece for piece in parse_model(files[MODEL]).pieces if piece.type == USER_DEFINED]


def with_special(files: Files, wanted: Sequence[str]) -> tuple[Files, dict[str, int]]:
    """Return the model with these control symbols, and their ids."""
    model = parse_model(files[MODEL])
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    for text in wanted:
        if text not in ids:
            ids[text] = len(model.pieces)
            model.pieces.add(piece=text, type=CONTROL)
        _make_special(model.pieces[ids[text]])
        if model.pieces[ids[text]].type != CONTROL:
            raise needed_for_text(text)
    return files | {MODEL: model.SerializeToString()}, {text: ids[text] for text in wanted}


def _add_tokens(pieces: Any, ids: dict[str, int], settings: Settings) -> list[str]:
    """Append, rename and retype pieces as the numbered tokens say, and return those that changed."""
    changes = []
    for index, token in sorted(settings.numbered.items()):
        text = token["content"]
        is_new = text not in ids
        # A new token can be appended, or can replace a placeholder such as <unused0>. Other pieces are needed to encode
        # text.
        is_free = index == len(pieces) or (0 <= index < len(pieces) and is_marker(pieces[index].piece))
        if not (is_free if is_new else ids[text] == index):
            raise InputError(
                f"{CONFIG} or added_tokens.json gives {text!r} the id {index}, which it cannot have in the "
                f"SentencePiece model. transformers numbers the tokens in its own way. {_FOR_TRANSFORMERS} {_FOR_BARE}"
            )
        piece = pieces[index] if index < len(pieces) else pieces.add()
        kind = piece.type
        if is_new:
            ids.pop(piece.piece, None)
            ids[text] = index
            piece.piece = text
        if kind != UNKNOWN and (is_new or kind == CONTROL):
            piece.type = CONTROL if token["special"] else USER_DEFINED
        elif token["special"]:
            _make_special(piece)
        if is_new or piece.type != kind:
            changes.append(f"{text} ({index})")
    return changes


def _make_special(piece: Any) -> bool:
    """Make a piece a control symbol, unless ordinary text is encoded with it. Return whether the piece changed."""
    is_free = is_marker(piece.piece) or (piece.type == USER_DEFINED and len(piece.piece.strip("▁ \t\r\n")) > 1)
    if changed := is_free and piece.type not in (UNKNOWN, CONTROL):
        piece.type = CONTROL
    return changed
