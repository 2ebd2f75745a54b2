"""Lists of days as users write them. A calendar date is the day number YYYYMMDD."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from itertools import chain, islice
from typing import Any

from bidray_envs.errors import BidrayError
from bidray_envs.limits import MAX_DAYS

_DAY = r"\s*(\d{4}-\d\d-\d\d|\d{1,18})\s*"
_RANGE = re.compile(rf"{_DAY}(?:(?:-|\.\.|/|:){_DAY})?")
_DATE_NUMBERS = range(1900_01_01, 2200_01_01)


def parse_days(days: str | int | date | Iterable[str | int | date]) -> list[int]:
    """Day numbers from a list such as `7,9-12` or `2024-01-30..2024-02-02`. Ranges of dates follow the calendar."""
    items = days.split(",") if isinstance(days, str) else days if isinstance(days, Iterable) else [days]
    try:
        numbers = list(islice(chain.from_iterable(map(_expand_item, items)), MAX_DAYS + 1))
        if len(numbers) > MAX_DAYS:
            raise ValueError(len(numbers))
    except ValueError:
        raise BidrayError(
            f"cannot read the days {days!r:.200}; name at most {MAX_DAYS:,} days, like 7,9-12 or 2024-01-30..2024-02-02"
        ) from None
    return numbers


def _expand_item(item: Any) -> Iterator[int]:
    """The day numbers of one day or one range. Raises ValueError if `item` is neither."""
    if isinstance(item, date):
        return iter([_to_number(item)])
    if isinstance(item, float) and item.is_integer():
        item = int(item)
    if not (match := _RANGE.fullmatch(str(item))):
        raise ValueError(item)
    first, last = _parse_day(match[1]), _parse_day(match[2] or match[1])
    if first > last:
        raise ValueError(item)
    if (first_date := _to_date(first)) and (last_date := _to_date(last)):
        return (_to_number(first_date + timedelta(offset)) for offset in range((last_date - first_date).days + 1))
    return iter(range(first, last + 1))


def _parse_day(text: str) -> int:
    return _to_number(date.fromisoformat(text)) if "-" in text else int(text)


def _to_number(day: date) -> int:
    return day.year * 10_000 + day.month * 100 + day.day


def _to_date(number: int) -> date | None:
    with suppress(ValueError):
        if number in _DATE_NUMBERS:
            return date.fromisoformat(str(number))
    return None
