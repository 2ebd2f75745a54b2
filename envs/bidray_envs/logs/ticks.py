"""The number of ticks in a day of an impression log."""

from collections.abc import Collection

from bidray_envs.errors import BidrayError
from bidray_envs.logs.day_totals import DayTotals
from bidray_envs.logs.steps import DEFAULT_TICKS

_HOURS = 24
_MAX_SAMPLE_TICKS = 4


def infer_tick_count(days: Collection[DayTotals], first_tick: int) -> int:
    """A day ends with the log's last tick. Raises if nothing in the log confirms that, as it may be a slice."""
    tick_count = max(day.last_tick for day in days) + 1
    full_days = [day for day in days if day.first_tick == 0 and day.last_tick == tick_count - 1]
    is_marked = any(day.advertisers.count > 1 and not day.ends_openly for day in full_days)
    if tick_count % _HOURS == 0 or len(full_days) > 1 or is_marked:
        return tick_count
    if tick_count <= _MAX_SAMPLE_TICKS:  # the first lines of a file, too few to be a day
        return DEFAULT_TICKS
    lowest_tick = min(day.first_tick for day in days)
    example = (
        f"--ticks {tick_count}, or --ticks {DEFAULT_TICKS * -(-tick_count // DEFAULT_TICKS)} if the log is a slice"
    )
    if lowest_tick and not first_tick and (tick_count - 1) % _HOURS == 0:
        example = f"--ticks {tick_count - 1} --first-tick 1 if ticks count from 1"
    raise BidrayError(
        f"timeStepIndex runs from {lowest_tick + first_tick} to {tick_count - 1 + first_tick}, which does not say how "
        f"many ticks a day has; pass --ticks, as in {example}"
    )
