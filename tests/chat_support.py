"""A small chat tokenizer, short ways to write conversations, and views of their masks."""

from itertools import groupby

from tokenizer_folders import NEXT, folder_of, like_gpt2, token

from support import build_texts

START, STOP = "<|start|>", "<|stop|>"
TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|stop|>\n{% endif %}"
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def chat_tokenizer(folder, template=TEMPLATE, **config):
    added = [token(name, index, special=True) for index, name in enumerate((START, STOP), NEXT)]
    model = like_gpt2(added_tokens=[*like_gpt2()["added_tokens"], *added])
    config = {"bos_token": "<|endoftext|>", "eos_token": STOP, "chat_template": template} | config
    return str(folder_of(folder / "tokenizer", model, **config))


def chat(*contents, system=None, **fields):
    """A record whose messages are the user's and the assistant's in turn."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    return {"messages": [*([{"role": "system", "content": system}] if system else []), *messages], **fields}


def build_chats(folder, rows, template=TEMPLATE, *, config=None, source=None, **settings):
    if "tokenizer" not in settings:
        settings["tokenizer"] = chat_tokenizer(folder, template, **config or {})
    return build_texts(folder, rows, source=source or {"chat_field": "messages"}, **settings)


def scored(dataset, document):
    """What each run of scored tokens spells."""
    pieces = dataset.vocabulary["bytes"].take(document.tokens).to_pylist()
    runs = groupby(zip(document.text_mask.tolist(), pieces, strict=True), lambda pair: pair[0])
    return [b"".join(piece for _, piece in run).decode() for is_scored, run in runs if is_scored]


def all_scored(dataset, split="train"):
    return [scored(dataset, document) for document in dataset[split]]
