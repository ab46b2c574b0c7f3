"""Write the two tables that stay at Unicode 14, whatever the Python.

overlap/unicode.json says what a word is, and is part of the format. tokenization/engines/stable.json lists the
characters for which the fast engine is proven.
"""

import json
import sys
import unicodedata
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

# The blocks of the scripts that are written without spaces.
UNSPACED = {
    "Thai, Lao": [(0x0E00, 0x0EFF)],
    "Myanmar": [(0x1000, 0x109F), (0xA9E0, 0xA9FF), (0xAA60, 0xAA7F)],
    "Khmer": [(0x1780, 0x17FF)],
    "Tai Le, New Tai Lue, Tai Tham, Tai Viet": [(0x1950, 0x19DF), (0x1A20, 0x1AAF), (0xAA80, 0xAADF)],
    "Balinese, Javanese": [(0x1B00, 0x1B7F), (0xA980, 0xA9DF)],
    "Kana, Bopomofo": [(0x3000, 0x312F), (0x31A0, 0x31FF), (0xFF66, 0xFF9F), (0x1AFF0, 0x1B16F)],
    "Han": [(0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x3FFFF)],
    "Yi": [(0xA000, 0xA48F)],
}
# Later versions of Unicode moved these to a category that the tokenizers' patterns treat differently.
MOVED = {0x0295}


def ranges(codes: Iterable[int]) -> list[tuple[int, int]]:
    runs = ([code for _, code in run] for _, run in groupby(enumerate(codes), lambda item: item[1] - item[0]))
    return [(run[0], run[-1]) for run in runs]


def table() -> dict[str, object]:
    categories = ((code, unicodedata.category(chr(code))) for code in range(0x110000))
    in_words = [code for code, category in categories if category[0] in "LM" or category == "Nd"]
    blocks = [block for script in UNSPACED.values() for block in script]
    return {
        "unicode": unicodedata.unidata_version,
        "in_words": ranges(in_words),
        "unspaced": ranges(code for code in in_words if any(first <= code <= last for first, last in blocks)),
        "folded": [[code, *map(ord, chr(code).casefold())] for code in in_words if chr(code).casefold() != chr(code)],
    }


def stable() -> list[tuple[int, int]]:
    assigned = (code for code in range(0x110000) if unicodedata.category(chr(code)) not in ("Cn", "Cs"))
    return ranges(code for code in assigned if code not in MOVED)


if __name__ == "__main__":
    if unicodedata.unidata_version != "14.0.0":
        sys.exit("error: run this with Python 3.11, which has Unicode 14.")
    for path, content in {"overlap/unicode.json": table(), "tokenization/engines/stable.json": stable()}.items():
        (Path(__file__).parent.parent / "src/tokenmill" / path).write_text(json.dumps(content, separators=",:") + "\n")
