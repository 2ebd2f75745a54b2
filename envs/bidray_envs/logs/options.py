"""The settings of an import."""

import codecs
from collections.abc import Collection
from datetime import date
from itertools import pairwise
from typing import Any

import numpy as np
from pydantic import Field, field_validator

from bidray_envs.dataset import parse_days
from bidray_envs.errors import BidrayError
from bidray_envs.limits import MAX_DAYS, MAX_TICKS
from bidray_envs.logs.dates import DateOrder
from bidray_envs.logs.numbers import DecimalMark
from bidray_envs.settings import Settings


class FileSettings(Settings):
    """How any log's files are read."""

    columns: dict[str, str] = Field(default_factory=dict)
    """For each column that the files call something else, their name for it."""
    encoding: str = "utf-8"
    """The encoding of text files."""
    decimal: DecimalMark | None = None
    """The decimal mark, for numbers such as `1,200`. By default, the one that the file's other numbers use."""
    date_order: DateOrder | None = None
    """The order in dates such as `03/04/2024`. By default, the one that the files' other dates use."""

    @field_validator("encoding")
    @classmethod
    def _codec(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError("Python knows no such text encoding") from None
        return codecs.lookup(encoding).name


class ImportSettings(FileSettings):
    impressions: bool = False
    """Store the impressions too."""
    ticks: int | None = Field(None, ge=1, le=MAX_TICKS)
    """Ticks in a day. By default it is read from the files."""
    first_tick: int = Field(0, ge=0, lt=MAX_TICKS)
    """The `timeStepIndex` of a day's first tick: 1 for hours from 1 to 24."""
    days: list[int] | None = Field(None, max_length=MAX_DAYS)
    """The days to import, such as `7-20,25`. By default, all."""
    exclude_days: list[int] | None = Field(None, max_length=MAX_DAYS)
    """Days to leave out."""
    revenue: bool = False
    """Values are amounts of revenue, not probabilities, and so may exceed 1."""
    mixed: bool = False
    """Accept days whose values or targets are of different orders, as dense and sparse days are."""

    @field_validator("days", "exclude_days", mode="before")
    @classmethod
    def _days(cls, days: Any) -> Any:
        return parse_days(days) if isinstance(days, str | int | date | list) else days

    @property
    def selects_days(self) -> bool:
        return bool(self.days or self.exclude_days)

    def wants(self, day: np.ndarray) -> np.ndarray:
        """Which of these days are to be imported."""
        excluded = np.isin(day, self.exclude_days or [])
        return ~excluded if self.days is None else np.isin(day, self.days) & ~excluded

    def check_requested_days(self, logged_days: Collection[int]) -> None:
        """Raise if a day or a range of days in `days` or `exclude_days` matches none of `logged_days`."""
        for option, requested_days in (("--days", self.days), ("--exclude-days", self.exclude_days)):
            for day_range in _split_ranges(requested_days or []):
                if not any(day in logged_days for day in day_range):
                    label = f"{day_range[0]}-{day_range[-1]}" if day_range[1:] else day_range[0]
                    raise BidrayError(
                        f"{option} {label} matches no day; the files' days run from {min(logged_days)} to "
                        f"{max(logged_days)}"
                    )


def _split_ranges(days: list[int]) -> list[list[int]]:
    """Runs of consecutive days. For dates such as 20240131, a month's first day follows the previous month's end."""
    days = sorted(set(days))
    ranges = [[day] for day in days[:1]]
    for previous, day in pairwise(days):
        follows_month_end = previous > 10**7 and previous % 100 >= 28 and day % 100 == 1
        if day == previous + 1 or follows_month_end:
            ranges[-1].append(day)
        else:
            ranges.append([day])
    return ranges
