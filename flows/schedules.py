"""A recipe's `schedule` as Prefect's schedules."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from pydantic import ValidationError

from lmcore.base.errors import InputError
from lmcore.recipe import Recipe

MINUTE, HOUR, DAY = 60, 3600, 86400


def schedules_of(recipe: Recipe) -> list[CronSchedule | IntervalSchedule]:
    if not (schedule := recipe.schedule):
        return []
    zone, seconds = schedule.timezone, schedule.interval
    if schedule.cron:
        try:
            return [CronSchedule(cron=schedule.cron, timezone=zone)]
        except ValidationError:
            raise InputError(
                f"The recipe {recipe.file} is wrong: schedule.cron: {schedule.cron!r} is not a cron expression "
                "such as '0 2 * * *'."
            ) from None
    if not seconds:
        return []
    # Prefect counts an interval of under a day in UTC, so in summer time it would miss midnight by an hour.
    if seconds < DAY and not DAY % seconds and HOUR % seconds and not seconds % MINUTE:
        return [CronSchedule(cron=cron, timezone=zone) for cron in _daily_crons(int(seconds))]
    midnight = datetime(2026, 1, 1, tzinfo=ZoneInfo(zone))  # a fixed one, so that a restart shifts nothing
    return [IntervalSchedule(interval=timedelta(seconds=seconds), anchor_date=midnight, timezone=zone)]


def _daily_crons(seconds: int) -> list[str]:
    """Return expressions that together fire at midnight, and then every so many seconds until the next."""
    hours_by_minute: dict[int, list[str]] = {}
    for time in range(0, DAY, seconds):
        hours_by_minute.setdefault(time % HOUR // MINUTE, []).append(str(time // HOUR))
    return [f"{minute} {','.join(hours)} * * *" for minute, hours in hours_by_minute.items()]
