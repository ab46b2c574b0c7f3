"""What a refresh does when the words of a protected text cannot be read."""

import pytest

from tokenmill.pipelines import refresh
from tokenmill.reader import Dataset
from tokenmill.schemas import Quota
from tokenmill.schemas.benchmark import Benchmark
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.settings import plain

from support import assert_sound, build_texts, texts_of, write

pytestmark = pytest.mark.slow

WORDS = [f"w{number}" for number in range(80)]
TEXT = " ".join(WORDS)
# Every piece of the sketch has an edit here, so only the rule finds this copy.
EDITED = " ".join("edit" if at % 16 == 8 else word for at, word in enumerate(WORDS))
# This has three of the sketch's five pieces, which is too little for the rule.
EXCERPT = " ".join([*WORDS[:48], *(f"other{number}" for number in range(40))])


def benchmark(tmp_path, name, texts):
    return Benchmark(name=name, paths=(str(write(tmp_path / f"{name}.jsonl", texts)),))


def build_with_exam(tmp_path, rows, **settings):
    exam = benchmark(tmp_path, "exam", [TEXT])
    lasting = {"decontaminate": (exam,), "lasting_benchmarks": ("exam",)}
    return build_texts(tmp_path, rows, validation=Quota(docs=0), **lasting, **settings).root, exam


def train(root):
    return sorted(texts_of(Dataset.open(root)))


def test_only_a_search_needs_the_files_of_a_benchmark(tmp_path):
    rows = [{"id": text, "text": text} for text in ("clean", "private")]
    root, _ = build_with_exam(tmp_path, rows, source={"id_field": "id"})
    (tmp_path / "exam.jsonl").rename(tmp_path / "away")
    assert refresh(root).status == "unchanged"
    write(tmp_path / "in/b.jsonl", [{"id": "leak", "text": EDITED}])
    with pytest.raises(InputError, match=r"Restore.*--decontaminate.*--forget-benchmark exam"):
        refresh(root)
    refresh(root, exclude=["private"], no_sources=True, max_removed=100)

    (tmp_path / "away").rename(tmp_path / "exam.jsonl")
    assert refresh(root).manifest.counts.dropped == {"contaminated": 1, "excluded": 1}
    assert train(root) == ["clean"]


def test_all_of_train_is_searched_when_a_sketch_gets_its_words_back(tmp_path):
    root, _ = build_with_exam(tmp_path, ["clean"])
    write(tmp_path / "exam.jsonl", ["another question"])
    refresh(root)
    write(tmp_path / "in/b.jsonl", [EDITED])
    refresh(root)
    assert EDITED in train(root)
    write(tmp_path / "exam.jsonl", [TEXT])
    refresh(root, max_removed=100)
    assert train(root) == ["clean"]
    assert refresh(root).status == "unchanged"


def test_a_search_without_sources_uses_the_words_of_every_benchmark(tmp_path):
    root, exam = build_with_exam(tmp_path, ["clean", EXCERPT, "a second question"])
    both = plain([exam, benchmark(tmp_path, "quiz", ["a second question"])])
    refresh(root, settings={"decontaminate": both}, no_sources=True, max_removed=100)
    assert train(root) == ["clean", EXCERPT]


@pytest.mark.parametrize("has_ids", [False, True])
def test_a_row_that_was_dropped_for_a_taken_down_text_stays_out(tmp_path, monkeypatch, has_ids):
    (tmp_path / "footers.py").write_text('def add(row):\n    return row["text"] + " footer"\n')
    monkeypatch.syspath_prepend(tmp_path)
    rows = [{"id": str(number), "text": text} for number, text in enumerate([TEXT, "held", "clean", EDITED])]
    dataset = build_texts(tmp_path, rows, validation=Quota(first=2), source={"id_field": "id"} if has_ids else {})
    root = dataset.root
    refresh(root, exclude=[dataset["validation"][0].hash])
    if has_ids:
        write(tmp_path / "in/a.jsonl", [*rows[:3], {"id": "3", "text": f"{EDITED} and more"}])
    source = dataset.manifest.recipe["sources"][0] | {"apply": "python:footers:add"}
    refresh(root, settings={"sources": [source]}, max_removed=100)
    assert train(root) == ["clean footer"]
    assert_sound(root, sources=True, allow_code=["footers"])
