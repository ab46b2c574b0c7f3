"""Conversations beside `datasets.map` with `apply_chat_template`, on the same cores."""

import random
import re
import sys
from pathlib import Path

import msgspec
from harness import HERE, Bench, Contestant, files_in
from huggingface_hub import hf_hub_download
from overlays import TRL, installed, with_transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, FILES = 200_000, 20


def write_conversations(prose: Path, folder: Path) -> None:
    """One to four exchanges. A question is one paragraph of the prose, and an answer is up to eight."""
    texts = (
        row["text"] for path in files_in([prose]) for row in msgspec.json.Decoder().decode_lines(path.read_bytes())
    )
    paragraphs = [each for text in texts for each in re.split(r"\n\s*\n", text) if 50 < len(each) < 2000]
    rng = random.Random(0)

    def message(role: str, most: int) -> dict[str, str]:
        return {"role": role, "content": "\n\n".join(rng.choices(paragraphs, k=rng.randint(1, most)))}

    def row() -> dict[str, object]:
        turns = (("user", 1), ("assistant", 8)) * rng.randint(1, 4)
        return {"messages": [message(*turn) for turn in turns]}

    folder.mkdir()
    for number in range(FILES):
        rows = [row() for _ in range(ROWS // FILES)]
        (folder / f"{number:02}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rows))


def run(bench: Bench) -> None:
    write_conversations(bench.corpus / "prose", chats := bench.scratch / "chats")
    hf_hub_download(MODEL, "tokenizer_config.json")
    tokenizer = Path(hf_hub_download(MODEL, "tokenizer.json")).parent
    options, qwen = ("--chat-field", "messages"), installed(TRL) / "trl" / "chat_templates" / "qwen3.jinja"
    peer = ["env", f"PYTHONPATH={with_transformers()['PYTHONPATH']}", sys.executable, HERE / "chat_peer.py"]
    contestants = {
        "tokenmill": bench.build([chats], *options, tokenizer=tokenizer),
        "tokenmill, Qwen3's template": bench.build([chats], *options, "--chat-template", qwen, tokenizer=tokenizer),
        "`datasets.map`, ids only": Contestant([*peer, tokenizer, bench.out, *files_in([chats])], [chats]),
    }
    bench.compare(f"{ROWS:,} conversations with SmolLM2's tokenizer", contestants)
