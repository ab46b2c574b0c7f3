"""tests/golden has a dataset of each stored format. They are never written again, and every release must open them."""

import json
import shutil

import fsspec
import pytest
import xxhash
from chat_support import all_scored, chat

from tokenmill.pipelines import build, gc, refresh, subset
from tokenmill.reader import Dataset, Loader
from tokenmill.schemas import Phase, Quota, Recipe, Source
from tokenmill.schemas.settings import plain

from support import ROOT, assert_sound, jsonl, texts_of

GOLDEN = ROOT / "tests" / "golden" / "format-1"
# The sources lie in memory, so that the stored recipe holds on any machine.
FIRST = ["a🐕b", "", "İstanbul", "ask [unscored] answer", "a\0b", {"text": None}, "twice", " ", "twice", {"text": 7}]
SECOND = ["日本語", "İstanbul", "new\r\nlines"]


@pytest.fixture
def sources():
    memory = fsspec.filesystem("memory")
    memory.pipe("/golden/first.jsonl", jsonl(FIRST))
    yield lambda name, rows: memory.pipe(f"/golden/{name}", jsonl(rows))
    memory.rm("/golden", recursive=True)


def make(out, add):
    settings = {"dedup": True, "shuffle_seed": 1, "shard_tokens": 16, "unscored_span": ("[", "]"), "max_bad_rows": 1}
    source = Source(name="golden", paths=("memory://golden",))
    build(Recipe(sources=(source,), tokenizer="bytes", out=str(out), validation=Quota(docs=2), **settings))
    add("second.jsonl", SECOND)
    refresh(str(out))


def test_both_versions_open_with_their_documents():
    old, new = Dataset.open(GOLDEN, 1), Dataset.open(GOLDEN)
    assert texts_of(old, "validation") == texts_of(new, "validation") == ["ask [unscored] answer", "İstanbul"]
    assert texts_of(old) == [" ", "ab", "a🐕b", "twice"]
    assert texts_of(new) == [*texts_of(old), "new\r\nlines", "日本語"]
    dog = next(d for split in new.splits.values() for d in split if d.row == 0 and d.file == "first.jsonl")
    assert dog.tokens.tolist() == [256, 97, 240, 159, 144, 149, 98]
    assert dog.byte_lengths.tolist() == [0, 1, 4, 0, 0, 0, 1]
    assert dog.text_mask.tolist() == [False, *[True] * 6]


def test_it_verifies_and_can_be_refreshed(tmp_path, sources):
    out = shutil.copytree(GOLDEN, tmp_path / "out")
    sources("second.jsonl", SECOND)
    assert_sound(out, sources=True)
    sources("third.jsonl", ["twice", "later"])
    assert refresh(str(out)).added == ["golden/third.jsonl"]
    assert texts_of(Dataset.open(out)) == [*texts_of(Dataset.open(GOLDEN)), "later"]


def test_the_same_recipe_still_gives_the_same_arrays(tmp_path, sources):
    make(tmp_path / "out", sources)
    made, golden = Dataset.open(tmp_path / "out").manifest, Dataset.open(GOLDEN).manifest
    assert (made.fingerprint, made.counts) == (golden.fingerprint, golden.counts)
    assert made.tokenizer.probe_digest == golden.tokenizer.probe_digest
    assert made.splits["validation"].text_fingerprint == golden.splits["validation"].text_fingerprint


# Format 1 as release 0.2 writes it: files named for their version, gc's marker, skipped files, lost bytes, a quota that
# passed over a text, and two pairs of span markers.
EXTENDED = ROOT / "tests" / "golden" / "format-1-extended"


def make_extended(out, add):
    add("first.jsonl", [*FIRST, *["a<b>c[d]e"] * 102])
    add("notes.unknown", ["not read"])
    spans = (("[", "]"), ("<", ">"))
    settings = {"dedup": True, "shuffle_seed": 1, "shard_tokens": 16, "unscored_span": spans, "max_bad_rows": 1}
    source = Source(name="golden", paths=("memory://golden",))
    build(Recipe(sources=(source,), tokenizer="bytes", out=str(out), validation=Quota(docs=5), **settings))
    add("second.jsonl", SECOND)
    refresh(out)
    gc(out, 1)


