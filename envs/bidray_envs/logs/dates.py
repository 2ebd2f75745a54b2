"""Days written as dates, in the spellings of ISO 8601 and of spreadsheets."""

import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, time
from functools import cache, lru_cache
from typing import Literal

from bidray_envs.logs.numbers import CellError

DateOrder = Literal["day-first", "month-first"]

_MIDNIGHT = re.compile(r"[,\s]+(?:0?0:00(?::00(?:\.0+)?)?(?:\s*UTC)?|12:00(?::00)?\s*AM)$", re.IGNORECASE)
_SEPARATORS = re.compile(r"[-/.,\s年月日]+")
_DOTTED_DATE = re.compile(r"\d{1,2}\.\s?\d{1,2}\.\s?\d{2,4}")
# Applied after `_SEPARATORS` have become spaces.
_DAY_FIRST_FORMATS = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST_FORMATS = ("%m %d %Y", "%m %d %y")
_UNAMBIGUOUS_FORMATS = (
    "%Y %m %d",
    *(f"{weekday}{day_and_month} {year}"
      for weekday in ("", "%a ", "%A ")
      for day_and_month in ("%d %b", "%d %B", "%b %d", "%B %d")
      for year in ("%Y", "%y")),
)  # fmt: skip


def _to_day_number(moment: datetime) -> int:
    return moment.year * 10_000 + moment.month * 100 + moment.day


def _parse_formats(fields: str, formats: Iterable[str]) -> int | None:
    for date_format in formats:
        with suppress(ValueError):
            return _to_day_number(datetime.strptime(fields, date_format))
    return None


@lru_cache(maxsize=4096)
def _read_both_orders(cell: str) -> tuple[int | None, int | None]:
    """The date as a number such as 20240131, read day first and month first. None where that gives no date."""
    with suppress(ValueError):
        moment = datetime.fromisoformat(cell)
        day = _to_day_number(moment) if moment.time() == time() else None
        return day, day
    date = _MIDNIGHT.sub("", cell)
    fields = _SEPARATORS.sub(" ", date).strip()
    day_first, month_first = _parse_formats(fields, _DAY_FIRST_FORMATS), _parse_formats(fields, _MONTH_FIRST_FORMATS)
    if day_first and _DOTTED_DATE.fullmatch(date):  # no locale writes the month first with dots
        return day_first, day_first
    if day_first or month_first:
        return day_first, month_first
    day = _parse_formats(fields, _UNAMBIGUOUS_FORMATS)
    return day, day


class DateParser:
    """Parses dates. For one such as 03/04/2024 it uses `order`, or else the one order that all other dates allow.

    `scan_day_cells` reads the day column of every input file. It is called at most once, at the first such date.
    """

    def __init__(self, order: DateOrder | None, scan_day_cells: Callable[[], Iterable[str]]) -> None:
        self._get_order = cache(lambda: order or _infer_order(scan_day_cells()))
        self._lock = threading.Lock()

    def parse_cell(self, cell: str) -> int | None:
        """A number such as 20240131, or None if `cell` is not a date."""
        day_first, month_first = _read_both_orders(cell)
        if not day_first or not month_first or day_first == month_first:
            return day_first or month_first
        with self._lock:
            order = self._get_order()
        if order is None:
            raise CellError(
                f"which is {day_first} with --date-order day-first and {month_first} with --date-order month-first; "
                "pass one"
            )
        return day_first if order == "day-first" else month_first


def _infer_order(cells: Iterable[str]) -> DateOrder | None:
    orders = set[DateOrder]()
    for day_first, month_first in map(_read_both_orders, cells):
        if bool(day_first) != bool(month_first):
            orders.add("day-first" if day_first else "month-first")
    return orders.pop() if len(orders) == 1 else None
