import copy
import shutil
import subprocess
import sys
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bidray
from bidray import BidrayError
from bidray_algos.policy import Policy
from bidray_algos.serving import Limits
from bidray_algos.serving.guard import Guard
from bidray_envs.dataset import Dataset
from bidray_envs.features import COLUMN, FEATURES
from bidray_envs.replay import replay
from policies_for_serving import trained

TOTALS = {"spend": 1.0, "expected": 0.01, "wins": 20, "mean_price": 0.05}


@pytest.fixture(scope="module")
def folder(small_dataset):
    return trained("iql", small_dataset)


@pytest.fixture(scope="module")
def episodes(small_dataset):
    return Dataset.open(small_dataset).load([3], curves=True)


def serve(policy, episodes, played, rows):
    """Each decision of a `Day` that is told the totals of a replayed day."""
    day = policy.start(episodes.budget[rows], episodes.target[rows])
    for t in range(episodes.ticks):
        yield day.decide(played.mean_value[rows, t], played.impressions[rows, t])
        day.record(**{name: getattr(played, name)[rows, t] for name in (*TOTALS, "conversions")})


@pytest.mark.parametrize("algorithm, conversions", [("iql", "observed"), ("gave", "expected")])
def test_totals_give_the_decisions_that_were_evaluated(small_dataset, episodes, algorithm, conversions):
    path = trained(algorithm, small_dataset, conversions=conversions)
    played, policy = replay(Policy.load(path), episodes), bidray.load_policy(path, max_step=None)
    np.testing.assert_allclose(replay(policy, episodes).multiplier, played.multiplier, rtol=1e-5)
    batch = list(serve(policy, episodes, played, np.s_[:]))
    np.testing.assert_allclose(np.transpose([each.multiplier for each in batch]), played.multiplier, rtol=1e-5)
    assert not any(each.fallback.any() for each in batch)
    alone = [each.multiplier for each in serve(policy, episodes, played, 5)]
    assert all(type(multiplier) is float for multiplier in alone)
    np.testing.assert_allclose(alone, played.multiplier[5], rtol=1e-5)


def guarded(folder, wishes, **limits):
    """What is served to a campaign with a target of 100 whose policy wants these multipliers."""
    guard = Guard(Policy.load(folder).scaler, Limits(**{"min_multiple": 0.01, "max_multiple": 50} | limits))
    observation, recent, served = np.ones((1, len(FEATURES)), np.float32), guard.start(1), []
    observation[:, COLUMN["target"]] = 100
    for wanted in wishes:
        multiplier, _, recent = guard.serve(np.float32([wanted]), *guard.clean(observation), recent)
        served.append(multiplier.item())
    return served


def test_limits_by_worked_example(folder):
    assert guarded(folder, [100, 900, 900, 10]) == [100, 200, 400, 200]
    assert guarded(folder, [10, 900, 120], min_multiple=0.5, max_multiple=1.5, max_step=None) == [50, 150, 120]
    assert guarded(folder, [100, 140, 60, 85], smoothing=0.5, window=2) == [100, 120, 85, 93.75]
    assert guarded(folder, [np.nan, 80, np.inf, -1, 90]) == [100, 80, 80, 80, 90]


@given(st.lists(st.floats(width=32), min_size=2, max_size=8), st.floats(0, 0.99))
def test_no_wish_breaks_the_limits(folder, wishes, smoothing):
    served = np.array(guarded(folder, wishes, min_multiple=0.25, max_multiple=2, max_step=1.5, smoothing=smoothing))
    assert ((served >= 25) & (served <= 200)).all()
    assert np.abs(np.diff(np.log(served))).max() <= np.log(1.5) + 1e-6


@pytest.mark.parametrize("bad", [None, np.nan, np.inf, -3.0, 1e300, "n/a"])
@pytest.mark.parametrize("name", [*TOTALS, "mean_value", "impressions"])
def test_a_bad_total_holds_the_multiplier_for_one_tick(small_dataset, episodes, name, bad):
    policy = bidray.load_policy(trained("gave", small_dataset, conversions="expected"))
    day, decisions = policy.start(episodes.budget[0], episodes.target[0]), []
    for tick in range(4):
        traffic, totals = {"mean_value": 5e-4, "impressions": 1000}, dict(TOTALS)
        if tick == (1 if name in totals else 2):
            (totals if name in totals else traffic)[name] = bad
        decisions.append(day.decide(**traffic))
        day.record(**totals)
    assert [each.fallback for each in decisions] == [False, False, True, False]
    assert decisions[2].multiplier == decisions[1].multiplier != decisions[3].multiplier
    assert any(f"{name} is missing" in note for note in decisions[2].notes)
    assert day.observation[0, COLUMN["spend"]] == 3 * TOTALS["spend"]


def test_one_bad_campaign_leaves_the_others_alone(folder, episodes):
    policy, budget, target = bidray.load_policy(folder), episodes.budget[0], episodes.target[0]
    day = policy.start([budget, np.nan, budget, 0, budget], [target, target, -1, target, target])
    first = day.decide([5e-4, 5e-4, 5e-4, 5e-4, None], 1000)
    alone = policy.start(budget, target).decide(5e-4, 1000).multiplier
    np.testing.assert_allclose(first.multiplier, [alone, 0, 0, 0, target], rtol=1e-5)
    assert first.fallback.tolist() == [False, True, True, False, True]
    day.record(**TOTALS | {"spend": [budget, 0, 0, 0, 1]})
    assert (day.decide(5e-4, 1000).multiplier > 0).tolist() == [False, False, False, False, True]


