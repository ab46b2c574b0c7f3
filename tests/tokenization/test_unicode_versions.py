"""tokenizers 0.23 and 1.0 have different Unicode tables, and a dataset keeps to one of them."""

import json
import shutil
import subprocess
import sys

import fsspec
import msgspec
import overlays
import pytest
from tokenization_support import codec_of, counted, path_of
from tokenizer_folders import BYTE_LEVEL, DIGITS, NEXT, folder_of, like_bert, like_gpt2, steps

from tokenmill.pipelines import refresh
from tokenmill.reader import Dataset
from tokenmill.schemas.errors import JobError
from tokenmill.tokenization.pinning import PinnedTokenizer
from tokenmill.tokenization.unicode_probe import unicode_digest

from support import ROOT, TOKENMILL, assert_sound, jsonl, texts_of, write

# Release 0.1 built version 1 and ignored a token that tokenizer_config.json adds. Release 0.2 refreshed it.
GOLDEN = ROOT / "tests" / "golden" / "format-1-unicode"
# Telugu's virama and nukta, which only the newer tables put in order.
UNORDERED, ORDERED = "\u0c15\u0c4d\u0c3c", "\u0c15\u0c3c\u0c4d"


@pytest.fixture
def golden(tmp_path):
    """A copy of the golden dataset, with one more input file."""
    memory = fsspec.filesystem("memory")
    for name, text in {"first": "a<call>", "second": "the", "third": "the<call>"}.items():
        memory.pipe(f"/golden/{name}.jsonl", jsonl([text]))
    yield shutil.copytree(GOLDEN, tmp_path / "out")
    memory.rm("/golden", recursive=True)


@pytest.fixture
def released(golden):
    """The same as release 0.1 left it."""
    for path in [*golden.rglob("*.v2.*"), *golden.glob("*/000002*.json"), *golden.glob("runs/settings-*")]:
        path.unlink()
    shutil.copy(golden / "versions/000001.json", golden / "manifest.json")
    return golden


def test_a_dataset_of_release_0_1_keeps_its_reading_and_gains_the_digest(released):
    assert refresh(released).notes == [
        "an earlier release made this version, so all its input files are read once more."
    ]
    dataset = Dataset.open(released)
    assert dataset.manifest.tokenizer == Dataset.open(GOLDEN).manifest.tokenizer
    assert dataset.manifest.tokenizer.unicode_digest
    assert texts_of(dataset) == ["a<call>", "the", "the<call>"]
    assert [len(document.tokens) for document in dataset["train"]] == [8, 2, 8]
    assert counted(codec_of(released / "tokenizer"), "<call>")[0] == [NEXT]
    assert_sound(released, sources=True)


def test_one_that_release_0_1_built_on_old_tokenizers_names_that_version(released):
    (record,) = released.glob("runs/000001-*")
    record.write_text(record.read_text().replace('"tokenizers": "1.0.0"', '"tokenizers": "0.23.3"'))
    with pytest.raises(JobError, match=r"other Unicode tables.*pip install tokenizers==0\.23\.3"):
        refresh(released)
    record.unlink()
    assert "does not say which tokenizers built this dataset" in refresh(released).notes[0]


def test_a_worker_with_other_tables_may_decode_but_not_encode():
    pinned = PinnedTokenizer.of(str(GOLDEN), Dataset.open(GOLDEN).manifest)
    other = PinnedTokenizer(pinned.root, msgspec.structs.replace(pinned.entry, unicode_digest="0" * 64))
    assert other.load() is pinned.load_to_encode()
    with pytest.raises(JobError, match="other Unicode tables"):
        other.load_to_encode()


_DIGESTS = """
import json, sys
from tokenmill.tokenization.finding import find_tokenizer
from tokenmill.tokenization.pinning import open_codec
from tokenmill.tokenization.unicode_probe import unicode_digest

found = list(map(find_tokenizer, sys.argv[1:]))
print(json.dumps([[unicode_digest(open_codec(each)), each.family.differs_from(each.files, "1.0.0")] for each in found]))
"""


@pytest.mark.slow
def test_the_digest_differs_for_just_those_parts_that_behave_differently(tmp_path):
    # A merge of a space with the first byte of a rare character shows where a pre-tokenizer cuts.
    model = like_gpt2()["model"]
    model = model | {"vocab": model["vocab"] | {"Ġð": NEXT}, "merges": [*model["merges"], "Ġ ð"]}
    versioned = [like_gpt2(normalizer={"type": name}) for name in ("NFC", "NFD", "NFKC", "NFKD", "Lowercase")]
    versioned += [like_gpt2(model=model, pre_tokenizer=steps(s, BYTE_LEVEL)) for s in (DIGITS, {"type": "Punctuation"})]
    versioned += [like_bert(), like_bert() | {"normalizer": None}]
    stable = [like_gpt2(model=model), like_gpt2(normalizer={"type": "StripAccents"})]
    folders = [folder_of(tmp_path / str(index), each) for index, each in enumerate([*versioned, *stable])]
    folders += [path_of("gpt2"), path_of("metaspace")]
    old = json.loads(
        subprocess.check_output([sys.executable, "-c", _DIGESTS, *folders], env=overlays.with_old_tokenizers())
    )
    expected = [index < len(versioned) for index in range(len(folders))]
    assert [digest != unicode_digest(codec_of(f)) for f, (digest, _) in zip(folders, old, strict=True)] == expected
    assert [is_known for _, is_known in old] == expected


@pytest.mark.slow
def test_a_resume_on_other_tables_starts_again_and_a_refresh_stops(tmp_path, cli):
    folder, out = folder_of(tmp_path / "t", like_gpt2(normalizer={"type": "NFC"})), tmp_path / "out"
    write(tmp_path / "a/1.jsonl", [f"a {UNORDERED}"]), write(tmp_path / "b/1.jsonl", b'{"text": "b"}\n{"cut')
    sources = "".join(f'[[sources]]\nname = "{name}"\npaths = ["{tmp_path / name}"]\n' for name in "ab")
    words = ["build", "--recipe", write(tmp_path / "r.toml", sources.encode()), "--tokenizer", folder, "--out", out]
    words += ["--validation-docs", "0"]
    first = subprocess.run([TOKENMILL, *words], env=overlays.with_old_tokenizers(), capture_output=True, text=True)
    assert first.returncode and any(path.is_file() for path in out.glob("work/**/parts/**/*")), first.stderr

    write(tmp_path / "b/1.jsonl", [f"b {UNORDERED}"])
    assert cli(*words)[0] == 0
    assert texts_of(Dataset.open(out)) == [f"a {ORDERED}", f"b {ORDERED}"]

    write(tmp_path / "b/2.jsonl", [f"c {UNORDERED}"])
    old = subprocess.run(
        [TOKENMILL, "refresh", out], env=overlays.with_old_tokenizers(), capture_output=True, text=True
    )
    assert "tokenizers 0.23.3 has other Unicode tables" in old.stderr
    assert (old.returncode > 0, Dataset.open(out).manifest.version) == (True, 1)
