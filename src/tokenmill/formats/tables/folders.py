"""What the modules for each kind of table share."""

from tokenmill.schemas.errors import InputError, StorageError
from tokenmill.storage import files


def names_in(folder: str, *, deep: bool = False) -> list[str]:
    """The paths of the files in a folder, relative to it. With `deep`, those in its subfolders too."""
    try:
        entries = files.walk(folder, depth=None if deep else 1)
    except StorageError:
        # Access to a bucket may end at the source's own folder.
        return []
    return [entry.url.removeprefix(f"{folder}/") for entry in entries]


def unreadable(root: str, kind: str) -> InputError:
    """The error for a table whose current rows cannot be told. `kind` is as in "a Hudi table"."""
    return InputError(
        f"{root} belongs to {kind}, so its files may hold rows that were deleted or replaced. Write the table's "
        "current rows to plain Parquet, or give --as-is to read every row of every file."
    )
