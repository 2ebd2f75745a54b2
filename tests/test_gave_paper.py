"""GAVE as printed, its ablations and the Decision Transformer."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from bidray_algos.gave_paper import BETA_START, PaperSettings
from bidray_algos.policy import Policy
from bidray_algos.update import learning_rate_factor, total_loss
from bidray_envs.features import COLUMN, FEATURES
from bidray_envs.storage import Location
from sequence_models import TINY, make, observations, reached, serve, trained_actions

SMALL = TINY | {"window": 5}
RAW_UNITS = {"action_unit": 1, "return_unit": 1, "action_error": "linear", "beta_reach": 0.5}
PARTS = {"trunk": "actor.trunk", "action": "actor.action", "return": "returns", "beta": "beta"}


def one_tick(predicted=2.0, logged=2.0, beta=1.2, label=100.0, returns=(100.0, 110.0), value=100.0):
    """A batch and the heads' outputs, from plain multipliers and returns."""
    batch = {"action": math.log(logged), "next_to_go": label, "acted": 1.0, "whole": 1.0}
    out = {"action": math.log(predicted), "beta": beta, "value": value}
    out["return"], out["explored_return"] = returns
    return [{name: torch.tensor([[x]], dtype=torch.float64) for name, x in part.items()} for part in (batch, out)]


def best_multiplier(model, **tick):
    """Where the action loss is least. It is a parabola in the multiplier, so three points fix it."""
    low, middle, high = (model.losses(*one_tick(predicted=x, **tick))["action"].item() for x in (1, 2, 3))
    return 2 - (high - low) / (2 * (high - 2 * middle + low))


@pytest.fixture(scope="module")
def printed(small_dataset):
    model, data, batch = make("gave-printed", small_dataset, **SMALL, countdown="score")
    model.beta[-1].weight.data /= BETA_START  # so that beta varies
    return model, data, batch


def test_a_better_explored_action_pulls_the_policy_from_2_to_2_35(small_dataset):
    model, _, _ = make("gave-printed", small_dataset, **SMALL, **RAW_UNITS, alpha_r=0.2)
    assert model.weight(one_tick()[1]).item() == pytest.approx(0.88, abs=0.001)
    assert best_multiplier(model) == pytest.approx(2.35, abs=0.005)
    for w, factor in [(0.1, 1.05), (0.5, 1.25), (0.9, 1.45), (1 - 1e-12, 1.5)]:
        gain = math.log(w / (1 - w)) / 0.2
        assert best_multiplier(model, beta=1.5, returns=(100, 100 + gain)) == pytest.approx(2 * factor)


def test_the_expectile_weighs_a_low_value_99_times_a_high_one(small_dataset):
    model, _, _ = make("gave-printed", small_dataset, **SMALL, **RAW_UNITS)
    low, high = (model.losses(*one_tick(value=value))["expectile"].item() for value in (90.0, 110.0))
    assert (low, high) == pytest.approx((99, 1))


def test_the_paper_presets_units_give_the_authors_total(small_dataset):
    # A target of 8 and a mean day's score of 200: multipliers 9 (predicted), 10 (logged) and 12 (explored).
    model, _, _ = make("gave-paper", small_dataset, **SMALL)
    tick = one_tick(9 / 8, 10 / 8, 1.2, label=150 / 200, returns=(140 / 200, 160 / 200), value=180 / 200)
    w = 1 / (1 + math.exp(-100 * 20 / 2000))
    authors = 200 * (10 / 2000) ** 2 + (1 - w) * 1**2 + w * 3**2
    authors += 100 * 0.01 * (30 / 2000) ** 2 + 100 * (20 / 2000) ** 2
    assert total_loss(model.losses(*tick), model.loss_weights()).item() == pytest.approx(authors)


def test_the_steadier_loss(small_dataset):
    weights = {"alpha_1": 200, "alpha_2": 1, "alpha_4": 100, "alpha_r": 1}
    model, _, _ = make("gave-steady", small_dataset, **SMALL, **RAW_UNITS, **weights)
    losses = model.losses(*one_tick(label=1.5, returns=(1.0, 1 + math.log(3))))  # w = 0.75
    assert total_loss(losses, model.loss_weights()).item() == pytest.approx(200 * 0.25 + 0.75 * 0.4**2 + 100 * 0.25)


def test_without_the_value_function_it_is_the_steadier_loss(small_dataset):
    steady, no_value = (trained_actions(name, small_dataset, **SMALL) for name in ("gave-steady", "gave-no-value"))
    assert torch.equal(steady, no_value)


