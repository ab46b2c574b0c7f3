"""Where tokenizers 1.x and 0.2x differ: the files that they load, and their Unicode tables."""

import re
import string
import unicodedata
from collections.abc import Callable
from importlib import metadata
from itertools import pairwise
from typing import Any

import msgspec

from tokenmill.schemas.errors import InputError
from tokenmill.tokenization.families.hugging_face_parts import MODEL, Json, components, merges_of, parse_model
from tokenmill.tokenization.family import Files, import_extra

# The components that give some code point other ids on 0.23 than on 1.0, found by trying every code point.
_VERSIONED = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "BertNormalizer", "Digits", "Punctuation", "BertPreTokenizer"}


def load(config: Json) -> tuple[Any, bytes]:
    """Load a tokenizer.json, in an equivalent form if the installed library refuses it as it is.

    Returns:
        The library's tokenizer, ready to encode, and the text that it was made from.

    Raises:
        InputError: tokenizers 1.x refuses both forms.
    """
    library = import_extra("tokenizers")
    text = msgspec.json.encode(config)
    if library.__version__.startswith("0."):
        return library.Tokenizer.from_str(text.decode()), text
    try:
        return library.Tokenizer.from_str(text.decode()).compile(), text
    except ValueError:
        text = msgspec.json.encode(_equivalent(config))
    try:
        return library.Tokenizer.from_str(text.decode()).compile(), text
    except ValueError as error:
        # The library's advice is meant for its own developers, so it is cut from the message.
        cause = str(error).split(". Convert the config")[0].removeprefix("tokenizers v1 cannot load this tokenizer: ")
        cause = cause.replace("the slim JSON reader", "it").replace(
            "a `Metaspace` pre-tokenizer", "a `Metaspace` after another pre-tokenizer"
        )
        raise InputError(
            f"tokenizers {library.__version__} does not load this {MODEL}: {cause[:300]}. If transformers loads it, "
            'install the version that transformers uses, on which tokenmill also runs: pip install "tokenizers<1"'
        ) from None


def _equivalent(config: Json) -> Json:
    """A tokenizer.json that gives the same ids, without those parts that 1.x refuses and can do without."""
    model = dict(config["model"])
    config = config | {"model": model, "post_processor": None}
    for step in components(config, "normalizer"):
        if step.get("type") == "BertNormalizer":
            step.setdefault("strip_accents", None)
    if "merges" in model:
        model["merges"] = [pair for pair in merges_of(model) if not pair[0].startswith("#version:")]
    if model.get("byte_fallback") and "merges" in model and model.get("unk_token") not in model["vocab"]:
        model["unk_token"] = None  # 1.x loads byte fallback only if it covers every character.
    steps = [step for step in components(config, "pre_tokenizer") if step.get("type") != "Sequence"][::-1]
    kinds = [step.get("type") for step in steps]
    is_plain = not any(map(model.get, ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")))
    if "ByteLevel" in kinds and "merges" in model and is_plain:
        first = len(steps)
        while _cuts_of(steps[first - 1]) or _groups_digits(steps[first - 1]):
            first -= 1
        # Cutting words between two characters has the same effect as removing every merge that joins them. So the last
        # pre-tokenizers are replaced by a shorter list of merges.
        cuts = list(filter(None, map(_cuts_of, steps[first:])))
        joined = ((pair, pairwise("".join(pair))) for pair in model["merges"])
        model["merges"] = [pair for pair, twos in joined if not any(cut(*two) for two in twos for cut in cuts)]
        steps[first:] = filter(_groups_digits, steps[first:])
        config["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps} if len(steps) > 1 else steps[0]
    return config


def _groups_digits(step: Json) -> bool:
    """Whether a step only cuts runs of ASCII digits, as Falcon's last pre-tokenizer does.

    Such a step cuts at the same places when the steps that `_cuts_of` handles are removed.
    """
    pattern = step.get("pattern", {}).get("Regex", "")
    is_plain = step.get("behavior") == "Isolated" and not step.get("invert")
    return is_plain and bool(re.fullmatch(r"(\[0-9\](\{\d(,\d)?\})?)+", pattern))


def _cuts_of(step: Json) -> Callable[[str, str], bool] | None:
    """Return a function that tells whether a pre-tokenizer cuts between two given characters.

    Returns None unless the pre-tokenizer keeps all characters, and decides by those two alone.

    After ByteLevel the characters are all below U+0150, on which every version of Unicode since 6.1 agrees.
    """
    if step.get("type") == "Digits":
        behavior = "Isolated" if step["individual_digits"] else "Contiguous"
        chosen = {chr(code) for code in range(0x150) if unicodedata.category(chr(code))[0] == "N"}
    elif step.get("type") == "Punctuation":
        behavior = step.get("behavior", "Isolated")
        chosen = {chr(code) for code in range(0x150) if unicodedata.category(chr(code))[0] == "P"}
        chosen |= set(string.punctuation)
    else:
        return None
    rules: dict[str, Callable[[str, str], bool]] = {
        "Isolated": lambda left, right: left in chosen or right in chosen,
        "Contiguous": lambda left, right: (left in chosen) != (right in chosen),
    }
    return rules.get(behavior)


def differs_from(files: Files, version: str) -> bool:
    """Whether that version of tokenizers is known to give this tokenizer other ids than the installed one."""
    if version.startswith("0.") == metadata.version("tokenizers").startswith("0."):
        return False
    steps = components(parse_model(files[MODEL]), "normalizer", "pre_tokenizer")
    return any(step.get("type") in _VERSIONED for step in steps)
