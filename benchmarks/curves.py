"""The size of a full-size day's curves, and their error against replay on its impressions.

python benchmarks/curves.py [DAYS]
"""

import sys
import tempfile

import numpy as np

from bidray_envs import curves
from bidray_envs.market import LiveDays, Market, load_market, simulate_part
from bidray_envs.market.draws import tick_values
from bidray_envs.market.simulate import population
from bidray_envs.score import score
from bidray_envs.storage import Location

MULTIPLES = np.array([0.3, 0.315, 0.33, 0.36, 0.45, 0.7, 1, 1.3, 2, 5, 30, 1000])


def errors(market: Market, number: int, multiples: np.ndarray = MULTIPLES) -> np.ndarray:
    """(2, multiples): the relative error of spend and of expected score, summed over advertisers."""
    day, rivals = LiveDays(market, 0, [number], curves=True), population(market, 0, [number])
    rivals.reset(day.campaigns)
    multipliers, seats = multiples[:, None] * day.campaigns.target, np.arange(market.advertisers)
    exact, read = np.zeros((2, 2, *multipliers.shape))

    def pay(total: np.ndarray, spend: np.ndarray, value: np.ndarray) -> None:
        share = np.minimum(1, (day.campaigns.budget - total[0]) / np.maximum(spend, 1e-30))
        total += spend * share, value * share

    for tick in range(market.ticks):
        day.step(rivals.act(day.observe()), log=True)
        price, wanted = day.logs[0].least, np.zeros_like(exact)
        for seat in seats:
            values = tick_values(day.draws[0], tick, seat)
            won = (multipliers[:, seat, None].astype(np.float32) * values >= price).astype(np.float32)
            wanted[:, :, seat] = won @ price, won @ values
        pay(exact, *wanted)
        pay(read, *np.stack([curves.respond(day.curves, seats, tick, row)[:2] for row in multipliers], 1))
    ours, truth = (
        np.stack([spend, score(value, spend, day.campaigns.target)]).sum(2) for spend, value in (read, exact)
    )
    return ours / truth - 1


if __name__ == "__main__":
    days, market = int(sys.argv[1]) if sys.argv[1:] else 5, load_market("sparse")
    with tempfile.TemporaryDirectory() as folder:
        part = simulate_part(market, 0, range(1), Location.of(folder), curves=True, impressions=False)
    print(f"curves of one day: {part.sizes['curves'] / 1e6:.2f} MB; largest error over {days} days:")
    worst = np.abs([errors(market, number) for number in range(days)]).max(0)
    for multiple, spend, expected in zip(MULTIPLES, *worst, strict=True):
        print(f"{multiple:6g} x target: spend {spend:.2%}, expected score {expected:.2%}")
