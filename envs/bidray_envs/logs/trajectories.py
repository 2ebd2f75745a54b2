"""Trajectory files: states are taken as they are, and each tick's spend and price worked out from them."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import IO

import numpy as np
import pyarrow as pa

from bidray_envs.episodes import Episodes
from bidray_envs.features import COLUMN, STATE_SIZE
from bidray_envs.limits import MAX_TICKS
from bidray_envs.logs.columns import COLUMNS
from bidray_envs.logs.options import ImportSettings
from bidray_envs.logs.rollouts import rename_rollouts, sort_rollouts
from bidray_envs.logs.states import parse_states
from bidray_envs.logs.steps import CAMPAIGN, DEFAULT_TICKS, Steps
from bidray_envs.logs.values import Rows, count_true, refuse

STEPS_AT_ONCE = 1 << 17
_NOISE = 2e-7  # of the budget: what float32 leaves of a difference between two amounts

# Differences are taken of `left` and `mean_price`, so those are kept in full, as is their value after the tick.
_RECORD = np.dtype(
    [
        *((name, np.int64) for name in ("day", "advertiser", "tick")),
        *((name, np.float64) for name in (*CAMPAIGN, "left", "next_left", "mean_price", "next_mean_price")),
        *((name, np.float32) for name in ("total_spend", "action", "reward", "expected", "done")),
        ("state", np.float32, STATE_SIZE),
    ]
)


class TrajectoryLog:
    names = COLUMNS["trajectories"].keys() - {"total_conversions"}

    def __init__(self, settings: ImportSettings, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._days: list[np.ndarray] = []
        self._latest = (0, 1.0)  # the highest tick, and the time left at it
        self._has_history = self._has_prices = False
        self._linked = False  # rows have a `next_state`, so one without is the last that `realAllCost` covers

    def clean(self, rows: Rows, states: dict[str, pa.Array]) -> None:
        for name in ("total_spend", "action", "reward", "expected"):
            rows.check(name)
        rows.check("done", 0, 1, whole=True)
        rows.fill("action", 0, "no bid")
        rows.fill("reward", 0, "0")
        rows.fill("expected", rows["reward"], "reward says")
        state = parse_states(states["state"], "state")
        refuse(np.isnan(state[:, 0]), "state is empty; fill it in or drop the row")
        after = np.full_like(state, np.nan)
        if "next_state" in states:  # half the file, and needed only where the next row is not the next tick
            rows.columns["linked"] = states["next_state"].is_valid().to_numpy(zero_copy_only=False)
            follows = (np.diff(rows["tick"]) == 1) & (np.diff(rows["advertiser"]) == 0) & (np.diff(rows["day"]) == 0)
            needed = pa.array(np.arange(len(rows)), mask=np.append(follows, False))
            after = parse_states(states["next_state"].take(needed), "next_state")
        columns = rows.columns
        columns["state"] = state
        for name, feature in (("left", COLUMN["budget_left"]), ("mean_price", COLUMN["price"])):
            columns[name], columns[f"next_{name}"] = state[:, feature], after[:, feature]
        records = np.empty(len(rows), _RECORD)
        for name in _RECORD.names or ():
            records[name] = rows[name]
        columns["records"] = records

    def add(self, rows: Rows) -> None:
        self._scratch.write(rows["records"].data)
        self._days.append(rows["day"])
        tick, state = rows["tick"], rows["state"]
        self._latest = max(self._latest, (int(tick.max()), state[tick == tick.max(), COLUMN["time_left"]].max()))
        self._has_history |= bool(state[:, COLUMN["impressions"]].any())
        self._linked |= bool((rows["linked"] == 1).any())
        self._has_prices |= bool(rows["mean_price"].any())

    def ticks(self) -> tuple[int, str | None]:
        tick, time_left = self._latest
        stated = round(tick / (1 - time_left)) if tick and time_left < 1 else DEFAULT_TICKS
        if tick < stated <= MAX_TICKS:
            return stated, None
        ticks = max(tick + 1, DEFAULT_TICKS)
        return (
            ticks,
            f"the states' time left implies {stated} ticks a day and the rows {ticks}; states are kept as given",
        )

    def why_no_prices(self) -> str | None:
        return "every state has a least winning cost of 0" if self._has_history and not self._has_prices else None

    def episodes(self, ticks: int, repairs: Counter[str], advertiser_names: dict[int, str]) -> Iterator[Episodes]:
        """Whole days, in order. Rollouts after an advertiser-day's first add their names to `advertiser_names`."""
        self._scratch.flush()
        day, self._days = np.concatenate(self._days), []
        order = np.argsort(day, kind="stable")
        starts = np.flatnonzero(np.diff(day[order], prepend=-1))
        for start, end in pairwise([*starts[np.diff(starts // STEPS_AT_ONCE, prepend=-1) > 0], len(order)]):
            records = np.memmap(self._scratch, _RECORD, "r")[np.sort(order[start:end])]
            row_count = len(records)
            records, rollout = sort_rollouts(records)
            repairs["rows dropped as copies of another rollout's"] += row_count - len(records)
            for group in _groups(records, rollout, ticks):
                steps = _build_steps(records[group], rollout[group], ticks, repairs)
                episodes = _episodes(records[group], steps, self.why_no_prices() is None, self._linked, repairs)
                numbers = rollout[group][steps.starts]
                repairs["further rollouts of an advertiser's day, kept as advertisers of their own"] += count_true(
                    numbers
                )
                yield rename_rollouts(episodes, numbers, advertiser_names)


def _groups(records: np.ndarray, rollout: np.ndarray, ticks: int) -> list[slice]:
    """Cut between days so that the grids stay small even where trajectories are far shorter than a day."""
    new_day = np.diff(records["day"], prepend=-1) != 0
    new_episode = new_day | (np.diff(records["advertiser"], prepend=-1) != 0) | (np.diff(rollout, prepend=0) != 0)
    room = np.cumsum(new_episode) * ticks
    starts = np.flatnonzero(new_day)
    cuts = starts[1:][np.diff(room[starts] // (2 * STEPS_AT_ONCE)) > 0]
    return [slice(start, end) for start, end in pairwise([0, *cuts, len(records)])]


def _build_steps(records: np.ndarray, rollout: np.ndarray, ticks: int, repairs: Counter[str]) -> Steps:
    campaign = {name: records[name] for name in CAMPAIGN}
    return Steps((records["day"], records["advertiser"], records["tick"]), ticks, campaign, campaign, repairs, rollout)


def _episodes(records: np.ndarray, steps: Steps, priced: bool, linked: bool, repairs: Counter[str]) -> Episodes:
    gap = np.append(np.diff(steps.tick), 0)  # to the next row

    def after(name: str) -> np.ndarray:
        """A feature once the tick is over: in the next tick's row, else in `next_state`, else in a later row."""
        later, stated = np.where(steps.last, np.nan, np.roll(records[name], -1)), records[f"next_{name}"]
        return np.where((~steps.last & (gap == 1)) | np.isnan(stated), later, stated)

    budget, left, state = steps.budget[steps.episode], records["left"], records["state"]
    frame = steps.frame(records["done"], left * budget)
    now, so_far = (state[:, COLUMN[name]].astype(float) for name in ("impressions_now", "impressions"))
    # `realAllCost` covers the ticks that the states cover: those of the rows, or all if the first has a history.
    has_history = (so_far[steps.starts] > 0)[steps.episode]
    opening = np.where(has_history, 1, left[steps.starts][steps.episode])
    rest = records["total_spend"] - (opening - left) * budget
    rest = np.where(rest < _NOISE * budget, 0, rest)
    rest[frame["truncated"][steps.episode, steps.tick] & (not linked)] = np.nan
    spend = (left - after("left")) * budget
    spend = np.where(np.isnan(spend), rest, spend)
    repairs["last ticks of unknown spend, read as 0"] += count_true(np.isnan(spend))
    repairs["ticks in which the budget left rose, read as no spend"] += count_true(spend < -_NOISE * budget)
    # The state's price is a mean over the earlier ticks that had impressions, whether or not the file has their rows.
    grew = np.where(np.roll(so_far, -1) > (so_far + now) * (1 + _NOISE), gap, 1)
    counted = np.cumsum(grew) - grew
    earlier = counted - counted[steps.starts][steps.episode] + has_history * steps.tick[steps.starts][steps.episode]
    price = after("mean_price") * (earlier + 1) - records["mean_price"] * earlier
    price[(grew > 1) & np.isnan(records["next_mean_price"]) | (not priced)] = np.nan
    return Episodes(
        **frame,
        state=steps.spread(state),
        action=steps.spread(records["action"]),
        spend=steps.spread(np.nan_to_num(spend).clip(min=0)),
        conversions=steps.spread(records["reward"]),
        expected=steps.spread(records["expected"]),
        price=steps.spread(price.clip(min=0)),
    )
