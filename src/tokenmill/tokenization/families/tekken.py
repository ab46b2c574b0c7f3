"""Mistral's tekken.json, which is stored as the tiktoken rank file that it amounts to."""

import re

import msgspec

from tokenmill.schemas.errors import InputError
from tokenmill.storage import urls
from tokenmill.tokenization.families import tik_token
from tokenmill.tokenization.families.hugging_face_parts import has_model
from tokenmill.tokenization.family import Family, Files

# The special tokens of files up to version 7, which do not list them.
_UNLISTED = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


class _Config(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int
    version: str


class _Token(msgspec.Struct, gc=False):
    rank: int
    token_bytes: str


class _Special(msgspec.Struct):
    rank: int
    token_str: str


class _Tekken(msgspec.Struct):
    config: _Config
    vocab: list[_Token]
    special_tokens: list[_Special] | None = None


def _from_file(url: str, data: bytes) -> Files | None:
    name = urls.base_name(url).lower()
    is_named = "tekken" in name and not has_model(data)
    if not name.endswith(".json") or not (is_named or b'"default_num_special_tokens"' in data[:4096]):
        return None
    try:
        tekken = msgspec.json.decode(data.decode("utf-8-sig"), type=_Tekken)
    except (ValueError, msgspec.DecodeError) as error:
        raise InputError(f"{url} is not a whole tekken.json: {error}. Download it again.") from None
    # The special tokens take the first ids, and the file lists more tokens than the model uses.
    config = tekken.config
    first = tekken.config.default_num_special_tokens
    if tekken.special_tokens is not None:
        names = {token.rank: token.token_str for token in tekken.special_tokens}
    elif re.fullmatch("v[1-7]", config.version):
        names = dict(enumerate(_UNLISTED.split()))
    else:
        raise InputError(f"{url} is of version {config.version} and lists no special_tokens. Download it again.")
    size = config.default_vocab_size - first
    is_whole = 0 < size <= len(tekken.vocab) and all(tekken.vocab[rank].rank == rank for rank in range(size))
    if not is_whole or not all(0 <= rank < first for rank in names) or first > 1 << 20:
        raise InputError(f"the ranks in {url} do not fit the sizes in its config. Download it again.")
    special = {names.get(index, f"<SPECIAL_{index}>"): index for index in range(first)}
    bos, eos = (token if token in special else None for token in ("<s>", "</s>"))
    return {
        tik_token.RANKS: "".join(f"{t.token_bytes} {t.rank + first}\n" for t in tekken.vocab[:size]).encode(),
        tik_token.SETTINGS: msgspec.json.encode(tik_token.Settings(config.pattern, special, bos, eos)),
    }


FAMILY = Family(
    load=tik_token.FAMILY.load,
    stored_as="tiktoken",
    from_file=_from_file,
    description="a tekken.json",
    file_names=("tekken.json",),
)
