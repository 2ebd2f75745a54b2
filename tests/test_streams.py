import numpy as np
import pytest
from numba import njit
from scipy import stats

from bidray_envs.market import load_market
from bidray_envs.market.draws import draw_day, tick_values
from bidray_envs.streams import Purpose, Stream, bits, normal_quantile, poisson

COUNT = 200_000


@njit
def words(key, count):
    return np.array([bits(key, index) for index in range(count)])


def test_the_quantile_function_matches_scipy():
    levels = np.concatenate([np.linspace(0.001, 0.999, 500), [1e-8, 1e-5, 1 - 1e-5]])
    assert np.allclose([normal_quantile(level) for level in levels], stats.norm.ppf(levels), atol=3e-4, rtol=1e-3)


def test_draws_have_their_distributions():
    stream = Stream(0, 0, Purpose.VALUE)
    assert stats.kstest(stream.uniform(0, 1, COUNT), "uniform").pvalue > 0.001
    assert stats.kstest(stream.normal(0, 1, COUNT), "norm").pvalue > 0.001


def test_every_bit_is_fair_and_free_of_the_others():
    drawn = words(Stream(1, 2, Purpose.VALUE).key(), COUNT)
    signs = ((drawn[:, None] >> np.arange(32)) & 1) * 2.0 - 1
    both = np.hstack([signs[:-1], signs[1:]])  # of a draw and of the next
    products = both.T @ both / len(both) - np.eye(64)
    assert np.abs(signs.mean(0)).max() < 4.5 / COUNT**0.5
    assert np.abs(products).max() < 5 / COUNT**0.5


def independent(x, y):
    """A chi-square test on a 16 x 16 grid of two uniforms, and on their low digits."""
    tables = (np.histogram2d(x * scale % 1, y * scale % 1, 16, [(0, 1)] * 2)[0] for scale in (1, 4096))
    return all(stats.chisquare(table.ravel()).pvalue > 1e-5 for table in tables)


def test_the_independence_check_can_fail():
    x = Stream(0, 0, Purpose.VALUE).uniform(0, 1, COUNT)
    assert not independent(x, x * 3 % 1)


@pytest.mark.parametrize("lag", [1, 2, 3, 8, 256, 4096])
def test_a_stream_is_free_of_its_own_past(lag):
    x = Stream(3, 0, Purpose.EXPOSURE).uniform(0, 1, COUNT)
    assert independent(x[:-lag], x[lag:])


def test_purposes_days_and_seeds_are_independent():
    streams = [Stream(0, 0, purpose) for purpose in Purpose] + [Stream(0, 1, 1), Stream(1, 0, 1), Stream(1, 1, 1)]
    draws = [stream.uniform(0, 1, 20_000) for stream in streams]
    assert all(independent(x, y) for index, x in enumerate(draws) for y in draws[:index])


def test_advertisers_and_ticks_have_independent_values():
    draws = draw_day(load_market("sparse", {"ticks": 4, "volume": 400_000}), 0, 0)
    count = draws.volume.min()
    values = np.array([tick_values(draws, tick, seat)[:count] for tick in range(4) for seat in range(24)])
    correlations = np.corrcoef(values)[np.triu_indices(len(values), 1)] * count**0.5
    assert np.abs(correlations).max() < 5
    assert correlations.std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("mean", [0.0, 0.3, 40.0, 2000.0])
def test_poisson_has_its_mean_and_variance(mean):
    counts = np.array([poisson(12345, index, mean) for index in range(20_000)])
    assert counts.mean() == pytest.approx(mean, abs=4 * (mean / len(counts)) ** 0.5)
    assert counts.var() == pytest.approx(mean, rel=0.06)
