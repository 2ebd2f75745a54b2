"""A bidray policy behind AuctionNet's strategy protocol."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np

from bidray_algos.serving.served import Day, ServedPolicy, load_policy

PerTick = Sequence[np.ndarray]


def auctionnet_strategy(
    policy_path: str | PathLike[str],
    budget: float = 100,
    name: str = "BidrayStrategy",
    cpa: float = 2,
    category: int = 1,
    **limits: Any,
) -> AuctionNetStrategy:
    """An agent for AuctionNet's runners, with the arguments of its base class. `limits` go to `load_policy`."""
    return AuctionNetStrategy(load_policy(policy_path, **limits), budget, name, cpa, category)


class AuctionNetStrategy:
    """All that the policy knows of the day comes from the histories, so `bidding` may be called at any tick."""

    def __init__(self, policy: ServedPolicy, budget: float, name: str, cpa: float, category: int) -> None:
        self.policy, self.budget, self.name, self.cpa, self.category = policy, budget, name, cpa, category
        self.about = policy.about
        self.reset()

    def reset(self) -> None:
        self.remaining_budget = self.budget
        self.day: Day | None = None
        self._campaign, self._read = (self.budget, self.cpa), 0

    def bidding(
        self,
        timeStepIndex: int,
        pValues: np.ndarray,
        pValueSigmas: np.ndarray,
        historyPValueInfo: PerTick,
        historyBid: PerTick,
        historyAuctionResult: PerTick,
        historyImpressionResult: PerTick,
        historyLeastWinningCost: PerTick,
    ) -> np.ndarray:
        values, day = np.asarray(pValues, float), self.day
        # A day goes on only if its last tick has since joined the histories. Anything else is read from the start.
        going_on = day and day.tick < timeStepIndex and self._read < len(historyBid)
        if not (day and going_on and self._campaign == (self.budget, self.cpa)):
            day = self.policy.start(self.budget, self.cpa)
            self._campaign, self._read, going_on = (self.budget, self.cpa), 0, False
        self.day = None
        histories = historyPValueInfo, historyBid, historyAuctionResult, historyImpressionResult
        for index in range(self._read, len(historyBid)):
            totals = _totals(*(history[index] for history in (*histories, historyLeastWinningCost)))
            if not (going_on and index == self._read):
                day.decide(totals["mean_value"], totals["impressions"])
            day.record(**totals)
        while day.tick < timeStepIndex:  # ticks without impressions
            day.decide(0, 0)
            day.record(spend=0, expected=0, wins=0, mean_price=0, conversions=0)
        multiplier = day.decide(_mean(values[np.isfinite(values)]), len(values)).multiplier
        self.day, self._read = day, len(historyBid)
        return np.nan_to_num(multiplier * values, posinf=0).clip(min=0)


def _mean(amounts: np.ndarray) -> float:
    return amounts.sum() / max(len(amounts), 1)


def _totals(*tick: np.ndarray) -> dict[str, Any]:
    offered, bids, auction, impression, prices = (np.asarray(entry, float) for entry in tick)
    values, (won, slot, cost) = offered.reshape(-1, 2)[:, 0], auction.reshape(-1, 3).T
    shown, converted = impression.reshape(-1, 2).T
    # The offline runner repeats the conversions in the exposure column. It shows every win, all of them in slot 1.
    if np.array_equal(shown, converted):
        shown = np.maximum(shown, slot == 1)
    return {
        "impressions": len(values),
        "mean_value": _mean(values),
        "multiplier": bids.sum() / (values.sum() or 1),
        "mean_price": _mean(prices),
        "wins": won.sum(),
        "spend": (cost * shown).sum(),
        "conversions": converted.sum(),
        "expected": (values * shown).sum(),
    }
