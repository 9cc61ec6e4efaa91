"""report.html and the journal say what is true of an output, whatever happened last."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import lmcore
from lmcore.base.errors import InputError
from lmcore.report import journal
from lmcore.report.overview import Overview
from lmcore.report.page import write_report
from lmcore.storage.store import Store

from support import TINY_MODEL, prepare, sentences, words_of, write_jsonl, write_recipe


def report(folder):
    return words_of((folder / "out/report.html").read_text())


def entries(folder):
    return Overview(Store(folder / "out")).entries


def test_the_report_shows_users_text_as_text_and_says_what_changed(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ["<script>alert(1)</script>\r\nand \u202e more"])
    recipe = write_recipe(tmp_path, split={"validation": 0})
    first = prepare(recipe)["id"]
    write_jsonl(tmp_path / "data/<b>.jsonl", ["one", "two"])
    prepare(recipe)
    page = (tmp_path / "out/report.html").read_text()
    assert "<script" not in page and not re.search(r"(src|href)=", page)
    assert "&lt;/script&gt;\nand \\u202e more" in page
    for expected in ("new docs: <b>.jsonl", f"after {first}", "docs +2 documents, +8 tokens"):
        assert expected in report(tmp_path)


def test_an_old_model_is_not_passed_off_as_the_new_datas_and_a_failure_comes_first(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(100))
    train = {"steps": 2, "seq_length": 16, "batch_size": 2}
    recipe = write_recipe(tmp_path, model=TINY_MODEL, train=train, promote="always")
    version = lmcore.run(recipe)["dataset"]["id"]
    assert "not on the current one" not in report(tmp_path)
    write_jsonl(tmp_path / "data/b.jsonl", sentences(10, 100))
    prepare(recipe)
    assert f"It trained on version {version[:8]} of the dataset, and not on the current one" in report(
        tmp_path
    )

    (tmp_path / "data/c.jsonl").write_text("{")
    with pytest.raises(InputError):
        prepare(recipe)
    assert re.search("The run failed .*c.jsonl, line 1", report(tmp_path).partition("Documents")[0])
    (tmp_path / "data/c.jsonl").unlink()
    prepare(recipe)
    assert "The run failed" not in report(tmp_path).partition("History")[0]
    summaries = ["Unchanged", "Failed", "+10 documents", "+100 documents, new model"]
    assert [entry.summary for entry in entries(tmp_path)] == summaries

    (tmp_path / "out/promotions.json").write_text("{")
    prepare(recipe)
    assert "promotions.json is damaged" in report(tmp_path)


def test_a_recipe_that_is_refused_the_output_leaves_no_trace_there(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(10))
    write_jsonl(tmp_path / "other/a.jsonl", sentences(10))
    prepare(write_recipe(tmp_path))
    before = (tmp_path / "out/report.html").read_text()
    with pytest.raises(InputError, match="holds the dataset of"):
        lmcore.run(
            write_recipe(tmp_path, "other", sources={"more": {"path": "other"}}, model={"type": "none"})
        )
    assert len(entries(tmp_path)) == 1
    assert (tmp_path / "out/report.html").read_text() == before


def test_runs_that_changed_nothing_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "IDLE_ENTRIES_KEPT", 3)
    write_jsonl(tmp_path / "data/a.jsonl", sentences(10))
    for _ in range(8):
        prepare(write_recipe(tmp_path))
    assert [entry.summary for entry in entries(tmp_path)] == ["Unchanged"] * 3 + ["+10 documents"]
    assert not list(tmp_path.glob("out/.locks/entry-*"))


def test_an_entry_is_running_only_while_its_process_lives(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(10))
    (tmp_path / "waiting.py").write_text("def keep(text):\n    print('filtering', flush=True)\n    input()")
    recipe = write_recipe(tmp_path, clean={"filters": ["waiting:keep"]})
    command = [sys.executable, "-c", "import lmcore, sys; lmcore.prepare(sys.argv[1])", recipe]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"filtering\n"
        assert [entry.state for entry in entries(tmp_path)] == ["running"]
        process.kill()
    assert Overview(Store(tmp_path / "out")).trouble.state == "crashed"
    with ThreadPoolExecutor(2) as readers:
        assert set(readers.map(lambda _: entries(tmp_path)[0].state, range(400))) == {"crashed"}
    prepare(recipe, "clean.filters=[]")
    assert not list(tmp_path.glob("out/.locks/entry-*"))


def test_a_damaged_entry_is_left_out(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(10))
    prepare(write_recipe(tmp_path))
    next(tmp_path.glob("out/journal/*")).write_text('{"id"')
    prepare(write_recipe(tmp_path))
    assert [entry.summary for entry in entries(tmp_path)] == ["Unchanged"]


def test_a_report_that_cannot_be_written_does_not_fail_the_run(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(10))
    prepare(write_recipe(tmp_path))
    (tmp_path / "out/report.html").unlink()
    (tmp_path / "out/report.html").mkdir()
    with pytest.warns(UserWarning, match="report.html was not updated"):
        prepare(write_recipe(tmp_path))
    assert entries(tmp_path)[0].state == "unchanged"


def test_an_excerpt_shows_no_part_of_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "sk-live-0123456789abcdef")
    write_jsonl(tmp_path / "data/a.jsonl", ["x" * 345 + " sk-live-0123456789abcdef and more"])
    prepare(write_recipe(tmp_path, split={"validation": 0}))
    assert "x" * 345 in report(tmp_path) and "sk-l" not in report(tmp_path)


def test_a_lost_dataset_is_not_taken_for_a_fresh_start(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(10))
    prepare(write_recipe(tmp_path))
    (tmp_path / "out/versions").rename(tmp_path / "moved")
    write_report(Store(tmp_path / "out"))
    assert "out/dataset is missing" in report(tmp_path)
