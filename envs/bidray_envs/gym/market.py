"""`bidray/Market-v0`: one seat of the live market, against the logging population, which reacts."""

from os import PathLike
from typing import Any

import numpy as np

from bidray_envs.errors import BidrayError
from bidray_envs.features import Campaigns, Tick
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
from bidray_envs.market import LiveDays, Market, load_market
from bidray_envs.market.simulate import market_forecast, population

MAX_SEATS, MAX_STEPS = 1 << 18, 1 << 24  # over all the days of a batch: advertisers, and advertisers x ticks
MarketName = str | PathLike[str] | Market


def configure(name: MarketName, given: dict[str, Any], days: int = 1) -> tuple[Market, EnvSettings, Usual]:
    """Keywords that are not the environment's own settings are the market's."""
    own = {key: value for key, value in given.items() if key in EnvSettings.model_fields}
    market = load_market(name, {key: value for key, value in given.items() if key not in own})
    if days * market.advertisers > MAX_SEATS:
        raise BidrayError(f"num_envs x advertisers is above the limit of {MAX_SEATS:,}")
    if days * market.advertisers * market.ticks > MAX_STEPS:
        raise BidrayError(f"num_envs x advertisers x ticks is above the limit of {MAX_STEPS:,}")
    return market, EnvSettings.parse(own), Usual(market_forecast(market), market.mean_value)


class MarketVectorEnv(BiddingVectorEnv):
    """Each campaign has a market day of its own. Each reset draws new days and seats, unless its options `seed` (as in
    `bidray simulate`), `day` and `seat` name them.
    """

    options = ("seed", "day", "seat")

    def __init__(self, num_envs: int = 1, *, market: MarketName = "sparse", **settings: Any) -> None:
        make_options = pop_make_options(settings)
        self.market, parsed, usual = configure(market, settings, check_count(num_envs))
        super().__init__(num_envs, parsed, usual, make_options)

    def _begin(self, **options: Any) -> tuple[Campaigns, Info]:
        count, seats, random = self.num_envs, self.market.advertisers, self.np_random
        given = {"seed": random.integers(1 << 63), "day": np.arange(count), "seat": random.integers(seats, size=count)}
        given |= options
        seed = int(chosen("seed", given["seed"], 1, 1 << 63)[0])
        day, seat = chosen("day", given["day"], count, MAX_DAYS), chosen("seat", given["seat"], count, seats)
        self._rows, scales = np.arange(count) * seats + seat, np.ones(count * seats)
        scales[self._rows] = self.settings.budget_scale
        self._live = LiveDays(self.market, seed, day.tolist(), budget_scale=scales)
        self._rivals = population(self.market, seed, day.tolist())
        self._rivals.reset(self._live.campaigns)
        return self._live.campaigns[self._rows], {"seed": np.full(count, seed), "day": day, "seat": seat}

    def _observe(self) -> np.ndarray:
        self._everyone = self._live.observe()
        return self._everyone[self._rows]

    def _bid(self, multipliers: np.ndarray) -> Tick:
        everyone = self._rivals.act(self._everyone)
        everyone[self._rows] = multipliers
        return Tick(*(column[self._rows] for column in self._live.step(everyone)))


class MarketEnv(BiddingEnv):
    def __init__(self, market: MarketName = "sparse", **settings: Any) -> None:
        super().__init__(MarketVectorEnv(market=market, **settings))
