"""From rows sorted by day, advertiser and tick to the grid of `Episodes`: what both kinds of file share."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from bidray_envs.limits import MAX_ADVERTISERS, MAX_DAY_STEPS
from bidray_envs.logs.columns import TITLES
from bidray_envs.logs.values import ContentError, count_true

DEFAULT_TICKS = 48
CAMPAIGN = ("category", "budget", "target")
MIXED_RATIO = 5  # dense and sparse days differ tenfold, in values and in targets
_SAME = 1e-5  # relative difference within which two budgets or targets are one
_FLOAT32_NOISE = 2.5e-7


def least_budget(budget: np.ndarray | float) -> np.ndarray:
    """AuctionNet stops a campaign with less than 0.1 left. Small budgets get a smaller floor."""
    return np.minimum(0.1, 0.01 * budget)


def check_size(day: int, advertisers: int, ticks: int) -> None:
    if advertisers > MAX_ADVERTISERS or advertisers * ticks > MAX_DAY_STEPS:
        raise ContentError(
            f"{{}}: day {day} has at least {advertisers:,} advertisers and {ticks:,} ticks; the limits are "
            f"{MAX_ADVERTISERS:,} advertisers and {MAX_DAY_STEPS:,} advertisers x ticks",
            {"day": day},
        )


class Steps:
    """The ticks that a log has of each advertiser-day. `low` and `high` bound each `CAMPAIGN` column in each step.

    `rollout` numbers the episodes of an advertiser-day that has several.
    """

    def __init__(
        self,
        keys: tuple[np.ndarray, np.ndarray, np.ndarray],
        ticks: int,
        low: Mapping[str, np.ndarray],
        high: Mapping[str, np.ndarray],
        repairs: Counter[str],
        rollout: np.ndarray | None = None,
    ) -> None:
        day, advertiser, self.tick = keys
        self.ticks, self._repairs = ticks, repairs
        self.first = np.append(True, (np.diff(day) != 0) | (np.diff(advertiser) != 0))
        if rollout is not None:
            self.first[1:] |= np.diff(rollout) != 0
        self.last = np.append(self.first[1:], True)
        self.episode, self.starts = np.cumsum(self.first) - 1, np.flatnonzero(self.first)
        self.day, self.advertiser = day[self.starts], advertiser[self.starts]
        for number, count in zip(*np.unique(self.day, return_counts=True), strict=True):
            check_size(number, count, ticks)
        category, budget, target = (self._constant(name, low[name], high[name]) for name in CAMPAIGN)
        if np.isnan(budget).any():
            owner = self._owner(int(np.isnan(budget).argmax()))
            raise ContentError("{}: budget is empty in every row of this advertiser's day; fill it in", owner)
        self.category = np.nan_to_num(category).astype(np.int64)
        self.budget, self.target = self._tidy("budgets", budget), self._tidy("targets", np.nan_to_num(target))
        repairs["campaigns with no CPA target"] += count_true(self.target == 0)
        repairs["trajectories that start after tick 0"] += count_true(self.tick[self.first])
        gaps = np.diff(self.tick)[~self.first[1:]] - 1
        repairs["ticks missing inside a trajectory"] += int(gaps.sum())

    def _owner(self, episode: int) -> dict[str, float]:
        return {"day": self.day[episode], "advertiser": self.advertiser[episode]}

    def _constant(self, name: str, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        low, high = np.fmin.reduceat(low, self.starts), np.fmax.reduceat(high, self.starts)
        differs = high - low > (0 if name == "category" else _SAME * high)
        if differs.any():
            episode = int(differs.argmax())
            owner = self._owner(episode)
            raise ContentError(
                f"{{}}: {TITLES[name]} is {high[episode]:.10g}, but {low[episode]:.10g} at {{}} for the same "
                f"advertiser and day; a campaign has one {TITLES[name]} a day, so if it was edited during the day, "
                "write the final value in all of its rows, or leave the day out with --exclude-days",
                owner | {name: high[episode]},
                owner | {name: low[episode]},
            )
        return high

    def _tidy(self, what: str, amounts: np.ndarray) -> np.ndarray:
        """Take off the noise that a passage through float32 or through text leaves, as in 69.99999."""
        distinct, which = np.unique(amounts, return_inverse=True)
        short, long = (np.array([float(f"{amount:.{digits}g}") for amount in distinct]) for digits in (6, 12))
        tidy = np.where(np.abs(short - distinct) <= _FLOAT32_NOISE * distinct, short, long)
        self._repairs[f"{what} cleared of rounding noise"] += count_true((tidy != long)[which])
        return tidy[which] + 0.0

    def spread(self, values: np.ndarray) -> np.ndarray:
        """(episodes, ticks, ...) from one entry per step."""
        grid = np.zeros((len(self.starts), self.ticks, *values.shape[1:]), values.dtype)
        grid[self.episode, self.tick] = values
        return grid

    def frame(self, done: np.ndarray, remaining: np.ndarray) -> dict[str, Any]:
        """The fields of `Episodes` that say whose each is and where it ends. `done` is NaN where the log is silent."""
        spent = remaining < least_budget(self.budget[self.episode])
        terminated = np.where(np.isnan(done), spent, done > 0) | (self.tick == self.ticks - 1)
        truncated = self.last & ~terminated
        self._repairs["trajectories that end early"] += count_true(truncated)
        self._repairs["ticks kept after a campaign was done"] += count_true(terminated & ~self.last)
        return {
            **{name: getattr(self, name) for name in ("day", "advertiser", *CAMPAIGN)},
            "present": self.spread(np.ones(len(self.tick), bool)),
            "terminated": self.spread(terminated),
            "truncated": self.spread(truncated),
        }
