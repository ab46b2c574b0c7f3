"""The patterns and special tokens of Meta's rank files, which Meta keeps in code and not beside them."""

import hashlib

import msgspec

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def known_settings(ranks: bytes) -> bytes | None:
    """Return the tiktoken.json for Llama 3's or Llama 4's rank file, or None for any other."""
    known = {
        "82e9d31979e92ab929cd544440f129d9ecd797b69e327f80f17e1c50d5551b55": _llama_3,
        "d0bdbaf59b0762c8c807617e2d8ea51420eb1b1de266df2495be755c8e0ed6ed": _llama_4,
    }
    settings = known.get(hashlib.sha256(ranks.replace(b"\r\n", b"\n")).hexdigest())
    return settings() if settings else None


def _reserved(group: str, start: int, stop: int) -> list[str]:
    return [f"{group}reserved_special_token_{index}" for index in range(start, stop)]


def _settings(patterns: list[str], first_id: int, names: list[str]) -> bytes:
    special = {f"<|{name}|>": index for index, name in enumerate(["begin_of_text", "end_of_text", *names], first_id)}
    boundaries = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    return msgspec.json.encode({"pattern": "|".join([*patterns, _SPACES]), "special_tokens": special, **boundaries})


def _llama_3() -> bytes:
    named = ["finetune_right_pad_id", "step_id", "start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag"]
    patterns = [_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*"]
    return _settings(patterns, 128_000, [*_reserved("", 0, 2), *named, "image", *_reserved("", 2, 246)])


def _llama_4() -> bytes:
    text = "text_post_train_"
    vision = "vision_"
    names = [
        *("fim_prefix", "fim_middle", "fim_suffix", "header_start", "header_end", "eom", "eot", "step"),
        *(*_reserved(text, 0, 6), "python_start", "python_end", "finetune_right_pad", *_reserved(text, 8, 69)),
        *("image_start", "image_end", *_reserved(vision, 0, 2), "tile_x_separator", "tile_y_separator"),
        *(*_reserved(vision, 2, 6), "image", *_reserved(vision, 6, 7), "patch", *_reserved(vision, 7, 1048)),
        *(*_reserved("reasoning_", 0, 8), "reasoning_thinking_start", "reasoning_thinking_end"),
        *_reserved("", 0, 904),
    ]
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = [f"{_LEAD}{upper}*{lower}+{_CONTRACTION}?", f"{_LEAD}{upper}+{lower}*{_CONTRACTION}?"]
    return _settings([*words, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"], 200_000, names)
