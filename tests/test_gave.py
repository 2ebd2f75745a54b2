"""The repaired GAVE: what trains what, causality, serving, and its six settings."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from sequence_models import TINY, make, observations, reached, serve, trained_actions

PARTS = {"trunk": "actor.trunk", "action": "actor.action", "value": "actor.value", "return": "returns", "beta": "beta"}
SIX = {"alpha_1": 20, "alpha_2": 1, "alpha_3": 1, "alpha_4": 1, "alpha_r": 100, "tau_e": 0.9}


def high_value(model):
    """Put the value above every predicted return, so that value guidance has something to do."""
    model.actor.value[-1].bias.data += 5


@pytest.mark.parametrize("grounded", [False, True])
def test_each_loss_trains_its_own_head_and_guidance_spares_the_critics(small_dataset, grounded):
    model, _, batch = make("gave", small_dataset, **TINY, grounded=grounded)
    high_value(model)
    assert {name: reached(model, loss, PARTS) for name, loss in model(batch).items()} == {
        "return": {"trunk", "return"},
        "action": {"trunk", "action"},
        "expectile": {"trunk", "value"},
        "value_guidance": {"trunk", "beta"},
    }


def test_guidance_reaches_the_trunk_through_beta_alone(small_dataset):
    model, _, batch = make("gave", small_dataset, **TINY)
    high_value(model)
    model.beta.context.weight.data.zero_()
    assert reached(model, model(batch)["value_guidance"], PARTS) == {"beta"}


def test_no_later_tick_changes_a_prediction(small_dataset):
    model, _, batch = make("gave", small_dataset, **TINY)
    changed = {name: tensor.clone() for name, tensor in batch.items()}
    for tensor in changed.values():
        tensor[:, 5:] += 0.5
    before, after = model.explore(batch), model.explore(changed)
    for name in before:
        assert_close(after[name][:, :5], before[name][:, :5])
        assert not torch.equal(after[name][:, 5:], before[name][:, 5:]), name


def test_the_critics_never_see_the_return_to_go(small_dataset):
    model, _, batch = make("gave", small_dataset, **TINY)
    before, after = model.explore(batch), model.explore(batch | {"to_go": batch["to_go"] + 1})
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["action"]


def test_serving_equals_the_whole_day_pass_given_the_value(small_dataset):
    model, data, _ = make("gave", small_dataset, **TINY, grounded=False)
    observed = observations(data)
    batch = data.sequences(np.arange(len(observed))) | {"features": model.scaler(observed)}
    whole_day = model.explore(batch | {"to_go": model.explore(batch)["value"]})
    assert_close(serve(model, observed), whole_day["action"])


def test_grounding_changes_the_labels_and_not_the_inputs(small_dataset):
    logged, grounded = (make("gave", small_dataset, **TINY, grounded=flag) for flag in (False, True))
    assert (logged[0].learns_from, grounded[0].learns_from) == ("trajectories", "curves")
    assert torch.equal(logged[2]["features"], grounded[2]["features"])
    assert not torch.allclose(logged[2]["to_go"], grounded[2]["to_go"], atol=1e-2)


@pytest.mark.parametrize("grounded", [False, True])
def test_each_of_the_six_settings_changes_the_policy(small_dataset, grounded):
    def actions(**changed):
        return trained_actions("gave", small_dataset, **TINY, **SIX | changed, grounded=grounded, learning_rate=0.01)

    usual = actions()
    assert torch.equal(actions(), usual)
    for name, value in SIX.items():
        assert (actions(**{name: value / 10}) - usual).abs().max() > 1e-5, name
