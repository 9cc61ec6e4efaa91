"""What token shards and sample shards share: their job, its result, and the record of a stage's shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lmcore.cleaning.selection import Selection
from lmcore.dataset.manifest import ChatFile, PairFile, SampleFile, TokenFile, Vocabulary
from lmcore.documents.bad_records import SetAside
from lmcore.preparation.build import Build
from lmcore.storage.jobs import CachedJob, JobResult
from lmcore.storage.store import StoredFile


class Shard(JobResult):
    """One part's kept rows as ids, in a Parquet file for each split."""

    kept: int
    tokens: tuple[TokenFile, ...] = ()
    # For a part that does not store its text: whether `tokens` and `remainder` hold all of it between them.
    has_all_text: bool = False
    remainder: StoredFile | None = None
    samples: tuple[SampleFile, ...] = ()
    chats: tuple[ChatFile, ...] = ()
    pairs: tuple[PairFile, ...] = ()
    set_aside: SetAside | None = None
    set_aside_rows: tuple[int, ...] = ()  # in the part
    too_long_rows: tuple[int, ...] = ()  # conversations of which not even one answer fits
    examples: StoredFile | None = None  # of those, as lines of dropped.jsonl
    cut: int = 0  # conversations that were ended early to fit


@dataclass(frozen=True)
class ShardJob(CachedJob[Shard]):
    result_type = Shard

    selection: Selection
    vocabulary: Vocabulary

    @property
    def size(self) -> int:
        return self.selection.part.text_bytes

    @property
    def label(self) -> str:
        return self.selection.unit.label


class Encoded(NamedTuple):
    key: str
    selection: Selection
    shard: Shard


def encode(build: Build, jobs: Sequence[ShardJob]) -> list[Encoded]:
    results = build.cache.results(jobs)
    return [Encoded(job.key, job.selection, results[job.key]) for job in jobs if job.key in results]
