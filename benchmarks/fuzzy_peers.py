"""Other tools' fuzzy deduplication, each run in its own environment. It writes the ids of the documents that stay.

Usage: fuzzy_peers.py datatrove|rensa OUT FOLDER. An id is a file's name and a row, as in part-0000.jsonl/17.
"""

import json
import os
import re
import sys
from multiprocessing import Pool
from pathlib import Path

WORD = re.compile(r"\w+")


def datatrove(out: Path, folder: Path) -> list[str]:
    """Its four stages, with the default settings, which are FineWeb's."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    def adapter(self, data, path, id_in_file):
        return {"text": data["text"], "id": f"{path}/{id_in_file}"}

    files, config = len(list(folder.iterdir())), minhash.MinhashConfig()
    signatures, buckets, removed, kept = (str(out / name) for name in ("signatures", "buckets", "removed", "kept"))
    reader = JsonlReader(str(folder), adapter=adapter)
    stages = [
        ([reader, minhash.MinhashDedupSignature(signatures, config)], files),
        ([minhash.MinhashDedupBuckets(signatures, buckets, config=config)], config.num_buckets),
        ([minhash.MinhashDedupCluster(buckets, removed, config)], 1),
        ([reader, minhash.MinhashDedupFilter(removed), JsonlWriter(kept, compression=None)], files),
    ]
    for number, (steps, tasks) in enumerate(stages):
        workers = min(tasks, os.cpu_count())
        LocalPipelineExecutor(steps, tasks=tasks, workers=workers, logging_dir=str(out / f"logs-{number}")).run()
    return [json.loads(line)["id"] for path in Path(kept).iterdir() for line in path.read_bytes().splitlines()]


def rensa_signatures(path: Path) -> list:
    import msgspec
    from rensa import RMinHash

    signed = []
    for row, record in enumerate(msgspec.json.Decoder().decode_lines(path.read_bytes())):
        words = WORD.findall(record["text"].lower())
        signature = RMinHash(128, 42)
        signature.update(list(map(" ".join, zip(*(words[at:] for at in range(5)), strict=False))) or [" ".join(words)])
        signed.append((f"{path.name}/{row}", signature))
    return signed


def rensa(out: Path, folder: Path) -> list[str]:
    """A process for each core signs. One index then holds the documents that stay, and confirms each candidate."""
    from rensa import RMinHashLSH

    index, kept = RMinHashLSH(0.8, 128, 16), []
    with Pool() as pool:
        for signed in pool.imap(rensa_signatures, sorted(folder.iterdir())):
            for name, signature in signed:
                if not any(signature.jaccard(kept[other][1]) >= 0.8 for other in index.query(signature)):
                    index.insert(len(kept), signature)
                    kept.append((name, signature))
    return [name for name, _ in kept]


if __name__ == "__main__":
    peer, out, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    out.mkdir()
    (out / "kept.json").write_text(json.dumps({"datatrove": datatrove, "rensa": rensa}[peer](out, folder)))
