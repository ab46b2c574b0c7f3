"""Builds the datasets and exports that the check_*.py files read in the trainers' environment."""

import json
import sys
from pathlib import Path

from chat_support import chat
from msgspec.structs import replace

from tokenmill.pipelines import export, refresh
from tokenmill.schemas import Export, Quota

from support import build_from, hub, make_texts, sources_in, write

PROSE = [
    "The mill stands where the river narrows, and its wheel has turned for three hundred years.",
    "Farmers bring their wheat in the autumn, and they take the flour home before the first snow.",
    "When the water is low, the miller opens the upper gate and waits for the pond to fill again.",
    "A naïve visitor once asked why the stones were never still. Nobody in the café could tell him.",
]
TOKENIZERS = {
    "gpt2": {"tokenizer": hub("gpt2")},
    "wide": {"tokenizer": hub("xlm-r"), "eos": True},
    "masked": {"tokenizer": "bytes", "unscored_span": ("mill", "the")},
}


def by_document_and_in_rows(folder):
    exports = [Export(format="jsonl", out=str(folder / "jsonl"))]
    for kind in ("hf", "mds"):
        exports += [Export(format=kind, out=str(folder / f"{kind}{n or ''}"), sequence_length=n) for n in (None, 32)]
    return exports


def export_with_advice(root, settings):
    """Keep what the export prints beside it, for the checks to run."""
    Path(f"{settings.out}.usage").write_text("\n".join(export(root, settings).usage))


def mixture(folder):
    """Each source has a word of its own. One is too short for a sample, and one is left out."""
    words = {"web": (" web", 300, 3), "code": (" code", 200, 6), "tiny": (" tiny", 1, 1), "unused": (" unused", 20, 0)}
    rows = {
        name: ([word * (10 + n % 50) + f" {n}" for n in range(count)], {"weight": weight})
        for name, (word, count, weight) in words.items()
    }
    settings = {"tokenizer": hub("gpt2"), "shard_tokens": 4500, "shuffle_seed": 1, "near_copies": "keep"}
    settings["validation"] = Quota(docs=8)
    root = build_from(folder, folder / "dataset", sources=sources_in(folder, **rows), **settings).root
    exports = [Export(format=kind, out=str(folder / kind)) for kind in ("megatron", "datatrove", "olmo")]
    for each in exports + by_document_and_in_rows(folder):
        export_with_advice(root, each)


def for_transformers(folder):
    """Conversations and plain texts, each with a row for a document and with a sequence length."""
    settings = {"tokenizer": hub("smollm2"), "validation": Quota(docs=4), "near_copies": "keep"}
    chats = write(folder / "chats" / "a.jsonl", [chat(text, "The wheel turns.") for text in make_texts(40, words=9)])
    texts = write(folder / "texts" / "a.jsonl", [f"{n}. {PROSE[0]}" for n in range(40)])
    roots = {
        "chats": build_from(chats, folder / "chats-dataset", source={"chat_field": "messages"}, **settings).root,
        "texts": build_from(texts, folder / "texts-dataset", **settings).root,
    }
    for name, root in roots.items():
        export_with_advice(root, Export(format="hf", out=str(folder / f"{name}-hf")))
        export_with_advice(root, Export(format="hf", out=str(folder / f"{name}-packed"), sequence_length=160))


def main(folder):
    for name, settings in TOKENIZERS.items():
        rows = [{"text": text, "id": f"a,\n{n}"} for n, text in enumerate(make_texts(60))]
        sources = sources_in(folder / name, web=(rows, {"id_field": "id"}), code=make_texts(30, 1))
        out = folder / name / "dataset"
        build_from(folder, out, sources=sources, validation=Quota(docs=9), shard_tokens=1500, **settings)
        eos = {"eos_token": "<|bos|>"} if name == "masked" else {}
        exports = [
            Export(format=kind, out=str(folder / name / kind), **eos) for kind in ("megatron", "datatrove", "olmo")
        ]
        exports += by_document_and_in_rows(folder / name)
        if name == "masked":
            exports = [
                replace(each, discard_mask=True) if each.format == "megatron" or each.sequence_length else each
                for each in exports
            ]
        for each in exports:
            export(out, each)
        # The readers must see the second version alone, though the first one's files are still there.
        write(folder / name / "code" / "a.jsonl", make_texts(40, 2))
        refresh(str(out), max_removed=100)
        for each in exports:
            export_with_advice(out, each)
    mixture(folder / "mixed")
    # Python's own source is a real corpus that every machine has.
    modules = [path.read_text() for path in sorted(Path(json.__file__).parents[1].glob("[a-f]*.py"))]
    build_from(write(folder / "python" / "a.jsonl", modules), folder / "python-dataset", validation=Quota(docs=3))
    texts = [" ".join(PROSE[start:] + PROSE[:start][:count]) for start in range(4) for count in range(start + 1)]
    path = write(folder / "prose" / "a.jsonl", [*texts, "train"])
    build_from(
        path, folder / "prose-dataset", tokenizer=hub("gpt2"), validation=Quota(first=len(texts)), shard_tokens=200
    )
    for_transformers(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
