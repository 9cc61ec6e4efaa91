"""`lmcore find`, and getting a text out of an output."""

import shutil

from lmcore import run
from lmcore.commands.find import find
from lmcore.commands.gc import collect
from lmcore.dataset import versions
from lmcore.storage.opening import open_store

from support import (
    PROSE,
    TINY_MODEL,
    prepare_folder,
    sentences,
    write_files,
    write_jsonl,
    write_recipe,
    write_rows,
)

TEXT = 'Zoë\'s "Project Heron"'


def places(found):
    return [(one.path, one.line, one.fate) for one in found.documents]


def test_it_finds_the_line_and_the_fate(tmp_path):
    write_jsonl(tmp_path / "data/b.jsonl", [PROSE, f"Menu: {TEXT}\n{PROSE}!", f"Only\n{TEXT}"])
    wrapped = TEXT.upper().replace(" ", "\n  ", 1).replace("'", "’")
    prepare_folder(
        tmp_path,
        {"a.txt": f"{PROSE}\nThis is all about {TEXT} today.", "c.txt": wrapped},
        clean={"filters": "c4"},
    )
    assert places(find(str(tmp_path / "out"), TEXT)) == [
        ("a.txt", 6, "train"),
        ("b.jsonl", 2, "train"),
        ("b.jsonl", 3, "c4_few_sentences"),
        ("c.txt", 1, "c4_few_sentences"),
    ]
    assert not find(str(tmp_path / "out"), "Zo.'s").documents


def test_a_tail_split_and_a_lost_cache(tmp_path):
    prepare_folder(tmp_path, {"a.txt": "\n".join(sentences(20))}, split={"validation": 0.1, "by": "tail"})
    output = str(tmp_path / "out")
    assert places(find(output, "Document 19")) == [("a.txt", 20, "validation")]
    shutil.rmtree(tmp_path / "out/cache")
    assert places(find(output, "Document 19")) == [("a.txt", 1, "validation")]


def test_kept_fields_and_an_export_that_has_moved(tmp_path):
    write_rows(tmp_path / "data/a.jsonl", [{"text": PROSE, "title": f"{TEXT}\nagain"}])
    for path in ("first", "second"):
        prepare_folder(tmp_path, {}, {"keep": "title"}, export={"format": "jsonl", "path": path})
    found = find(str(tmp_path / "out"), f"{TEXT} again")
    assert places(found) == [("a.jsonl", 1, "train")]
    assert [name.split("/")[-3] for name in found.other_files] == [".first.versions", ".second.versions"]
    shutil.rmtree(tmp_path / "out/cache")
    assert places(find(str(tmp_path / "out"), TEXT)) == [("a.jsonl", 1, "train")]


def test_a_deleted_text_goes_from_everywhere_or_is_named(tmp_path):
    output, keys = (
        str(tmp_path / "out"),
        {"export": {"format": "jsonl", "path": "text"}, "bad_records": "skip"},
    )
    files = {"a.txt": TEXT, "b.txt": TEXT, "c.txt": PROSE, "d.jsonl": '{"text": {"Project Heron": 1}}'}
    first = prepare_folder(tmp_path, files, clean={"dedup": "exact"}, **keys)["id"]
    holders = {name.rpartition("/")[2] for name in find(output, TEXT).other_files}
    assert {"report.html", "dropped.jsonl", "train-00000-of-00001.jsonl"} <= holders
    versions.set_pin(open_store(output), first, True)
    for name in ("a.txt", "b.txt", "d.jsonl"):
        (tmp_path / "data" / name).unlink()
    prepare_folder(tmp_path, {}, clean={"dedup": "exact"}, **keys)
    collect(output, 1, dry_run=False)
    assert [(version.id, version.kept_because) for version in find(output, TEXT).versions] == [
        (first, "pinned")
    ]

    versions.set_pin(open_store(output), first, False)
    collect(output, 1, dry_run=False)
    found = find(output, "Heron")
    assert (found.documents, found.other_files) == ([], [])
    assert not any(b"Heron" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert "river" in (tmp_path / "text/train-00000-of-00001.jsonl").read_text()
    write_files(tmp_path, {"home/server.log": "Heron"})
    assert find(output, "Heron", [str(tmp_path / "home")]).other_files == [str(tmp_path / "home/server.log")]


def test_runs_that_trained_on_it_and_those_that_came_from_them(tmp_path):
    train = {"steps": 1, "seq_length": 8, "batch_size": 2, "init_from": "latest"}
    recipe = write_recipe(
        tmp_path, model=TINY_MODEL, train=train, promote="always", split={"validation": 0.3}
    )
    ids = []
    for extra in ([], [f"{TEXT} {n}" for n in range(9)], ["Other"]):
        write_jsonl(tmp_path / "data/a.jsonl", [*sentences(30), *extra])
        ids.append(run(recipe)["training"]["id"])
    found = find(str(tmp_path / "out"), TEXT)
    assert {one.id: one.through for one in found.runs} == {ids[1]: None, ids[2]: ids[1]}
    assert [version.kept_because for version in found.versions] == ["the previous model trained on it"]
