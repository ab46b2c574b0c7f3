"""Encodes a conversation whose messages spell control tokens, so that those spellings stay text."""

from functools import cache

import numpy as np

from tokenmill.schemas.batch import Rendering
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.keys import Array
from tokenmill.tokenization.codec import Codec

# No vocabulary merges this character with what follows it.
_PRIMER = "\U0010fffd"
_PROBE = " \n a b"


def encode_in_pieces(text: str, rendering: Rendering, plain: Codec) -> Array:
    """Return a conversation's ids, with its `lead`. For `plain`, every control token must be a special one.

    A tokenizer's library cuts a text at its control tokens and encodes each piece alone. This does the same, but cuts
    only where the template wrote one.
    """
    assert rendering.controls is not None
    text = rendering.lead + text
    found = []
    position = 0
    control = ""
    for start, stop in [*rendering.controls, (len(text), len(text))]:
        piece = text[position:start]
        strips, primer = _treatment_after(control, plain) if control and piece else (False, "")
        found.append(_encode_piece(piece.lstrip() if strips else piece, primer, plain))
        control = text[start:stop]
        if control:
            found.append(np.array([plain.special[control]], plain.dtype))
        position = stop
    return np.concatenate(found)


def _encode_piece(piece: str, primer: str, codec: Codec) -> Array:
    """Encode a piece after `primer`, and drop the primer's ids. That keeps the tokenizer from adding a space."""
    return codec.encode([primer + piece])[0][len(codec.encode([primer])[0]) :]


@cache
def _treatment_after(control: str, plain: Codec) -> tuple[bool, str]:
    """Whether this control token swallows the whitespace after it, and the primer that gives the library's ids."""
    probes = (_PROBE, _PROBE.lstrip())
    with_controls = plain.with_controls
    skipped = len(with_controls.encode([control])[0])
    wanted = [with_controls.encode([control + probe])[0][skipped:].tolist() for probe in probes]
    for strips in (False, True):
        for primer in ("", _PRIMER):
            if wanted == [_encode_piece(each.lstrip() if strips else each, primer, plain).tolist() for each in probes]:
                return strips, primer
    raise InputError(
        f"a message spells a control token, and this tokenizer cannot encode that as text after {control}. "
        "Leave such rows out with --where."
    )
