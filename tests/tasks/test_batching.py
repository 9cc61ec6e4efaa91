from typing import NamedTuple

import pytest

from tasks.runtime.batching import Batcher, BatchResult


class Job(NamedTuple):
    size: int
    label: str = "a file"


def batch_sizes(jobs, slots, seconds_a_job):
    batcher, taken = Batcher(None, [Job(size) for size in range(jobs)]), []
    while batcher.waiting:
        taken.append(batcher.take(slots).jobs)
        batcher.record_time(BatchResult(taken[-1], seconds_a_job * len(taken[-1])))
    assert [job.size for batch in taken for job in batch] == list(reversed(range(jobs)))
    return list(map(len, taken))


@pytest.mark.parametrize(("jobs", "seconds_a_job"), [(8, 0.001), (100, 10)])
def test_few_jobs_or_slow_ones_are_a_task_each(jobs, seconds_a_job):
    assert batch_sizes(jobs, 2, seconds_a_job) == [1] * jobs


def test_many_quick_jobs_share_tasks_that_shrink_towards_the_end():
    assert batch_sizes(100, 2, 0.1) == [1, 30, 30, 20, 10, 5, 2, 1, 1]


def test_a_large_cluster_gets_longer_tasks():
    assert max(batch_sizes(100_000, 400, 1)) == 100
