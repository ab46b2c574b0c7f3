"""From a tokenizer's name or path to its files."""

import codecs
import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from tokenmill.schemas.errors import InputError, listed
from tokenmill.storage import files, urls
from tokenmill.tokenization.families import llama, tik_token

REFERENCE = "tokenizer.txt"
_DECLARATIONS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_MODELS = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *(tik_token.RANKS, "tokenizer.yaml", "tokenizer.vocab"),
)
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(.+))?")
_FILE_NAME = re.compile(r".*\.(json|model|tiktoken|ya?ml|vocab)", re.IGNORECASE)


@dataclass(frozen=True)
class TokenizerFiles:
    """All that defines a tokenizer. The first file is the model itself."""

    kind: str
    files: dict[str, bytes]
    revision: str | None = None

    @property
    def sha256(self) -> str:
        return hashlib.sha256(next(iter(self.files.values()))).hexdigest()


def find_tokenizer(name: str) -> TokenizerFiles:
    if name == "bytes" or name.startswith("python:"):
        return TokenizerFiles(name.partition(":")[0], {REFERENCE: name.encode()})
    if name.startswith("tiktoken:"):
        return TokenizerFiles("tiktoken", tik_token.named_encoding(name.removeprefix("tiktoken:")))
    url = urls.absolute(name)
    if files.stat(url):
        return _from_file(url)
    if found := _from_folder(url):
        return found
    if re.fullmatch(r"[a-z]+\d+k_(base|edit|harmony)", name):
        return find_tokenizer(f"tiktoken:{name}")
    if (match := _HUB_NAME.fullmatch(name)) and not _FILE_NAME.fullmatch(name) and not files.walk(url, depth=1):
        return _from_hub(*match.groups())
    raise InputError(f"there is no tokenizer at {url}. Give a file, or a folder that holds one of {listed(_MODELS)}.")


def _from_folder(folder: str) -> TokenizerFiles | None:
    candidates = (urls.join(folder, name) for name in _MODELS)
    return next((_from_file(url) for url in candidates if files.stat(url)), None)


def _from_file(url: str) -> TokenizerFiles:
    def beside(*names: str) -> dict[str, bytes]:
        siblings = {name: urls.join(urls.parent(url), name) for name in names}
        return {name: files.read(sibling) for name, sibling in siblings.items() if files.stat(sibling)}

    data, name = files.read(url), urls.base_name(url).lower()
    if not data.strip():
        raise InputError(f"{url} is empty. Download or save the tokenizer again.")
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{url} is a Git LFS pointer, not the tokenizer itself. Run `git lfs pull`.")
    if name.endswith(".json"):
        declarations = beside(*_DECLARATIONS) if name == "tokenizer.json" else {}
        return TokenizerFiles("huggingface", {"tokenizer.json": data, **declarations})
    if re.match(rb"[A-Za-z0-9+/]+=* \d+\r?\n", ranks := data.removeprefix(codecs.BOM_UTF8)):
        known = llama.known_settings(ranks)
        settings = beside(tik_token.SETTINGS).get(tik_token.SETTINGS) or (known and msgspec.json.encode(known))
        if not settings:
            raise InputError(
                f"{url} is a tiktoken rank file, which has no pattern or special tokens. Put a {tik_token.SETTINGS} "
                'beside it: {"pattern": "…", "special_tokens": {"<s>": 1000}, "bos_token": "<s>"}.'
            )
        return TokenizerFiles("tiktoken", {tik_token.RANKS: ranks, tik_token.SETTINGS: settings})
    if name.endswith((".yaml", ".yml")):
        return TokenizerFiles("tokenmonster", {"tokenizer.yaml": data})
    # SentencePiece writes a text file named .vocab too. TokenMonster's starts with its capcode level, 0 to 2.
    if name.endswith(".vocab") and data[:1] in (b"\0", b"\1", b"\2"):
        return TokenizerFiles("tokenmonster", {"tokenizer.vocab": data})
    if ".model" in name:
        return TokenizerFiles("sentencepiece", {"tokenizer.model": data})
    raise InputError(
        f"{url} is not a tokenizer that tokenmill knows. Give a Hugging Face .json, a SentencePiece .model, "
        "a tiktoken rank file, or TokenMonster's .yaml or .vocab."
    )


def _from_hub(repository: str, revision: str | None) -> TokenizerFiles:
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    class Quiet(tqdm):  # type: ignore[type-arg]
        def __init__(self, *_: object, **__: object) -> None:
            super().__init__(*_[:1], disable=True)  # type: ignore[call-overload]

    download: Callable[..., str] = snapshot_download
    for wanted in (["tokenizer.json", *_DECLARATIONS], list(_MODELS)):
        try:
            folder = download(repository, revision=revision, allow_patterns=wanted, tqdm_class=Quiet)
        except Exception as error:  # The client's errors have no common base.
            raise InputError(
                f'the tokenizer "{repository}" is not a file or folder here, and the Hugging Face Hub did not give '
                f"it: {str(error).strip().splitlines()[0].rstrip('.')}. Check the name, or log in with `hf auth login`."
            ) from None
        if found := _from_folder(folder):
            return TokenizerFiles(found.kind, found.files, urls.base_name(folder))
    raise InputError(f'"{repository}" on the Hugging Face Hub has none of {listed(_MODELS)}.')
