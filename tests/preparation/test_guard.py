"""The guard on lost text looks at each source."""

from contextlib import nullcontext

import pytest

from lmcore.commands.prepare import make_shards
from lmcore.preparation.build import start_build
from lmcore.preparation.guard import HeldBackError, accept
from lmcore.preparation.publishing import publish_dataset
from lmcore.recipe import load_recipe
from lmcore.storage.jobs import ThreadExecutor
from lmcore.storage.store import Store

from support import PROSE, prepare, sentences, write_jsonl, write_recipe


@pytest.fixture
def check(tmp_path):
    write_jsonl(tmp_path / "large/a.jsonl", sentences(2000))
    write_jsonl(tmp_path / "small/a.jsonl", sentences(20, 5000))
    (tmp_path / "pages").mkdir()
    for number in range(100):
        (tmp_path / f"pages/{number}.txt").write_text(f"{number} {PROSE}")
    sources = {
        "large": {"path": "large"},
        "small": {"path": "small", "weight": 0.5},
        "pages": {"path": "pages"},
    }
    recipe = write_recipe(tmp_path, sources=sources)
    prepare(recipe)

    def check():
        with start_build(load_recipe(recipe), nullcontext(ThreadExecutor(1))) as build:
            return publish_dataset(build, *make_shards(build), max_loss=0.1)

    return check


def test_a_small_source_may_lose_a_tenth_but_not_half(check, tmp_path):
    write_jsonl(tmp_path / "small/a.jsonl", sentences(18, 5000))
    check()
    write_jsonl(tmp_path / "small/a.jsonl", sentences(9, 5000))
    with pytest.raises(HeldBackError, match=r"small has lost 50% of its documents \(18 to 9\)"):
        check()


def test_files_that_an_error_page_replaced_are_noticed(check, tmp_path):
    for number in range(20):
        (tmp_path / f"pages/{number}.txt").write_text("503 Service Unavailable")
    with pytest.raises(HeldBackError, match="pages has lost 18% of its bytes"):
        check()


def test_an_accepted_loss_is_published_once_and_a_further_one_is_not(check, tmp_path):
    write_jsonl(tmp_path / "small/a.jsonl", sentences(10, 5000))
    with pytest.raises(HeldBackError) as refused:
        check()
    accept(Store(tmp_path / "out"), refused.value.held)
    write_jsonl(tmp_path / "small/a.jsonl", sentences(5, 5000))
    with pytest.raises(HeldBackError, match=r"\(20 to 5\)"):
        check()
    write_jsonl(tmp_path / "small/a.jsonl", sentences(11, 5000))
    assert check().sources["small"].kept == 11

    write_jsonl(tmp_path / "small/a.jsonl", sentences(20, 5000))
    check()
    write_jsonl(tmp_path / "small/a.jsonl", sentences(10, 5000))
    with pytest.raises(HeldBackError):
        check()


def test_a_damaged_manifest_holds_the_next_version_back(check, tmp_path):
    (tmp_path / "out/dataset/manifest.json").write_text("{")
    write_jsonl(tmp_path / "small/b.jsonl", sentences(5, 9000))
    with pytest.raises(HeldBackError, match="manifest is damaged"):
        check()
