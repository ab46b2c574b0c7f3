"""The text of one dropped row, for people to look at. A dataset does not store it, so it is read from its source."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec

from tokenmill.formats.listing import list_inputs
from tokenmill.pipelines.inputs.reading import read_texts
from tokenmill.pipelines.inputs.recipes import stored_recipe
from tokenmill.schemas.errors import TokenmillError
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.splits import Quota
from tokenmill.stages.registry import text_stages

# A look at one row should not take longer than reading this many bytes does.
_MOST_BYTES = 1 << 30


def source_text(root: str, manifest: Manifest, row: Mapping[str, Any]) -> str | None:
    """Return the text with the `identity` of a row of the ledger, or None if it cannot be had simply.

    Only a source on this machine's disks is read, and none that needs the user's code: to look at a dataset from
    elsewhere must neither run code nor send requests that its manifest names.
    """
    recipe = stored_recipe(root, manifest)
    source = next((each for each in recipe.sources if each.name == row["source"]), None)
    if not source or not source.paths or source.apply or source.source_tokenizer or source.is_spooled:
        return None
    if not all(map(os.path.isabs, source.paths)):
        return None
    try:
        alone = msgspec.structs.replace(source, validation=None, weight=None)
        recipe = msgspec.structs.replace(recipe, sources=(alone,), splits=(), phases=(), validation=Quota(docs=0))
        inputs = list_inputs(recipe, manifest.revisions).files
        numbered = [(number, file) for number, file in enumerate(inputs) if file.name == row["file"]]
        read = 0
        for batch in read_texts(recipe, numbered, text_stages(recipe), inputs):
            for text, identity in zip(batch.texts, batch.identities.view("V16").tolist(), strict=True):
                if text and identity == row["identity"]:
                    return str(text)
            read += int(batch.text_bytes.sum())
            if read > _MOST_BYTES:
                break
    except TokenmillError:  # The source has moved or changed since.
        return None
    return None
