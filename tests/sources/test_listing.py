"""Each real file is read exactly once or listed, however the sources reach it."""

import errno
import glob
import os
import random
from collections import Counter
from pathlib import Path

import pytest

from lmcore import Dataset
from lmcore.base.errors import FileChangedError, InputError
from lmcore.recipe import load_recipe

from support import prepare, sentences, write_jsonl, write_picture, write_recipe

PATTERNS = ["", "*", "**", "**/*.txt", "*/*.txt", "*/**/*.txt", "[ab]*", "**/a/**", "*.txt"]


def prepare_paths(folder, *overrides, **paths):
    sources = {name: path if isinstance(path, dict) else {"path": path} for name, path in paths.items()}
    return prepare(write_recipe(folder, sources=sources, split={"validation": 0}), *overrides)


def paths_read(folder):
    return sorted({(row["source"], row["path"]) for row in Dataset.open(folder / "out").rows()})


def fail_listing(monkeypatch, folder, error):
    """Permissions do not bind root, so the system call itself fails."""
    scandir = os.scandir

    def failing(path="."):
        if not isinstance(path, int) and os.path.realpath(path) == str(folder):
            raise OSError(error, os.strerror(error), str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", failing)


def grow_tree(root, chance):
    """Folders, files, hidden ones, and links of each kind. Each real file's text is its own path."""
    folders, files = [root], []
    root.mkdir(parents=True)
    for number in range(chance.randint(8, 24)):
        parent, kind = chance.choice(folders), chance.random()
        name = chance.choice(["a", "b", "c", "[x]", ".hid", f"d{number}"])
        if kind < 0.3 and not os.path.lexists(parent / name):
            (parent / name).mkdir()
            folders.append(parent / name)
        elif kind < 0.7 or not files:
            files.append(parent / f"{name}{number}{chance.choice(['.txt', '.txt', '.md', '.bak'])}")
            files[-1].write_text(str(files[-1]))
        elif kind < 0.85:
            (parent / f"{name}-{number}").symlink_to(chance.choice(folders))
        else:
            chance.choice([os.symlink, os.link])(chance.choice(files), parent / f"{name}-{number}.txt")
    (root / "a.txt").write_text(str(root / "a.txt"))
    return folders


def matches(folder, pattern):
    """The texts that a pattern reaches, by Python's own glob. A folder that it matches counts whole."""
    texts, seen = set(), set()

    def take(path):
        if path.is_file():
            texts.add(path.read_text())
        elif path.resolve() not in seen:
            seen.add(path.resolve())
            for child in path.iterdir():
                take(child)

    # Written out to a fixed depth, since glob itself would follow a loop of links for ever.
    for depth in range(4) if "**" in pattern else [0]:
        flat = pattern.removesuffix("**").replace("**/", "*/" * depth)
        for name in glob.glob(flat, root_dir=folder, include_hidden=True) if flat else ["."]:
            take(folder / name)
    return texts


@pytest.mark.parametrize("seed", range(60))
def test_each_file_of_a_random_tree_is_read_once_or_listed(tmp_path, seed):
    chance = random.Random(seed)
    folders = grow_tree(tmp_path / "data", chance)
    sources, reachable = {}, set()
    for name in "xyz"[: chance.randint(1, 3)]:
        paths = []
        while not paths or chance.random() < 0.4:
            folder, pattern = chance.choice(folders), chance.choice(PATTERNS)
            try:
                prepare_paths(tmp_path, f"output=trial-{name}-{chance.random()}", one=f"{folder}/{pattern}")
            except InputError as error:
                assert "matches no file" in str(error)
            else:
                paths.append(f"{folder}/{pattern}")
                reachable |= matches(folder, pattern)
        sources[name] = paths

    summary = prepare_paths(tmp_path, **sources)
    read = Counter(Dataset.open(tmp_path / "out").documents())
    listed = {text for path in summary["passed_over"] for text in matches(Path(path), "")}
    assert set(read.values()) == {1}
    assert reachable - listed <= read.keys() <= reachable
    # Nothing that has a plain name and that a source names by its folder hides behind the list.
    for folder in (Path(path) for paths in sources.values() for path in paths if path.endswith("/")):
        plain = [file for file in folder.rglob("*.txt") if "/." not in f"/{file.relative_to(folder)}"]
        assert {file.read_text() for file in plain} <= read.keys()


@pytest.mark.parametrize("path", ["data", "data/**/*.jsonl", "data/*/*.jsonl", "data/*"])
def test_a_place_that_cannot_be_read_is_refused(tmp_path, monkeypatch, path):
    write_jsonl(tmp_path / "data/one/a.jsonl", sentences(50))
    (tmp_path / "data/two").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match=r"data/two.*broken link"):
        prepare_paths(tmp_path, docs=path)
    assert prepare_paths(tmp_path, docs={"path": path, "exclude": "two/"})["documents"]["read"] == 50

    write_jsonl(tmp_path / "unmounted/b.jsonl", sentences(50, 50))
    fail_listing(monkeypatch, tmp_path / "unmounted", errno.EACCES)
    with pytest.raises(InputError, match="data/two: Permission denied"):
        prepare_paths(tmp_path, docs=path)
    fail_listing(monkeypatch, tmp_path / "data/one", errno.EIO)
    with pytest.raises(OSError, match="Input/output error"):  # which the flow tries again
        prepare_paths(tmp_path, docs=path)


