"""What storing words adds to a build with the `bytes` tokenizer, and where they differ from those of WeLT's package."""

import json
import os
import subprocess
import sys
from collections import Counter
from itertools import accumulate, pairwise

import msgspec
import regex
from harness import HERE, Bench, Contestant, files_in, print_table
from overlays import SEGMENTERS, installed

from tokenmill.tokenization.word_streams.rules import WordSplitter

MOST = 30


def cause(text: bytes, ours: set[int], theirs: list[int]) -> set[str]:
    """Why two sets of cuts differ."""
    if theirs[-1] != len(text):
        return {"WeLT's words lose bytes"}
    found = set()
    for start, stop in pairwise(theirs):
        if start not in ours or not ours.isdisjoint(range(start + 1, stop)):
            word = text[start:stop].decode()
            is_long = stop - start > MOST and len(regex.findall(r"\X", word)) == 1
            found.add("a grapheme is longer than the limit" if is_long else f"other: {word!r}")
    return found


def compare(bench: Bench) -> None:
    """Every document of `prose`, and of every fourth file of `code`."""
    paths = [*files_in([bench.corpus / "prose"]), *files_in([bench.corpus / "code"])[::4]]
    command = [bench.environment("welt", "words-segmentation==0.0.7"), HERE / "welt_peer.py", str(MOST), *paths]
    splitter, counts, causes = WordSplitter("welt", MOST), Counter[str](), Counter[str]()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as peer:
        texts = (row["text"] for path in paths for row in msgspec.json.Decoder().decode_lines(path.read_bytes()))
        for text, line in zip(texts, peer.stdout or (), strict=True):
            ours, theirs = splitter.lengths([text], [data := text.encode()])[0][1:].tolist(), json.loads(line)
            counts.update({"documents": 1, "bytes": len(data), "words": len(ours), "differing": ours != theirs})
            if ours != theirs:
                causes.update(cause(data, {0, *accumulate(ours)}, [0, *accumulate(theirs)]))
    print_table("Beside words-segmentation 0.0.7", ("", "Count"), [*counts.items(), *causes.most_common(20)])


def run(bench: Bench) -> None:
    folders = [str(installed(each)) for each in SEGMENTERS]

    def build(*options: str) -> Contestant:
        plain = bench.build(bench.main_corpus, *options, tokenizer="bytes")
        return Contestant(["env", f"PYTHONPATH={os.pathsep.join(folders)}", *plain.command], plain.inputs)

    rules = {f"`--word-rule {rule}`": build(f"--words={MOST}", f"--word-rule={rule}") for rule in ("spaces", "welt")}
    bench.compare(f"Storing words of at most {MOST} bytes", {"No words": build()} | rules)
    sys.path += folders
    compare(bench)
