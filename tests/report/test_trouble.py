"""What needs a person, after each of several weeks."""

from datetime import timedelta

import pytest

from lmcore.report.journal import DatasetEntry, Entry, ModelEntry, Stage, now
from lmcore.report.trouble import find_trouble

BEGUN = {"stages": [Stage(name="find files", started=now())]}
PUBLISHED = BEGUN | {"dataset": DatasetEntry.model_construct()}
TRAINED = PUBLISHED | {"model": ModelEntry.model_construct()}
DAYS = {
    "good": ("pipeline", "completed", TRAINED),
    "idle": ("pipeline", "unchanged", PUBLISHED),
    "refused": ("pipeline", "not promoted", TRAINED),
    "bad-settings": ("pipeline", "failed", {}),
    "bad-file": ("pipeline", "failed", BEGUN),
    "held": ("pipeline", "held back", BEGUN),
    "diverged": ("pipeline", "failed", PUBLISHED),
    "cancelled": ("pipeline", "cancelled", BEGUN),
    "paused": ("pipeline", "paused", PUBLISHED),
    "prepare": ("prepare", "completed", PUBLISHED),
    "vocabulary": ("prepare", "completed", BEGUN),
    "train": ("train", "unchanged", BEGUN),
    "rollback": ("rollback", "completed", {"switched": "model"}),
    "dismiss": ("dismiss", "completed", {}),
}


@pytest.mark.parametrize(
    ("week", "expected"),
    [
        ("good idle", None),
        ("refused idle prepare", "refused"),
        ("refused good", None),
        ("refused rollback", None),
        ("rollback refused", "refused"),
        ("refused dismiss idle", None),
        ("refused bad-file dismiss", "refused"),
        ("bad-file train vocabulary cancelled", "bad-file"),
        ("bad-file prepare", None),
        ("held train", "held"),
        ("held dismiss held", "held"),
        ("bad-settings prepare", "bad-settings"),
        ("diverged prepare", "diverged"),
        ("diverged idle", None),
        ("good paused", "paused"),
        ("paused cancelled", None),
    ],
)
def test_trouble_stays_until_a_run_gets_past_it_or_someone_acts(week, expected):
    entries = []
    for number, day in enumerate(week.split()):
        (command, state, fields), time = DAYS[day], now() + timedelta(days=number)
        settles = entries[0].file if day == "dismiss" else None
        entry = Entry(
            command=command, state=state, name=day, started=time, ended=time, settles=settles, **fields
        )
        entries.insert(0, entry)
    trouble = find_trouble(entries)
    assert (trouble and trouble.name) == expected
