"""Write what a selection has decided, once it has passed its review."""

from typing import Any

import apache_beam as beam
import numpy as np

from tokenmill.schemas.part import Part
from tokenmill.storage.work.parts import table_of_part
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import Join
from tokenmill.transforms.index.fetch import FetchRows
from tokenmill.transforms.review.outcomes import Outcomes, references
from tokenmill.transforms.review.review import Reviewed
from tokenmill.transforms.select.carried import TokenizeCarried
from tokenmill.transforms.select.step import Selection
from tokenmill.transforms.side_inputs import as_singleton
from tokenmill.transforms.write.dropped import RecordDrops, update_page
from tokenmill.transforms.write.file_ledger import CountFiles
from tokenmill.transforms.write.ordering import OrderDocuments
from tokenmill.transforms.write.shards import AssignShards, WriteShards
from tokenmill.transforms.write.stored_shards import TakeOverShards


@transform
def WriteFiles(
    reviewed: PCollection[Reviewed], outcomes: Outcomes, selection: Selection
) -> dict[str, PCollection[Any]]:
    """Write the shards and the ledger's pages, and give what `Commit` takes of them."""
    job, plan, workspace = selection.job, selection.job.plan, selection.job.workspace

    review = as_singleton(reviewed)

    def after_review(name: str, collection: Any) -> Any:
        return collection | f"{name} wait" >> beam.Map(lambda each, _: each, review)

    train = [after_review("Entering", outcomes.entering)]
    held_out = [after_review("Held out", outcomes.held_out)]
    rewritten, unchanged = [], []
    results: dict[str, PCollection[Any]] = {"reviewed": reviewed}
    if plan.donor:
        held_out.append(after_review("Carried", selection.results["held_out"]) | TokenizeCarried(job))
    if outcomes.settled is not None:
        stored = after_review("Settled", outcomes.settled) | TakeOverShards(workspace)
        rewritten, unchanged = [stored.rewritten], [stored.unchanged]
        if plan.layout != "append":
            train.append(stored.moved)
        if plan.options.reads_sources:
            train.append(after_review("Wanted", outcomes.wanted) | FetchRows(job) | beam.FlatMap(_all_rows, workspace))
        results["removed"] = stored.removed
        results["old_pages"] = after_review("Pages", outcomes.pages) | beam.FlatMap(update_page, workspace)

    ordered = tuple(train) | "Join train" >> Join() | OrderDocuments(job)
    assigned = (ordered, *held_out) | AssignShards(job.recipe.shard_tokens, plan.first_shard)
    written = (*assigned, *rewritten) | WriteShards(workspace, selection.side("fields") if job.fields else None)
    results["shards"] = (written, *unchanged) | "Join shards" >> Join()
    results["in_train"] = results["shards"] | CountFiles(job)
    results["new_pages"] = after_review("Dropping", outcomes.dropping) | RecordDrops(workspace)
    return results


def _all_rows(part: Part, workspace: Workspace) -> list[Any]:
    count = len(table_of_part(part))
    return [references(part, np.arange(count), workspace)] if count else []
