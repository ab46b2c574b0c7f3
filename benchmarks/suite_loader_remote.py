"""One shuffled epoch from a server on this machine that adds 30 ms to each request, beside the same from the disk."""

import itertools
import multiprocessing
import re
import shutil
import statistics
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from harness import Bench, measure, print_table
from suite_loader import BATCH, LENGTH

from tokenmill.reader import Dataset, Loader

DELAY_SECONDS = 0.03
# A trainer this fast takes 3.3 ms for a batch. Real ones take far longer.
TRAINER_TOKENS_A_SECOND = 20e6


class SlowRanges(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def parse_request(self) -> bool:
        time.sleep(DELAY_SECONDS)
        return super().parse_request()

    def do_GET(self) -> None:
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return super().do_GET()
        start, size = int(asked[1]), int(asked[2]) + 1 - int(asked[1])
        self.send_response(206)
        self.send_header("Content-Length", str(size))
        self.end_headers()
        with open(self.translate_path(self.path), "rb") as file:
            self.connection.sendfile(file, start, size)
        return None

    def log_message(self, *_: object, **__: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


def rate(dataset: Dataset, pause: float, steps: int | None = None, **options: Any) -> float:
    """Tokens a second, for a trainer that takes `pause` seconds for each batch."""
    started, count = time.perf_counter(), 0
    for _ in itertools.islice(Loader(dataset, sequence_length=LENGTH, batch_size=BATCH, **options), steps):
        count += BATCH * LENGTH
        if pause:
            time.sleep(pause)
    return count / (time.perf_counter() - started)


def run(bench: Bench) -> None:
    measure(bench.build(bench.main_corpus, "--shuffle-seed", 0).command)
    server, cache = Server(("127.0.0.1", 0), partial(SlowRanges, directory=str(bench.out))), bench.scratch / "cache"
    process = multiprocessing.Process(target=server.serve_forever, daemon=True)
    process.start()
    manifest, url = Dataset.open(bench.out).manifest, f"http://127.0.0.1:{server.server_port}"
    rate(Dataset.open(bench.out), 0)  # This brings the shards into the page cache.
    rates: dict[str, dict[float, list[float]]] = {}
    for _, pause in itertools.product(range(bench.repeats), (0, BATCH * LENGTH / TRAINER_TOKENS_A_SECOND)):
        shutil.rmtree(cache, ignore_errors=True)
        for name, found in {
            "From the disk": rate(Dataset.open(bench.out), pause),
            "From the server, with an empty cache": rate(Dataset(url, manifest), pause, cache_dir=cache),
            "From the server, with a full cache": rate(Dataset(url, manifest), pause, cache_dir=cache),
            "From the server, by range (50 batches)": rate(Dataset(url, manifest), pause, 50, cache_bytes=0),
        }.items():
            rates.setdefault(name, {}).setdefault(pause, []).append(found)
    process.terminate()
    medians = {name: list(map(statistics.median, found.values())) for name, found in rates.items()}
    local = next(iter(medians.values()))
    print_table(
        "Million tokens a second",
        ("Epoch", "A loop that does nothing", "Ratio", "A loop that takes 3.3 ms for a batch", "Ratio"),
        [
            (
                name,
                *(
                    cell
                    for own, near in zip(found, local, strict=True)
                    for cell in (f"{own / 1e6:.1f}", f"{own / near:.2f}")
                ),
            )
            for name, found in medians.items()
        ],
    )
