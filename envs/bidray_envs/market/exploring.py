"""Market days on which one bidder holds several seats, to log what it does there."""

from collections.abc import Sequence

import numpy as np

from bidray_envs.bidders import Bidder
from bidray_envs.episodes import Episodes
from bidray_envs.market.config import Market
from bidray_envs.market.simulate import simulate_days
from bidray_envs.market.trial import trial_seats


def explore_days(market: Market, seed: int, bidder: Bidder, seats: int, days: Sequence[int]) -> Episodes:
    """The episodes of the bidder's own seats. Any bidder gets the same seats on the same days."""
    chosen = np.array(trial_seats(market, seed, days, seats))[:, 1].reshape(len(days), seats)
    rows = np.sort((chosen + market.advertisers * np.arange(len(days))[:, None]).ravel())
    return simulate_days(market, seed, days, guests=[(bidder, rows)])[rows]
