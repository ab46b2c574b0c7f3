"""What tokenizer_config.json and the files beside it declare, read as transformers 5 reads them."""

import json
import re
from dataclasses import dataclass
from typing import Any

from tokenmill.schemas.errors import InputError
from tokenmill.tokenization.family import Files

Json = dict[str, Any]

CONFIG = "tokenizer_config.json"
ROLES = "special_tokens_map.json"
MODEL_CONFIG = "config.json"
ADDED = "added_tokens.json"
SIDE_FILES = (CONFIG, ROLES, MODEL_CONFIG, ADDED)
# If the model lacks some of these tokens, transformers gives them new ids in this order.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def parse(files: Files, name: str) -> Json:
    """Return a side file's content, which is empty if there is no such file.

    Raises:
        InputError: It is not a JSON object.
    """
    try:
        # transformers may write Infinity and NaN, which Python's own parser accepts and msgspec does not.
        content = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} beside the tokenizer is not JSON: {error}. Repair it, or move it away.") from None
    if not isinstance(content, dict):
        raise InputError(f"{name} beside the tokenizer is not a JSON object. Repair it, or move it away.")
    return content


def added_token(token: str | Json, *, special: bool | None = None) -> Json:
    """Return a token as tokenizer.json lists it, without an id. `special` overrides the token's own flag."""
    given = {"content": token} if isinstance(token, str) else token
    special = bool(given.get("special")) if special is None else special
    flags = dict.fromkeys(_FLAGS, False) | {"normalized": not special}
    flags |= {name: bool(given[name]) for name in _FLAGS if name in given}
    return {"content": given["content"], **flags, "special": special}


def is_marker(piece: str) -> bool:
    """Whether a piece of a model is spelt as markers are, such as <s>, [PAD] or __end__.

    Any other piece is needed for ordinary text, and so stays ordinary whatever role it is given.
    """
    return bool(re.fullmatch(r"▁?(?!<0x..>$)(<.+>|\[.+\]|__.+__)", piece) and re.search(r"[^\W_]", piece))


@dataclass(frozen=True)
class Settings:
    """All that the side files say."""

    values: Json
    """The values of tokenizer_config.json, overridden by special_tokens_map.json where transformers reads that."""
    model: Json
    """The values of config.json."""
    numbered: dict[int, Json]
    """The added tokens that come with an id."""

    @classmethod
    def of(cls, files: Files) -> "Settings":
        """Read the side files among a tokenizer's files. Raises an InputError if one is not JSON."""
        values = parse(files, CONFIG)
        model = parse(files, MODEL_CONFIG)
        if (listed := values.get("added_tokens_decoder")) is not None:
            return cls(values, model, {int(index): added_token(token) for index, token in listed.items()})
        values |= parse(files, ROLES)
        special = {token["content"] for token in cls(values, model, {}).named({})}
        added = parse(files, ADDED).items()
        return cls(values, model, {int(index): added_token(text, special=text in special) for text, index in added})

    def role(self, name: str) -> str | None:
        """Return the spelling of the token that has a role, such as "bos_token"."""
        token = self.values.get(name)
        return added_token(token)["content"] if token else None

    def named(self, defaults: dict[str, str]) -> list[Json]:
        """Return the tokens that are declared special by name. `defaults` gives the roles that the files leave out."""
        values = defaults | self.values
        others = [value for key, value in values.items() if key.endswith("_token") and key not in _ROLES]
        extra = values.get("extra_special_tokens") or values.get("additional_special_tokens") or []
        tokens = [*map(values.get, _ROLES), *others, *(extra.values() if isinstance(extra, dict) else extra)]
        return [added_token(token, special=True) for token in tokens if token and isinstance(token, str | dict)]


def with_roles(files: Files, roles: dict[str, str | None]) -> Files:
    """Return the files with these roles in tokenizer_config.json, which is where loading looks first."""
    stated = Settings(parse(files, CONFIG), {}, {})
    changed = {name: token for name, token in roles.items() if token and token != stated.role(name)}
    return files | {CONFIG: json.dumps(stated.values | changed).encode()} if changed else files


def with_new_roles(files: Files, roles: dict[str, str | None]) -> Files:
    """Like `with_roles`, but also updates special_tokens_map.json, which transformers may prefer."""
    given = {name: token for name, token in roles.items() if token}
    if given and ROLES in files:
        files = files | {ROLES: json.dumps(parse(files, ROLES) | given).encode()}
    return with_roles(files, roles)


def ordinary_boundary(role: str, token: str) -> str:
    """The note for a declared BOS or EOS that cannot be made special."""
    return f"the tokenizer's {role}, {token!r}, is a piece of ordinary text, so it is not used as a boundary."
