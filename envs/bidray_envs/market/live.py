"""Market days in progress. Several days run in step, so that bidders decide for all of them in one batch."""

from collections.abc import Mapping, Sequence

import numpy as np

from bidray_envs.bidders import checked
from bidray_envs.features import Campaigns, History, Tick
from bidray_envs.grid import Curves
from bidray_envs.market import kernel
from bidray_envs.market.config import Market
from bidray_envs.market.draws import draw_day
from bidray_envs.market.ranking import padded
from bidray_envs.market.rules import Rules
from bidray_envs.market.settling import Log
from bidray_envs.streams import BLOCK

VALUE_BYTES = 96 << 20  # values wait here between `observe` and `step`; a tick that does not fit is drawn twice
_NO_BIDS, _NO_LOG = np.zeros(0, np.float32), Log.empty(0, 0)


class LiveDays:
    """Call `observe`, then `step`, once a tick. Row `index x advertisers + seat` is that seat on `days[index]`."""

    def __init__(
        self,
        market: Market,
        seed: int,
        days: Sequence[int],
        curves: bool = False,
        budget_scale: float | np.ndarray = 1.0,
    ) -> None:
        self.market, self.days = market, days
        self.draws = [draw_day(market, seed, day) for day in days]
        seats = market.advertisers
        self.campaigns = Campaigns(
            budget=np.concatenate([draws.budget for draws in self.draws]) * budget_scale,
            target=np.concatenate([draws.target for draws in self.draws]),
            category=np.tile(np.arange(seats) // market.category_size, len(days)),
            ticks=market.ticks,
        )
        self.history = History(self.campaigns)
        self.remaining = self.campaigns.budget.copy()
        self.curves = Curves.empty(len(self.campaigns) if curves else 0, market.ticks)
        self.logs: list[Log] = []
        self._rules = Rules.of(market)
        self._volume = np.repeat([draws.volume for draws in self.draws], seats, axis=0).T.astype(float)
        width = padded(seats) * BLOCK
        blocks = min(-(-int(self._volume.max()) // BLOCK), max(VALUE_BYTES // (4 * width * len(days)), 1))
        self._values = np.zeros((len(days), blocks, width), np.float32)
        self._value_sums = np.zeros((len(days), seats))
        self._surveyed = -1

    def _traffic(self) -> tuple[np.ndarray, np.ndarray]:
        """The coming tick's mean value and impressions, per row."""
        tick = self.history.tick
        if self._surveyed != tick:
            self._surveyed = tick
            for draws, values, sums in zip(self.draws, self._values, self._value_sums, strict=True):
                pieces = range(0, -(-draws.volume[tick] // BLOCK), len(values))
                sums[:] = sum(kernel.survey(draws, tick, first, values) for first in pieces)
        return self._value_sums.ravel() / self._volume[tick], self._volume[tick]

    def observe(self) -> np.ndarray:
        """(rows, features). After the last tick, the features of the coming traffic are 0."""
        if self.history.tick == self.market.ticks:
            return self.history.observe(np.zeros_like(self.remaining), np.zeros_like(self.remaining))
        return self.history.observe(*self._traffic())

    def step(self, multipliers: np.ndarray, bids: Mapping[int, np.ndarray] | None = None, log: bool = False) -> Tick:
        """Auction the tick. `bids` gives one bid per impression for at most one row a day; `log` fills `self.logs`."""
        multipliers = checked(multipliers, len(self.campaigns), "multipliers") * (
            self.remaining >= self.market.min_budget
        )
        tick, seats = self.history.tick, self.market.advertisers
        mean_value, impressions = self._traffic()
        own = {row // seats: (row % seats, row_bids) for row, row_bids in (bids or {}).items()}
        totals = np.empty((len(self.campaigns), 6))
        self.logs = []
        for index, draws in enumerate(self.draws):
            rows = slice(index * seats, (index + 1) * seats)
            seat, seat_bids = own.get(index, (-1, _NO_BIDS))
            if seat >= 0:
                seat_bids = checked(seat_bids, draws.volume[tick], "bids").astype(np.float32)
            self.logs.append(Log.empty(draws.volume[tick], seats) if log else _NO_LOG)
            kernel.run_tick(
                *(self._rules, draws, tick, self._values[index], self._value_sums[index]),
                *(multipliers[rows], seat, seat_bids, self.remaining[rows], totals[rows]),
                *(Curves(self.curves.centre[rows], self.curves.table[rows]), self.logs[-1]),
            )
        bid_sum, wins, spend, conversions, expected, least_sum = totals.T
        mean_bid = bid_sum / impressions
        for row in bids or ():
            multipliers[row] = mean_bid[row] / mean_value[row] if mean_value[row] > 0 else 0
        outcome = mean_bid, least_sum / impressions, wins, spend, conversions, expected
        result = Tick(impressions, mean_value, multipliers, *outcome)
        self.history.record(result)
        return result
