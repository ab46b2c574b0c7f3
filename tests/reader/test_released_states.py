"""States that release 0.2 saved go on with the batches that it gave.

Each case holds a state after up to three stops, some with other weights or a later version, and a digest of the
batches that release 0.2 then yielded. Version 2 of the dataset adds a file, and version 3 adds one and `repeats`.
"""

import hashlib
import itertools
import json

import pytest

from tokenmill.reader import Dataset, Loader, order
from tokenmill.schemas import UsageError

from support import ROOT

FOLDER = ROOT / "tests" / "reader" / "released-0.2"
CASES = [json.loads(line) for line in (FOLDER / "cases.jsonl").read_text().splitlines()]
FIELDS = ("inputs", "labels", "label_bytes", "text_mask", "loss_mask", "position_ids", "segment_ids", "rows")


def resumed(case, state=None, **changes):
    loader = Loader(Dataset.open(FOLDER / "dataset", case["version"]), **case["options"] | changes)
    loader.load_state_dict(state or case["state"])
    return loader


def digest(loader, case):
    per_loop = case["options"]["epochs"] == "per_loop"
    batches = itertools.chain(loader, loader, loader) if per_loop else itertools.islice(loader, 120)
    data = b"".join(getattr(batch, name).tobytes() for batch in batches for name in FIELDS)
    return hashlib.sha256(data).hexdigest()[:16]


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_a_state_goes_on_as_it_did_also_once_saved_again(case, monkeypatch):
    monkeypatch.setattr(order, "POOL_SHARDS", case["pool_shards"])
    loader = resumed(case, resumed(case).state_dict())
    assert (loader.steps, loader.epoch) == (case["steps"], case["epoch"])
    assert digest(loader, case) == case["digest"]


def test_a_state_keeps_its_callers_weights():
    def has_own_weights(case):
        weights, units = case["options"]["weights"], case["state"]["settings"]["weights"]
        if not (isinstance(weights, dict) and units and case["version"] == case["state"]["version"]):
            return False
        return list(units.values()) == order.weight_units([weights[name] for name in sorted(weights) if weights[name]])

    cases = list(filter(has_own_weights, CASES))
    assert cases
    for case in cases:
        assert digest(resumed(case, weights="auto"), case) == case["digest"]


def test_rows_from_before_a_change_are_refused_and_not_guessed():
    case = next(case for case in CASES if case["state"]["progress"].get("since"))
    with pytest.raises(UsageError, match="are not known"):
        resumed(case).documents_at(0)
