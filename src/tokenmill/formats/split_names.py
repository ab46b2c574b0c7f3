"""Telling from file and folder names that a corpus holds a test or validation split beside its train split."""

import re
from collections.abc import Mapping

# The words by which the Hugging Face Hub assigns files to splits, with what follows them up to a number or extension.
_SPLIT = re.compile(
    r"(?<![^-_.= /\d])(?:(?P<train>train(?:ing)?)|valid(?:ation)?|val|dev|test(?:ing)?|eval(?:uation)?)"
    r"(?=[-_. /\d]|$)(?=(?P<rest>[^./\d]*))",
    re.IGNORECASE,
)
_HUB_SHARD = re.compile(r"(?:^|/)(?:validation|test)\w*-\d{5}-of-\d{5}[^/]*$")


def held_out_names(names: Mapping[str, bool]) -> list[str]:
    """The files that are named for a held-out split, where others are named in the same way for train.

    `names` maps each file's path in the corpus to whether the whole file is one document. Books and source trees use
    these words too, so such files count only where most of the corpus is named by split.
    """
    trains: dict[tuple[str, str], list[str]] = {}
    others: dict[tuple[str, str], list[str]] = {}
    for name in names:
        for word in _SPLIT.finditer(name):
            around = name[: word.start()], word["rest"].strip("-_ ")
            (trains if word["train"] else others).setdefault(around, []).append(name)
    paired = trains.keys() & others.keys()
    held = {name for around in paired for name in others[around]}
    if 2 * len(held.union(*(trains[around] for around in paired))) <= len(names):
        held = {name for name in held if not names[name]}
    return sorted(held.union(filter(_HUB_SHARD.search, names if trains else ())))
