"""The guard on lost text looks at each source."""

import pytest

from lmcore import Dataset
from lmcore.preparation.guard import HeldBackError, check_loss

from support import PROSE, prepare, sentences, write_jsonl, write_recipe


@pytest.fixture
def check(tmp_path):
    write_jsonl(tmp_path / "large/a.jsonl", sentences(2000))
    write_jsonl(tmp_path / "small/a.jsonl", sentences(20, 5000))
    (tmp_path / "pages").mkdir()
    for number in range(100):
        (tmp_path / f"pages/{number}.txt").write_text(f"{number} {PROSE}")
    recipe = write_recipe(tmp_path, sources={name: {"path": name} for name in ("large", "small", "pages")})
    prepare(recipe)
    before = Dataset.open(tmp_path / "out").manifest

    def check():
        prepare(recipe)
        check_loss(before, Dataset.open(tmp_path / "out").manifest, 0.1)

    return check


def test_a_small_source_may_lose_a_tenth_but_not_half(check, tmp_path):
    write_jsonl(tmp_path / "small/a.jsonl", sentences(18, 5000))
    check()
    write_jsonl(tmp_path / "small/a.jsonl", sentences(10, 5000))
    with pytest.raises(HeldBackError, match=r"small has lost 50% of its documents \(20 to 10\)"):
        check()


def test_files_that_an_error_page_replaced_are_noticed(check, tmp_path):
    for number in range(20):
        (tmp_path / f"pages/{number}.txt").write_text("503 Service Unavailable")
    with pytest.raises(HeldBackError, match="pages has lost 18% of its bytes"):
        check()
