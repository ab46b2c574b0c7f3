"""Each tokenizer family: a default build, a bare loop on its own library, and one on the fastest other engine.

Scylla needs TOKENMILL_TEST_TOKENIZERS. If TOKENMILL_BASELINE is the path of another installation's `tokenmill`, that
one runs too.
"""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import xxhash
from harness import HERE, Bench, Contestant, files_in, print_table
from overlays import installed, llama_models, mistral_model

from tokenmill.tokenization.engines.engine import form_of
from tokenmill.tokenization.finding import find_tokenizer
from tokenmill.tokenization.pinning import open_codec


@dataclass
class Case:
    tokenizer: object
    every: int = 1
    """Builds read every n-th file of the corpus."""
    library_every: int = 1
    """So does the family's own library, which starts quickly and can be far slower."""
    packages: Path | None = None
    """Found before the installed ones."""


def cases() -> dict[str, Case]:
    found = {
        "GPT-2": Case("openai-community/gpt2"),
        "GPT-2, on tokenizers 0.23": Case("openai-community/gpt2", 1, 16, installed("tokenizers==0.23.3")),
        "Pythia (NFC)": Case("EleutherAI/pythia-70m"),
        "Llama 3 (tiktoken)": Case(llama_models() / "llama3", 1, 6),
        "Mistral v1 (SentencePiece)": Case(mistral_model(), 2, 12),
        "BERT (WordPiece)": Case("google-bert/bert-base-uncased", 6, 6),
        "XLM-R (Unigram)": Case("FacebookAI/xlm-roberta-base", 12, 12),
    }
    if folder := os.environ.get("TOKENMILL_TEST_TOKENIZERS"):
        return found | {"Scylla (TokenMonster)": Case(Path(folder, "scylla.yaml"), 6, 6)}
    print("Scylla is left out: set TOKENMILL_TEST_TOKENIZERS to the folder of scylla.yaml.", file=sys.stderr)
    return found


def measure(bench: Bench, case: Case, folder: Path) -> list[str]:
    found = find_tokenizer(str(case.tokenizer))
    form = form_of(open_codec(found))
    folder.mkdir()
    for file, data in (found.files | ({"converted.json": form.definition} if form else {})).items():
        (folder / file).write_bytes(data)
    packages = os.pathsep.join(map(str, filter(None, (case.packages, installed("fastokens==0.3.5")))))
    env, files = ["env", f"PYTHONPATH={packages}"], files_in(bench.main_corpus)
    inputs, few = files[:: case.every], files[:: case.library_every]

    def loop(kind: str, paths: list[Path], out: Path = bench.out) -> Contestant:
        return Contestant([*env, sys.executable, HERE / "bare_loop.py", kind, folder, out, *paths], paths)

    def digest(out: Path) -> list[int]:
        return [xxhash.xxh3_64_intdigest(file.read_bytes()) for file in files_in([out])]

    (library,) = bench.race({"": loop(found.kind, few)}, 1).values()
    build = bench.build(inputs, tokenizer=folder)
    contestants, expected = {"tokenmill": Contestant([*env, *build.command], inputs)}, digest(bench.out)
    for engine in ("gigatoken", "fastokens"):
        tried = subprocess.run(list(map(str, loop(engine, few, folder / engine).command)), capture_output=True)
        if not tried.returncode and digest(folder / engine) == expected:
            contestants[engine] = loop(engine, inputs)
    ours, *_ = (results := bench.race(contestants)).values()
    rates = {name: result.rate for name, result in results.items() if result is not ours}
    fastest = max(rates, key=rates.__getitem__, default=None)
    row = [f"{ours.input_bytes / 1e6:,.0f}", f"{ours.rate:.1f}", f"{library.rate:.1f}"]
    row.append(f"{rates[fastest]:.1f} ({fastest})" if fastest else "none")
    if other := os.environ.get("TOKENMILL_BASELINE"):
        paths = files[::8] if case.packages else inputs
        command = [*env, other, *bench.build(paths, tokenizer=folder).command[1:]]
        row.append(f"{bench.race({'': Contestant(command, paths)}, 1)[''].rate:.1f}")
    return row


def run(bench: Bench) -> None:
    rows = []
    for number, (name, case) in enumerate(cases().items()):
        rows.append((name, *measure(bench, case, bench.scratch / f"tokenizer-{number}")))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    header = ("Tokenizer", "Input MB", "tokenmill", "Its own library", "Fastest other engine", "Baseline")
    print_table("Tokenizer families, in MB/s", header[: len(rows[0])], rows)
