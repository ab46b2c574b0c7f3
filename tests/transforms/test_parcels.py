import pickle

from tokenmill.storage.work.workspace import new_workspace
from tokenmill.transforms.select.parcels import opened, sent


def test_chunks_arrive_whole_and_large_ones_bypass_the_shuffle(tmp_path):
    workspace = new_workspace(str(tmp_path), 1)
    chunks = {0: b"small", 1: b"a" * 100_000, 2: b"", 3: b"b" * 50_000}
    parcels = dict(sent(chunks.items(), workspace))
    assert {key: b"".join(opened([parcel], workspace)) for key, parcel in parcels.items()} == chunks
    assert len(pickle.dumps(parcels)) < 500
    assert dict(sent(chunks.items(), workspace)) == parcels