def test_the_extended_dataset_opens_refreshes_and_is_what_its_recipe_still_gives(tmp_path, sources):
    golden = Dataset.open(EXTENDED)
    assert texts_of(golden) == [" ", "a<b>c[d]e", "new\r\nlines", "日本語"]
    assert bytes(golden["train"][1].tokens[golden["train"][1].text_mask].tolist()) == b"a<c[e"
    assert (golden.manifest.required_features, golden.manifest.quotas[0].too_common) == (["span_pairs"], 1)

    make_extended(tmp_path / "made", sources)
    made = Dataset.open(tmp_path / "made").manifest
    assert (made.fingerprint, made.counts) == (golden.manifest.fingerprint, golden.manifest.counts)

    out = shutil.copytree(EXTENDED, tmp_path / "out")
    assert_sound(out, sources=True)
    sources("third.jsonl", ["twice", "later"])
    assert refresh(out).manifest.version == 3
    assert texts_of(Dataset.open(out)) == [*texts_of(golden), "later"]


# Format 1 with the shingles of held-out texts and of a benchmark, held-out groups, and the figures of the overlap.
SHINGLED = ROOT / "tests" / "golden" / "format-1-shingles"
# The same dataset with the sealed words and the sketches that have replaced the shingles.
SEALED = ROOT / "tests" / "golden" / "format-1-protected"
HELD = "The miller rose before dawn that April, for the wheel by the river had not turned for seven weeks."
QUESTION = "How many sacks of flour does the mill grind?"


def make_shingled(out, add):
    texts = {
        HELD: "a",
        "Same site": "a",
        f"> {HELD.upper()}": "b",
        f"Quiz: {QUESTION}": "b",
        "The miller rose before dawn that": "b",
    }
    add("first.jsonl", [{"text": text, "site": site} for text, site in texts.items()])
    add("questions.jsonl", [QUESTION])
    source = Source(name="golden", paths=("memory://golden/f*",), group_field="site")
    questions = Source(name="questions", paths=("memory://golden/questions.jsonl",))
    build(
        Recipe(
            sources=(source,), tokenizer="bytes", out=str(out), validation=Quota(first=1), decontaminate=(questions,)
        )
    )


@pytest.mark.parametrize("root", [SHINGLED, SEALED], ids=["shingles", "sealed words"])
def test_stored_texts_and_groups_still_keep_texts_out(tmp_path, sources, root):
    golden = Dataset.open(root).manifest
    assert golden.counts.dropped == {"held_out_copy": 1, "near_copy": 1, "contaminated": 1}
    make_shingled(tmp_path / "made", sources)
    made = Dataset.open(tmp_path / "made").manifest
    assert made.fingerprint == golden.fingerprint
    assert made.overlap["validation"].shingle_share == golden.overlap["validation"].shingle_share
    assert_sound(root, sources=True)

    out = shutil.copytree(root, tmp_path / "out")
    texts = {f"{HELD}\n": "c", "Same site again": "a", QUESTION.lower(): "c", "later": "c"}
    sources("fresh.jsonl", [{"text": text, "site": site} for text, site in texts.items()])
    refresh(out)
    assert texts_of(Dataset.open(out)) == ["The miller rose before dawn that", "later"]
    assert_sound(out, sources=True)


# Format 1 with kept fields. The second version adds a key and widens a type, and the first one's shard stays as it was.
WITH_FIELDS = ROOT / "tests" / "golden" / "format-1-fields"
OLD_ROWS = [{"text": "old", "score": 3, "meta": {"url": "a"}}, {"text": "low", "score": 1}]
NEW_ROWS = [{"text": "new", "score": 3.5, "meta": {"tags": ["x"]}}]


def make_with_fields(out, add):
    add("first.jsonl", OLD_ROWS)
    source = Source(name="golden", paths=("memory://golden",), where="score >= 3", keep_field=("score", "meta"))
    build(Recipe(sources=(source,), tokenizer="bytes", out=str(out), validation=Quota(docs=0)))
    add("second.jsonl", NEW_ROWS)
    refresh(out)


def test_kept_fields_open_with_each_versions_type_and_refresh(tmp_path, sources):
    assert repr(Dataset.open(WITH_FIELDS, 1)["train"][0].fields) == "{'meta': {'url': 'a'}, 'score': 3}"
    assert [repr(document.fields) for document in Dataset.open(WITH_FIELDS)["train"]] == [
        "{'meta': {'tags': None, 'url': 'a'}, 'score': 3.0}",
        "{'meta': {'tags': ['x'], 'url': None}, 'score': 3.5}",
    ]
    out = shutil.copytree(WITH_FIELDS, tmp_path / "out")
    sources("first.jsonl", OLD_ROWS)
    sources("second.jsonl", NEW_ROWS)
    sources("third.jsonl", [{"text": "later", "score": 4}])
    assert refresh(out).added == ["golden/third.jsonl"]
    assert Dataset.open(out)["train"][2].fields == {"meta": None, "score": 4}
    assert_sound(out, sources=True)


