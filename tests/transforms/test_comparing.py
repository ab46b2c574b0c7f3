"""The audit's comparison of a file's rows with what the dataset claims about them."""

import numpy as np
import pytest

from tokenmill.schemas.reasons import Status
from tokenmill.transforms.verify.compare import CLAIM, SOURCE_ROW, Comparison


@pytest.mark.parametrize("rendered_earlier", [True, False])
def test_only_an_earlier_releases_held_out_conversation_may_be_rendered_otherwise(rendered_earlier):
    source, claims = np.zeros(2, SOURCE_ROW), np.zeros(2, CLAIM)
    source["status"], source["hash"], claims["hash"] = Status.TRAIN, b"now", b"then"
    claims["row"], claims["split"], claims["rendered_earlier"] = [0, 1], [0, 1], rendered_earlier
    comparison = Comparison(source, claims, ["train", "validation"], ids=True)
    faults = comparison.faults(None, is_first_version=False)
    ((fault, rows),) = ((fault, rows.tolist()) for fault, rows in faults.items() if len(rows))
    audits = comparison.audits()
    counts = audits["train"].bad_docs, audits["validation"].bad_docs, audits["validation"].carried_docs
    if rendered_earlier:
        assert "`tokenmill refresh` repairs" in fault and (rows, counts) == ([0], (1, 0, 1))
    else:
        assert "another text" in fault and (rows, counts) == ([0, 1], (1, 1, 0))
