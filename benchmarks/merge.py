"""The merge of duplicates on one and on two Dask workers, and their memory as the documents grow tenfold.

The signatures are random. A tenth of the documents are exact copies and a fifth near ones, all of another part's.
"""

import io
import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client

from lmcore.cleaning.candidates import Candidate
from lmcore.cleaning.merging import Merged, merge
from lmcore.cleaning.minhash import HASHES
from lmcore.cleaning.settings import CleanSettings
from lmcore.documents.parts import Part
from lmcore.documents.splits import SplitRule
from lmcore.storage.cache import JobCache
from lmcore.storage.store import Store

from harness import Bench, header, row

PART_ROWS, PART_COUNTS = 50_000, (24, 240)


def write_parts(store: Store, count: int) -> list[Candidate]:
    def originals(number: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(number)
        signatures = random.integers(256, size=(PART_ROWS, HASHES), dtype=np.uint8)
        return signatures, random.integers(2**63, size=PART_ROWS).astype(np.uint64)

    candidates, tenth = [], PART_ROWS // 10
    for number in range(count):
        (signatures, hashes), (other_signatures, other_hashes) = map(
            originals, (number, (number + count // 2) % count)
        )
        # They are so alike that their texts are not compared.
        signatures[-3 * tenth :, 4:] = other_signatures[: 3 * tenth, 4:]
        hashes[-3 * tenth : -2 * tenth] = other_hashes[:tenth]
        columns = {"text_hash": hashes, "path": pa.repeat("", PART_ROWS), "line": np.arange(PART_ROWS)}
        pq.write_table(pa.table(columns | {"text": columns["path"]}), table := io.BytesIO())
        store.write(f"{number}.parquet", table.getvalue())
        store.write(f"{number}.pack", signatures.tobytes())
        file = store.describe(f"{number}.parquet")
        part = Part(file=file, content=file.checksum, row_groups=[PART_ROWS], empty=0, text_bytes=0)
        candidates.append(Candidate("", part, None, store.describe(f"{number}.pack"), SplitRule("train")))
    return candidates


class DaskExecutor:
    dry_run = False

    def __init__(self, client: Client) -> None:
        self.client = client

    def map(self, store: Store, jobs: list) -> list:
        return self.client.gather([self.client.submit(job.execute, store, pure=False) for job in jobs])


def timed_merge(store: Store, candidates: list[Candidate], workers: int) -> tuple[Merged, float, int]:
    """Return the result, the seconds, and the highest peak memory of any worker."""

    def peak() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    store.remove("cache")
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with Client(n_workers=workers, **options) as client:
        started = time.perf_counter()
        merged = merge(JobCache(store, DaskExecutor(client)), candidates, CleanSettings(dedup="near"))
        return merged, time.perf_counter() - started, max(client.run(peak).values())


def main() -> None:
    store = Store(Bench(__doc__, needs_shared=False).work / "merge")
    header("Documents", "Workers", "Seconds", "Peak MB of a worker", "Dropped", "Same result")
    for count in PART_COUNTS:
        candidates, first = write_parts(store, count), None
        for workers in (1, 2):
            merged, seconds, peak = timed_merge(store, candidates, workers)
            first = first or merged
            dropped = sum(sum(drops.counts.values()) for drops in merged.drops) / count / PART_ROWS
            row(
                f"{count * PART_ROWS:,}",
                workers,
                f"{seconds:.0f}",
                peak // 10**6,
                f"{dropped:.1%}",
                merged == first,
            )
    shutil.rmtree(store.root)


if __name__ == "__main__":
    main()