@pytest.mark.parametrize(
    "path", ["data", "data/**/*.jsonl", "data/*/*.jsonl", ["data/latest", "data/2026-12"]]
)
@pytest.mark.parametrize("links", [{"latest": "2026-12"}, {"latest": "2026-12", "0": "latest", "loop": "."}])
def test_links_do_not_double_documents(tmp_path, path, links):
    write_jsonl(tmp_path / "data/2026-12/a.jsonl", sentences(100))
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    summary = prepare_paths(tmp_path, docs=path)
    assert summary["documents"]["read"] == 100
    assert paths_read(tmp_path) == [("docs", "2026-12/a.jsonl")]
    assert any("data/latest" in path for path in summary["passed_over"])


@pytest.mark.parametrize("victim", ["sub/b.jsonl", "sub"])
def test_what_is_deleted_during_listing_is_a_change_to_try_again(tmp_path, monkeypatch, victim):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(5))
    write_jsonl(tmp_path / "data/sub/b.jsonl", sentences(5))
    doomed, scandir = tmp_path / "data" / victim, os.scandir

    class Deleting(list):
        def __enter__(self):
            return self

        def __exit__(self, *error):
            doomed.rename(tmp_path / "gone")

    monkeypatch.setattr(
        os, "scandir", lambda path: Deleting(scandir(path)) if path == str(doomed.parent) else scandir(path)
    )
    with pytest.raises(FileChangedError):
        prepare_paths(tmp_path, docs="data")


def test_overlapping_sources_share_their_files_out(tmp_path):
    for name, start in (("a", 0), ("best/b", 10), ("valid", 20)):
        write_jsonl(tmp_path / f"data/{name}.jsonl", sentences(10, start))
    held = {"path": "data/valid.jsonl", "split": "validation"}
    summary = prepare_paths(tmp_path, docs="data", best={"path": "data/best", "weight": 0.5}, held=held)
    assert paths_read(tmp_path) == [("best", "b.jsonl"), ("docs", "a.jsonl"), ("held", "valid.jsonl")]
    assert (summary["documents"]["read"], summary["passed_over"]) == (30, [])
    with pytest.raises(InputError, match="other sources read all of its files"):
        prepare_paths(tmp_path, a={"path": "data", "weight": 1}, b={"path": "data", "weight": 1})


def test_two_sources_may_take_different_fields_of_one_file(tmp_path):
    (tmp_path / "qa.jsonl").write_text('{"q": "Why?", "a": "Because."}\n')
    (tmp_path / "book.txt").write_text("No fields.")
    prepare_paths(tmp_path, **{field: {"path": ["qa.jsonl", "book.txt"], "text": field} for field in "qa"})
    assert sorted(Dataset.open(tmp_path / "out").documents()) == ["Because.", "No fields.", "Why?"]


def test_exclude_takes_patterns_as_git_does(tmp_path):
    for name in ("a.txt", "b.log", "keep.log", "drafts/c.txt", "x/a.txt", "x/drafts"):
        write_jsonl(tmp_path / "data" / name, [name])
    summary = prepare_paths(
        tmp_path, docs={"path": "data", "exclude": ["*.log", "!keep.log", "drafts/", "/a.txt"]}
    )
    assert [path for _, path in paths_read(tmp_path)] == ["keep.log", "x/a.txt", "x/drafts"]
    assert [os.path.basename(path) for path in summary["passed_over"]] == ["a.txt", "b.log", "drafts"]


def test_equal_captions_that_are_links_to_one_file_all_count(tmp_path):
    (tmp_path / "caption").write_text("A square.")
    for number in range(3):
        write_picture(tmp_path / f"media/{number}.png", number).with_suffix(".txt").symlink_to("../caption")
    prepare(write_recipe(tmp_path, sources={}, vision={"path": "media", "size": 32}))
    assert sum(file.answered for file in Dataset.open(tmp_path / "out").manifest.samples) == 3


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"sources": {"vision": {"path": "data"}}, "vision": {"path": "media"}}, "Rename the source"),
        ({"output": "a::b"}, "chains file systems"),
        ({"workers": 1e9}, "workers"),
        ({"vision": {"path": "media", "size": 2**30}}, "vision.size"),
    ],
)
def test_settings_that_cannot_be_meant_are_refused(tmp_path, keys, expected):
    with pytest.raises(InputError, match=expected):
        load_recipe(write_recipe(tmp_path, **keys))


def test_a_recipe_may_lie_in_a_folder_with_two_colons(tmp_path):
    write_jsonl(tmp_path / "a::b/data/a.jsonl", sentences(5))
    prepare(write_recipe(tmp_path / "a::b"))
    assert os.listdir(tmp_path) == ["a::b"]


@pytest.mark.parametrize("pattern", ["private", "private/", "./private", "data/private/", "./data/private/*"])
def test_what_is_excluded_stays_out_however_it_is_named_or_linked(tmp_path, pattern):
    write_jsonl(tmp_path / "data/a.jsonl", ["public"])
    write_jsonl(tmp_path / "data/private/b.jsonl", ["private"])
    (tmp_path / "data/latest").symlink_to("private")
    (tmp_path / "data/c.jsonl").symlink_to("private/b.jsonl")
    prepare_paths(tmp_path, docs={"path": "data", "exclude": pattern})
    assert paths_read(tmp_path) == [("docs", "a.jsonl")]