# Format 1 with takedowns, and with the ids of dropped rows.
TAKEN_DOWN = ROOT / "tests" / "golden" / "format-1-takedowns"
WITH_IDS = [{"text": text, "url": url} for url, text in enumerate(["held", "gone", "secret", "secret", "stays"])]


def make_taken_down(out, add):
    add("first.jsonl", WITH_IDS)
    source = Source(name="golden", paths=("memory://golden",), id_field="url")
    build(Recipe(sources=(source,), tokenizer="bytes", out=str(out), validation=Quota(first=2), dedup=True))
    refresh(out, exclude=["1", "3", "9"])
    gc(out, 1)


def test_stored_takedowns_still_keep_documents_out(tmp_path, sources):
    out = shutil.copytree(TAKEN_DOWN, tmp_path / "out")
    sources("first.jsonl", WITH_IDS)
    sources("second.jsonl", [{"text": text, "url": url} for url, text in ((2, "edit"), (7, "secret"), (9, "awaited"))])
    assert refresh(out).manifest.counts.dropped == {"excluded": 6}
    assert [texts_of(Dataset.open(out), name) for name in ("train", "validation")] == [["stays"], ["held"]]


# Format 1 with conversations beside plain texts, and with words.
CHATS = ROOT / "tests" / "golden" / "format-1-conversations"
CHAT_ROWS = [chat("Is it ground?", "Not yet.", system="Be brief."), chat("Flour?", "日本 yes"), chat("Bran?", "No")]


def make_chats(out, add):
    add("chats.jsonl", CHAT_ROWS)
    add("texts.jsonl", ["a long-winded text"])
    template = b"{% for m in messages %}{{ m.role }}: {{ m.content }};\n{% endfor %}"
    fsspec.filesystem("memory").pipe("/golden/template.jinja", template)
    chats = Source(name="chats", paths=("memory://golden/chats*",), chat_field="messages")
    sources = (chats, Source(name="texts", paths=("memory://golden/texts.jsonl",)))
    settings = {"chat_template": "memory://golden/template.jinja", "words": 6, "word_rule": "spaces", "dedup": True}
    build(Recipe(sources=sources, tokenizer="bytes", out=str(out), validation=Quota(first=1), **settings))


def test_conversations_and_words_open_refresh_and_are_what_their_recipe_still_gives(tmp_path, sources):
    golden = Dataset.open(CHATS)
    assert all_scored(golden) == [[" 日本 yes;"], [" No;"], ["a long-winded text"]]
    assert golden["train"][2].word_lengths.tolist() == [1, 2, 6, 6, 4]
    said = b'{"messages":[{"role":"user","content":"Bran?"},{"role":"assistant","content":"No"}]}'
    assert golden["train"][1].identity == xxhash.xxh3_128_digest(said)
    make_chats(tmp_path / "made", sources)
    made = Dataset.open(tmp_path / "made").manifest
    assert (made.fingerprint, made.tokenizer.words) == (golden.manifest.fingerprint, golden.manifest.tokenizer.words)

    out = shutil.copytree(CHATS, tmp_path / "out")
    sources("chats-2.jsonl", [*CHAT_ROWS, chat("Later?", "Yes")])
    assert refresh(out).manifest.counts.dropped == {"held_out_copy": 1, "duplicate": 2}
    assert_sound(out, sources=True)


# Format 1 with a mixture, and a loader's state that has seen new weights and a later version.
MIXED = ROOT / "tests" / "golden" / "format-1-mixture"
SHAPE = {"sequence_length": 3, "batch_size": 2}


def make_mixed(out, add):
    add("web/a.jsonl", ["abcdefgh", "ij", "klm"])
    add("code/a.jsonl", ["ABCDE", "FG"])
    sources = tuple(Source(name=name, paths=(f"memory://golden/{name}",)) for name in ("web", "code"))
    build(Recipe(sources=sources, tokenizer="bytes", out=str(out), validation=Quota(docs=0), shuffle_seed=1))
    before = Loader(Dataset.open(out), **SHAPE)
    before.advance()
    add("web/b.jsonl", ["nop"])
    refresh(out, settings={"sources": [plain(sources[0]), plain(sources[1]) | {"repeats": 2}]})
    after = Loader(Dataset.open(out), **SHAPE)
    after.load_state_dict(before.state_dict())
    after.advance()
    return after.state_dict()


