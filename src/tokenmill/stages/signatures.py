"""A text's MinHash signature, from which its Jaccard similarity to another text can be estimated.

Each of BINS bins keeps the lowest hash among the shingles that fall into it. Shingles are thrown in round after round
until no bin is empty (Dahlgaard, Knudsen and Thorup, "Fast Similarity Sketching"). Two texts then agree in a bin with a
probability that equals their similarity. A long text needs one round, so it costs one hash for each word.

A signature holds two bits for each bin, and eight more for each of the first BAND_VALUES bins. The two bits estimate
the similarity, and the longer values find the candidates. A change here is a change of format.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.overlap.words import count_own
from tokenmill.schemas import ragged
from tokenmill.schemas.keys import Array
from tokenmill.tokenization.accounting.kernel import kernel, read_only

SHINGLE_WORDS = 5
BINS = 1024
BAND_VALUES = 128
SHORT_BYTES = BINS // 4
SIGNATURE_BYTES = SHORT_BYTES + BAND_VALUES

_BIN_SHIFT = np.uint64(54)
_ROUND_SHIFT = np.uint64(40)
_EMPTY = np.uint64(2**64 - 1)
_FACTOR = np.uint64(0xD1342543DE82EF95)
# Few texts need more throws than this, unless they repeat their shingles.
_USUAL_THROWS = 1 << 14


def signatures_of(words: Array, offsets: Array) -> pa.Array:
    """Return the signature of each row's own words. That of a row without words is empty."""
    signatures = np.zeros((len(offsets) - 1, SIGNATURE_BYTES), np.uint8)
    has_words = _sign_all(read_only(words), read_only(offsets), signatures)
    return ragged.as_binary(signatures[has_words].ravel(), ragged.offsets_of(has_words * SIGNATURE_BYTES))


@kernel
def scramble(value: Any) -> Any:
    """The last step of SplitMix64, after which every bit depends on every bit of the value."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel
def shingles_of(words: Array) -> Array:
    """Hash each run of SHINGLE_WORDS of one row's own words. A shorter text is a single shingle."""
    count = count_own(words)
    width = min(count, SHINGLE_WORDS)
    shingles = np.empty(count - width + 1 if count else 0, np.uint64)
    # The hash is a polynomial in the words, so each run's follows from the one before.
    run, weight = np.uint64(0), np.uint64(1)
    for at in range(width - 1):
        run = run * _FACTOR + np.uint64(words[at])
        weight *= _FACTOR
    for first in range(len(shingles)):
        run = run * _FACTOR + np.uint64(words[np.uint64(first + width - 1)])
        shingles[first] = scramble(run)
        run -= weight * np.uint64(words[first])
    return shingles


@kernel
def _fill_bins(shingles: Array, lowest: Array) -> None:
    """Find each bin's lowest hash. A hash from an earlier round is lower than any from a later one."""
    lowest[:] = _EMPTY
    filled, rounds, are_distinct = 0, 0, False
    while filled < BINS:
        if not are_distinct and rounds >= 2 and rounds * len(shingles) > _USUAL_THROWS:
            shingles, are_distinct = np.unique(shingles), True
        of_round = np.uint64(rounds) << _ROUND_SHIFT
        for at in range(len(shingles)):
            state = shingles[at]
            place = state >> _BIN_SHIFT
            before = lowest[place]
            filled += before == _EMPTY
            lowest[place] = min(before, of_round | (state << np.uint64(10)) >> np.uint64(24))
            shingles[at] = state * _FACTOR + np.uint64(1)
        rounds += 1


@kernel
def _sign_all(words: Array, offsets: Array, signatures: Array) -> Array:
    has_words = np.zeros(len(signatures), np.bool_)
    lowest = np.empty(BINS, np.uint64)
    for row in range(len(signatures)):
        shingles = shingles_of(words[offsets[row] : offsets[row + 1]])
        if not len(shingles):
            continue
        has_words[row] = True
        _fill_bins(shingles, lowest)
        for byte in range(SHORT_BYTES):
            packed = np.uint64(0)
            for place in range(4 * byte, 4 * byte + 4):
                packed = packed << np.uint64(2) | lowest[place] * _FACTOR >> np.uint64(62)
            signatures[row, byte] = packed
        for place in range(BAND_VALUES):
            signatures[row, SHORT_BYTES + place] = lowest[place] * _FACTOR >> np.uint64(54) & np.uint64(0xFF)
    return has_words


@kernel
def band_hashes(signatures: Array, salts: Array, width: int) -> Array:
    """Hash each band of `width` bins of each signature. Signatures with different salts share no hash."""
    hashes = np.empty((len(signatures), BAND_VALUES // width), np.uint64)
    for row in range(len(signatures)):
        for band in range(hashes.shape[1]):
            state = scramble(salts[row] + np.uint64(band + 1))
            for place in range(band * width, (band + 1) * width):
                short = signatures[row, place // 4] >> (6 - 2 * (place % 4)) & 3
                state = state * _FACTOR + np.uint64(4 * signatures[row, SHORT_BYTES + place] + short)
            hashes[row, band] = scramble(state)
    return hashes


@kernel
def similarity_of(first: Array, second: Array) -> float:
    """Estimate the similarity of two texts. Each is given by the first SHORT_BYTES of its signature, as uint64."""
    differing = np.uint64(0)
    for at in range(SHORT_BYTES // 8):
        bits = first[at] ^ second[at]
        # Mark each pair of bits that differs, and add up the marks in fields of 4, 8 and 64 bits.
        marks = (bits | bits >> np.uint64(1)) & np.uint64(0x5555555555555555)
        marks = (marks + (marks >> np.uint64(2))) & np.uint64(0x3333333333333333)
        marks = (marks + (marks >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
        differing += marks * np.uint64(0x0101010101010101) >> np.uint64(56)
    # Bins with different shingles still have the same two bits one time in four.
    return float(1 - differing / (0.75 * BINS))
