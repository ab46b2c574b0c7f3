"""Hashes and keys are part of the format. If one of these values changes, every dataset's splits do."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.schemas.keys import Purpose, among, hash_sum, hash_texts, mix, seeded_keys

import model


def test_the_hash_is_unseeded_xxh3_128_big_endian():
    # The first is xxHash's published value for no input.
    assert hash_texts([b""]).tobytes().hex() == "99aa06d3014798d86001c324468d497f"
    assert hash_texts(["a🐕b".encode()]).tobytes().hex() == "9559b9985de099b6f38253850ddcdc68"


def test_mixing_is_splitmix64():
    # The first output of SplitMix64's reference generator from state 0.
    assert mix(np.zeros(1, np.uint64), 0).tolist() == [0xE220A8397B1DCDAF]


def test_the_keys_are_pinned():
    hashes = hash_texts(["a🐕b".encode()])
    assert [int(seeded_keys(hashes, purpose, 7)[0]) for purpose in Purpose] == [
        1826190155211486818,
        16755072963309468824,
        6478031910363403319,
        3259475375034773698,
        3293235563320309817,
    ]


@given(st.lists(st.text(), min_size=1), st.sampled_from(Purpose), st.integers(0, 2**63 - 1))
def test_keys_follow_the_documented_rule(texts, purpose, seed):
    keys = seeded_keys(hash_texts(map(str.encode, texts)), purpose, seed)
    assert keys.tolist() == [model.key(text, purpose, seed) for text in texts]


@given(st.lists(st.sampled_from([bytes(16), b"\xff" * 16, b"\1" + bytes(15), bytes(15) + b"\1"]), min_size=1))
def test_hashes_that_end_in_zero_bytes_sum_and_compare_as_numbers(digests):
    hashes = np.frombuffer(b"".join(digests), "S16")
    assert int(hash_sum(hashes), 16) == sum(map(int.from_bytes, digests)) % 2**128
    assert among(hashes, np.sort(hashes[::2])).tolist() == [digest in digests[::2] for digest in digests]
