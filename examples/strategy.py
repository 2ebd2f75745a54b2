"""A strategy class as AuctionNet has them: it sees every impression and returns a bid for each.

bidray evaluate examples/strategy.py:EvenSpender --data DATASET
"""

import numpy as np


class EvenSpender:
    """Bids the multiplier that, on the last tick's impressions, would have spent an even share of the budget left."""

    def __init__(self, budget=100, name="EvenSpender", cpa=2, category=1, ticks=48):
        self.budget, self.name, self.cpa, self.category, self.ticks = budget, name, cpa, category, ticks
        self.reset()

    def reset(self):
        self.remaining_budget = self.budget

    def bidding(
        self,
        timeStepIndex,
        pValues,
        pValueSigmas,
        historyPValueInfo,
        historyBid,
        historyAuctionResult,
        historyImpressionResult,
        historyLeastWinningCost,
    ):
        ticks_with_traffic = [tick for tick, bids in enumerate(historyBid) if len(bids)]
        if not ticks_with_traffic:
            return self.cpa * pValues
        prices = historyLeastWinningCost[ticks_with_traffic[-1]]
        ratios = prices / np.maximum(historyPValueInfo[ticks_with_traffic[-1]][:, 0], 1e-12)
        order = np.argsort(ratios)
        allowance = self.remaining_budget / max(self.ticks - timeStepIndex, 1)
        bought = min(np.searchsorted(np.cumsum(prices[order]), allowance), len(order) - 1)
        return min(ratios[order[bought]], 1.2 * self.cpa) * pValues
