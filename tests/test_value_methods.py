"""Losses against examples worked by hand, and which loss trains which network."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bidray_algos.cql import CqlActor
from bidray_algos.critics import POINTS, ActionTable
from bidray_algos.registry import find_algorithm
from bidray_algos.scaler import Scaler
from bidray_algos.update import build_model
from bidray_algos.uscb import UscbActor
from bidray_algos.vcql import divergence
from bidray_envs.features import COLUMN, FEATURES

SIZE = Scaler(4, False).size


def model_of(name, **settings):
    """Actions run from -1 to 1."""
    scaler = Scaler(4, False).state_dict() | {"action_range": torch.tensor([-1.0, 1.0])}
    model_type = find_algorithm(name)
    facts = {"ticks": 4, "scaler": {key: tensor.tolist() for key, tensor in scaler.items()}}
    return build_model(model_type, model_type.settings_type.parse({"hidden": [16]}, settings), facts, 0)


def two_ticks():
    """The second ends its day."""
    features, following = torch.randn(2, 2, SIZE, generator=torch.Generator().manual_seed(0))
    columns = {"action": [0.2, -0.4], "reward": [0.1, 0.3], "done": [0.0, 1.0]}
    columns |= {"probes": [[0.0, 0.5], [-0.5, 1.0]], "held": [[1.0, 1.0], [0.5, 1.0]]}
    return {"features": features, "next_features": following} | {key: torch.tensor(v) for key, v in columns.items()}


@torch.no_grad()
def fix(net, *outputs):
    net[-1].weight.zero_()
    net[-1].bias.copy_(torch.tensor(outputs))


def fix_table(table, slope=0.0, curvature=0.0):
    """Make it slope x action + curvature x action^2 in every state."""
    unit = table.basis[0, -1].item()
    fix(table.net, slope / unit, curvature / unit, *[0.0] * (len(table.basis) - 2))


def fix_critic(critic, level, slope=0.0):
    fix(critic.level, level)
    fix_table(critic.shape, slope)


def losses_of(model):
    return {name: loss.item() for name, loss in model(two_ticks()).items()}


@given(st.floats(-3, 3))
def test_a_table_interpolates_and_is_flat_beyond_its_grid(action):
    table = ActionTable(1, [2], (-1, 1))
    fix_table(table, slope=2.0)
    assert table.at(table(torch.zeros(1, 1)), torch.tensor([action])).item() == pytest.approx(
        2 * min(max(action, -1), 1), abs=1e-5
    )


def test_bc_is_squared_for_small_errors_and_linear_for_large():
    model = model_of("bc", outlier=0.3)
    fix(model.actor.net, 0.1)
    assert losses_of(model) == pytest.approx({"action": (0.1**2 / 2 + 0.3 * (0.5 - 0.3 / 2)) / 2})


def test_cql_with_a_flat_q():
    model = model_of("cql", temperature=0.01, discount=0.5)
    fix_table(model.actor.table)
    fix(model.value, 0.5)
    fix(model.target_value, 0.6)
    assert losses_of(model) == pytest.approx({"q": (0.1**2 + 0.2**2) / 2, "conservative": 0.01 * math.log(POINTS)})


def test_cql_with_a_parabola_is_a_normal_distribution():
    # Q / temperature = -(a - 0.1)^2 / (2 x 0.2^2) + a constant
    model = model_of("cql", temperature=0.04)
    fix_table(model.actor.table, slope=0.1, curvature=-0.5)
    fix(model.value, 0.5)
    fix(model.target_value, 0.6)
    offsets = torch.tensor([0.1, -0.5])
    advantage = -0.5 * (offsets**2 - 0.2**2)
    surprise = (offsets / 0.2) ** 2 / 2 + math.log(0.2 * math.sqrt(math.tau) / model.actor.table.spacing)
    expected = {
        "q": (0.5 + advantage - torch.tensor([0.7, 0.3])).square().mean(),
        "conservative": 0.04 * surprise.mean(),
    }
    assert losses_of(model) == pytest.approx({name: loss.item() for name, loss in expected.items()}, rel=2e-3)
    assert model.actor.step(torch.zeros(1, SIZE), None, [])[0].item() == pytest.approx(0.1, abs=1e-4)


def test_cql_still_raises_a_logged_action_that_it_finds_impossible():
    actor = CqlActor(1, [2], (-1, 1), temperature=1e-3)
    table = (-actor.table.grid).unsqueeze(0).requires_grad_()
    actor.log_policy(table)[0, -1].backward()
    assert table.grad[0, -1].item() == pytest.approx(1e3)


def test_the_anchor_is_the_divergence_of_the_new_policy_from_the_old():
    new, old = torch.tensor([[0.5, 0.5]]), torch.tensor([[0.9, 0.1]])
    assert divergence(new.log(), old.log(), 2.0).item() == pytest.approx(math.log(0.5 / 0.9) + math.log(0.5 / 0.1))


def test_vcql_adds_an_anchor_and_the_logging_policys_own_fit():
    model = model_of("vcql", temperature=0.04)
    fix_table(model.actor.table, slope=0.1, curvature=-0.5)
    fix_table(model.old.table)
    fix(model.old_value, 0.2)
    fix(model.target_old_value, 0.4)
    losses = losses_of(model)
    entropy = math.log(0.2 * math.sqrt(math.tau * math.e) / model.old.table.spacing)
    assert losses["anchor"] == pytest.approx(0.04 * (math.log(POINTS) - entropy), rel=1e-3)
    assert losses["old_value"] == losses["old_q"] == pytest.approx((0.3**2 + 0.1**2) / 2)


def test_td3bc_backs_up_the_lower_critic_at_the_target_policys_action():
    model = model_of("td3bc", target_noise=0)
    fix(model.actor.net, 0.1)
    fix(model.target_actor.net, 0.5)
    fix_critic(model.target_q[0], 0.6, slope=1.0)
    fix_critic(model.target_q[1], 0.6, slope=-0.4)
    fix_critic(model.q[0], 0.5)
    fix_critic(model.q[1], 0.2)
    # The labels are 0.1 + 0.4 and 0.3.
    expected = {"q": (0 + 0.2**2 + 0.3**2 + 0.1**2) / 4, "improvement": -1, "action": (0.1**2 + 0.5**2) / 2}
    assert losses_of(model) == pytest.approx(expected, rel=1e-4)
    model(two_ticks())["improvement"].backward()
    assert model.actor.net[-1].bias.grad.item() == pytest.approx(-1 / 0.7, rel=1e-3)


def test_bcq_backs_up_the_best_perturbed_proposal():
    model = model_of("bcq", proposals=2, perturbation=0.2, pessimism=0.75)
    fix(model.actor.quantiles, -0.2, 0.4)
    fix(model.actor.shift, 0.0, math.atanh(0.5))
    fix_critic(model.actor.target_q[0], 0.0, slope=1.0)
    fix_critic(model.actor.target_q[1], 0.4, slope=1.0)
    fix_critic(model.q[0], 0.3)
    fix_critic(model.q[1], 0.3)
    # The actions are -0.2 and 0.5. At the second the critics say 0.5 and 0.9, so the labels are 0.1 + 0.6 and 0.3.
    pinball = 0.25 * 0.4 + 0.25 * 0.2 + 0.75 * 0.2 + 0.25 * 0.8
    assert losses_of(model) == pytest.approx({"q": 0.4**2 / 2, "proposal": pinball / 4, "improvement": -0.15}, rel=1e-4)
    assert model.actor.step(torch.zeros(1, SIZE), None, [])[0].item() == pytest.approx(0.5)


def test_uscb_regresses_on_held_results():
    model = model_of("uscb")
    fix(model.actor.net, 0.25)
    fix_critic(model.q, 1.0, slope=0.4)
    assert losses_of(model) == pytest.approx({"q": (0 + 0.2**2 + 0.3**2 + 0.4**2) / 4, "improvement": -0.1}, rel=1e-4)


def test_uscb_starts_freely_and_then_moves_by_a_fifth_at_most():
    actor = UscbActor(1, [2], max_change=0.2, typical_multiplier=10.0)
    fix(actor.net, math.log(2))
    observation = torch.zeros(5, len(FEATURES))
    observation[:, COLUMN["target"]] = torch.tensor([100, 100, 100, 100, 0])
    observation[:, COLUMN["last_multiplier"]] = torch.tensor([0, 100, 190, 400, 10])
    assert actor.step(torch.zeros(5, 1), observation, [])[0].exp().tolist() == pytest.approx([2, 1.2, 2, 3.2, 1.2])


CQL = {"q": ["actor.", "value."], "conservative": ["actor."]}
TRAINS = {
    "bc": {"action": ["actor."]},
    "iql": {"value": ["value."], "q": ["q."], "action": ["actor."]},
    "cql": CQL,
    "vcql": CQL | {"anchor": ["actor."], "old_value": ["old_value."], "old_q": ["old."], "old_conservative": ["old."]},
    "td3bc": {"q": ["q."], "improvement": ["actor."], "action": ["actor."]},
    "bcq": {"q": ["q."], "proposal": ["actor.quantiles."], "improvement": ["actor.shift."]},
    "uscb": {"q": ["q."], "improvement": ["actor."]},
}


@pytest.mark.parametrize("name", TRAINS)
def test_each_loss_trains_only_its_own_networks(name):
    model = model_of(name)
    assert model(two_ticks()).keys() == TRAINS[name].keys()
    for loss, networks in TRAINS[name].items():
        model.zero_grad()
        model(two_ticks())[loss].backward()
        reached = {key for key, weight in model.named_parameters() if weight.grad is not None}
        assert reached == {key for key, _ in model.named_parameters() if key.startswith(tuple(networks))}, loss