def test_the_paper_preset_has_the_released_settings():
    settings = PaperSettings()
    released = {"alpha_1": 200, "alpha_2": 1, "alpha_3": 100, "alpha_4": 100, "alpha_r": 100, "tau_e": 0.99}
    released |= {"layers": 8, "heads": 16, "width": 512, "inner": 1024, "dropout": 0.1, "window": 20}
    released |= {"batch_size": 128, "learning_rate": 1e-4, "max_grad_norm": 0.25, "weight_decay": 1e-4}
    released |= {"reward_exponent": 1, "beta_reach": 0.5, "action_error": "linear", "budget_power": 0}
    released |= {"countdown": "score", "target_factors": (1,)}
    assert settings.model_dump(include=set(released)) == released
    assert settings.return_target * settings.return_unit == pytest.approx(4)
    assert [learning_rate_factor(settings, update) for update in (4_999, 9_999, 300_000)] == [0.5, 1, 1]


def test_which_gradients_reach_which_head_as_printed(printed):
    model, _, batch = printed
    assert {name: reached(model, loss, PARTS | {"value": "value"}) for name, loss in model(batch).items()} == {
        "return": {"trunk", "return"},
        "action": {"trunk", "action"},
        "expectile": {"trunk", "value"},
        "value_guidance": {"trunk", "beta", "return"},
    }


def test_which_gradients_reach_which_head_in_the_steadier_loss(small_dataset):
    model, _, batch = make("gave-steady", small_dataset, **SMALL)
    assert {name: reached(model, loss, PARTS) for name, loss in model(batch).items()} == {
        "return": {"trunk", "return"},
        "action": {"trunk", "action"},
        "exploration": {"trunk", "beta", "return"},
    }
    out = model.predict(batch)
    assert torch.autograd.grad(model.losses(batch, out)["exploration"], out["return"], allow_unused=True) == (None,)


@pytest.mark.parametrize(("name", "losses"), [("dt", {"action"}), ("gave-no-exploration", {"action", "return"})])
def test_without_exploration_the_logged_action_is_the_label(small_dataset, name, losses):
    model, _, batch = make(name, small_dataset, **SMALL)
    assert set(model(batch)) == losses
    assert model.losses(*one_tick(predicted=2.0))["action"] == 0 < model.losses(*one_tick(predicted=2.4))["action"]


@given(tick=st.integers(0, 4), token=st.sampled_from(["to_go", "features", "action"]))
def test_no_later_token_changes_a_prediction(printed, tick, token):
    model, _, batch = printed
    batch = batch | {"acted": torch.ones_like(batch["acted"])}
    changed = batch | {token: batch[token].clone()}
    changed[token][:, tick] += 1
    before, after = model.predict(batch), model.predict(changed)
    for name in before:
        first = tick + (token == "action" and name in ("action", "beta", "value"))  # these are read at the state
        assert_close(after[name][:, :first], before[name][:, :first])
        assert first == 5 or not torch.equal(after[name][:, first], before[name][:, first]), name


@given(padding=st.sets(st.integers(0, 4), min_size=1, max_size=4))
def test_padding_changes_no_prediction_and_no_loss(printed, padding):
    model, _, batch = printed
    real = [tick for tick in range(5) if tick not in padding]
    padded = {name: tensor.clone() for name, tensor in batch.items()}
    for name in padded:
        padded[name][:, sorted(padding)] = 0 if name in ("acted", "whole") else 3
    short = {name: tensor[:, real] for name, tensor in batch.items()}
    assert_close({name: out[:, real] for name, out in model.predict(padded).items()}, model.predict(short))
    assert_close(model(padded), model(short))


def test_an_extra_token_equals_a_second_pass_with_that_action_alone_replaced(printed):
    model, _, batch = printed
    out = model.predict(batch)
    for tick in range(5):
        action = batch["action"].clone()
        action[:, tick] += out["beta"][:, tick].log()
        assert_close(out["explored_return"][:, tick], model.predict(batch | {"action": action})["return"][:, tick])


@pytest.mark.parametrize(("window", "layers"), [(1, 2), (5, 1), (5, 3), (20, 2)])
def test_serving_equals_the_training_pass(small_dataset, window, layers):
    model, data, _ = make("dt", small_dataset, **TINY | {"window": window, "layers": layers})
    observed = observations(data)
    features, served = model.scaler(observed), serve(model, observed)
    day = {"features": features, "action": served, "to_go": model.actor.target.to_go(features, observed)}
    day |= {"acted": torch.ones_like(served), "tick": torch.arange(data.ticks).expand_as(served)}
    for tick in range(data.ticks):
        seen = {name: tensor[:, max(tick + 1 - window, 0) : tick + 1] for name, tensor in day.items()}
        assert_close(served[:, tick], model.predict(seen)["action"][:, -1])


