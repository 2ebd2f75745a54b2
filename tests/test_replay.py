import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bidray_algos import replay_gradient
from bidray_envs import curves
from bidray_envs.bidders import Fixed, OnlineLp, Pid
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError
from bidray_envs.features import COLUMN, STATE_SIZE, Campaigns, History, Tick
from bidray_envs.forecast import Forecast
from bidray_envs.grid import GRID
from bidray_envs.hindsight import best_on_grid, hold, optimum
from bidray_envs.market import load_market
from bidray_envs.market.simulate import simulate_days
from bidray_envs.outcomes import Outcomes
from bidray_envs.replay import Replay, replay
from bidray_envs.score import score


@pytest.fixture(scope="module")
def episodes(small_dataset):
    return Dataset.open(small_dataset).load(range(6), curves=True)


def test_worked_scores():
    assert score(100, 1200, 10) == pytest.approx(69.44, abs=0.01)
    assert score(100, 1200, 10, exponent=1) == pytest.approx(83.33, abs=0.01)
    assert (score(90, 900, 10), score(90, 5000, 0), score(0, 5, 10), score(0, 0, 10)) == (90, 90, 0, 0)


def test_the_state_is_means_of_tick_means():
    history = History(Campaigns(np.array([100.0]), np.array([10.0]), np.zeros(1), ticks=10))
    for n in (1, 2, 0, 3, 4):  # the empty tick leaves no trace
        history.record(Tick(*np.array([[10 * n], [0.1 * n], [5], [0.5 * n], [n], [n], [2 * n], [n > 0], [0.25 * n]])))
    seen = history.observe(np.array([0.7]), np.array([9.0]))[0]
    rates = np.mean([1 / 10, 1 / 20, 1 / 30, 1 / 40]), np.mean([1 / 20, 1 / 30, 1 / 40])
    state = [0.5, 0.8, 1.25, 1.5, 2.5, 0.25, rates[0], 0.1, 3, 0.3, rates[1], 0.1, 0.7, 9, 90, 100]
    assert seen[:STATE_SIZE] == pytest.approx(state)
    assert seen[STATE_SIZE:] == pytest.approx([100, 10, 20, 4, 2.5, 0.05, 5, 8, 1, 0.025, 0.025])


def test_the_last_tick_is_recovered_from_means():
    history, before = History(Campaigns(np.array([100.0]), np.array([10.0]), np.zeros(1), ticks=10)), torch.zeros(1, 5)
    found = []
    for n in (1, 2, 0, 4, 3):
        seen = torch.tensor(history.observe(np.array([0.6]), np.array([10.0 * n]))).float()
        ratios, before = replay_gradient.last_tick(seen, before)
        found.append(ratios[0].exp().tolist())
        history.record(Tick(*np.array([[10 * n], [0.1 * n], [5], [0.5 * n], [n], [n * n], [2 * n], [0], [0.25 * n]])))
    assert found[0] == found[3] == [1] * 4  # before the first tick, and after the empty one
    assert found[4] == pytest.approx([4 / np.mean([1, 2, 4]), 0.6 / 0.4, 20 * 0.4 + 0.02, 1.6 * 5 * 0.4 / 4], rel=1e-5)


def test_training_sees_what_a_live_bidder_saw():
    class Witness:
        def reset(self, campaigns):
            self.seen = []

        def act(self, observation):
            self.seen.append(observation)
            return observation[:, COLUMN["target"]]

    witness, rows = Witness(), np.array([1, 4])
    logged = simulate_days(
        load_market("sparse", {"volume": 5_000, "advertisers": 6, "ticks": 8}), 0, [0], guests=[(witness, rows)]
    )
    assert np.allclose(logged[rows].observations(), np.stack(witness.seen, 1), rtol=1e-5, atol=1e-6)


def test_curves_match_replay_on_a_full_size_days_impressions():
    errors = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "curves.py"))["errors"]
    assert abs(errors(load_market("sparse"), 0, np.array([0.3, 0.33, 0.45, 0.8, 1, 1.3, 2, 5, 30, 1000]))).max() < 0.005


