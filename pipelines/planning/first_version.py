"""Planning a dataset's first version. It is a selection like any other, from an empty parent."""

import pyarrow as pa

from tokenmill.formats.listing import Listing
from tokenmill.pipelines.planning import permissions
from tokenmill.pipelines.planning.changes import Changes
from tokenmill.pipelines.planning.donor import Donor, find_donor
from tokenmill.pipelines.planning.prepare import index_entry, prepare, skipped_files
from tokenmill.pipelines.planning.protected_texts import known_texts
from tokenmill.pipelines.planning.reworded import Reworded, find_reworded
from tokenmill.pipelines.planning.takedowns import Takedowns
from tokenmill.pipelines.planning.unused_settings import check_all_used, check_sample_seed
from tokenmill.schemas.changes import RunRecord
from tokenmill.schemas.plan import Plan, Version
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.splits import TRAIN
from tokenmill.selection.job import Job
from tokenmill.storage.work.workspace import Workspace
from tokenmill.tokenization.pinning import PinnedTokenizer


def checked_for_first_version(recipe: Recipe, allowed: set[str]) -> tuple[Recipe, Donor | None]:
    """Return a new dataset's recipe with any donor's benchmarks, and that donor. `allowed` names modules.

    Raises:
        UsageError: A setting would have no effect, or the donor names code that is not allowed.
    """
    donor = find_donor(recipe)
    check_all_used(recipe, donor.recipe if donor else None)
    check_sample_seed(recipe)
    if not donor:
        return recipe, None
    permissions.check_allowed(donor.code(), allowed)
    return donor.with_benchmarks(recipe), donor


def first_job(
    recipe: Recipe,
    readable: Recipe,
    listing: Listing,
    tokenizer: PinnedTokenizer,
    record: RunRecord,
    donor: Donor | None,
    takedowns: Takedowns,
    workspace: Workspace,
) -> Job:
    """Prepare a build. `readable` is the recipe with the paths of its spooled data, if it has any."""
    known = known_texts(readable, (donor.root, donor.manifest) if donor else None)
    texts = known.texts
    needs_train = not any(quota.is_named for quota in recipe.held_out())
    reworded = Reworded(takedowns.exclusions)
    if donor:
        reworded = find_reworded(donor, recipe, readable, listing.files, takedowns.exclusions)
        needs_train = TRAIN in donor.manifest.splits
        if recipe.near_copies == "drop":
            texts = pa.concat_tables([donor.texts(), texts])
    plan = Plan(
        recipe=recipe,
        tokenizer=tokenizer.entry,
        tokenizer_root=tokenizer.root,
        record=record,
        revisions=listing.revisions,
        skipped=skipped_files(listing),
        index=index_entry(recipe, listing.files),
        needs_train=needs_train,
        is_free_of_near_copies=recipe.near_copies == "drop",
        entries=takedowns.entries,
        stored_benchmarks=known.stored_benchmarks,
        donor=Version(donor.root, donor.manifest.version) if donor else None,
        reworded=reworded.held_out,
        notes=reworded.notes,
    )
    return prepare(plan, workspace, Changes.from_nothing(listing.files), texts, reworded.exclusions)
