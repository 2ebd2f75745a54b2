"""A bidder on trial in the live market: one seat at a time, against rivals who react."""

from collections.abc import Sequence

import numpy as np

from bidray_envs.bidders import Bidder
from bidray_envs.errors import BidrayError
from bidray_envs.market.config import Market
from bidray_envs.market.simulate import days_per_batch, guest_seats, simulate_days
from bidray_envs.outcomes import Outcomes

DEFAULT_SEATS = 4


def trial_seats(market: Market, seed: int, days: Sequence[int], seats: int) -> list[tuple[int, int]]:
    """The (day, seat) pairs that every policy meets."""
    if not 1 <= seats <= market.advertisers:
        raise BidrayError(f"--seats must be between 1 and the market's {market.advertisers} advertisers, not {seats}")
    return [(day, int(seat)) for day in days for seat in guest_seats(market, seed, day)[:seats]]


def live_outcomes(
    market: Market, seed: int, days: Sequence[int], bidder: Bidder, seats: int, budget_scale: float = 1.0
) -> Outcomes:
    """Run each day `seats` times, with the bidder in another seat each time. Only its own budget is scaled."""
    pairs, size, groups = trial_seats(market, seed, days, seats), days_per_batch(market), []
    for start in range(0, len(pairs), size):
        batch_days, batch_seats = np.array(pairs[start : start + size]).T
        rows = np.arange(len(batch_days)) * market.advertisers + batch_seats
        scales = np.ones(len(batch_days) * market.advertisers)
        scales[rows] = budget_scale
        episodes = simulate_days(market, seed, batch_days.tolist(), guests=[(bidder, rows)], budget_scale=scales)
        groups.append(Outcomes.logged(episodes[rows]))
    return Outcomes.concatenate(groups)
