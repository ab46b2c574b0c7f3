"""Write the two tables that stay at Unicode 14, whatever the Python.

overlap/unicode.json says what a word is, and is part of the format. tokenization/engines/stable.json lists the
characters for which the fast engine is proven.
"""

import json
import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path

# The blocks of the scripts that are written without spaces, by how much of a word one letter is.
UNSPACED = {
    "alphabets": [
        (0x0E00, 0x0EFF),  # Thai and Lao
        (0x1000, 0x109F),  # Myanmar
        (0x1780, 0x17FF),  # Khmer
        (0x1950, 0x19DF),  # Tai Le and New Tai Lue
        (0x1A20, 0x1AAF),  # Tai Tham
        (0x1B00, 0x1B7F),  # Balinese
        (0xA980, 0xA9FF),  # Javanese, and more of Myanmar
        (0xAA60, 0xAADF),  # More of Myanmar, and Tai Viet
    ],
    "syllabaries": [
        (0x3000, 0x312F),  # Kana and Bopomofo
        (0x31A0, 0x31FF),
        (0xA000, 0xA48F),  # Yi
        (0x1AFF0, 0x1B16F),  # Historic kana
    ],
    "ideographs": [(0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x3FFFF)],
}
# These are invisible too, although they are not format characters: a joiner, fillers and variation selectors.
INVISIBLE = [
    (0x034F, 0x034F),
    (0x115F, 0x1160),
    (0x17B4, 0x17B5),
    (0x180B, 0x180F),
    (0xFE00, 0xFE0F),
    (0xE0100, 0xE01EF),
]
# The table leaves out Hangul's syllables, which decompose by a formula.
HANGUL = range(0xAC00, 0xD7A4)
# Later versions of Unicode moved these to a category that the tokenizers' patterns treat differently.
MOVED = {0x0295}


def ranges(codes: Iterable[int]) -> list[tuple[int, int]]:
    """Ascending code points as the first and last of each unbroken range."""
    found: list[tuple[int, int]] = []
    for code in codes:
        if found and found[-1][1] == code - 1:
            found[-1] = (found[-1][0], code)
        else:
            found.append((code, code))
    return found


def is_in(code: int, blocks: list[tuple[int, int]]) -> bool:
    return any(first <= code <= last for first, last in blocks)


def is_ignored(code: int) -> bool:
    character = chr(code)
    return unicodedata.category(character) == "Cf" or unicodedata.combining(character) > 0 or is_in(code, INVISIBLE)


def spelling(code: int) -> list[int]:
    """The code points that a character is compared as."""
    # Accents go before the case is folded, since folding would turn Greek's iota subscript into a letter.
    plain = "".join(each for each in unicodedata.normalize("NFKD", chr(code)) if not is_ignored(ord(each)))
    if not plain:
        return list(map(ord, unicodedata.normalize("NFKD", chr(code))))
    return list(map(ord, unicodedata.normalize("NFKD", plain.casefold())))


def table() -> dict[str, object]:
    categories = {code: unicodedata.category(chr(code)) for code in range(0x110000)}
    letters = [code for code, category in categories.items() if category[0] in "LM" or category == "Nd"]
    unspaced = {
        kind: ranges(code for code in letters if is_in(code, blocks) and categories[code] != "Nd")
        for kind, blocks in UNSPACED.items()
    }
    return {
        "unicode": unicodedata.unidata_version,
        "letters": ranges(letters),
        **unspaced,
        "ignored": ranges(filter(is_ignored, categories)),
        "spellings": [
            [code, *spelling(code)] for code in categories if code not in HANGUL and spelling(code) != [code]
        ],
    }


def stable() -> list[tuple[int, int]]:
    assigned = (code for code in range(0x110000) if unicodedata.category(chr(code)) not in ("Cn", "Cs"))
    return ranges(code for code in assigned if code not in MOVED)


if __name__ == "__main__":
    if unicodedata.unidata_version != "14.0.0":
        sys.exit("error: run this with Python 3.11, which has Unicode 14.")
    for path, content in {"overlap/unicode.json": table(), "tokenization/engines/stable.json": stable()}.items():
        (Path(__file__).parent.parent / "src/tokenmill" / path).write_text(json.dumps(content, separators=",:") + "\n")
