import pytest

from tokenmill.exports import llmc
from tokenmill.pipelines import refresh
from tokenmill.reader import Dataset
from tokenmill.schemas import Quota

from support import build_from, build_texts, hub, make_texts, write


@pytest.fixture(scope="module", autouse=True)
def short_files():
    """So that small datasets have several llm.c files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llmc, "LEAST_TOKENS", 1)
        yield


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """Its BOS is its EOS. One text starts with a space, which is no dummy here."""
    texts = [" leading space", *make_texts(40)]
    settings = {"tokenizer": hub("gpt2"), "validation": Quota(first=8), "shard_tokens": 900}
    return build_texts(tmp_path_factory.mktemp("gpt2"), texts, **settings)


@pytest.fixture(scope="session")
def masked(tmp_path_factory):
    """The `bytes` tokenizer, which has no EOS, with unscored spans."""
    settings = {"unscored_span": ("<", ">"), "validation": Quota(first=1), "shuffle_seed": 0}
    return build_texts(tmp_path_factory.mktemp("masked"), ["held", {"text": "a<b>c"}], **settings)


@pytest.fixture(scope="session")
def versions(tmp_path_factory):
    """The second version loses whole shards, has one rewritten and gains one."""
    root = tmp_path_factory.mktemp("versions")
    for number, name in enumerate("abc"):
        write(root / "in" / f"{name}.jsonl", make_texts(24 if name == "b" else 8, number))
    first = build_from(root / "in", root / "out", shard_tokens=500)
    write(root / "in" / "b.jsonl", ["all that is left"])
    refresh(first.root, max_removed=100)
    return first, Dataset.open(first.root)
