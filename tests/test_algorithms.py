"""The contract that every registered bidding algorithm keeps."""

import numpy as np
import pytest
import torch

from bidray_algos.bidding import BiddingModel
from bidray_algos.model import Source
from bidray_algos.policy import Policy
from bidray_algos.registry import ALGORITHMS, find_algorithm
from bidray_algos.update import Updater, build_model
from bidray_envs.hindsight import optimum
from bidray_envs.storage import Location
from known_optimum import OUTLIER, SEATS, make_problem

NOT_BIDDING = {"pid-gains", "deep-gsp", "cga"}
BIDDING = [name for name in ALGORITHMS if name not in NOT_BIDDING]
AS_PRINTED = {"gave-paper", "gave-printed", "gave-steady", "gave-no-value", "gave-no-exploration"}
TINY = {"hidden": [32, 32], "layers": 1, "width": 16, "heads": 2, "inner": 32, "batch_size": 8}
LEARNING = {"updates": 300, "batch_size": 128, "learning_rate": 0.01, "warmup": 0.05, "schedule": "cosine"}
# A tick is a sixth of this problem's day, so advantages are ten times their usual size.
SUITED = {
    "iql": {"temperature": 0.1, "target_update_rate": 0.2},
    "cql": {"conservatism": 0.03, "temperature": 0.01},
    "vcql": {"conservatism": 0.03, "temperature": 0.01},
    "sorl": {"conservatism": 0.03, "temperature": 0.01, "anchoring": 0},
    "td3bc": {"q_weight": 3},
    "gave": {"updates": 200, "batch_size": 32},
    "dt": {"batch_size": 64, "return_target": 1.4},
    "diffbid": {"batch_size": 64},
    "replay-gradient": {"updates": 60, "batch_size": 64},
}

every_algorithm = pytest.mark.parametrize("name", BIDDING)


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    return make_problem(tmp_path_factory.mktemp("problem"))


@pytest.fixture(scope="module")
def in_yen(tmp_path_factory):
    return make_problem(tmp_path_factory.mktemp("yen"), money=150)


@pytest.fixture(scope="module")
def budget_only(tmp_path_factory):
    return make_problem(tmp_path_factory.mktemp("budget"), targets=False)


def prepare(name, problem, seed=0, **changes):
    model_type = find_algorithm(name)
    fields = model_type.settings_type.model_fields
    given = {"updates": 4, "logs": [problem.path], **TINY}
    settings = model_type.settings_type.parse({key: value for key, value in given.items() if key in fields}, changes)
    data = model_type.open_data(settings, Source(problem.path))
    return Updater(build_model(model_type, settings, model_type.describe(data), seed), seed), data


def trained(name, problem, **changes):
    updater, data = prepare(name, problem, **changes)
    updater.run(data, updater.model.settings.updates)
    return updater.model


def test_no_bidding_algorithm_is_left_out():
    assert [name for name in ALGORITHMS if issubclass(find_algorithm(name), BiddingModel)] == BIDDING


def test_the_problem_has_the_optimum_that_it_claims(problem):
    assert optimum(problem.episodes).multiplier == pytest.approx(problem.best, rel=0.005)
    assert problem.episodes.action.max() == OUTLIER


@every_algorithm
def test_resuming_gives_the_weights_of_an_unbroken_run(name, problem):
    first, data = prepare(name, problem)
    untrained = {key: tensor.clone() for key, tensor in first.model.actor.state_dict().items()}
    first.run(data, 2)
    second = Updater(build_model(type(first.model), first.model.settings, first.model.facts, 1), 0)
    second.model.load_state_dict(first.model.state_dict())
    second.load_state_dict(first.state_dict())
    assert first.run(data, 2) == second.run(data, 2)
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)
    assert any(not tensor.equal(untrained[key]) for key, tensor in first.model.actor.state_dict().items())


@every_algorithm
def test_a_loaded_policy_bids_as_the_model_does_every_time(name, problem, tmp_path):
    model = trained(name, problem)
    model.export(Location.of(tmp_path), {"algorithm": name})
    policy = Policy.load(tmp_path)
    decisions = problem.decisions(model.policy())
    assert np.array_equal(problem.decisions(policy), decisions)
    assert np.array_equal(problem.decisions(policy), decisions)
    assert (decisions > 0).all() and decisions.max() < OUTLIER / 5


@every_algorithm
def test_the_currency_changes_no_decision(name, problem, in_yen):
    policy = trained(name, problem).policy()
    expected, capped = 150 * problem.decisions(policy), problem.episodes.target[-SEATS:] > 0
    # Without a target the unit is the training days' multiplier, so such campaigns need training in their currency.
    assert in_yen.decisions(policy)[capped] == pytest.approx(expected[capped], rel=1e-3)
    # The curves' grid is in powers of two, so methods that read them see slightly different labels.
    assert in_yen.decisions(trained(name, in_yen).policy()) == pytest.approx(expected, rel=0.02)


@every_algorithm
def test_no_campaign_needs_a_target(name, budget_only):
    updater, data = prepare(name, budget_only)
    updater.run(data, 4)
    with torch.no_grad():
        metrics = updater.model.eval().validate(data)
    assert metrics["cpa_excess"] == 0
    assert 0 < metrics["share_of_optimum"] <= 1.001


@pytest.mark.parametrize("name", [name for name in BIDDING if name not in AS_PRINTED])
def test_it_learns(name, problem):
    shares = problem.shares(trained(name, problem, **LEARNING | SUITED.get(name, {})).policy())
    assert shares.keys() == {"near 8", "near 100", "no target"}
    if name == "bc":
        assert list(shares.values()) == pytest.approx([np.exp(-0.35)] * 3, abs=0.05)
    else:
        assert min(shares.values()) > 0.8


@every_algorithm
def test_an_update_suits_an_accelerator(name, problem):
    """It runs in bf16, and on a device that shares no tensor with the host and whose values cannot be read."""
    updater, data = prepare(name, problem)
    model, batch = updater.model, updater.model.sample(data, np.random.default_rng(0))
    with torch.autocast("cpu", torch.bfloat16):
        total = sum(model(batch).values())
    total.backward()
    assert total.isfinite()
    losses = model.to("meta")({key: tensor.to("meta") for key, tensor in batch.items()})
    assert all(loss.is_meta and loss.ndim == 0 for loss in losses.values())
