"""A new stage and a new filter need only the contracts that docs/architecture.md describes."""

import threading
import time
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc
import pytest

from lmcore import Dataset
from lmcore.base import stopping
from lmcore.base.hashing import digest
from lmcore.cleaning.rules import RULES, Rule
from lmcore.cleaning.selection import Selection
from lmcore.commands.prepare import make_shards
from lmcore.preparation.build import dry_build, start_build
from lmcore.preparation.publishing import publish_dataset
from lmcore.recipe import load_recipe
from lmcore.sources import units
from lmcore.storage.jobs import CachedJob, Job, JobResult, ThreadExecutor
from lmcore.storage.store import Store, StoredFile

from support import prepare, record_jobs, write_jsonl, write_recipe


class Words(JobResult):
    files_by_kind: dict[str, StoredFile]
    count: int


@dataclass(frozen=True)
class WordsJob(CachedJob[Words]):
    name, folder, result_type = "list words", "words", Words

    selection: Selection

    @property
    def key(self):
        return digest("words", self.selection.key)

    @property
    def label(self):
        return self.selection.unit.label

    def run(self, store):
        texts = [text for _, batch in self.selection.batches(store) for text in batch["text"].to_pylist()]
        words = " ".join(texts).split()
        store.write(self.file(".all.txt"), "\n".join(words).encode())
        return Words(files_by_kind={"all": store.describe(self.file(".all.txt"))}, count=len(words))


def count_words(build, kept):
    results = build.cache.results([WordsJob(selection) for selection in kept.selections])
    return sum(words.count for words in results.values())


def test_a_toy_stage_is_cached_planned_repaired_and_cleaned_up(tmp_path, monkeypatch):
    monkeypatch.setattr(units, "GROUP_LENGTHS", ())
    ran = record_jobs(monkeypatch, WordsJob)
    recipe = load_recipe(write_recipe(tmp_path, keep_versions=1, split={"validation": 0}))

    def night():
        ran.clear()
        with start_build(recipe, nullcontext(ThreadExecutor(2))) as build:
            unpublished = make_shards(build)
            count = count_words(build, unpublished.kept)
            publish_dataset(build, *unpublished)
        return count, sorted(ran)

    def planned():
        build = dry_build(recipe)
        count_words(build, make_shards(build).kept)
        return [job.label for job in build.cache.jobs_run_of(WordsJob)]

    write_jsonl(tmp_path / "data/a.jsonl", ["one two", "three"])
    write_jsonl(tmp_path / "data/b.jsonl", ["four five"])
    assert night() == (5, ["docs: a.jsonl", "docs: b.jsonl"])
    assert (planned(), night()) == ([], (5, []))

    (of_b,) = [file for file in tmp_path.glob("out/cache/words/*.txt") if file.read_text() == "four\nfive"]
    of_b.write_text("four\nFIVE")
    assert (planned(), of_b.read_text()) == (["docs: b.jsonl"], "four\nFIVE")
    assert (night(), of_b.read_text()) == ((5, ["docs: b.jsonl"]), "four\nfive")

    write_jsonl(tmp_path / "data/b.jsonl", ["six"])
    assert night() == (4, ["docs: b.jsonl"])
    assert not of_b.exists()
    assert len(list(tmp_path.glob("out/cache/words/*"))) == 4


def test_a_job_cannot_overwrite_its_own_record():
    with pytest.raises(ValueError, match="own record"):
        WordsJob(None).file(".json")


def drop_questions(text):
    return np.where(pc.ends_with(text, "?").to_numpy(zero_copy_only=False), "question", "")


def shout(text):
    return np.full(len(text), ""), pc.utf8_upper(text)


def test_toy_filters_are_a_function_and_an_entry_each(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "no_questions", Rule(f"{__name__}:drop_questions"))
    monkeypatch.setitem(RULES, "shout", Rule(f"{__name__}:shout", rewrites=True))
    write_jsonl(tmp_path / "data/a.jsonl", ["why?", "because", "为什么?", "OK"])
    summary = prepare(
        write_recipe(tmp_path, clean={"filters": ["no_questions", "shout"]}, split={"validation": 0})
    )
    assert summary["documents"] == {
        "read": 4,
        "kept": 2,
        "dropped": {"empty": 0, "question": 2},
        "rewritten": 1,
    }
    assert list(Dataset.open(tmp_path / "out").documents()) == ["BECAUSE", "OK"]


def test_a_failed_job_stops_those_that_run_and_those_that_wait(tmp_path):
    started, second_is_running = [], threading.Event()

    @dataclass
    class Slow(Job):
        number: int

        def run(self, store):
            started.append(self.number)
            if self.number == 0:
                second_is_running.wait(10)
                raise KeyError("the first")
            second_is_running.set()
            for _ in range(3000):
                stopping.check()
                time.sleep(0.01)
            pytest.fail("it was not stopped")

    with pytest.raises(KeyError, match="the first"):
        ThreadExecutor(2).map(Store(tmp_path), [Slow(number) for number in range(20)])
    assert len(started) <= 3
    assert not stopping.requested.is_set()
