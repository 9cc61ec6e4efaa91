"""The merge in blocks, which must give the result of a merge in one."""

import random

import numpy as np
import pytest

from lmcore.cleaning import buckets, exchange, held_out, verdicts
from lmcore.cleaning.exchange import Exchange
from lmcore.cleaning.verdicts import StepJob
from lmcore.recipe import load_recipe
from lmcore.storage.store import Store

from support import plan, prepare, record_jobs, rows_of, write_jsonl, write_recipe


@pytest.mark.parametrize("seed", range(5))
def test_each_row_finds_the_first_and_the_latest_row_with_its_key(tmp_path, seed):
    generator = np.random.default_rng(seed)
    starts = np.array([0, *sorted(generator.integers(200, size=seed)), 200])
    keys = generator.integers(40, size=200).astype(np.uint64) << np.uint64(seed * 14)
    rows = np.flatnonzero(generator.random(200) < 0.7)
    blocks = [Exchange(Store(tmp_path), "merge", starts, block) for block in range(seed + 1)]
    own = [rows[block.blocks_of(rows) == block.block] for block in blocks]
    for block, some in zip(blocks, own, strict=True):
        buckets.announce(block, "keys", keys[some], some)
    for block in blocks if seed else ():
        buckets.link(block, "keys")
    found = [
        buckets.earlier_rows(block, "keys", keys[some], some) for block, some in zip(blocks, own, strict=True)
    ]
    before = {row: [other for other in rows if other < row and keys[other] == keys[row]] for row in rows}
    expected = [[row, others[0], others[-1]] for row, others in before.items() if others]
    assert np.hstack([np.stack(one) for one in found]).T.tolist() == expected


def write_copies(folder, seed):
    """Sources with exact copies, near ones that are in doubt, chains of edits and empty documents, all shuffled."""
    generator = random.Random(seed)
    texts = ["", " "]
    for family in range(12):
        words = [f"f{family}w{n}" for n in range(260)]
        step = generator.choice([0, 1, 4, 8, 10])
        texts += [" ".join(words[start * step :][:100]) for start in range(12)]
    texts += generator.sample(texts, 30)
    generator.shuffle(texts)
    names = "abcdefgh"
    for number, name in enumerate(names):
        write_jsonl(folder / f"{name}.jsonl", texts[number :: len(names)])
    return {name: {"path": f"{name}.jsonl"} for name in names}


@pytest.mark.parametrize(
    ("clean", "split", "reason"),
    [
        ({"dedup": "exact", "max_chars": 650}, {"validation": 0.2}, "duplicate"),
        ({"dedup": "near"}, {"validation": 0.2}, "near_duplicate"),
        ({"dedup": "near", "similarity": 0.6}, {"validation": 0}, "near_duplicate"),
        ({}, {"validation": 0.2, "by": "tail"}, "held_out"),
    ],
)
def test_the_dataset_is_the_same_wherever_the_blocks_end(tmp_path, monkeypatch, clean, split, reason):
    recipe = write_recipe(tmp_path, sources=write_copies(tmp_path, len(clean)), clean=clean, split=split)
    monkeypatch.setattr(verdicts, "EXAMPLES", 3)
    whole = prepare(recipe, "output=whole")
    assert whole["documents"]["dropped"][reason] > 10
    monkeypatch.setattr(verdicts, "BLOCK_ROWS", 40)
    monkeypatch.setattr(held_out, "HELD_AT_ONCE", 5)
    monkeypatch.setattr(exchange, "GAP_BYTES", 300)
    steps = record_jobs(monkeypatch, StepJob)
    assert prepare(recipe)["id"] == whole["id"]
    assert len(set(steps)) == 4
    assert rows_of(tmp_path / "out") == rows_of(tmp_path / "whole")
    fates = [
        next((tmp_path / name).glob("cache/clean/*-fates.pack")).read_bytes() for name in ("out", "whole")
    ]
    assert fates[0] == fates[1]
    assert not list((tmp_path / "out/cache/scratch").iterdir())

    steps.clear()
    assert prepare(recipe)["id"] == whole["id"]
    assert plan(load_recipe(recipe))["up_to_date"]
    assert steps == []
