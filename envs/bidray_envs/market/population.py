"""The logging population: a mix of simple bidders of varied quality, with exploration noise, dealt anew each day."""

from collections.abc import Sequence

import numpy as np

from bidray_envs.bidders import Bidder, Fixed, OnlineLp, Pid
from bidray_envs.features import Campaigns
from bidray_envs.forecast import Forecast
from bidray_envs.market.config import Market
from bidray_envs.streams import Purpose, Stream

_CEILING = 6.0  # the highest multiplier, over the target
_MEMORY = 0.8  # the correlation of a bidder's noise from one tick to the next


class Population:
    """A `Bidder` for every seat of `days`. What a seat does follows from the seed and its day alone."""

    def __init__(self, market: Market, seed: int, days: Sequence[int], forecast: Forecast) -> None:
        self._forecast = forecast
        streams = [Stream(seed, day, Purpose.POPULATION) for day in days]

        def uniform(low: float, high: float) -> np.ndarray:
            return np.concatenate([stream.uniform(low, high, market.advertisers) for stream in streams])

        odds = np.cumsum(market.population)
        kind = np.searchsorted(odds, uniform(0, odds[-1]))
        self._rows = [np.flatnonzero(kind == index) for index in range(len(odds))]
        fixed, even, aware, planners = self._rows

        def pacer(rows: np.ndarray, follow_traffic: bool) -> Pid:
            ranges = (0.2, 1.2), (0, 0.08), (0.7, 1.4), (0.9, 2.0), (0, 1), (0.8, 1.5)
            kp, ki, start, ceiling, slack_gain, haste = (uniform(*bounds)[rows] for bounds in ranges)
            return Pid(forecast, kp, ki, start, ceiling, slack_gain, haste, follow_traffic)

        multiples = uniform(0.7, 1.6)
        self._bidders: list[Bidder] = [
            Fixed(forecast, multiples[fixed]),
            pacer(even, follow_traffic=False),
            pacer(aware, follow_traffic=True),
            OnlineLp(forecast) if forecast.rest is not None else Fixed(forecast, multiples[planners]),
        ]
        shocks = np.concatenate([stream.normal(0, 1, market.ticks, market.advertisers) for stream in streams], axis=1)
        for tick in range(1, market.ticks):
            shocks[tick] = _MEMORY * shocks[tick - 1] + (1 - _MEMORY**2) ** 0.5 * shocks[tick]
        self._noise = np.exp(shocks * uniform(0, market.exploration))
        self._noise[:, planners] *= uniform(0.85, 1.25)[planners]

    def reset(self, campaigns: Campaigns) -> None:
        self._tick, self._highest = 0, _CEILING * self._forecast.unit(campaigns.target)
        for bidder, rows in zip(self._bidders, self._rows, strict=True):
            bidder.reset(campaigns[rows])

    def act(self, observation: np.ndarray) -> np.ndarray:
        multipliers = self._noise[self._tick].copy()
        for bidder, rows in zip(self._bidders, self._rows, strict=True):
            multipliers[rows] *= bidder.act(observation[rows])
        self._tick += 1
        return np.minimum(multipliers, self._highest)
