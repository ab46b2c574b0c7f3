"""The limits and exports of a dataset's current version, which runs/ keeps since they may change between runs."""

import hashlib
from typing import Any

import msgspec

from tokenmill.schemas.errors import DatasetError, MissingFileError, listed
from tokenmill.schemas.recipe import OPERATING
from tokenmill.storage import files
from tokenmill.storage.dataset.versions import version_url, versions
from tokenmill.storage.urls import join


def manifest_sha256(root: str, version: int) -> str:
    return hashlib.sha256(files.read(version_url(root, version))).hexdigest()


def settings_url(root: str, sha256: str) -> str:
    """Settings belong to one manifest, so a run that loses a race cannot replace those of the winner."""
    return join(root, f"runs/settings-{sha256[:16]}.json")


def recall_settings(root: str) -> dict[str, Any]:
    """Return the current version's limits and exports. Datasets of release 0.1 have one file of them for all versions.

    No checksum covers that file, so it may hold nothing that decides what the dataset holds.
    """
    for url in (settings_url(root, manifest_sha256(root, versions(root)[-1])), join(root, "runs/settings.json")):
        try:
            settings = msgspec.json.decode(files.read(url), type=dict[str, Any])
        except MissingFileError:
            continue
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise _damaged_settings(url, str(error)) from None
        if others := sorted(settings.keys() - OPERATING):
            raise _damaged_settings(url, f"it sets {listed(others)}, and may set only {listed(OPERATING)}")
        return settings
    return {}


def _damaged_settings(url: str, cause: str) -> DatasetError:
    return DatasetError(
        f"{url} is damaged: {cause}. Delete it, and give the limits and exports again with `refresh --recipe`."
    )
