"""The recipe's `schedule`, and the guard on runs that nobody is watching."""

import re
from typing import Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, field_validator, model_validator

from lmcore.base.settings import Settings

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
DEFAULT_MAX_LOSS = 0.1


class ScheduleSettings(Settings):
    cron: str | None = None
    interval: float | None = Field(None, ge=1)  # seconds
    timezone: str = "UTC"
    flow: Literal["pipeline", "prepare", "train"] = "pipeline"
    max_loss: float = Field(DEFAULT_MAX_LOSS, ge=0, le=1)
    notify: str | None = None

    @field_validator("interval", mode="before")
    @classmethod
    def _parse_interval(cls, interval: object) -> object:
        if isinstance(interval, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", interval)):
            return float(match[1]) * SECONDS_PER_UNIT[match[2]]
        return interval

    @field_validator("cron")
    @classmethod
    def _check_cron(cls, cron: str) -> str:
        # `lmcore serve` checks the fields, with the parser that will run them.
        if len(cron.split()) != 5:
            raise ValueError(
                f"{cron!r} should have five fields, as in '0 2 * * *': minute, hour, day, month, weekday"
            )
        return cron

    @field_validator("notify")
    @classmethod
    def _check_block_name(cls, name: str) -> str:
        if not re.fullmatch(r"[\w-]+/[\w-]+", name):
            raise ValueError(
                f"should be a block's type and name, such as slack-webhook/alerts, but is {name!r}"
            )
        return name

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"unknown time zone {name!r}. Use a name such as UTC or Europe/Paris") from None
        return name

    @model_validator(mode="after")
    def _check_cron_or_interval(self) -> Self:
        if self.cron and self.interval:
            raise ValueError("give cron or interval, not both")
        return self
