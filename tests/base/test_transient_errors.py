import errno

import pytest

from lmcore.base import retrying
from lmcore.base.errors import InputError, UnavailableError, is_transient
from lmcore.base.hub import hub_folder


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (OSError(errno.EIO, "I/O error"), 3),
        (UnavailableError("Not now."), 3),
        (OSError(errno.ENOSPC, "No space left"), 1),
        (FileNotFoundError(), 1),
        (InputError("Wrong."), 1),
    ],
)
def test_only_a_transient_error_is_tried_again(monkeypatch, error, attempts):
    monkeypatch.setattr(retrying, "PAUSES_SECONDS", (0, 0))
    calls = []

    def fail():
        calls.append(None)
        raise error

    with pytest.raises(type(error)):
        retrying.retrying(fail)
    assert len(calls) == attempts


@pytest.mark.parametrize(("revision", "expected"), [("abc", UnavailableError), (None, InputError)])
def test_a_failed_download_is_transient_only_for_a_known_revision(monkeypatch, revision, expected):
    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", fail)
    with pytest.raises(expected, match="no route") as raised:
        hub_folder("some/model", ["config.json"], "model", revision)
    assert is_transient(raised.value) == bool(revision)
