"""What holds for any text, with every family."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenization_support import SMALL, codec_of, counted, library_of

from tokenmill.tokenization.diagnosis import awkward_texts

from support import HUB, WORDS

FRAGMENTS = [*WORDS, " ", " ", "\t", "\r\n", "▁", "e\u0301", "ﬁ", "İ", "\x04", "\ufffd", "##", "<0x41>", "!", "a", "b"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(st.characters(codec="utf-8"), max_size=4), max_size=12).map(
    "".join
)


@pytest.mark.parametrize("name", [*(name for name in HUB if name != "minilm"), *SMALL, "bytes"])
@given(texts=st.lists(TEXTS, min_size=1, max_size=4))
@example(texts=[text for text in awkward_texts() if "<s>" not in text])
def test_ids_are_the_librarys_and_every_byte_counts_once(name, texts):
    check_properties(codec_of(name), library_of(name), texts)


@pytest.mark.parametrize("name", ["bytes", *SMALL])
def test_many_short_texts_are_compared_as_a_few_are(name):
    codec, texts = codec_of(name), [*FRAGMENTS, ""]
    spelt = [text.encode() for text in texts]
    # The second half has the tokens of other texts of the same size.
    texts, spelt = texts * 2, spelt + [text.swapcase() for text in spelt]
    found = []
    for times in (1, 300):
        ids, offsets = codec.encode(texts * times)
        lengths = np.empty(len(ids), codec.spelling.lengths_type)
        found.append(codec.spelling.compare(ids, offsets, spelt * times, codec.dummy_prefix, lengths).tolist())
    assert found[1] == found[0] * 300
    assert not all(found[0])


def check_properties(codec, library, texts):
    ids, offsets = codec.encode(texts)
    lengths, exact = codec.measure(ids, offsets, [text.encode() for text in texts])
    lost = codec.lost_bytes(ids, offsets, [text.encode() for text in texts], lengths, exact, None)
    for row, text in enumerate(texts):
        tokens, utf8 = slice(*offsets[row : row + 2]), text.encode()
        assert ids[tokens].tolist() == (library(text) if text else [])
        if not len(ids[tokens]):
            continue
        ends = np.cumsum(lengths[tokens]).tolist()
        assert ends[-1] == len(utf8)
        assert all(end == len(utf8) or utf8[end] & 0xC0 != 0x80 for end in ends), "a token ends inside a character"
        if codec.vocabulary.unknown_id not in ids[tokens]:
            assert exact[row] == (codec.decode(ids[tokens]) == utf8)
        else:
            assert not exact[row]
        absent = Counter(text) - Counter(codec.spell(ids[tokens]).decode(errors="ignore"))
        assert len("".join(absent.elements()).encode()) <= lost[row] <= (0 if exact[row] else len(utf8))
        assert counted(codec, text)[1:] == (lengths[tokens].tolist(), exact[row]), "it depends on its neighbours"


@pytest.mark.parametrize("name", [*HUB, *SMALL])
def test_no_text_yields_a_special_id(name):
    codec = codec_of(name)
    lookalikes = [f"\U0010ffff{index}{gap}\U0010fffe" for index in range(3) for gap in ("", " ")]
    texts = [form.format(token) for token in (*codec.special, *lookalikes) for form in ("{}", "a {} b", "a{}b")]
    found = set(codec.encode(texts)[0].tolist())
    assert found & codec.vocabulary.special <= {codec.vocabulary.unknown_id}