@given(st.integers(-20, 20), st.floats(0, 1e4))
def test_a_multiplier_is_located_on_the_grid(centre, ratio):
    point, weight = curves.locate(centre, ratio * 2.0**centre)
    assert -1e-5 <= weight <= 1
    if ratio < GRID[-1]:
        assert np.interp(ratio, GRID, np.arange(len(GRID))) == pytest.approx(point + weight, abs=1e-4)


def test_torch_reads_curves_as_numba_does(episodes):
    multipliers = np.append(0, np.geomspace(0.1, 1e6, len(episodes) - 1))
    ratio = torch.tensor(multipliers * 2.0 ** -episodes.curves.centre[:, 3].astype(float))
    read = replay_gradient.CurveReader()(torch.tensor(episodes.curves.table[:, 3]), ratio.float())
    assert np.allclose(read, curves.respond(episodes.curves, np.arange(len(episodes)), 3, multipliers), rtol=1e-4)


@given(multiple=st.floats(0, 50), scale=st.floats(0.05, 3))
def test_replay_keeps_the_budget_and_equals_holding(episodes, multiple, scale):
    day = replay(Fixed(Forecast.of([episodes]), multiple), episodes, scale)
    rows, budget = np.arange(len(episodes)), episodes.budget * scale
    assert (day.spend.sum(1) <= budget * (1 + 1e-9)).all()
    held = hold(episodes.curves, rows, 0 * rows, multiple * episodes.target, budget)
    assert np.allclose(held, [day.spend.sum(1), day.expected.sum(1)], rtol=1e-6, atol=1e-7)


def test_conversions_depend_on_the_seed_and_the_episode_alone(episodes):
    bidder = Fixed(Forecast.of([episodes]), 2.0)
    whole = replay(bidder, episodes, seed=1)
    assert np.array_equal(replay(bidder, episodes[40:50], seed=1).conversions, whole.conversions[40:50])
    assert not np.array_equal(replay(bidder, episodes, seed=2).conversions, whole.conversions)
    assert abs(whole.conversions.sum() - whole.expected.sum()) < 4 * whole.expected.sum() ** 0.5


def test_worked_optima():
    grid, spend, value = np.array([0.0, 10, 20]), np.array([0.0, 50, 200]), np.array([0.0, 10, 20])
    assert best_on_grid(grid, spend, value, 125.0, 0.0, 0.0, 0.0, 2.0) == pytest.approx((15, 15))  # budget binds
    assert best_on_grid(grid, spend, value, 999.0, 7.0, 0.0, 0.0, 2.0) == pytest.approx((12.5, 12.5))  # target binds
    assert best_on_grid(grid, spend, value, 999.0, 7.0, 0.0, 0.0, 0.0) == pytest.approx((20, 20))  # no penalty


@pytest.mark.parametrize("scale", [0.5, 1.5])
def test_the_optimum_is_reached_and_no_multiplier_within_budget_beats_it(episodes, scale):
    best, rows, budget = optimum(episodes, scale), np.arange(len(episodes)), episodes.budget * scale

    def held(multipliers, tolerance=0.0):
        spend, value = hold(episodes.curves, rows, 0 * rows, multipliers, np.full(len(rows), np.inf))
        return score(value, spend, episodes.target) * (spend <= budget * (1 + tolerance))

    assert held(best.multiplier, 1e-3) == pytest.approx(best.score, rel=1e-3)
    searched = np.max([held(multiple * episodes.target) for multiple in np.geomspace(0.1, 20, 3_000)], axis=0)
    assert (searched <= best.score * (1 + 1e-3)).all()


def test_planning_beats_pacing_beats_a_fixed_bid(make_dataset):
    data = Dataset.open(make_dataset(days=10, volume=50_000))
    forecast, days = Forecast.of(data.scan(range(5), curves=True)), data.load(range(5, 10), curves=True)
    fixed, pid, lp = (
        Outcomes.replayed(kind(forecast), days).expected_score(2).sum() for kind in (Fixed, Pid, OnlineLp)
    )
    assert 1.1 * fixed < pid < lp < optimum(days).score.sum()


@pytest.mark.parametrize("bad", [np.nan, -1.0])
def test_impossible_multipliers_are_refused(episodes, bad):
    with pytest.raises(BidrayError, match="negative or not a number"):
        Replay(episodes).step(np.full(len(episodes), bad))
