"""Finds a tokenizer's chat template, and the special tokens that it may name."""

import re
from collections.abc import Mapping

from tokenmill.schemas.errors import InputError, UsageError
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.token_settings import PLAIN
from tokenmill.storage import files, urls
from tokenmill.tokenization.chat.setup import DEFAULT, TOOL_USE, ChatSetup
from tokenmill.tokenization.codec import Codec
from tokenmill.tokenization.family import Files, files_beside
from tokenmill.tokenization.finding import CHAT_FILES, TokenizerFiles
from tokenmill.tokenization.side_files.settings import CONFIG, ROLES, Settings, added_token

# The template for a base model: the messages' texts end to end, with an EOS after each answer.
_PLAIN_SOURCE = (
    "{% for message in messages %}{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content ~ eos_token }}{% endgeneration %}"
    "{% else %}{{ message.content }}{% endif %}{% endfor %}"
)
_MOST_BYTES = 1_000_000


def find_chat(found: TokenizerFiles, recipe: Recipe, codec: Codec) -> tuple[Files, dict[str, str]]:
    """The templates by the names under which a dataset stores them, and the variables that they get.

    Raises:
        UsageError: Conversations need a template, and there is none.
        InputError: The template's file is missing, or is not text.
    """
    beside = files_beside(found.url, CONFIG, ROLES, *CHAT_FILES) if found.url else {}
    settings = Settings.of(beside)
    if recipe.chat_template:
        sources = {DEFAULT: _named(recipe.chat_template)}
    elif not (sources := _own(beside, settings)):
        if any(source.chat_field for source in recipe.sources):
            raise UsageError("this tokenizer has no chat template. Give one with --chat-template FILE.")
        sources = {DEFAULT: _PLAIN_SOURCE.encode()}
    return {name: _as_text(data) for name, data in sources.items()}, _variables(settings, recipe, codec)


def setup_of(
    sources: Files, variables: Mapping[str, str], codec: Codec, bos_id: int, allow_special: tuple[str, ...]
) -> ChatSetup:
    """Gather what rendering needs. `codec` is the tokenizer that takes every control token's spelling for its id."""
    bos = next((token for token in codec.control_tokens if codec.special[token] == bos_id), "")
    spelt = codec.spell(codec.encode([f"{bos} a"])[0]).decode(errors="replace")
    return ChatSetup(
        sources=tuple(sources.items()),
        variables=tuple(variables.items()),
        controls=codec.control_tokens,
        allow_special=allow_special,
        bos=bos,
        loses_space=codec.dummy_prefix and spelt.endswith(f"{bos} a"),
    )


def _named(name: str) -> bytes:
    if name == PLAIN:
        return _PLAIN_SOURCE.encode()
    if not (entry := files.stat(url := urls.absolute(name))):
        raise InputError(f"there is no chat template at {url}. Give a file of Jinja.")
    if name.endswith(".json"):
        if not (own := _own({}, Settings.of({CONFIG: files.read(url)}))):
            raise InputError(f'{url} has no "chat_template". Give a file of Jinja.')
        return own[DEFAULT]
    return files.read(url, 0, min(entry.size, _MOST_BYTES + 1))


def _own(beside: Files, settings: Settings) -> Files:
    """As in transformers, a file goes before the template in tokenizer_config.json."""
    if CHAT_FILES[0] in beside:
        return {
            name: beside[path] for name, path in zip((DEFAULT, TOOL_USE), CHAT_FILES, strict=True) if path in beside
        }
    stated = settings.values.get("chat_template")
    named = {each.get("name"): each.get("template") for each in stated} if isinstance(stated, list) else {}
    texts = {DEFAULT: named.get("default", stated), TOOL_USE: named.get("tool_use")}
    sources = {name: text.encode() for name, text in texts.items() if text and isinstance(text, str)}
    return sources if DEFAULT in sources else {}


def _as_text(data: bytes) -> bytes:
    if len(data) > _MOST_BYTES:
        raise InputError(f"the chat template is larger than the limit of {_MOST_BYTES:,} bytes. Check the file.")
    try:
        return data.decode("utf-8-sig").encode()
    except UnicodeDecodeError:
        raise InputError("the chat template is not UTF-8. Save it in that encoding.") from None


def _variables(settings: Settings, recipe: Recipe, codec: Codec) -> dict[str, str]:
    spellings = {index: token for token, index in codec.special.items()}
    declared = {"bos_token": codec.vocabulary.bos_id, "eos_token": codec.vocabulary.eos_id}
    values = {name: spellings.get(index) for name, index in declared.items() if index is not None}
    extra = settings.values.get("extra_special_tokens")
    values |= settings.values | (extra if isinstance(extra, dict) else {})
    values |= {name: token for name in declared if (token := getattr(recipe, name))}
    tokens = {name: value for name, value in values.items() if re.fullmatch(r"\w+_token", name)}
    return {name: added_token(token)["content"] for name, token in tokens.items() if isinstance(token, str | dict)}
