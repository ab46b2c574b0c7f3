"""For a user's own pipeline: a tokenizer for its stages, and a dataset from its texts."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from tokenmill.pipelines import recipes
from tokenmill.pipelines.building import claiming
from tokenmill.pipelines.changes import Changes
from tokenmill.pipelines.job import new_workspace, prepare, stage_tokenizer
from tokenmill.pipelines.runners.settings import is_remote, refuse_local, short_name
from tokenmill.schemas.errors import DatasetError, UsageError
from tokenmill.schemas.recipe import COLLECTION, Recipe, Source, parse_recipe, plain
from tokenmill.storage import files, urls
from tokenmill.storage.versions import describe, versions
from tokenmill.tokenization.finding import find_tokenizer
from tokenmill.tokenization.pinning import PinnedTokenizer, pin


def pin_tokenizer(
    name: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    bos_token: str | None = None,
    synthetic_bos: bool = False,
    eos_token: str | None = None,
    allow_special: Sequence[str] = (),
) -> PinnedTokenizer:
    """A tokenizer for `tokenmill.transforms`. Its files are copied into `folder`, where workers read them."""
    settings = {"bos_token": bos_token, "synthetic_bos": synthetic_bos, "eos_token": eos_token}
    recipe = recipes.checked(
        parse_recipe(plain(settings | {"tokenizer": name, "out": folder, "allow_special": allow_special}))
    )
    entry, contents = pin(find_tokenizer(recipe.tokenizer), recipe)
    # Named by its content, so that jobs can share a folder and none of the user's files is overwritten.
    root = urls.join(recipe.out, f"tokenizer-{describe('', msgspec.json.encode(entry)).sha256[:16]}")
    for path, data in contents.items():
        files.write(urls.join(root, path), data)
    return PinnedTokenizer(root, entry, recipe.allow_special)


def write_dataset(
    texts: Any, recipe: Recipe, *, source: str = "texts", groups: int = 256, shared_paths: bool = False
) -> Any:
    """Add the stages that turn a bounded PCollection of str into a dataset. The recipe names no sources.

    Documents are ordered by hash, and the dataset cannot be refreshed. Choose `groups` so that the texts' size
    divided by it fits a worker's memory. Returns a PCollection that holds the version once it is committed.
    """
    import apache_beam as beam

    from tokenmill.pipelines.graph import to_parts, to_version
    from tokenmill.transforms.texts import SortTexts

    if not isinstance(texts, beam.PCollection) or not texts.is_bounded:
        raise UsageError("write_dataset takes a bounded PCollection of str: a version is committed once, at its end.")
    if recipe.sources or any(split.names_files or split.first for split in recipe.held_out()):
        raise UsageError("a PCollection has no files and no order, so the recipe must name no sources, files or first.")
    if recipe.exports:
        raise UsageError("write_dataset writes no exports. Run `tokenmill export` once the pipeline has finished.")
    options = texts.pipeline.options.get_all_options(drop_default=True)
    if options.get("runtime_type_check") or options.get("performance_runtime_type_check"):
        raise UsageError("Beam's type checks at run time cannot check arrays. Switch them off for write_dataset.")
    if groups < 1:
        raise UsageError(f"groups must be at least 1, not {groups}.")
    recipe = recipes.checked(msgspec.structs.replace(recipe, sources=(Source(name=source, dataset=COLLECTION),)))
    runner = short_name(type(texts.pipeline.runner).__name__)
    if not shared_paths and is_remote(runner, options.get):
        refuse_local(runner, [recipe.out], "shared_paths=True")
    if versions(recipe.out):
        raise DatasetError(f"{recipe.out} already holds a dataset. Choose another folder.")
    entry, contents = pin(find_tokenizer(recipe.tokenizer), recipe)
    workspace = new_workspace(recipe.out, 1)
    with claiming(workspace, recipe, entry):
        tokenizer = stage_tokenizer(workspace, entry, contents, recipe.allow_special, "pinned")
        job = prepare(recipe, workspace, tokenizer, Changes.from_nothing([]), runner=runner)
    job = replace(job, units=groups, weight=groups << 28)

    def stages(collection: Any) -> Any:
        # The user's windows would part the groups, and with them the counts.
        whole = collection | "One window" >> beam.WindowInto(beam.window.GlobalWindows())
        batches = whole | "Batch" >> SortTexts(source, workspace.run, groups)
        return to_version((to_parts(batches, job),), job)

    logging.root.addFilter(_not_about_hints)
    try:
        return texts | f"Write {source} to {recipe.out}".replace("/", "|") >> beam.ptransform_fn(stages)()
    finally:
        logging.root.removeFilter(_not_about_hints)


def _not_about_hints(record: logging.LogRecord) -> bool:
    """Beam warns of each of our stages that takes several collections, which the user can do nothing about."""
    return "type hint will be ignored" not in record.getMessage()
