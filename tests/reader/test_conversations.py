"""A loader tells a conversation by its own row, whatever the recipe says now."""

import numpy as np
import pytest
from chat_support import chat, chat_tokenizer

from tokenmill.pipelines import refresh
from tokenmill.reader import Dataset, EvalLoader
from tokenmill.schemas import Quota
from tokenmill.schemas.settings import plain

from support import build_from, make_texts, sources_in


@pytest.mark.slow
def test_validation_is_masked_the_same_after_its_conversations_source_has_left_the_recipe(tmp_path):
    chats = [chat("question " * size, "answer " * size) for size in range(1, 9)]
    web, talks = sources_in(tmp_path, web=make_texts(8, words=3), talks=(chats, {"chat_field": "messages"}))
    settings = {"tokenizer": chat_tokenizer(tmp_path), "validation": Quota(docs=8), "near_copies": "keep"}
    before = build_from(tmp_path, tmp_path / "out", sources=(web, talks), **settings)
    refresh(before.root, settings={"sources": [plain(web)]}, max_removed=100)
    after = Dataset.open(before.root)
    assert after.conversation_sources("validation") == {"talks"} and not after.conversation_sources("train")
    for packing in (None, "concatenate"):
        shape = {"sequence_length": 256, "batch_size": 4, "packing": packing}
        np.testing.assert_equal(list(EvalLoader(after, **shape)), list(EvalLoader(before, **shape)))
