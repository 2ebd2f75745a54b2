"""DiffBid: its batches, its sampler and what trains what."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from bidray_algos.update import Updater
from sequence_models import make, observations, reached, serve

SMALL = {"hidden": [32, 32], "batch_size": 32}
PARTS = {"denoiser": "actor.denoiser", "condition": "actor.embed_to_go", "inverse": "actor.inverse"}


def plan(model, batch, seen=None, to_go=None):
    seen, to_go = batch["plan"] if seen is None else seen, batch["to_go"] if to_go is None else to_go
    return model.actor.plan(seen, model.actor.ahead(batch["left"]), batch["features"], to_go)


def test_the_plan_and_the_inverse_dynamics_train_apart(small_dataset):
    model, _, batch = make("diffbid", small_dataset, **SMALL)
    assert {name: reached(model, loss, PARTS) for name, loss in model(batch).items()} == {
        "plan": {"denoiser", "condition"},
        "next_state": {"denoiser", "condition"},
        "action": {"inverse"},
    }
    dropped = batch | {"conditioned": torch.zeros_like(batch["conditioned"])}
    assert reached(model, model(dropped)["plan"], PARTS) == {"denoiser"}


def test_a_training_plan_is_the_day_rotated_to_the_next_tick(small_dataset):
    model, data, batch = make("diffbid", small_dataset, **SMALL)
    ahead = model.actor.ahead(batch["left"])[..., 0]
    for row, (episode, tick) in enumerate(zip(*data.draw_ticks(32, np.random.default_rng(0)), strict=True)):
        states = torch.tensor(data.steps["features"][episode][:, model.actor.planned])
        assert torch.equal(batch["plan"][row][ahead[row]], states[tick + 1 :])
        assert torch.equal(batch["plan"][row][~ahead[row]], states[: tick + 1])


def test_seen_ticks_stay_fixed_and_the_future_is_never_read(small_dataset):
    model, _, batch = make("diffbid", small_dataset, **SMALL)
    ahead, planned = model.actor.ahead(batch["left"]), plan(model, batch)
    assert torch.equal(planned * ~ahead, batch["plan"] * ~ahead)
    assert torch.equal(plan(model, batch, seen=batch["plan"] + ahead), planned)
    assert not torch.allclose(plan(model, batch, seen=batch["plan"] + ~ahead) * ahead, planned * ahead)


def test_serving_plans_from_what_training_shows(small_dataset):
    model, data, _ = make("diffbid", small_dataset, **SMALL)
    actor, observed = model.actor, observations(data)
    features, served = model.scaler(observed), serve(model, observed)
    to_go = actor.target.to_go(features, observed)
    for tick in range(data.ticks):
        batch = {"features": features[:, tick], "to_go": to_go[:, tick], "left": torch.full((4,), data.ticks - tick)}
        next_state = plan(model, batch, seen=features[..., actor.planned].roll(-tick - 1, 1))[:, 0]
        assert_close(served[:, tick], actor.act(features[:, tick], next_state * (tick + 1 < data.ticks)))


def test_guidance_runs_from_ignoring_the_return_to_exaggerating_it(small_dataset):
    models = [make("diffbid", small_dataset, **SMALL, diffusion_steps=1, guidance=weight) for weight in (0, 1, 3)]
    batch = models[0][2]
    free, given, exaggerated = (plan(model, batch) for model, _, _ in models)
    assert torch.equal(plan(models[0][0], batch, to_go=batch["to_go"] + 1), free)
    assert not torch.allclose(given, free)
    assert_close(exaggerated, free + 3 * (given - free))


@pytest.mark.parametrize("steps", [1, 5])
def test_with_a_perfect_denoiser_sampling_follows_the_training_schedule(small_dataset, steps):
    model, _, batch = make("diffbid", small_dataset, **SMALL, diffusion_steps=steps)
    actor, clean, shown = model.actor, batch["plan"], []
    actor.denoise = lambda embedded: clean
    actor.embed_plan.register_forward_pre_hook(lambda _, inputs: shown.append(inputs[0].view_as(clean)))
    assert_close(plan(model, batch), clean)
    ahead = actor.ahead(batch["left"])
    assert_close(shown, [torch.where(ahead, actor.signal(level) * clean, clean) for level in reversed(range(steps))])


def test_training_teaches_the_planner_the_next_state(small_dataset):
    model, data, _ = make("diffbid", small_dataset, hidden=[32, 32], batch_size=128, updates=200, learning_rate=0.01)
    Updater(model, seed=0).run(data, 200)
    batch = model.sample(data, np.random.default_rng(1))
    learned = (model.actor.ahead(batch["left"]) & batch["logged"])[:, 0, 0]
    true, planned = batch["plan"][learned, 0], plan(model, batch)[learned, 0]
    assert (planned - true).square().mean() < 0.6 * true.var(0).mean()
