"""Small tokenizers of every family, made on the spot, and each one's own library as the reference for its ids."""

import base64
import functools
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from tokenmill.tokenization import Vocabulary
from tokenmill.tokenization.finding import find_tokenizer
from tokenmill.tokenization.pinning import open_codec

from support import HUB, hub, make_texts, write

_SCRATCH = tempfile.TemporaryDirectory()
PATTERN = r" ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+"
RANKS = {bytes([value]): value for value in range(256)} | {b"th": 256, b"the": 257, b" the": 258, b"\xf0\x9f": 259}
SPECIAL = {"<s>": 300, "<fim>": 302}


def rank_file(folder, ranks=RANKS, **settings):
    defaults = {"pattern": PATTERN, "special_tokens": SPECIAL, "bos_token": "<s>"}
    write(folder / "tiktoken.json", json.dumps(defaults | settings).encode())
    return write(folder / "r.tiktoken", b"".join(b"%s %d\n" % (base64.b64encode(k), v) for k, v in ranks.items()))


def hugging_face_file(folder, model, special=(), plain=(), **parts):
    """`special` and `plain` list the added tokens, as (id, content)."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = [{"id": i, "content": text, "special": (i, text) in special, **flags} for i, text in (*special, *plain)]
    roles = dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"))
    config = {"version": "1.0", **roles, "added_tokens": added, "model": model, **parts}
    return write(folder / "tokenizer.json", json.dumps(config).encode())


def metaspace_file(folder, **settings):
    """BPE with byte fallback, laid out as Mistral's tokenizer.json is."""
    tokens = ["<unk>", "<s>", "<fim>", *(f"<0x{value:02X}>" for value in range(256)), *"▁abceht!", "▁a", "▁b", "th"]
    model = {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "unk_token": "<unk>"}
    model |= {"merges": ["▁ a", "▁ b", "t h"], "byte_fallback": True, "fuse_unk": True, **settings}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    write(folder / "tokenizer_config.json", b'{"bos_token": {"content": "<s>"}}')
    marker = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    special = [*enumerate(tokens[:3]), (tokens.index("!"), "!")]
    return hugging_face_file(
        folder, model, special, pre_tokenizer=marker, decoder={"type": "Sequence", "decoders": decoders}
    )


def sentencepiece_file(folder, **settings):
    import sentencepiece

    model = io.BytesIO()
    texts = iter([*make_texts(50), *["a b c"] * 50])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_writer=model, minloglevel=2, num_threads=1, hard_vocab_limit=False, **settings
    )
    return write(folder / "sp.model", model.getvalue())


_AS_LLAMA = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
SMALL = {
    "metaspace": metaspace_file,
    "tiktoken": rank_file,
    "sp-bytes": functools.partial(
        sentencepiece_file, vocab_size=400, remove_extra_whitespaces=False, control_symbols=["<fim>"], **_AS_LLAMA
    ),
    "sp-unigram": functools.partial(sentencepiece_file, vocab_size=100),
}


@functools.cache
def path_of(name):
    if name in HUB:
        return hub(name)
    return str(SMALL[name](Path(_SCRATCH.name, name))) if name in SMALL else str(name)


@functools.cache
def codec_of(name, *allowed):
    return open_codec(find_tokenizer(path_of(name)), allowed)


def counted(codec, text):
    """A text's ids and lengths as lists, and whether it is exact."""
    ids, offsets = codec.encode([text])
    lengths, exact = codec.measure(ids, offsets, [text.encode()])
    return ids.tolist(), lengths.tolist(), bool(exact[0])


@functools.cache
def library_of(name):
    """From a text to its ids, with nothing of tokenmill's in between."""
    path = path_of(name)
    if name == "bytes":
        return lambda text: list(text.encode())
    if name == "tiktoken":
        import tiktoken

        return tiktoken.Encoding("test", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens={}).encode_ordinary
    if ".model" in path:
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_file=path).encode
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(path if path.endswith(".json") else f"{path}/tokenizer.json")
    if tokenizers.__version__.startswith("0."):
        tokenizer.encode_special_tokens = True
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return lambda text: tokenizer.encode(text, add_special_tokens=False).ids
    tokenizer = tokenizer.compile()
    options = {"add_special_tokens": False, "encode_special_tokens": True, "padding": None, "truncation": None}
    return lambda text: tokenizer.encode(text, **options).ids


class Bytes:
    """A user's own tokenizer. Tests derive faulty ones from it."""

    def __init__(self, allowed):
        self.vocabulary = Vocabulary(
            pieces=[*(bytes([value]) for value in range(256)), b"<s>", None], special=frozenset({256})
        )

    def encode(self, texts):
        return [list(text.encode()) for text in texts]

    def decode(self, ids):
        return np.asarray(ids, np.uint8).tobytes()


def register(monkeypatch, tokenizer):
    """The name under which --tokenizer finds this class. Each class needs a name of its own."""
    monkeypatch.setattr(sys.modules[__name__], tokenizer.__name__, tokenizer, raising=False)
    return f"python:{__name__}:{tokenizer.__name__}"
