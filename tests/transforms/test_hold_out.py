from itertools import accumulate

import pytest

from tokenmill.schemas import InputError, Quota, Split, UsageError

import model
from support import assert_sound, build_texts, hub, make_texts, sources_in, texts_of, write

TEXTS = make_texts(150)


@pytest.fixture(autouse=True)
def many_parts(monkeypatch):
    monkeypatch.setattr("tokenmill.formats.batching.BATCH_ROWS", 40)


def test_by_default_one_percent_is_held_out_in_key_order_whatever_the_tokenizer(tmp_path):
    rows = [*TEXTS, *[" " * n for n in range(1, 61)]]
    plain, gpt2 = (
        build_texts(tmp_path / name, rows, validation=Quota(), split_seed=4, tokenizer=tokenizer)
        for name, tokenizer in (("bytes", "bytes"), ("gpt2", hub("gpt2")))
    )
    chosen = model.by_split_key(rows, 4)[:3]
    assert texts_of(plain, "validation") == texts_of(gpt2, "validation") == chosen
    assert texts_of(plain) == [text for text in rows if text not in chosen]
    assert plain["validation"].entry.text_fingerprint == gpt2["validation"].entry.text_fingerprint
    assert plain["validation"].entry.text_fingerprint != plain["train"].entry.text_fingerprint
    assert plain["validation"].entry.scored_bytes == gpt2["validation"].entry.scored_bytes


def test_the_default_never_takes_the_only_text(tmp_path):
    dataset = build_texts(tmp_path, ["alone", "alone"], validation=Quota())
    assert {name: texts_of(dataset, name) for name in dataset.splits} == {"train": ["alone", "alone"]}


def test_a_text_in_two_sources_is_once_in_validation_and_never_in_train(tmp_path):
    chosen = model.by_split_key(TEXTS)[:5]
    sources = sources_in(tmp_path, one=TEXTS, two=[chosen[0], chosen[0][:3] + "\0" + chosen[0][3:], "other"])
    dataset = build_texts(tmp_path, [], sources=sources, validation=Quota(docs=5), dedup=True)
    assert texts_of(dataset, "validation") == chosen
    assert texts_of(dataset) == [*(text for text in TEXTS if text not in chosen), "other"]
    assert dataset.manifest.counts.dropped == {"held_out_copy": 2}


@pytest.mark.slow
def test_named_splits_and_quotas_for_sources_are_disjoint_and_chosen_in_recipe_order(tmp_path):
    code = make_texts(40, seed=1)
    sources = sources_in(tmp_path, prose=TEXTS, code=(code, {"validation": Quota(docs=3)}))
    splits = (Split(name="test", bytes=700), Split(name="probe", source="code", first=2))
    dataset = build_texts(tmp_path, [], sources=sources, validation=Quota(docs=4), splits=splits, shard_tokens=400)
    validation = model.by_split_key(code)[:3] + model.by_split_key(TEXTS)[:4]
    left = [text for text in model.by_split_key(TEXTS + code) if text not in validation]
    test = left[: sum(total < 700 for total in accumulate(len(text.encode()) for text in left)) + 1]
    probe = [text for text in code if text not in validation + test][:2]
    assert [texts_of(dataset, name) for name in ("validation", "test", "probe")] == [validation, test, probe]
    assert texts_of(dataset) == [text for text in TEXTS + code if text not in validation + test + probe]
    assert_sound(tmp_path / "out", sources=True)


def test_the_first_documents_keep_their_order_and_repeats(tmp_path):
    dataset = build_texts(tmp_path, ["b", "", "a", "b", "c", "a"], validation=Quota(first=3))
    assert (texts_of(dataset, "validation"), texts_of(dataset)) == (["b", "a", "b"], ["c"])


def test_named_files_keep_their_order_and_repeats_and_their_ids_stay_out_of_train(tmp_path):
    held = write(tmp_path / "in" / "held.jsonl", [{"text": text, "id": n} for n, text in enumerate("bab")])
    rows = [{"text": "a", "id": 7}, {"text": "b, edited", "id": 0}, {"text": "c", "id": 8}]
    dataset = build_texts(tmp_path, rows, source={"id_field": "id"}, validation=Quota(files=(str(held),)), dedup=True)
    assert (texts_of(dataset, "validation"), texts_of(dataset)) == (["b", "a", "b"], ["c"])
    assert dataset.manifest.counts.dropped == {"held_out_copy": 2}


@pytest.mark.parametrize(("docs", "message"), [(4, "asks for 4 documents, and only 2"), (2, "no document is left")])
def test_a_quota_that_the_corpus_cannot_spare_is_an_error(tmp_path, docs, message):
    with pytest.raises(InputError, match=message):
        build_texts(tmp_path, ["a", "b", "a"], validation=Quota(docs=docs))
    assert not (tmp_path / "out" / "versions").exists()


def test_the_id_of_a_dropped_copy_is_barred_too_and_a_blank_id_is_none(tmp_path):
    rows = [("held", 1), ("also held", ""), ("held", 2), ("held, edited", 2), ("no id", ""), ("nor here", " ")]
    rows = [{"text": text, "id": key} for text, key in rows]
    dataset = build_texts(tmp_path, rows, source={"id_field": "id"}, validation=Quota(first=2))
    assert [(document.id, dataset.spell(document)) for document in dataset["train"]] == [
        (None, b"no id"),
        (None, b"nor here"),
    ]


def test_a_named_file_is_read_by_the_source_that_lists_it(tmp_path):
    pairs = [{"q": f"Q{number}", "text": f"A{number}"} for number in range(3)]
    sources = sources_in(tmp_path, plain=["plain"], pairs=(pairs, {"template": "{q} {text}"}))
    inside, outside = (str(write(tmp_path / name, pairs[:1])) for name in ("pairs/dev.jsonl", "dev.jsonl"))
    with pytest.raises(UsageError, match="not clear whose fields and ids it has"):
        build_texts(tmp_path, [], sources=sources, validation=Quota(files=(outside,)))
    dataset = build_texts(tmp_path, [], sources=sources, validation=Quota(files=(inside,)))
    assert (texts_of(dataset, "validation"), texts_of(dataset)) == (["Q0 A0"], ["plain", "Q1 A1", "Q2 A2"])
    assert dataset["validation"][0].source == "pairs"