def test_windows_cover_the_short_histories_of_early_ticks(printed):
    model, data, _ = printed
    _, ticks = model.draw_windows(data, 4000, np.random.default_rng(0))
    counts = np.bincount(ticks[:, 0])
    assert len(counts) == data.ticks - 5 + 1 and counts.min() > 0
    assert counts[0] > 2 * counts[1]


def test_the_return_label_is_the_next_return_to_go(printed):
    batch = printed[2]
    assert_close(batch["next_to_go"][:, :-1], batch["to_go"][:, 1:])


def test_the_return_to_go_in_serving_is_the_target_less_the_score_so_far(printed):
    target = replace(printed[0].actor.target, day=100, size_slope=0, return_scale=1)
    observation = torch.zeros(5, len(FEATURES))
    observation[:, COLUMN["target"]] = 10
    observation[:, COLUMN["expected"]] = torch.tensor([0, 12, 30, 45, 100])
    observation[:, COLUMN["spend"]] = torch.tensor([0, 100, 300, 400, 1200])  # the last is at a CPA of 12
    for exponent, last in [(2, 100 - 69.4), (1, 100 - 83.3)]:
        to_go = replace(target, exponent=exponent).to_go(torch.zeros(5, 1), observation)
        assert to_go.tolist() == pytest.approx([100, 88, 70, 55, last], abs=0.05)


@pytest.mark.parametrize("conversions", ["expected", "observed"])
@pytest.mark.parametrize(("switch", "exponent"), [(1, 1), (None, 2)])
def test_the_linear_penalty_switch_holds_in_training_and_serving(small_dataset, switch, exponent, conversions):
    settings = {"reward_exponent": switch, "conversions": conversions, "return_target": 0, "countdown": "score"}
    model, data, _ = make("gave-printed", small_dataset, **SMALL, **settings)
    assert data.exponent == exponent and data.settings.score_exponent == 2
    observed, logged = observations(data, 64), torch.tensor(data.steps["to_go"][:64])
    served = model.actor.target.to_go(model.scaler(observed), observed)
    assert_close(served, logged - logged[:, :1], atol=1e-4, rtol=1e-4)


def test_the_return_target_can_follow_the_budget(small_dataset):
    model, data, _ = make("dt", small_dataset, **SMALL, budget_power=0.5)
    observed = observations(data)[:, 0]
    richer = observed.clone()
    richer[:, COLUMN["budget"]] *= 1.21
    usual, more = (model.actor.target.to_go(model.scaler(rows), rows) for rows in (observed, richer))
    assert_close(more, 1.1 * usual)


def test_the_return_to_go_can_fall_with_the_usual_traffic(small_dataset):
    model, data, _ = make("dt", small_dataset, **SMALL, return_target=2)
    observed, traffic = observations(data), model.scaler.traffic[: data.ticks, 0]
    left = 1 - (traffic.cumsum(0) - traffic) / traffic.sum()
    assert_close(model.actor.target.to_go(model.scaler(observed), observed), 2 * left.expand(4, -1))


def test_validation_chooses_the_target_and_the_weights_and_the_policy_keep_it(small_dataset, tmp_path):
    def share(factors):
        model, data, _ = make("dt", small_dataset, **SMALL, return_target=2, target_factors=factors)
        return model.validate(data)["share_of_optimum"], model, data

    shares = {factor: share([factor])[0] for factor in (0.1, 0.5, 20)}
    worst, middle, best = sorted(shares, key=shares.get)
    chosen, model, data = share([worst, best, middle])
    assert chosen == shares[best] > shares[middle]
    model.export(Location.of(tmp_path), {})
    assert Policy.load(tmp_path).actor.target.day == 2 * best
    reloaded, _, _ = make("dt", small_dataset, **SMALL, target_factors=[3, 4])
    reloaded.load_state_dict(model.state_dict())
    assert reloaded.validate(data, "test")["return_target"] == 2 * best  # the test days choose nothing


@pytest.mark.parametrize("name", ["gave-printed", "gave-steady"])
def test_exploration_is_logged_as_by_the_repaired_gave(small_dataset, name):
    repaired, data, _ = make("gave", small_dataset, **TINY)
    expected = set(repaired.diagnostics(data, np.random.default_rng(0)))
    model, data, _ = make(name, small_dataset, **SMALL)
    assert model.diagnostics(data, np.random.default_rng(0))["exploration/beta"] == pytest.approx(1, abs=0.01)
    assert model.diagnostics(data, np.random.default_rng(0))["exploration/beta_at_bound"] == 0
    model.beta[-1].bias.data += 20
    series = model.diagnostics(data, np.random.default_rng(0))
    assert set(series) == expected
    assert series["exploration/beta_at_bound"] == 1
    assert series["exploration/beta"] == pytest.approx(1 + model.settings.beta_reach)
