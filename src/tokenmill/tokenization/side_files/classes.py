"""The tokenizer classes of transformers 5.

A class takes only the vocabulary from tokenizer.json, and puts its own normalizer and pre-tokenizer in place of the
file's. transformers 4 kept the file's. The tests compare this table with the real classes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from tokenmill.tokenization.side_files.settings import Json, Settings

GENERIC = "TokenizersBackend"
"""The class that runs tokenizer.json as it is."""
_END = "<|endoftext|>"
_QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class Class:
    """Describes how one of transformers' tokenizer classes builds a tokenizer from a vocabulary."""

    model: str
    """The type of model that it runs."""
    parts: Callable[..., Json]
    """Takes the class's options, and returns parts of a tokenizer.json, with the model's flags under "model"."""
    options: Json = field(default_factory=dict)
    """The keys of tokenizer_config.json that it obeys, with their defaults."""
    roles: dict[str, str] = field(default_factory=dict)
    """Its special tokens, unless the side files name others."""

    def build(self, settings: Settings) -> Json:
        """Return the parts of a tokenizer.json that this class would use with these settings."""
        given = {name: value for name in self.options if (value := settings.values.get(name)) is not None}
        return self.parts(**self.options | given)


def _roles(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in tokens.items()}


def _byte_level(add_prefix_space: bool, normalizer: Json | None = None, pattern: str = "") -> Json:
    step: Json = {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True}
    step["use_regex"] = not pattern
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, step]} if pattern else step,
        "decoder": step,
        "model": {"ignore_merges": False, "byte_fallback": False},
    }


def _metaspace(scheme: str, split: bool) -> Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def _byte_fallback(normalizer: Json | None, pre_tokenizer: Json | None, strips: bool) -> Json:
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    decoders = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]
    if strips:
        decoders.append(strip)
    return {
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"ignore_merges": False, "byte_fallback": True},
    }


def _llama(add_prefix_space: bool, legacy: bool) -> Json:
    scheme = "never"
    if add_prefix_space:
        scheme = "always" if legacy else "first"
    return _byte_fallback(None, _metaspace(scheme, False), bool(add_prefix_space))


def _gemma() -> Json:
    return _byte_fallback({"type": "Replace", "pattern": {"String": " "}, "content": "▁"}, None, False)


def _bert(do_lower_case: bool, tokenize_chinese_chars: bool, strip_accents: bool | None) -> Json:
    flags = {"handle_chinese_chars": tokenize_chinese_chars, "strip_accents": strip_accents, "lowercase": do_lower_case}
    return {
        "normalizer": {"type": "BertNormalizer", "clean_text": True, **flags},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
    }


def _words(add_prefix_space: bool = True) -> Json:
    """Return the parts for T5 and XLM-R. Of the file's normalizers, those classes keep only the precompiled one."""
    marker = _metaspace("always" if add_prefix_space else "never", True)
    steps = [{"type": "WhitespaceSplit"}, marker]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "decoder": marker}


_NO_PREFIX = {"add_prefix_space": False}
_NFC = {"type": "NFC"}
_GPT2_ROLES = _roles(bos=_END, eos=_END, unk=_END)
_ROBERTA_ROLES = _roles(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
CLASSES = {
    "GPT2Tokenizer": Class("BPE", _byte_level, _NO_PREFIX, _GPT2_ROLES),
    "RobertaTokenizer": Class("BPE", _byte_level, _NO_PREFIX, _ROBERTA_ROLES),
    "GPTNeoXTokenizer": Class(
        "BPE",
        lambda add_prefix_space: _byte_level(add_prefix_space, _NFC),
        _NO_PREFIX,
        _GPT2_ROLES | _roles(pad="<|padding|>"),
    ),
    "Qwen2Tokenizer": Class(
        "BPE",
        lambda add_prefix_space: _byte_level(add_prefix_space, _NFC, _QWEN),
        _NO_PREFIX,
        _roles(eos=_END, unk=_END, pad=_END),
    ),
    "LlamaTokenizer": Class(
        "BPE", _llama, {"add_prefix_space": True, "legacy": False}, _roles(bos="<s>", eos="</s>", unk="<unk>")
    ),
    "GemmaTokenizer": Class(
        "BPE", _gemma, {}, _roles(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
    ),
    "BertTokenizer": Class(
        "WordPiece",
        _bert,
        {"do_lower_case": True, "tokenize_chinese_chars": True, "strip_accents": None},
        _roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]"),
    ),
    "T5Tokenizer": Class("Unigram", _words, {}, _roles(eos="</s>", unk="<unk>", pad="<pad>")),
    "XLMRobertaTokenizer": Class("Unigram", _words, {"add_prefix_space": True}, _ROBERTA_ROLES),
}
_ALIASES = {
    "GPT2Tokenizer": "CodeGenTokenizer WhisperTokenizer",
    "RobertaTokenizer": "BartTokenizer LongformerTokenizer",
    "BertTokenizer": "DistilBertTokenizer ElectraTokenizer",
    GENERIC: "PreTrainedTokenizer PythonBackend",
}
MISTRAL_TYPES = "ministral ministral3 mistral mistral3 mixtral pixtral voxtral"
# The class for each common `model_type` of config.json. The types listed under GENERIC get that class even if the files
# name another.
MODEL_TYPES = {
    "GPT2Tokenizer": "codegen dbrx gpt2 gpt_neo gptj opt phi starcoder2",
    "RobertaTokenizer": "bart longformer roberta",
    "GPTNeoXTokenizer": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv xlstm",
    "Qwen2Tokenizer": "qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_next qwen3_vl",
    "GemmaTokenizer": "gemma gemma2 gemma3 gemma3_text gemma3n recurrent_gemma",
    "BertTokenizer": "bert distilbert electra megatron-bert",
    "T5Tokenizer": "mt5 t5",
    "XLMRobertaTokenizer": "xlm-roberta",
    GENERIC: "arctic ernie4_5 glm glm4 glm4_moe gpt_bigcode granite granitemoe internlm2 internlm3 jamba llava "
    f"minicpm3 minimax_m2 modernbert nemotron olmo2 olmo3 persimmon phi3 phimoe stablelm {MISTRAL_TYPES}",
}

NO_CLASS_TYPES = "bloom deepseek_v2 deepseek_v3 falcon gpt_oss llama llama4 smollm3"
"""The model types that get the GENERIC class unless the files name a class."""


def class_name(settings: Settings, byte_level: bool) -> str:
    """Return the class that AutoTokenizer picks, by its name in CLASSES if it has one there."""

    def find(table: dict[str, str], word: object) -> str | None:
        return next((name for name, words in table.items() if word in words.split()), None)

    model_type = settings.model.get("model_type")
    usual = find(MODEL_TYPES, model_type)
    named = str(settings.values.get("tokenizer_class") or settings.model.get("tokenizer_class") or "")
    named = named.removesuffix("Fast")
    if usual and (not named or usual == GENERIC or model_type == "qwen2"):
        return usual
    if not named and model_type and model_type not in NO_CLASS_TYPES.split():
        return f"class for {model_type} models"
    if not named or (named == "LlamaTokenizer" and byte_level):
        return GENERIC
    return find(_ALIASES, named) or named
