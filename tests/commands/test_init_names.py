"""Recipes that `lmcore init` writes for files and folders whose names are not UTF-8."""

import json
import os
from dataclasses import asdict

import pytest

from lmcore import Dataset
from lmcore.commands.init.drafting import write_starter

from support import prepare, write_jsonl, write_picture

E_ACUTE, E_GRAVE = os.fsdecode(b"\xe9"), os.fsdecode(b"\xe8")


def init_and_prepare(folder, path):
    starter = write_starter(str(folder / path), folder / "recipe.yaml")
    json.dumps(asdict(starter), ensure_ascii=False).encode()  # fails on half of a surrogate pair
    prepare(folder / "recipe.yaml", "split.validation=0")
    return starter, Dataset.open(folder / "out/recipe")


@pytest.mark.parametrize("path", [f"caf{E_ACUTE}", f"caf{E_ACUTE}/a{E_GRAVE}.jsonl", f"caf{E_ACUTE}/*.jsonl"])
def test_the_path_matches_that_name_and_no_lookalike(tmp_path, path):
    write_jsonl(tmp_path / f"caf{E_ACUTE}/a{E_GRAVE}.jsonl", ["wanted"])
    for lookalike in (f"caf{E_GRAVE}", "cafe", "café", "caf\\xe9"):
        write_jsonl(tmp_path / f"{lookalike}/a{E_GRAVE}.jsonl", ["not wanted"])
    starter, dataset = init_and_prepare(tmp_path, path)
    assert list(dataset.documents()) == ["wanted"]
    assert starter.sources.popitem()[1]["path"].startswith("caf[\\xe9]")


@pytest.mark.parametrize("path", ["data", "data/**/*.jsonl"])
def test_each_file_goes_to_its_own_source_or_is_excluded(tmp_path, path):
    data = tmp_path / "data"
    write_jsonl(data / "train.jsonl", ["one"])
    write_jsonl(data / f"a{E_ACUTE}.jsonl", ["two"])
    write_jsonl(data / f"a{E_GRAVE}.jsonl", ["three"], field="body")
    write_jsonl(data / "a\\xe0.jsonl", ["four"], field="story")  # a real backslash
    write_jsonl(data / f"b{E_ACUTE}/c.jsonl", ["five"], field="poem")
    write_jsonl(data / f"valid-{E_ACUTE}.jsonl", ["held out"])
    (data / f"broken{E_ACUTE}.jsonl").write_text("not JSON\nat all\n")
    starter, dataset = init_and_prepare(tmp_path, path)
    assert sorted(dataset.documents("train")) == ["five", "four", "one", "three", "two"]
    assert list(dataset.documents("validation")) == ["held out"]
    assert "broken\\xe9.jsonl" in starter.left_out[0]


def test_pictures_in_such_a_folder(tmp_path):
    for number, name in enumerate([f"train/{E_ACUTE}", "train/b", f"test-{E_ACUTE}/c"]):
        picture = write_picture(tmp_path / f"caf{E_ACUTE}/{name}.png", number)
        picture.with_suffix(".txt").write_text("A square.")
    _, dataset = init_and_prepare(tmp_path, f"caf{E_ACUTE}")
    assert sum(file.answered for file in dataset.manifest.samples) == 2
