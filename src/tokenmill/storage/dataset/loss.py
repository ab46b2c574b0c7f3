"""The limits on what one refresh may remove."""

import numpy as np
import pyarrow as pa

from tokenmill.schemas.errors import InputError, listed
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Manifest, Totals
from tokenmill.schemas.splits import TRAIN


def check_loss(stale: pa.Table, lost: Array, regained: int, unit: str, max_removed: float, parent: Manifest) -> None:
    """Stop a refresh in which the `stale` files lose too many of train's `documents` or `text_bytes`."""
    total, loss = getattr(parent.splits.get(TRAIN, Totals()), unit), int(lost.sum()) - regained
    if 100 * loss > max_removed * total:
        worst = stale["file"].take(np.argsort(-lost, kind="stable")[: np.count_nonzero(lost)]).to_pylist()
        raise InputError(
            f"this refresh would lose {loss:,} of {total:,} train {unit.replace('_', ' ')} ({loss / total:.1%}), which "
            f"is more than --max-removed {max_removed:g}. These files are gone or shorter: {listed(worst, 5)}. Check "
            "that the sources are mounted and whole, or raise --max-removed."
        )


def check_not_emptied(parent: Manifest, staying: pa.Table) -> None:
    """Refuse a refresh that leaves a held-out split with none of its documents."""
    for split in sorted(parent.splits.keys() - {TRAIN, *staying["split"].unique().to_pylist()}):
        raise InputError(
            f'--drop-carried would remove all {parent.splits[split].documents:,} documents of split "{split}", since '
            "none of their texts is in the sources any more. Check the sources. If they must all go, build anew."
        )
