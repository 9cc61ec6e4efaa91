"""What Prefect is told of an error."""

import pytest
from prefect.exceptions import TerminationSignal

from lmcore.base.errors import InputError
from lmcore.base.stopping import Stopped
from tasks.runtime.failures import is_request_to_stop, public_message

from support import prepare, write_jsonl, write_recipe


class Panic(BaseException):
    """As a library in Rust raises."""


def test_only_a_request_counts_as_one():
    assert all(map(is_request_to_stop, [Stopped("stop"), KeyboardInterrupt(), TerminationSignal(15)]))
    assert not any(map(is_request_to_stop, [Panic(), SystemExit(), ValueError()]))


@pytest.mark.parametrize("error", [Panic("in Quokka"), KeyError("Quokka"), ValueError("bad text: Quokka")])
def test_a_bugs_message_is_not_stored(error):
    assert type(error).__name__ in public_message(error) and "Quokka" not in public_message(error)


@pytest.mark.parametrize(
    "code",
    [
        "def keep(batch): return ' '.join(batch.to_pylist())",
        "def keep(batch): return batch.to_pylist() * 2",
        "def keep(text): return {text: 1}",
        "def keep(text): return int(text)",
        "def keep(text): raise SystemExit(f'no {text}')",
    ],
)
def test_a_filter_that_goes_wrong_gives_no_document_away(tmp_path, code):
    write_jsonl(tmp_path / "data/a.jsonl", ["It's a Quokka " * 9])
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(InputError, match="Quokka") as failure:
        prepare(write_recipe(tmp_path, clean={"filters": ["mine:keep"]}))
    assert "mine:keep" in public_message(failure.value) and "Quokka" not in public_message(failure.value)
