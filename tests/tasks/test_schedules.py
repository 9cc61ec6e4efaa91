"""A recipe's schedule fires when it says, by the reckoning of Prefect's own scheduler."""

import asyncio
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from prefect.server.schemas import schedules as on_the_server

from flows.schedules import schedules_of
from lmcore.base.errors import InputError
from lmcore.recipe import load_recipe


def schedules(**schedule):
    return schedules_of(load_recipe({"sources": {"docs": {"path": "data"}}, "schedule": schedule}))


@pytest.mark.parametrize("month", [1, 7])
@pytest.mark.parametrize(
    ("interval", "minutes"), [("6h", 360), ("90m", 90), ("40m", 40), ("30m", 30), ("1d", 1440)]
)
def test_an_interval_counts_from_local_midnight_in_winter_and_summer(month, interval, minutes):
    midnight = datetime(2027, month, 10, tzinfo=ZoneInfo("Europe/Paris"))
    start, end = midnight - timedelta(seconds=1), midnight + timedelta(hours=23, minutes=59)
    times = []
    for schedule in schedules(interval=interval, timezone="Europe/Paris"):
        served = getattr(on_the_server, type(schedule).__name__)(**dict(schedule))
        times += asyncio.run(served.get_dates(start=start, end=end))
    assert sorted(times) == [midnight + timedelta(minutes=n) for n in range(0, 1440, minutes)]


def test_cron_is_checked_by_the_parser_that_runs_it():
    assert schedules(cron="0 2 * * L5")
    for cron in ("0 2 * * 5L", "61 * * * *", "@daily"):
        with pytest.raises(InputError, match=r"schedule\.cron.*'0 2 \* \* \*'"):
            schedules(cron=cron)
