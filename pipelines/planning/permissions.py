"""Python code that a dataset names runs only if the person who runs the command has named it too.

A dataset may come from somebody else, and importing a module is enough to run it. So every job checks here, before it
loads anything. Workers run only what a launcher has checked.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from tokenmill.formats.split_files import tokenmill_root
from tokenmill.schemas.errors import UsageError, listed
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.source import Source
from tokenmill.storage.dataset.versions import read_listed, read_manifest
from tokenmill.tokenization.families import FAMILIES

VARIABLE = "TOKENMILL_ALLOW_CODE"
_PREFIX = "python:"
_KEYS_WITH_CODE = ("apply", "tokenizer", "source_tokenizer", "word_rule")


def _module_of(reference: str) -> str:
    return reference.removeprefix(_PREFIX).partition(":")[0]


def _named_in(settings: Any) -> list[str]:
    """Return the modules that the user's own settings name. They are a recipe as `plain` gives it, or a part of one."""
    if isinstance(settings, list):
        return [module for each in settings for module in _named_in(each)]
    if not isinstance(settings, dict):
        return []
    references = (str(settings.get(key)) for key in _KEYS_WITH_CODE)
    return [_module_of(each) for each in references if each.startswith(_PREFIX)] + _named_in(list(settings.values()))


def tokenizer_code(root: str, manifest: Manifest) -> Iterator[str]:
    """Yield the reference to a dataset's tokenizer, if that is a user's class."""
    if manifest.tokenizer.kind in FAMILIES and FAMILIES[manifest.tokenizer.kind].users_code:
        for file in manifest.tokenizer.files:
            yield read_listed(root, file).decode(errors="replace")


def word_rule_code(manifest: Manifest) -> Iterator[str]:
    if manifest.tokenizer.words and manifest.tokenizer.words.rule.startswith(_PREFIX):
        yield manifest.tokenizer.words.rule


def reading_code(sources: Iterable[Source]) -> Iterator[str]:
    """Yield the references to the code that reading these sources calls."""
    for source in sources:
        if source.apply:
            yield source.apply
        if source.source_tokenizer and source.source_tokenizer.startswith(_PREFIX):
            yield source.source_tokenizer
        if source.paths and not source.is_spooled and (root := tokenmill_root(source)):
            yield from tokenizer_code(root, read_manifest(root))


def allowed_modules(allow_code: Iterable[str], settings: Any = None) -> set[str]:
    """Return the modules that the user names: in `allow_code`, in the environment, or in settings of their own."""
    if isinstance(allow_code, str):
        raise UsageError(f'allow_code takes a list of modules, such as ["{allow_code}"].')
    return {*allow_code, *re.findall(r"[^,\s]+", os.environ.get(VARIABLE, "")), *_named_in(settings)}


def check_allowed(references: Iterable[str], allowed: set[str]) -> None:
    """Raise UsageError unless the module of each reference is among those that `allowed_modules` has given."""
    refused = sorted({each for each in references if _module_of(each) not in allowed})
    if refused:
        flags = " ".join(f"--allow-code {shlex.quote(module)}" for module in sorted(set(map(_module_of, refused))))
        raise UsageError(
            f"a dataset names Python code that this command would run: {listed(refused)}. If you trust that code, give "
            f"{flags}. In Python, pass allow_code. For scheduled jobs, list the modules in {VARIABLE}."
        )
