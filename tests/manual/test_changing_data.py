"""The guides' takedowns, second tokenizer and data in memory."""

from pathlib import Path

import pytest
from manual.pages import runs

from tokenmill.pipelines import refresh
from tokenmill.reader import Dataset
from tokenmill.schemas import Quota

from support import build_from, make_texts, texts_of, write


@pytest.mark.slow
@runs("guides/refresh.md", takedown="--exclude takedowns.txt --dry-run")
@runs("guides/inspect.md", finding="show data --id")
def test_finding_a_document_and_taking_it_down(session, finding, takedown):
    texts = {"stays": "Stays", "first": "Secret", "copy": "Secret"}
    write(
        Path("corpus/a.jsonl"), [{"url": f"https://example.org/{name}", "text": text} for name, text in texts.items()]
    )
    build_from("corpus", "data", source={"id_field": "url"}, dedup=True)
    session.shell(finding)
    write(Path("takedowns.txt"), b"https://example.org/copy\n")
    assert "2 excluded" in session.shell(takedown)
    assert texts_of(Dataset.open("data")) == ["Stays"]


@pytest.mark.slow
@runs("guides/validation.md", commands="--validation-from")
def test_a_second_tokenizer_after_a_refresh(session, commands):
    write(Path("corpus/a.jsonl"), make_texts(10))
    build_from("corpus", "data", validation=Quota(docs=3))
    write(Path("corpus/b.jsonl"), make_texts(50, seed=1))
    refresh("data")
    assert "both score the same bytes" in session.shell(commands)
