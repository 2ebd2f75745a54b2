"""`bidray/Replay-v0`: bid against the logged prices of a dataset's advertiser-days."""

from copy import copy
from os import PathLike
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from bidray_envs.dataset import Dataset, parse_days
from bidray_envs.errors import BidrayError
from bidray_envs.features import Campaigns, Tick
from bidray_envs.forecast import Forecast
from bidray_envs.gym.base import (
    BiddingEnv,
    BiddingVectorEnv,
    EnvSettings,
    Info,
    Usual,
    check_count,
    chosen,
    pop_make_options,
)
from bidray_envs.limits import MAX_DAYS
from bidray_envs.replay import Replay, check_replayable

_USUAL_DAYS = 10


class ReplaySettings(EnvSettings):
    split: str = "train"
    """The days that episodes are drawn from: train, validation, test or all."""
    days: str | int | Annotated[list[int], Field(max_length=MAX_DAYS)] | None = None
    """Those days by number, such as `7-20`, in place of `split`."""


class ReplayVectorEnv(BiddingVectorEnv):
    """Each reset draws episodes at random. Its options `episode` (places in `self.episodes`) and `seed` (of the
    conversions) choose them instead.
    """

    options = ("episode", "seed")

    def __init__(self, num_envs: int = 1, *, data: str | PathLike[str], **settings: Any) -> None:
        make_options = pop_make_options(settings)
        parsed, dataset = ReplaySettings.parse(settings), Dataset.open(data)
        check_replayable(dataset)
        super().__init__(check_count(num_envs), parsed, _usual(dataset), make_options)
        days = dataset.split(parsed.split) if parsed.days is None else dataset.check_days(parse_days(parsed.days))
        self.episodes = dataset.mapped(days)
        self._source = dataset.root, days, dataset.fingerprint(days)

    def __getstate__(self) -> Info:
        """A copy maps the episodes again, since they may not fit in memory."""
        state: Info = vars(self) | {"episodes": None}
        if "_day" in state:
            state["_day"] = copy(self._day)
            del state["_day"].curves
        return state

    def __setstate__(self, state: Info) -> None:
        vars(self).update(state)
        root, days, fingerprint = self._source
        dataset = Dataset.open(root)
        if dataset.fingerprint(dataset.check_days(days)) != fingerprint:
            raise BidrayError(f"the dataset at {root} has changed since this environment was pickled")
        self.episodes = dataset.mapped(days)
        if "_day" in state:
            assert self.episodes.curves
            self._day.curves = self.episodes.curves

    def _begin(self, **options: Any) -> tuple[Campaigns, Info]:
        episodes, random = self.episodes, self.np_random
        drawn = {"episode": random.integers(len(episodes), size=self.num_envs), "seed": random.integers(1 << 63)}
        given = drawn | options
        rows = chosen("episode", given["episode"], self.num_envs, len(episodes))
        self._day = Replay(episodes, self.settings.budget_scale, chosen("seed", given["seed"], 1, 1 << 63)[0], rows)
        return self._day.campaigns, {
            "episode": rows,
            "day": episodes.day[rows],
            "advertiser": episodes.advertiser[rows],
        }

    def _observe(self) -> np.ndarray:
        return self._day.observe()

    def _bid(self, multipliers: np.ndarray) -> Tick:
        return self._day.step(multipliers)


def _usual(dataset: Dataset) -> Usual:
    """From the first training days, whichever are played, so that an agent sees every split on one scale."""
    days = dataset.split("train")[:_USUAL_DAYS]
    records = [dataset.records[day] for day in days]
    value = sum(day.value for day in records) / max(sum(day.impressions for day in records), 1)
    return Usual(Forecast.of(dataset.scan(days)), value or 1.0)


class ReplayEnv(BiddingEnv):
    def __init__(self, data: str | PathLike[str], **settings: Any) -> None:
        super().__init__(ReplayVectorEnv(data=data, **settings))
