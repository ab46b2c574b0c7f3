"""Pieces of the code that an export prints for its trainer."""

import shlex

from tokenmill.exports.layout import Layout
from tokenmill.storage import files, urls


def local_folder(layout: Layout) -> str:
    """The export's folder for a trainer that reads only disks. A bucket's is in the trainer's working directory."""
    return layout.out if files.backend(layout.out).is_disk else f"./{urls.base_name(layout.out)}"


def on_disk(layout: Layout, name: str) -> str:
    """Where such a trainer finds a file of this version's folder."""
    return f"{local_folder(layout)}/{layout.version_folder}/{name}"


def download(layout: Layout, trainer: str, *shared: str) -> list[str]:
    """How to get this version's folder, and these `shared` ones, to where `local_folder` says."""
    if files.backend(layout.out).is_disk:
        return []
    mounting = f"In its working directory, mount the export at {local_folder(layout)}, or copy it there:"
    return [f"{trainer} needs these files on a disk. {mounting}", _copying(layout, layout.version_folder, *shared)]


def download_lists(layout: Layout, reason: str) -> list[str]:
    """How to get only this version's folder, for a trainer that reads the shared files from their bucket."""
    return [f"{reason} In its working directory, run:", _copying(layout, layout.version_folder)]


def _copying(layout: Layout, *folders: str) -> str:
    """Return a command that copies these folders of the export to where `local_folder` says."""
    statements = ["import fsspec", f"fs, _ = fsspec.url_to_fs({layout.out!r})"]
    for folder in folders:
        source = f"{layout.out}/{folder}/"
        target = f"{local_folder(layout)}/{folder}/"
        statements.append(f"fs.get({source!r}, {target!r}, True)")
    code = "; ".join(statements)
    # Double quotes are easier to read, but a shell acts on some characters inside them.
    needs_escapes = any(character in code for character in '"$`\\!')
    quoted = shlex.quote(code) if needs_escapes else f'"{code}"'
    return f"  python -c {quoted}"


def lines_of(url: str) -> str:
    """Python code that gives the lines of a file, once fsspec is imported."""
    return f"fsspec.open({url!r}).open().read().decode().splitlines()"


def mixture(layout: Layout) -> str:
    """Python code that gives the content of mixture.json, once fsspec and json are imported."""
    return f"json.load(fsspec.open({layout.version_url('mixture.json')!r}).open())"
