"""What a release stored opens, verifies and resumes. tests/released/make.py made each archive with its release."""

import json
import re
import tarfile
from pathlib import Path

import pytest

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.commands.gc import collect
from lmcore.commands.trace import trace
from lmcore.dataset.verification import find_problems
from lmcore.models.generate import Sampler
from lmcore.recipe import load_recipe

from support import plan, prepare, train_recipe

ARCHIVES = sorted((Path(__file__).parents[1] / "released").glob("*.tar.gz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def expected(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.fixture(params=["text", "bucket"])
def place(request, expected, s3, tmp_path):
    """The name of a recipe whose output is in a folder, or in a bucket."""
    if request.param == "bucket":
        if s3.fs.exists("released"):
            s3.fs.rm("released", recursive=True)
        s3.fs.call_s3("create_bucket", Bucket="released")
        s3.fs.put(f"{tmp_path}/bucket/", "released/out", recursive=True)
    return request.param


def check_whole(output, version):
    dataset = Dataset.open(output, version["id"])
    assert (list(dataset.documents()), find_problems(dataset)) == (version["documents"], [])


def test_no_archive_names_a_machine(expected, tmp_path):
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files
    assert not [path for path in files if re.search(rb"/(tmp|home|root|Users)/", path.read_bytes())]


def test_versions_and_a_finished_model_open(expected, place, tmp_path):
    output, stored = load_recipe(tmp_path / f"{place}.yaml").output, expected[place]
    assert Dataset.open(output).id == stored["current"]["id"]
    check_whole(output, stored["current"])
    check_whole(output, stored["pinned"])
    assert Sampler(output, 8, 0).complete("Doc") == stored["completion"]
    assert trace(output, 1, stored["finished"]).documents[0].path == "a.jsonl"


@pytest.mark.parametrize("prepared_again", [False, True])
def test_an_interrupted_run_resumes(expected, place, tmp_path, prepared_again):
    recipe, stored = tmp_path / f"{place}.yaml", expected[place]
    output = load_recipe(recipe).output
    if prepared_again:
        vocabulary = Dataset.open(output).tokenizer.vocab
        prepare(recipe, "keep_versions=1")
        collect(output, 1, False)
        assert Dataset.open(output).tokenizer.vocab == vocabulary
        assert sorted(Dataset.open(output).documents()) == sorted(stored["current"]["documents"])
    result = train_recipe(load_recipe(recipe))
    assert (result["id"], result["resumed_from"]) == (expected["resumed"]["id"], 4)
    assert result["validation_loss"] == pytest.approx(expected["resumed"]["validation_loss"], abs=1e-5)
    check_whole(output, stored["current"])
    check_whole(output, stored["pinned"])


def test_vision_samples_open_and_are_prepared_again(expected, tmp_path):
    stored = expected["vision"]
    old = Dataset.open(tmp_path / "vision")
    assert prepare(tmp_path / "vision.yaml")["vision"]["samples"] == 10
    (batch,) = old.vision_batches(16, seed=None)
    assert (old.id, batch["input_ids"].tolist()) == (stored["id"], stored["input_ids"])
    assert batch["pixel_values"].sum().item() == pytest.approx(stored["pixels"])
    assert find_problems(old) == find_problems(Dataset.open(tmp_path / "vision")) == []


def test_an_older_output_is_not_given_to_other_sources(expected, tmp_path):
    with pytest.raises(InputError, match="other sources"):
        prepare(tmp_path / "text.yaml", "sources.docs=null", "sources.other.path=data/b.txt")
    assert plan(load_recipe(tmp_path / "text.yaml"))["reasons"] == [
        "an earlier lmcore made the current version"
    ]
