"""The rule for near copies in plain Python, sharing no code with tokenmill, for tests to compare it with.

It knows this Python's Unicode table and the commoner scripts without spaces. Of notation it knows line numbers only.
"""

import re
import unicodedata

# For each script without spaces, whether a letter with this code point ends a word.
ENDS_WORD = {
    ("THAI", "LAO", "KHMER", "MYANMAR"): lambda code: code % 5 == 0,
    ("HIRAGANA", "KATAKANA", "IDEOGRAPHIC"): lambda code: code % 3 == 0,
    ("CJK ",): lambda code: code % 3 != 2,
}


def without_line_numbers(text):
    lines, previous = [], 0
    for line in text.split("\n"):
        if match := re.match(r"[ \t]*([0-9]{1,7})(?![0-9A-Za-z]|[.,][0-9])", line):
            number = int(match[1])
            line = line[match.end() :] if number in (1, previous + 1) else line
            previous = number
        lines.append(line)
    return "\n".join(lines)


def words(text):
    letters = unicodedata.normalize("NFKD", without_line_numbers(text))
    letters = "".join(
        each for each in letters if not unicodedata.combining(each) and unicodedata.category(each) != "Cf"
    )
    found, state = [], "between"
    for letter in letters.casefold():
        category = unicodedata.category(letter)
        scripts = [each for each in ENDS_WORD if unicodedata.name(letter, "").startswith(each) and category != "Nd"]
        if category[0] not in "LM" and category != "Nd":
            state = state if state == "unspaced" and letter <= " " else "between"
            continue
        kind = "unspaced" if scripts else "spaced"
        if state == kind:
            found[-1] += letter
        else:
            found.append(letter)
        state = "between" if scripts and ENDS_WORD[scripts[0]](ord(letter)) else kind
    return tuple(found)


def runs(text, length):
    return [text[start : start + length] for start in range(len(text) - length + 1)]


def shingles(text):
    return set(runs(words(text), 5))


def run_length(text):
    distinct, are_characters = len(set(text)), all(len(word) == 1 and word.isascii() for word in text)
    if distinct <= 4:
        return 24
    if len(text) < 24:
        return 5 if are_characters or 4 * distinct <= 3 * len(text) else 3
    if distinct <= 32 and (are_characters or 2 * distinct <= len(text)):
        return 24
    return 3 if len(text) < 100 else 5


def covered(starts, length):
    return len({start + shift for start in starts for shift in range(length)})


def is_most_of_text(part, whole):
    return whole >= 8 and 6 * part >= 5 * whole and part >= min(whole, 10)


def is_most_of_piece(part, whole):
    return whole >= 30 and 10 * part >= 9 * whole


def holds(other, text, length, is_most):
    """Whether a stretch of `other` has most of the counted words of `text`."""
    firsts = {}
    for start, run in enumerate(runs(text, length)):
        firsts.setdefault(run, start)
    counted, width = covered(firsts.values(), length), 3 * len(text)

    def has_most(stretch):
        return is_most(covered([firsts[run] for run in runs(stretch, length) if run in firsts], length), counted)

    stretches = (other[start : start + width] for start in range(max(len(other) - width, 0) + 1))
    return has_most(other) and any(map(has_most, stretches))


def is_near_copy(document, text, context=""):
    """`context` is what is trained on with the document and is not its own, such as a system prompt."""
    own, wanted = words(document), words(text)
    if document == text or (wanted and own == wanted):
        return True
    length = run_length(wanted)
    if holds((*own, None, *words(context)) if context else own, wanted, length, is_most_of_text):
        return True
    theirs = set(runs(wanted, length))
    shared = covered([start for start, run in enumerate(runs(own, length)) if run in theirs], length)
    return (
        len(own) < len(wanted) and is_most_of_piece(shared, len(own)) and holds(wanted, own, length, is_most_of_piece)
    )
