"""What chance decides about a day: who sits where, the traffic, and each impression's values."""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32

from bidray_envs.jit import fma, inline, jit
from bidray_envs.market.config import Market
from bidray_envs.streams import Purpose, Stream, derive, normal, normal_quantile, uniform


class Draws(NamedTuple):
    """One day. Per-impression draws are made on demand from the keys."""

    budget: np.ndarray  # (advertisers,)
    target: np.ndarray
    volume: np.ndarray  # (ticks,)
    mean: np.ndarray  # (ticks, advertisers) float32: the normal that values come from
    deviation: np.ndarray
    uncertainty: np.ndarray  # (advertisers,): the mean of sigma / value
    max_uncertainty: float
    cut: np.ndarray  # (advertisers, 2): where the true rate's standard normal is cut
    value_key: int
    sigma_key: int
    rate_key: int
    exposure_key: int
    conversion_key: int


def draw_day(market: Market, seed: int, day: int) -> Draws:
    count, ticks = market.advertisers, market.ticks

    def factors(stream: Stream, spread: float, block: int, width: int) -> np.ndarray:
        return stream.uniform(1 - spread, 1 + spread, math.ceil(ticks / block), width)[np.arange(ticks) // block]

    traffic = Stream(seed, day, Purpose.TRAFFIC)
    shares = np.cumsum(market.traffic_shares * factors(traffic, market.traffic_spread, market.traffic_block, 1)[:, 0])
    volume = 1 + np.diff(np.round(shares / shares[-1] * (market.volume - ticks)), prepend=0).astype(np.int64)

    # Whole rounds of the table are dealt first, so a small market meets every row of it over the days.
    seats, rows = Stream(seed, day, Purpose.SEATS), len(market.budgets)
    row = np.resize(seats.permutation(rows), count)[seats.permutation(count)]

    means = Stream(seed, day, Purpose.MEANS)
    category = np.arange(count) // market.category_size
    own = factors(means, market.advertiser_spread, market.value_block, count)
    own[:, :: market.category_size] = 1
    shared = factors(means, market.category_spread, market.value_block, category[-1] + 1)
    mean = market.mean_value * shared[:, category] * own
    relative = means.normal(market.deviation, market.deviation_spread, count)
    relative = (relative * means.normal(1, market.deviation_noise, ticks, count)).clip(0, 1)

    doubt = Stream(seed, day, Purpose.UNCERTAINTY)
    uncertainty = np.abs(doubt.normal(market.uncertainty, market.uncertainty_spread, count)) * (market.uncertainty > 0)
    purposes = Purpose.VALUE, Purpose.SIGMA, Purpose.TRUE_RATE, Purpose.EXPOSURE, Purpose.CONVERSION
    return Draws(
        np.array(market.budgets, float)[row] * market.budget_scale,
        np.resize(np.array(market.targets, float), rows)[row],
        volume,
        mean.astype(float32, order="C"),
        (mean * relative).astype(float32, order="C"),
        uncertainty,
        market.max_uncertainty,
        doubt.uniform(0, 1, count, 2) * [-2, 2],
        *(Stream(seed, day, purpose).key() for purpose in purposes),
    )


@inline
def stream_key(day_key: int, tick: int, member: int) -> int:
    """The key of one advertiser's, or one slot's, draws in a tick."""
    return derive(derive(day_key, tick), member)


@inline
def value(noise: float32, mean: float32, deviation: float32) -> float32:
    drawn = fma(noise, deviation, mean)
    drawn = drawn if drawn > float32(0) else float32(0)
    return drawn if drawn < float32(1) else float32(1)


@jit
def relative_sigma(draws: Draws, tick: int, advertiser: int, impression: int) -> float:
    noise = normal(stream_key(draws.sigma_key, tick, advertiser), impression)
    return min(abs(draws.uncertainty[advertiser] * (1 + 0.5 * noise)), draws.max_uncertainty)


@jit
def relative_rate(draws: Draws, tick: int, advertiser: int, impression: int) -> float | float32:
    """The true conversion rate over the value: at most 1 + 2 x `max_uncertainty`."""
    low = 0.5 * math.erfc(-draws.cut[advertiser, 0] / math.sqrt(2))
    high = 0.5 * math.erfc(-draws.cut[advertiser, 1] / math.sqrt(2))
    position = low + (high - low) * uniform(stream_key(draws.rate_key, tick, advertiser), impression)
    return 1 + relative_sigma(draws, tick, advertiser, impression) * normal_quantile(position)


@jit
def tick_values(draws: Draws, tick: int, advertiser: int) -> np.ndarray:
    """One advertiser's value of each impression of a tick."""
    key, result = stream_key(draws.value_key, tick, advertiser), np.empty(draws.volume[tick], float32)
    mean, deviation = draws.mean[tick, advertiser], draws.deviation[tick, advertiser]
    for impression in range(len(result)):
        result[impression] = value(normal(key, impression), mean, deviation)
    return result


@jit
def tick_sigmas(draws: Draws, tick: int, advertiser: int) -> np.ndarray:
    """The deviation of the true rate around each of those values."""
    result = tick_values(draws, tick, advertiser)
    for impression in range(len(result)):
        result[impression] *= relative_sigma(draws, tick, advertiser, impression)
    return result
