"""The auction's rules in the form that compiled code takes."""

from typing import NamedTuple

import numpy as np

from bidray_envs.market.config import Market


class Rules(NamedTuple):
    shown: tuple[np.float32, ...]  # per slot; a tuple, so that the kernel is compiled for the number of slots
    weights: np.ndarray  # see `price_weights`
    reserve: np.float32
    min_budget: float

    @staticmethod
    def of(market: Market) -> Rules:
        weights = price_weights(market.pricing, market.shown).astype(np.float32)
        return Rules(tuple(map(np.float32, market.shown)), weights, np.float32(market.reserve), market.min_budget)


def price_weights(pricing: str, shown: np.ndarray) -> np.ndarray:
    """(slots, slots + 1): each slot's price per showing is this matrix times the highest bids, in falling order."""
    slots = len(shown)
    if pricing == "vcg":
        # A winner pays for the exposure that it costs each bidder below, who would otherwise move up a slot.
        lost = shown - np.append(shown[1:], 0)
        return np.triu(np.append(0, lost) / shown[:, None], k=1)
    return np.eye(slots, slots + 1, k={"gsp": 1, "first-price": 0}[pricing])
