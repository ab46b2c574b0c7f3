"""Small text files take a short cut, which must give all that their reader does."""

import fsspec
import pytest
from inputs import TEXTS, batches_of

from tokenmill.formats.batching import UnitReader
from tokenmill.formats.planning import plan_units
from tokenmill.pipelines.jobs.build import list_sources
from tokenmill.schemas import InputError

from support import recipe_for, write

ODD = [b"", b"\xef\xbb\xbf", b"\xef\xbb\xbfa", b"\xff\xfea\0", b"a\0b", b"caf\xe9", b"\xed\xa0\x80", b"PK\x03\x04"]
CONTENTS = [*(text.encode() for text in TEXTS), *ODD, "no mark at all".encode("utf-16-le"), b"long" * 40_000]


@pytest.mark.parametrize("is_remote", [False, True])
def test_batches_and_digests_are_those_of_the_reader(tmp_path, request, monkeypatch, is_remote):
    monkeypatch.setattr("tokenmill.formats.batching.BATCH_ROWS", 7)
    folder = f"memory://{tmp_path.name}" if is_remote else str(tmp_path)
    filesystem = fsspec.filesystem("memory" if is_remote else "file")
    filesystem.pipe({f"{folder}/{number:03}.txt": data for number, data in enumerate(CONTENTS * 3)})
    request.addfinalizer(lambda: filesystem.rm(folder, recursive=True))
    recipe = recipe_for(folder, "/nowhere", max_bad_rows=99)
    # A limit on the rows turns the short cut off.
    limited = recipe_for(folder, "/nowhere", source={"limit_docs": 10**6})
    (unit,) = plan_units(list(enumerate(list_sources(recipe).files)), limited.sources, {"corpus": ""})
    quick, slow = (list(UnitReader(each.sources[0], 10**6, 99).batches(unit)) for each in (recipe, limited))
    assert quick == slow
    assert [text for batch in quick for text in batch.texts][: len(TEXTS)] == TEXTS


def test_the_limit_and_the_encoding_hold(tmp_path):
    write(tmp_path / "a.txt", "é".encode() * 6)
    with pytest.raises(InputError, match="larger than the limit"):
        batches_of(recipe_for(tmp_path, "/nowhere", max_document_bytes=11))
    assert batches_of(recipe_for(tmp_path, "/nowhere", source={"encoding": "latin-1"}))[0].texts == ["Ã©" * 6]


@pytest.mark.parametrize("data", [None, b"a", b"ba", b"abc"])
def test_one_that_has_changed_since_its_listing_is_an_error(tmp_path, data):
    path = write(tmp_path / "a.txt", b"ab")
    recipe = recipe_for(path, "/nowhere")
    (unit,) = plan_units(list(enumerate(list_sources(recipe).files)), recipe.sources, {"corpus": ""})
    # A file system's clock ticks more slowly than this test runs.
    while path.exists() and path.stat().st_ctime_ns == int(unit.pieces[0].file.stamp.split()[1]):
        path.unlink() if data is None else path.write_bytes(data)
    with pytest.raises(InputError, match="changed while it was being read"):
        list(UnitReader(recipe.sources[0], 10**6, 0).batches(unit))


def test_a_link_among_many_files_is_still_seen(tmp_path):
    for number in range(40):
        write(tmp_path / f"real/{number:02}.txt", b"text")
    (tmp_path / "real/latest.txt").symlink_to("39.txt")
    (tmp_path / "again").symlink_to("real")
    found = list_sources(recipe_for(tmp_path, "/nowhere"))
    assert [file.name for file in found.files] == [f"real/{number:02}.txt" for number in range(40)]
