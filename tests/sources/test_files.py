import os

import datasets
import pytest

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.sources.listing import list_files

from support import prepare, sentences, write_jsonl, write_recipe


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("text")


def names(*paths):
    return [file.name for file in list_files(list(map(str, paths))).files]


def test_companions_are_passed_over_and_listed_but_lookalikes_are_read(tmp_path):
    data = ["__local.tfrecord", "license_plates.csv", "notice/a.txt", "readme.jsonl", "state.json", "x/a.txt"]
    companions = [".DS_Store", "LICENSE", "_SUCCESS", "x/a.txt.crc", "~$book.csv"]
    make(tmp_path, *data, *companions, ".git/config")
    listing = list_files([str(tmp_path)])
    assert [file.name for file in listing.files] == data
    assert list(listing.passed_over) == sorted(str(tmp_path / name) for name in [*companions, ".git"])
    assert names(tmp_path / "LICENSE") == ["LICENSE"]


def test_globs_lists_and_links(tmp_path):
    root = tmp_path / "[2020]"
    make(root, "a/1.txt", "a/2.csv", "b/1.txt", "b/deep/3.txt")
    (root / "b/loop").symlink_to(root / "b")
    assert names(root / "b") == ["1.txt", "deep/3.txt"]
    assert names(root / "*/*.txt") == ["a/1.txt", "b/1.txt"]
    assert names(root / "a", root / "a/1.txt", root / "b/1.txt") == ["a/1.txt", "a/2.csv", "b/1.txt"]


def test_nothing_to_read_is_an_error(tmp_path):
    make(tmp_path, "only/LICENSE")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a.txt").symlink_to("gone")
    for path, expected in [
        ("only", "Passed over.*LICENSE"),
        ("*.csv", "matches no file"),
        ("links", "broken link"),
    ]:
        with pytest.raises(InputError, match=expected):
            names(tmp_path / path)


@pytest.mark.parametrize("path", [".", "**/*"])
def test_outputs_and_the_recipe_are_never_input(tmp_path, path):
    write_jsonl(tmp_path / "a.jsonl", sentences(3))
    recipe = write_recipe(tmp_path, sources={"docs": {"path": path}})
    for output in ("out/first", "out/second", "out/second"):
        assert prepare(recipe, f"output={output}")["documents"]["read"] == 3


def test_a_file_name_that_is_not_utf8(tmp_path):
    write_jsonl(tmp_path / "data" / os.fsdecode(b"caf\xe9.jsonl"), ["a"])
    prepare(write_recipe(tmp_path, split={"validation": 0}))
    assert next(Dataset.open(tmp_path / "out").rows())["path"] == "caf\\xe9.jsonl"


def test_a_saved_hugging_face_dataset_is_read_once(tmp_path):
    datasets.Dataset.from_dict({"text": ["stale"] * 4}).save_to_disk(tmp_path / "data/train", num_shards=2)
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": sentences(9)})).save_to_disk(
        tmp_path / "data"
    )
    datasets.load_from_disk(tmp_path / "data").map(lambda row: row)  # leaves a cache-*.arrow there
    prepare(write_recipe(tmp_path))
    assert sorted(Dataset.open(tmp_path / "out").documents()) == sentences(9)
