"""What a policy observes, built from per-tick totals. Simulation, import, replay and serving all use `History`."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

# One entry per campaign: a NumPy array, or a torch tensor when `History` is given torch.
Vector = Any

FEATURES = {
    "time_left": "Share of the day's ticks left, this one included",
    "budget_left": "Share of the budget left",
    "bid": "Mean bid over earlier ticks",
    "recent_bid": "Mean bid over the last three ticks",
    "price": "Mean least winning cost over earlier ticks",
    "value": "Mean value over earlier ticks",
    "conversion_rate": "Conversions per impression offered, over earlier ticks",
    "win_rate": "Slots won, shown or not, per impression offered, over earlier ticks",
    "recent_price": "Mean least winning cost over the last three ticks",
    "recent_value": "Mean value over the last three ticks",
    "recent_conversion_rate": "Conversions per impression offered, over the last three ticks",
    "recent_win_rate": "Slots won per impression offered, over the last three ticks",
    "value_now": "Mean value of this tick's impressions",
    "impressions_now": "Impressions in this tick",
    "recent_impressions": "Impressions in the last three ticks",
    "impressions": "Impressions in all earlier ticks",
    "budget": "The day's budget",
    "target": "Target cost per conversion; 0 for none",
    "spend": "Spend so far",
    "conversions": "Conversions so far",
    "expected": "Expected conversions (summed value of shown impressions) so far",
    "slack": "(target x expected conversions - spend) / budget; 0 without a target",
    "last_multiplier": "The last tick's multiplier",
    "last_spend": "The last tick's spend",
    "last_expected": "The last tick's expected conversions",
    "expected_rate": "Expected conversions per impression offered, over earlier ticks",
    "recent_expected_rate": "Expected conversions per impression offered, over the last three ticks",
}
COLUMN = {name: index for index, name in enumerate(FEATURES)}
STATE_SIZE = 16  # the leading features are AuctionNet's state, in its order
RECENT_TICKS = 3


@dataclass(frozen=True)
class Campaigns:
    """A batch of one-day campaigns."""

    budget: Vector
    target: Vector  # 0 for none
    category: Vector
    ticks: int

    def __len__(self) -> int:
        return len(self.budget)

    def __getitem__(self, rows: Any) -> Campaigns:
        return Campaigns(self.budget[rows], self.target[rows], self.category[rows], self.ticks)


class Tick(NamedTuple):
    """What happened to each campaign in one tick."""

    impressions: Vector  # offered; a campaign with none leaves no trace of this tick in its means
    mean_value: Vector
    multiplier: Vector
    mean_bid: Vector
    mean_price: Vector  # least winning cost
    wins: Vector
    spend: Vector
    conversions: Vector
    expected: Vector


class ArrayModuleUser:
    """Makes an object that holds NumPy or torch as `_xp` picklable and copyable; modules themselves are neither."""

    _xp: ModuleType

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_xp": self._xp.__name__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _xp=import_module(state["_xp"]))


class History(ArrayModuleUser):
    """The day so far for a batch of campaigns: call `observe`, then `record`, once a tick.

    Means are means of per-tick means, and 0 before the first tick. With `xp=torch` the features are differentiable.
    """

    def __init__(self, campaigns: Campaigns, xp: ModuleType = np) -> None:
        self.campaigns = campaigns
        self.tick = 0
        self._xp, self._stack = xp, np.array if xp is np else xp.stack  # np.stack takes three times as long
        zero = xp.zeros_like(campaigns.budget)
        self.spend = self.conversions = self.expected = self._seen = zero
        self._last = self._stack([zero] * 3)
        # Rows: bid, price, value, conversion rate, win rate, expected rate, impressions.
        self._sums = self._stack([zero] * 7)
        self._recent = [self._sums] * RECENT_TICKS

    @property
    def remaining(self) -> Vector:
        """The budget left, in money."""
        return (self.campaigns.budget - self.spend).clip(min=0)

    def observe(self, mean_value: Vector, impressions: Vector) -> Vector:
        """The (campaigns, features) observation before a tick with this traffic."""
        xp, budget, target, ticks = self._xp, self.campaigns.budget, self.campaigns.target, self.campaigns.ticks
        recent_sums = self._recent[0] + self._recent[1] + self._recent[2]
        bid, price, value, rate, wins, expected_rate = self._sums[:6] / self._seen.clip(min=1)
        recent = recent_sums[:6] / self._seen.clip(1, RECENT_TICKS)
        per_budget = 1 / xp.where(budget > 0, budget, 1.0)
        slack = (target > 0) * (target * self.expected - self.spend) * per_budget
        columns = [
            *(xp.full_like(budget, (ticks - self.tick) / ticks), self.remaining * per_budget),
            *(bid, recent[0], price, value, rate, wins, *recent[1:5]),
            *(mean_value, impressions, recent_sums[6], self._sums[6]),
            *(budget, target, self.spend, self.conversions, self.expected, slack, *self._last),
            *(expected_rate, recent[5]),
        ]
        return self._stack(columns).T

    def record(self, tick: Tick) -> None:
        xp = self._xp
        live = tick.impressions > 0
        each = 1 / tick.impressions.clip(min=1)
        rates = [tick.conversions * each, tick.wins * each, tick.expected * each]
        means = self._stack([tick.mean_bid, tick.mean_price, tick.mean_value, *rates, tick.impressions])
        recent = [*self._recent[1:], means]
        last = self._stack([tick.multiplier, tick.spend, tick.expected])
        if xp is not np or not live.all():  # on a GPU, asking would cost more than it saves
            means = means * live
            recent = [xp.where(live, new, old) for new, old in zip(recent, self._recent, strict=True)]
            last = xp.where(live, last, self._last)
        self._recent, self._last = recent, last
        self._sums = self._sums + means
        self._seen = self._seen + live
        self.spend = self.spend + tick.spend
        self.conversions = self.conversions + tick.conversions
        self.expected = self.expected + tick.expected
        self.tick += 1