def test_a_bad_feature_stays_out_of_a_sequence_policys_memory(small_dataset, episodes):
    policy = bidray.load_policy(trained("gave", small_dataset, conversions="expected"))
    observations = episodes.observations()[:1]
    observations[0, 1, COLUMN["value"]] = np.nan
    policy.reset(episodes.campaigns[:1])
    first, held, later = (policy.act(observations[:, t]).item() for t in range(3))
    assert first == held != later > 0


def test_a_multiplier_set_by_hand_is_the_one_stepped_from(folder, episodes):
    day = bidray.load_policy(folder, max_step=1.1).start(episodes.budget[0], episodes.target[0])
    lower = day.decide(5e-4, 1000).multiplier / 2
    day.record(**TOTALS, multiplier=lower)
    assert day.decide(5e-4, 1000).multiplier == pytest.approx(1.1 * lower)
    assert day.observation[0, COLUMN["last_multiplier"]] == lower


def test_campaigns_far_outside_the_training_data_are_named(folder, episodes, caplog):
    policy = bidray.load_policy(folder)
    assert not any(each.notes for each in serve(policy, episodes, replay(policy, episodes), np.s_[:]))
    budget, target, count = episodes.budget[0], episodes.target[0], episodes.impressions[0, 0]
    day = policy.start([budget, 100 * budget, *[budget] * 4], [target, target, 0, *[target] * 3])
    day.decide(5e-4, count)
    day.record(**TOTALS | {"mean_price": [0.05] * 5 + [500]})
    decision = day.decide(
        [5e-4, 5e-4, 5e-4, 0.1, 5e-4, 5e-4], episodes.impressions[0, 1] * np.array([1, 1, 1, 1, 50, 1])
    )
    assert decision.unfamiliar.tolist() == [False, *[True] * 5] and not decision.fallback.any()
    starts = [
        "campaign 1: budget /",
        "campaign 3: mean value",
        "campaign 4: traffic",
        "campaign 5: price",
        "campaign 2:",
    ]
    assert all(note.startswith(start) for note, start in zip(decision.notes, starts, strict=True))
    assert len(caplog.records) == len(starts)


def test_mistakes_of_use_are_refused(folder):
    policy = bidray.load_policy(folder)
    day = policy.start([100, 200], 80)
    with pytest.raises(BidrayError, match="call decide"):
        day.record(**TOTALS)
    with pytest.raises(BidrayError, match="one for each of 2 campaigns"):
        day.decide([1e-3] * 3, 100)
    for _ in range(policy.ticks):
        day.decide(1e-3, 100)
        with pytest.raises(BidrayError, match=r"record\(\) it first|are over"):
            day.decide(1e-3, 100)
        day.record(**TOTALS)
    with pytest.raises(BidrayError, match="12 ticks are over"):
        day.decide(1e-3, 100)
    with pytest.raises(BidrayError, match="did you mean 'max_step'"):
        bidray.load_policy(folder, maxstep=2)
    with pytest.raises(BidrayError, match="above max_multiple"):
        bidray.load_policy(folder, min_multiple=2, max_multiple=1)


@pytest.mark.parametrize(
    "file, content, message",
    [
        ("policy.safetensors", b"\x80\x04K\x01.", "damaged"),
        ("policy.json", b"{", "damaged"),
        ("policy.json", b'{"format": "other"}', "does not describe"),
    ],
)
def test_a_damaged_folder_gets_one_line(folder, tmp_path, file, content, message):
    copy = shutil.copytree(folder, tmp_path / "policy")
    (copy / file).write_bytes(content)
    with pytest.raises(BidrayError, match=message):
        bidray.load_policy(copy)


def test_serving_loads_no_ray(folder):
    code = (
        "import sys, bidray; bidray.load_policy(sys.argv[1]).start(9, 9).decide(.1, 9); sys.exit('ray' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, folder], check=True)


@pytest.mark.parametrize("container", [SimpleNamespace, dict, namedtuple("Fields", "budget target category ticks")])
def test_reset_takes_any_object_with_the_documented_fields(folder, episodes, container):
    policy, campaigns, observation = bidray.load_policy(folder), episodes.campaigns, episodes.observations()[:, 0]
    policy.reset(campaigns)
    expected = policy.act(observation)
    policy.reset(container(budget=list(campaigns.budget), target=campaigns.target, category=None, ticks=12))
    np.testing.assert_array_equal(policy.act(observation), expected)
    with pytest.raises(BidrayError, match="budget, target, category and ticks"):
        policy.reset(campaigns.budget)


def test_a_copy_of_a_day_continues_identically(folder):
    day = bidray.load_policy(folder).start(100, 80)
    day.decide(5e-4, 1000)
    day.record(**TOTALS)
    assert copy.deepcopy(day).decide(5e-4, 1000) == day.decide(5e-4, 1000)
