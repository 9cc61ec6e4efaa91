import csv
import itertools
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmcore import Dataset
from lmcore.cleaning import minhash, shingles
from lmcore.cleaning.minhash import MinHashJob
from lmcore.sources import units

from support import PROSE, examples_of, prepare, record_jobs, write_jsonl, write_recipe


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_the_copy_in_validation_stays_and_deleting_it_brings_another_back(clean, tmp_path, dedup):
    write_jsonl(tmp_path / "a/1.jsonl", ["only here", PROSE, PROSE])
    held = write_jsonl(tmp_path / "z/1.jsonl", [PROSE])
    write_jsonl(tmp_path / "z/2.jsonl", ["held"])
    sources = {"a": {"path": "a"}, "z": {"path": "z", "split": "validation"}}
    assert clean({"dedup": dedup}, sources=sources) == (["only here", PROSE, "held"], {"duplicate": 2})
    assert [(one["line"], one["kept"]["source"]) for one in examples_of(tmp_path, "duplicate")] == [
        (2, "z"),
        (3, "z"),
    ]
    held.unlink()
    clean({"dedup": dedup}, sources=sources)
    assert list(Dataset.open(tmp_path / "out").documents("train")) == ["only here", PROSE]


def test_a_new_file_costs_only_its_own_signatures(clean, tmp_path, monkeypatch):
    monkeypatch.setattr(units, "GROUP_LENGTHS", ())
    write_jsonl(tmp_path / "data/a.jsonl", [PROSE, "!!!", "???", "a b", "b a"])
    clean({"dedup": "near"})
    signed = record_jobs(monkeypatch, MinHashJob)
    write_jsonl(tmp_path / "data/b.jsonl", [PROSE.upper() + " Yes."])
    assert clean({"dedup": "near"}) == ([PROSE, "!!!", "???", "a b", "b a"], {"near_duplicate": 1})
    clean({"dedup": "near", "similarity": 0.6})
    assert signed == ["docs: b.jsonl"]


def jaccard(one, other, size):
    first, second = (
        {tuple(words[n : n + size]) for n in range(len(words) - size + 1)} for words in (one, other)
    )
    return len(first & second) / max(1, len(first | second))


def real_documents(shared, language):
    if language == "English":
        pages = pq.read_table(shared / "data/web/c4-parquet")["text"].to_pylist()
        articles = (shared / "data/wiki/wikitext-2/valid.txt").read_text().splitlines()
        return [re.findall(r"\w+", text.lower()) for text in pages + articles if len(text) > 400], " "
    with (shared / "data/poetry/宋末元初.csv").open(encoding="utf-8-sig", newline="") as file:
        return [list(row["内容"]) for row in csv.DictReader(file)][:4000], ""


@pytest.mark.parametrize("language", ["English", "Chinese"])
def test_planted_copies_are_found_and_unlike_texts_are_not(clean, tmp_path, shared, language):
    originals, space = real_documents(shared, language)
    chance, vocabulary = random.Random(0), [word for words in originals for word in words]

    def edited(words, share):
        """Words replaced here and there, or else the end cut off."""
        if chance.random() < 0.4:
            return words[: max(5, round(len(words) * (1 - 5 * share)))]
        places = chance.sample(range(len(words)), max(1, round(share * len(words))))
        return [chance.choice(vocabulary) if place in places else word for place, word in enumerate(words)]

    copies = [edited(words, chance.choice([0.004, 0.008, 0.015, 0.1, 0.15])) for words in originals]
    write_jsonl(tmp_path / "data/1.jsonl", [space.join(words) for words in originals])
    write_jsonl(tmp_path / "data/2.jsonl", [space.join(words) for words in copies])
    clean({"dedup": "near"})
    kept = {(row["path"], row["line"]) for row in Dataset.open(tmp_path / "out").rows()}
    for size in (3, 5):
        judged = [
            (jaccard(one, other, size), ("2.jsonl", line) not in kept)
            for line, (one, other) in enumerate(zip(originals, copies, strict=True), 1)
            if one != other and ("1.jsonl", line) in kept
        ]
        alike, unlike = (
            [gone for score, gone in judged if low <= score < high] for low, high in ((0.9, 2), (0, 0.5))
        )
        print(
            f"{language}, runs of {size}: {sum(alike)} of {len(alike)} found, {sum(unlike)} of {len(unlike)} dropped"
        )
        assert min(len(alike), len(unlike)) > 200
        assert np.mean(alike) >= 0.95
        assert np.mean(unlike) <= 0.001


def test_a_chain_of_small_edits_does_not_take_unlike_texts(clean, tmp_path):
    texts = [" ".join(f"w{n}" for n in range(start, start + 200)) for start in range(0, 200, 8)]
    write_jsonl(tmp_path / "data/a.jsonl", texts)
    kept, _ = clean({"dedup": "near"})
    gone = examples_of(tmp_path, "near_duplicate")
    assert len(gone) == len(texts) - len(kept) > len(texts) / 2
    for example in gone:
        text, original = texts[example["line"] - 1], texts[example["kept"]["line"] - 1]
        assert original in kept
        assert jaccard(text.split(), original.split(), 3) >= 0.8


@pytest.mark.parametrize(("own_words", "count"), [(14, 40_000), (9, 4000)])  # similarities of 0.67 and 0.76
def test_many_documents_that_share_a_template_are_not_near_copies(clean, tmp_path, own_words, count):
    template = " ".join(f"shared{n}" for n in range(60))
    texts = [template + "".join(f" d{number}w{n}" for n in range(own_words)) for number in range(count)]
    write_jsonl(tmp_path / "data/a.jsonl", [*texts, texts[0] + " more"])
    summary = prepare(write_recipe(tmp_path, clean={"dedup": "near"}))
    assert 1 <= summary["documents"]["dropped"]["near_duplicate"] < 10


def test_words_of_the_same_characters_have_different_hashes():
    words = ["".join(digits) for size in (4, 8) for digits in itertools.product("123", repeat=size)]
    assert len(set(shingles.word_hashes(pa.array(words, pa.large_string())).values)) == len(words)


def test_new_signatures_are_merged_again(clean, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "data/a.jsonl", [PROSE, PROSE + " Yes."])
    assert clean({"dedup": "near"})[1] == {"near_duplicate": 1}
    unlike = np.random.default_rng(0).integers(256, size=(2, minhash.HASHES), dtype=np.uint8)
    monkeypatch.setattr(minhash, "signatures", lambda *arguments: unlike)
    monkeypatch.setattr(minhash, "SIGNATURE_VERSION", minhash.SIGNATURE_VERSION + 1)
    assert clean({"dedup": "near"})[1] == {}
