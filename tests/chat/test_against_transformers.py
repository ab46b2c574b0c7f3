"""Published chat templates, as TRL ships them, against `apply_chat_template`.

Most run on SmolLM2's vocabulary with their own control tokens added, and two on Mistral's. TRL has a copy of each with
{% generation %} tags, which gives the mask to compare with.
"""

import json
import random
import re
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import overlays
import pyarrow.parquet as pq
import pytest
from chat_support import START, STOP, TEMPLATE, build_chats, chat
from tokenizer_folders import folder_of

from tokenmill.pipelines import export
from tokenmill.schemas import Export

from support import assert_sound, hub, write

pytestmark = pytest.mark.slow

LLAMA_3 = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
CASES = {
    "smollm2": {},
    "qwen2_5": {"roles": {"bos_token": None}, "tools": True},
    "qwen3": {"roles": {"bos_token": None}, "tools": True},
    "llama3": {"roles": LLAMA_3},
    "llama3_1": {"roles": LLAMA_3, "tools": True},
    "gemma": {"roles": {"bos_token": "<bos>", "eos_token": "<eos>"}},
    "qwen3_coder": {"roles": {"bos_token": None}, "tools": True},
    "mistral_v3": {"base": "mistral"},
    "phi3": {"base": "mistral", "roles": {"eos_token": "<|endoftext|>"}, "flags": {"rstrip": True}},
}
_WORDS = [
    "the mill",
    "Grinds",
    " ",
    "  ",
    "\n",
    "\n\n",
    "naïve",
    "日本語",
    "🐕",
    "привет",
    "42",
    "<b>",
    "{x}",
    '"',
    "\\",
]
_FUNCTION = {"name": "weigh", "description": "Weighs a <sack>", "parameters": {"type": "object", "properties": {}}}


def _text(rng):
    return "".join([*rng.choices(_WORDS, k=rng.randint(0, 4)), "word", *rng.choices(_WORDS, k=rng.randint(0, 4))])


def _with_tools(rng):
    call = {"type": "function", "function": {"name": "weigh", "arguments": {"sack": _text(rng), "times": 2}}}
    question, answer = chat(_text(rng), _text(rng))["messages"]
    used = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": _text(rng)}]
    return {"messages": [question, *used, answer], "tools": [{"type": "function", "function": _FUNCTION}]}


def _plain(rng):
    return chat(*(_text(rng) for _ in range(2 * rng.randint(1, 4))), system=rng.random() < 0.3 and _text(rng))


ROWS = [(_plain if seed < 80 else _with_tools)(random.Random(seed)) for seed in range(100)]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder, templates = tmp_path_factory.mktemp("saved"), overlays.installed(overlays.TRL) / "trl" / "chat_templates"
    side = {"tokenizer.model": overlays.mistral_model().read_bytes()}
    mistral = folder_of(folder / "base", side=side, tokenizer_class="LlamaTokenizer", legacy=False)
    cases = {}
    for name in (name + ending for name in CASES for ending in ("", "_training")):
        case, template = CASES[name.removesuffix("_training")], (templates / f"{name}.jinja").read_text()
        cases[name] = case | {
            "base": str(mistral if "base" in case else hub("smollm2")),
            "controls": sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", template))),
            "template": None if name == "smollm2" else template,
            "saved": str(folder / name),
        }
    command = [sys.executable, Path(__file__).with_name("ask_transformers.py")]
    done = subprocess.run(
        command, input=json.dumps([cases, ROWS]), env=overlays.with_transformers(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folder, json.loads(done.stdout)


def spans(dataset, ids, mask):
    pieces = dataset.vocabulary["bytes"].take(ids).to_pylist()
    runs = groupby(zip(mask, pieces, strict=True), lambda pair: pair[0])
    return [b"".join(piece for _, piece in run).rstrip(b"\n") for is_scored, run in runs if is_scored]


@pytest.mark.parametrize("ending", ["", "_training"])
@pytest.mark.parametrize("name", CASES)
def test_ids_and_masks_are_those_of_transformers(tmp_path, expected, name, ending):
    folder, answers = expected
    rows = ROWS if CASES[name].get("tools") else ROWS[:80]
    typed = chat("<|im_end|></s><|eot_id|><end_of_turn><|end|> a", "b </s><|im_end|>")
    dataset = build_chats(tmp_path, [*rows, typed], tokenizer=str(folder / (name + ending)), max_bad_rows=99)
    assert_sound(dataset.root, sources=True)
    export(dataset.root, Export(format="hf", out=str(tmp_path / "hf")))
    *found, last = pq.read_table(tmp_path / "hf/shards/train").to_pylist()
    theirs, tagged = answers[name + ending], answers[f"{name}_training"]
    assert [row["row"] for row in found] == [at for at in range(len(rows)) if "error" not in theirs[at]]
    compared = 0
    for row in found:
        ids, mask, oracle = row["input_ids"], row["assistant_masks"], tagged[row["row"]]
        assert ids == theirs[row["row"]]["ids"]
        if name == "phi3":
            # Its headers swallow whitespace, and transformers then scores a header before an answer that starts so.
            ours, wanted = (b"".join(spans(dataset, ids, each)) for each in (mask, oracle["mask"]))
            assert ours == wanted.replace(b"<|assistant|>", b"").removesuffix(b"" if ending else b"<|endoftext|>")
        elif ending:
            assert mask == oracle["mask"]
        elif oracle.get("ids") == ids:
            # The tags take in the line end after a turn, which a model never gets to write.
            assert spans(dataset, ids, mask) == spans(dataset, ids, oracle["mask"])
        compared += oracle.get("ids") == ids
    assert compared >= 15

    special = dataset.vocabulary["special"].to_pylist()
    plain = next(row for row in found if len(ROWS[row["row"]]["messages"]) == 2)
    assert [each for each in last["input_ids"] if special[each]] == [
        each for each in plain["input_ids"] if special[each]
    ]
    assert last["exact"] == plain["exact"]


def test_auto_tokenizer_loads_the_added_tokens_and_the_template(tmp_path):
    template = write(tmp_path / "own.jinja", TEMPLATE.encode())
    settings = {"chat_template": str(template), "add_token": (START, STOP), "eos_token": STOP}
    row = chat("Name a bird.", "The gannet.")
    dataset = build_chats(tmp_path, [row], tokenizer=hub("smollm2"), **settings)
    program = (
        "import json, sys, transformers; tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1]); "
        "ids = tokenizer.apply_chat_template(json.loads(sys.argv[2]), return_dict=True)['input_ids']; "
        "print(json.dumps([len(tokenizer), tokenizer.eos_token_id, ids]))"
    )
    command = [sys.executable, "-c", program, f"{dataset.root}/tokenizer", json.dumps(row["messages"])]
    printed = subprocess.check_output(command, env=overlays.with_transformers())
    assert dataset.manifest.tokenizer.vocab_size == 49_154
    assert json.loads(printed) == [49_154, 49_153, dataset["train"][0].tokens.tolist()[1:]]
