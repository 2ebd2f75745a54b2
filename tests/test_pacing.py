"""Campaigns, the choice of gains and the estimators. Nothing here needs torch."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidray_envs.bidders import Pid
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError
from bidray_envs.pacing.campaigns import CampaignSettings, Controller, Simulator, default_gains
from bidray_envs.pacing.choice import Choice, draw
from bidray_envs.pacing.estimators import clustered_variance, estimate, lifts
from bidray_envs.pacing.experiments import AbTest, explore, totals, tune_controller
from bidray_envs.pacing.state import PAST, day_lifts, features, gain_factors
from bidray_envs.replay import replay

CONTROLLER = Controller(kp=0.6, ki=0.05, haste=0.9, start=1.1)


@pytest.fixture(scope="module")
def simulator(small_dataset):
    return Simulator(Dataset.open(small_dataset), "train", CampaignSettings(longest=6, clicks_per_conversion=300))


@pytest.fixture(scope="module")
def explored(simulator):
    rng = np.random.default_rng(0)
    campaigns = simulator.draw(100, rng)
    return campaigns, explore(simulator, CONTROLLER, campaigns, rng)


def mornings(count=1, **columns):
    days = dict.fromkeys(PAST, 0.0) | {"budget": 100.0, "days_left": 30, "control_spend": np.nan}
    days |= {"control_clicks": np.nan, **columns}
    return {name: np.broadcast_to(value, count).copy() for name, value in days.items()}


def test_the_nine_actions_move_each_gain_by_one_step():
    assert gain_factors(np.arange(9), 0.2).T.tolist() == [[p, i] for p in (0.8, 1, 1.2) for i in (0.8, 1, 1.2)]


def test_a_day_is_the_pid_bidder_in_replay(simulator, explored):
    days = explored[1]
    episodes = simulator.episodes[days["episode"]]
    episodes = replace(episodes, budget=days["budget"] / days["reach"], target=days["max_bid"] * days["rate"])
    kp, ki = gain_factors(days["action"], 0.2)
    pid = Pid(simulator.forecast, 0.6 * kp, 0.05 * ki, 1.1 * days["bid"] / days["max_bid"], 1.0, 0.0, 0.9)
    ticks = replay(pid, episodes)
    np.testing.assert_allclose(days["spend"], ticks.spend.sum(1) * days["reach"], rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(days["expected_clicks"], ticks.expected.sum(1) * days["reach"] * days["rate"], rtol=1e-6)


def test_campaigns_run_their_length_and_carry_unspent_budget_over(explored):
    campaigns, days = explored
    assert (np.bincount(days["campaign"]) == campaigns["length"]).all()
    assert set(campaigns["length"]) == {3, 4, 5, 6}
    assert (days["spend"] <= days["budget"] * (1 + 1e-12)).all()
    own = days["campaign"] == 7
    left = campaigns["total_budget"][7] - np.cumsum([0, *days["spend"][own][:-1]])
    np.testing.assert_allclose(days["budget"][own], left / np.arange(own.sum(), 0, -1))
    assert np.isfinite(features(days)).all()


def test_the_control_bucket_is_the_same_day_at_default_gains(explored):
    days = explored[1]
    default = days["action"] == 4
    np.testing.assert_allclose(days["control_spend"][default], days["spend"][default])
    assert (days["control_spend"] != days["spend"])[~default].mean() > 0.3


def test_tuning_wins_clicks_and_leaves_given_settings_alone(simulator):
    fixed = {"ki": 0.01, "haste": 1.0, "start": 0.5, "carry": 0.0}
    tuned = tune_controller(simulator, fixed, 200, 0)
    assert tuned._replace(kp=0) == Controller(kp=0, **fixed)
    rng = np.random.default_rng(9)
    campaigns = simulator.draw(300, rng)
    before, after = (totals(simulator.run(campaigns, c, default_gains, rng))[1] for c in (Controller(**fixed), tuned))
    assert after > 1.02 * before


def test_an_a_a_test_finds_nothing_and_higher_gains_spend_more(simulator):
    test = AbTest(simulator, Controller(), 100, repeats=8, seed=0)
    assert all(row["cpc"] == row["spend"] == 0 for row in test.run(default_gains)["lifts"])
    result = test.run(lambda days, rng: np.full(len(days["budget"]), 8))
    (default, policy), lift = result["arms"], result["lifts"][0]
    assert 0 < lift["spend_interval"][0] < lift["spend"] < lift["spend_interval"][1]
    assert lift["cpc"] == pytest.approx(policy["cpc"] / default["cpc"] - 1)


def test_too_many_campaigns_are_refused(simulator):
    with pytest.raises(BidrayError, match="limit of 5,000,000"):
        simulator.draw(10**9, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("shape", "weights"),
    [("step", [1, 1, 1, 5, 5]), ("linear", [1, 2, 3, 5, 5]), ("sigmoid", [1, 1.2804, 3, 5, 5])],
)
def test_the_cost_weight_follows_the_days_left(shape, weights):
    choice = Choice(shape=shape, cost_weight=5, last_weight=1, horizon=4)
    np.testing.assert_allclose(choice.weight(np.array([1, 2, 3, 5, 50])), weights, atol=1e-4)


def test_one_model_saves_early_and_spends_late():
    heads = np.zeros((2, 9, 2))
    heads[:, 8], heads[:, 0] = (0.01, 0.02), (0, -0.01)
    choice = Choice(cost_weight=1, last_weight=0.1, top_k=2, temperature=0.007)
    early, late = choice.probabilities(heads, mornings(2, days_left=[30, 1]))
    assert early.argmax() == 0 and early[8] == 0
    np.testing.assert_allclose(late[[8, 0]], [np.e / (np.e + 1), 1 / (np.e + 1)])


def test_the_guard_falls_back_to_the_default_gains():
    past = {"last_budget": [0, 100, 100, 100], "last_spend": [0, 90, 10, 90], "last_clicks": [0, 80, 10, 30]}
    days = mornings(4, **past, past_spend=[0, 190, 110, 190], past_clicks=[0, 180, 110, 130])
    heads = np.zeros((4, 9, 2))
    heads[:, 7, 0] = 1
    probabilities = Choice(exploration=0.09).probabilities(heads, days)
    np.testing.assert_allclose(probabilities[:, [4, 7]], [[0.01, 0.92], [0.01, 0.92], [1, 0], [1, 0]])


@given(st.integers(0, 1000), st.integers(1, 9), st.sampled_from([1e-9, 0.01, 100.0]))
def test_actions_are_drawn_from_the_best_k(seed, k, temperature):
    rng = np.random.default_rng(seed)
    heads = np.tile(rng.normal(0, 0.01, (9, 2)) * [1, 0], (4_000, 1, 1))
    probabilities = Choice(top_k=k, temperature=temperature).probabilities(heads, mornings(4_000))
    drawn = draw(probabilities, rng)
    assert set(drawn) <= set(np.argsort(-heads[0, :, 0])[:k])
    np.testing.assert_allclose(np.bincount(drawn, minlength=9) / 4_000, probabilities[0], atol=0.04)


def test_spending_more_on_a_dear_day_raises_the_cost():
    days = mornings(spend=88.0, clicks=44.0, control_spend=80.0, control_clicks=40.0, past_spend=20.0, past_clicks=60.0)
    np.testing.assert_allclose(day_lifts(days), [[0.08, 0.04]])


def test_estimates_match_a_worked_example():
    outcome = {"spend": [110.0, 100, 90, 120], "clicks": [60.0, 50, 50, 50], "action": [8, 4, 0, 8]}
    days = mornings(4, **outcome, control_spend=100.0, control_clicks=50.0, propensity=[0.5, 0.25, 0.25, 0.25])
    predicted = np.zeros((4, 9, 2))
    predicted[:, 8] = 0.1, 0.1  # 10 more in spend, and no more clicks
    ips, snips, dr = estimate(days, np.eye(9)[[8] * 4], predicted, clusters=())
    assert (ips["spend"], ips["clicks"]) == pytest.approx(((2 * 10 + 4 * 20) / 400, 2 * 10 / 200))
    assert snips["spend"] == pytest.approx((2 * 10 + 4 * 20) / 6 / 100)
    assert dr["spend"] == pytest.approx((4 * 10 + 2 * 0 + 4 * 10) / 400)
    assert ips["cpc"] == pytest.approx(1.25 / 1.1 - 1)
    assert estimate(days, np.eye(9)[[1] * 4], predicted, clusters=())[1]["spend"] is None


def test_two_way_variance_matches_a_worked_example():
    influence, campaign, day = np.array([3.0, 1, 1, -5]), np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])
    assert clustered_variance(influence, [campaign, day]) == pytest.approx((64 + 64 - 48, 1))
    assert clustered_variance(influence, []) == pytest.approx((48, 3))


@pytest.mark.parametrize("shared", ["campaign", "day"])
def test_intervals_cover_when_the_effect_is_shared_within_a_group(shared):
    rng, covered = np.random.default_rng(0), {("campaign", "day"): 0, (): 0}
    campaign, day = np.divmod(np.arange(900), 30)
    always, nothing = np.eye(9)[[8] * 900], np.zeros((900, 9, 2))
    for _ in range(100):
        days = mornings(900, campaign=campaign, day=day, action=rng.choice([4, 8], 900), propensity=0.5)
        effect = rng.normal(2, 3, 30)[days[shared]]
        days |= {"spend": 100 + effect * (days["action"] == 8), "clicks": np.full(900, 50.0)}
        days |= {"control_spend": np.full(900, 100.0), "control_clicks": days["clicks"]}
        for clusters in covered:
            low, high = estimate(days, always, nothing, clusters)[1]["spend_interval"]
            covered[clusters] += low < 0.02 < high
    assert covered["campaign", "day"] >= 89 and covered[()] < 70


@pytest.mark.parametrize("control", [True, False])
def test_estimates_find_the_simulators_true_lift(simulator, control):
    rng = np.random.default_rng(1)
    days = explore(simulator, Controller(), simulator.draw(4_000, rng), rng)
    truth = lifts(*(simulator.pace(days, Controller(), action)[:2].sum(1) for action in (8, 4)))
    if not control:
        days["control_spend"][:] = days["control_clicks"][:] = np.nan
    count = len(days["action"])
    for row in estimate(days, np.eye(9)[[8] * count], np.zeros((count, 9, 2))):
        low, high = row["spend_interval"]
        assert abs(row["spend"] - truth["spend"]) < high - low
        assert low > 0 or not control
