"""Telling from file and folder names that a corpus holds a test or validation split beside its train split."""

import re
from collections.abc import Mapping

from tokenmill.formats.input_format import FORMATS, extension_and_compression
from tokenmill.formats.source_files import CODE
from tokenmill.schemas.errors import InputError, listed
from tokenmill.schemas.plan import InputFile
from tokenmill.schemas.source import Source
from tokenmill.storage.urls import Entry

# The words by which the Hugging Face Hub assigns files to splits, with what follows them up to a number or extension.
_SPLIT = re.compile(
    r"(?<![^-_.= /\d])(?:(?P<train>train(?:ing)?)|valid(?:ation)?|val|dev|test(?:ing)?|eval(?:uation)?)"
    r"(?=[-_. /\d]|$)(?=(?P<rest>[^./\d]*))",
    re.IGNORECASE,
)
_HUB_SHARD = re.compile(r"(?:^|/)(?:validation|test)\w*-\d{5}-of-\d{5}[^/]*$")


def check_splits(source: Source, folders: list[tuple[str, list[Entry]]], train: list[InputFile]) -> None:
    """Refuse a folder or glob that would put a corpus's test or validation split into train.

    `folders` has each folder or glob of the source with its files, and `train` the files that would be trained on.
    """
    if source.as_is or not any("train" in file.url.lower() for file in train):
        return
    is_document = {file.url: FORMATS[file.format].is_free_text and not source.separator for file in train}
    for folder, entries in folders:
        trained = [entry.url for entry in entries if entry.url in is_document]
        names = {url.removeprefix(f"{folder}/"): is_document[url] for url in trained}
        # A test.py beside a train.py is no split.
        held = [name for name in _held_out_names(names) if extension_and_compression(name)[0] not in CODE]
        if held:
            raise InputError(
                f"{folder} holds a train split and also {listed(held, 3)}, which would be trained on. Name the "
                "train files alone with a glob, hold the others out with --validation-files, or give --as-is to "
                "train on all."
            )


def _held_out_names(is_document: Mapping[str, bool]) -> list[str]:
    """The files that are named for a held-out split, where others are named in the same way for train.

    `is_document` maps each file's path in the corpus to whether the whole file is one document. Books and source trees
    use these words too, so such files count only where most of the corpus is named by split.
    """
    # Files are grouped by what stands before and after the split's word in their paths.
    trains: dict[tuple[str, str], list[str]] = {}
    others: dict[tuple[str, str], list[str]] = {}
    for name in is_document:
        for word in _SPLIT.finditer(name):
            around = name[: word.start()], word["rest"].strip("-_ ")
            groups = trains if word["train"] else others
            groups.setdefault(around, []).append(name)
    paired = trains.keys() & others.keys()
    held = {name for around in paired for name in others[around]}
    trained = {name for around in paired for name in trains[around]}
    if 2 * len(held | trained) <= len(is_document):
        held = {name for name in held if not is_document[name]}
    if trains:
        held.update(filter(_HUB_SHARD.search, is_document))
    return sorted(held)
