import pytest

from lmcore import Dataset

from support import prepare, write_recipe


@pytest.fixture
def clean(tmp_path):
    def clean(settings, *overrides, sources=None):
        keys = {"sources": sources} if sources else {}
        summary = prepare(
            write_recipe(tmp_path, clean=settings, split={"validation": 0}, **keys),
            "tokenizer.keep=true",
            *overrides,
        )
        dropped = {reason: count for reason, count in summary["documents"]["dropped"].items() if count}
        return list(Dataset.open(tmp_path / "out").documents()), dropped

    return clean
