"""Random damage to bytes, to text and to parsed JSON, and the seeds for each size of test run."""

import copy

import pytest

ODD_VALUES = [None, True, -1, 0, 1, 2**31, 2**64, 1.5, "", "0", "\x1b[2J", "\ud800", "[", [], [{}], [None], [[]], {}]
ODD_BYTES = [b"\0", b"\xff" * 4, b"\xff\xff\xff\x7f", b"\r\n", b'"', b"\\", b"[", b"{", b"}", b",", b"-", b"9" * 30]
SEEDS = pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 3000), marks=pytest.mark.exhaustive)], ids=["some", "many"]
)


def places(value):
    """Each list or dict in a value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged_value(value, rng):
    """A copy in which one part is gone, odd, or replaced by another part."""
    everywhere = list(places(value := copy.deepcopy(value)))
    (holder, key), (other, at), chance = rng.choice(everywhere), rng.choice(everywhere), rng.random()
    if chance < 0.2:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(other[at] if chance < 0.5 else rng.choice(ODD_VALUES))
    return value


def damaged_bytes(data, rng):
    """A copy in which up to three stretches are flipped, cut out, repeated or overwritten."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start, odd, size = rng.randrange(len(data)), rng.choice(ODD_BYTES), rng.randint(1, 20)
        flipped = bytes([data[start] ^ 1 << rng.randrange(8)])
        count, new = rng.choice([(1, flipped)] * 3 + [(size, b""), (0, data[start:][:size]), (len(odd), odd)])
        data[start : start + count] = new
    return bytes(data)
