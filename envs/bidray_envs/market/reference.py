"""One tick of the market in plain Python: slow, and short enough to check by eye. The kernel is tested against it."""

import numpy as np

from bidray_envs.market.config import Market
from bidray_envs.market.draws import Draws, relative_rate, stream_key, tick_values
from bidray_envs.market.settling import Log
from bidray_envs.streams import uniform


def prices(market: Market, ranked_bids: list[float]) -> list[float]:
    """The price per showing of each slot, given the slots + 1 highest bids."""
    if market.pricing == "first-price":
        return ranked_bids[:-1]
    if market.pricing == "gsp":
        return ranked_bids[1:]
    shown = [*market.shown, 0.0]
    harm = [(shown[slot] - shown[slot + 1]) * ranked_bids[slot + 1] for slot in range(market.slots)]
    return [sum(harm[slot:]) / shown[slot] for slot in range(market.slots)]


def run_tick(market: Market, draws: Draws, tick: int, multipliers: np.ndarray, remaining: np.ndarray) -> Log:
    seats = range(market.advertisers)
    values = np.stack([tick_values(draws, tick, seat) for seat in seats], axis=1)
    log = Log.empty(len(values), len(seats))
    for i, bids in enumerate(values * multipliers.astype(np.float32)):
        bids[remaining < market.min_budget] = 0
        while True:
            order = sorted(seats, key=lambda seat: -bids[seat])
            ranked = [*(float(bids[seat]) for seat in order), *[0.0] * market.slots][: market.slots + 1]
            offers = enumerate(zip(order, prices(market, ranked), strict=False))
            sold = [(slot, seat, price) for slot, (seat, price) in offers if price > market.reserve]
            short = [seat for _, seat, price in sold if price > remaining[seat]]
            if not short:
                break
            bids[short[0]] = 0
        log.bid[i], log.least[i] = bids, max(ranked[-1], market.reserve)
        for slot, seat, price in sold:
            log.slot[i, seat], log.price[i, seat] = slot + 1, price
            if uniform(stream_key(draws.exposure_key, tick, 0), i) < market.shown[slot]:
                remaining[seat] -= price
                rate = values[i, seat] * relative_rate(draws, tick, seat, i)
                log.shown[i, seat] = 1
                log.converted[i, seat] = uniform(stream_key(draws.conversion_key, tick, slot), i) < rate
    return log
