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
    local = local_folder(layout)
    copies = (
        f"fs.get({f'{layout.out}/{each}/'!r}, {f'{local}/{each}/'!r}, True)"
        for each in (layout.version_folder, *shared)
    )
    code = f"import fsspec; fs, _ = fsspec.url_to_fs({layout.out!r}); {'; '.join(copies)}"
    quoted = f'"{code}"' if not set(code) & set('"$`\\!') else shlex.quote(code)
    return [
        f"{trainer} reads only disks. In its working directory, mount the export at {local}, or copy it there:",
        f"  python -c {quoted}",
    ]


def lines_of(url: str) -> str:
    """Python code that gives the lines of a file, once fsspec is imported."""
    return f"fsspec.open({url!r}).open().read().decode().splitlines()"


def mixture(layout: Layout) -> str:
    """Python code that gives the content of mixture.json, once fsspec and json are imported."""
    return f"json.load(fsspec.open({layout.version_url('mixture.json')!r}).open())"