def test_a_mixture_and_a_state_that_was_carried_over_go_on_as_they_did(tmp_path, sources):
    golden, state = Dataset.open(MIXED), json.loads(MIXED.with_suffix(".state.json").read_text())
    assert golden.manifest.required_features == ["mixture"]
    loader = Loader(golden, **SHAPE)
    loader.load_state_dict(state)
    rows = [
        bytes(row[mask].tolist()) for batch in loader for row, mask in zip(batch.labels, batch.text_mask, strict=True)
    ]
    assert rows == [b"FG", b"klm", b"ABC", b"ij", b"ab", b"ABC", b"nop", b"FG", b"", b"DE"]
    # The same run today saves its state in today's form, and goes on with the same batches.
    made_state = make_mixed(tmp_path / "made", sources)
    made, old = Loader(Dataset.open(tmp_path / "made"), **SHAPE), Loader(golden, **SHAPE)
    made.load_state_dict(made_state)
    old.load_state_dict(state)
    assert [batch.labels.tolist() for batch in made] == [batch.labels.tolist() for batch in old]


# Format 1 with the index's columns, signatures, phases, a takedown by prefix, and the lineage by which a loader's state
# outlives that takedown. The second dataset is a subset of the first.
INDEXED = ROOT / "tests" / "golden" / "format-1-index"
SUBSET = ROOT / "tests" / "golden" / "format-1-subset"
LONG = " ".join(f"w{number}" for number in range(40))
CRAWL = [
    {"text": text, "url": url, "score": score, "crawl": crawl}
    for text, url, score, crawl in (
        ("held", "a.org/0", 1, "x"),
        (LONG, "a.org/1", 1, "x"),
        (f"{LONG} end", "a.org/2", 2, "x"),
        (f"{LONG} other", "a.org/3", 1, "y"),
        ("twice", "a.org/4", 1, "x"),
        ("twice", "a.org/5", 1, "x"),
        ("gone", "b.org/1", 1, "x"),
        ("too long " * 30, "a.org/6", 1, "x"),
        ("last", "a.org/7", 1, "x"),
    )
]
WHOLE = {"sequence_length": 200, "batch_size": 1, "packing": "whole"}


def make_indexed(out, cut, add):
    add("first.jsonl", CRAWL)
    source = Source(name="golden", paths=("memory://golden",), id_field="url")
    fuzzy = {"fuzzy_dedup": True, "prefer": "score", "fuzzy_per_field": "crawl"}
    settings = {"validation": Quota(first=1), "max_tokens": 200, "phases": (Phase(weights={"golden": 1}),)}
    build(Recipe(sources=(source,), tokenizer="bytes", out=str(out), **fuzzy, **settings))
    loader = Loader(Dataset.open(out), **WHOLE)
    loader.advance()
    refresh(out, exclude_prefixes=["b.org/"], max_removed=100)
    gc(out, 1)
    subset(out, cut, where="copies > 1")
    return loader.state_dict()


def test_an_index_a_subset_and_a_state_from_before_a_takedown_go_on_as_they_did(tmp_path, sources):
    golden, state = Dataset.open(INDEXED), json.loads(INDEXED.with_suffix(".state.json").read_text())
    assert texts_of(golden) == [f"{LONG} end", f"{LONG} other", "twice", "last"]
    assert golden.manifest.counts.dropped == {"excluded": 1, "too_long": 1, "duplicate": 1, "near_duplicate": 1}
    assert golden.manifest.required_features == ["phases", "id_prefixes"]
    assert texts_of(Dataset.open(SUBSET)) == [f"{LONG} end", "twice"]
    assert_sound(SUBSET)

    def next_ids(state):
        loader = Loader(golden, **WHOLE)
        loader.load_state_dict(state)
        return [sorted(each.id for each in loader.documents(batch)[0]) for batch in loader]

    assert next_ids(state) == [["a.org/2"]]
    assert next_ids(make_indexed(tmp_path / "made", tmp_path / "cut", sources)) == next_ids(state)
    assert Dataset.open(tmp_path / "cut").manifest.fingerprint == Dataset.open(SUBSET).manifest.fingerprint

    # The stored signature of the keeper must match that of a new near duplicate.
    out = shutil.copytree(INDEXED, tmp_path / "out")
    new = {f"{LONG} again": "a.org/8", "new": "b.org/2"}
    sources("second.jsonl", [{"text": text, "url": url, "score": 0, "crawl": "x"} for text, url in new.items()])
    assert refresh(out).dropped == {"excluded": 2, "too_long": 1, "duplicate": 1, "near_duplicate": 2}
    assert_sound(out, sources=True)
