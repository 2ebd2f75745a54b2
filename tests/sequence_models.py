"""What the tests of GAVE, the Decision Transformer and DiffBid share."""

import numpy as np
import torch

from bidray_algos.model import Source
from bidray_algos.registry import find_algorithm
from bidray_algos.update import Updater, build_model

TINY = {"layers": 2, "width": 16, "heads": 2, "inner": 16, "batch_size": 8}


def make(name, dataset, **settings):
    """An untrained model, its data and one batch."""
    model_type = find_algorithm(name)
    parsed = model_type.settings_type.parse(settings)
    data = model_type.open_data(parsed, Source(str(dataset)))
    model = build_model(model_type, parsed, model_type.describe(data), seed=0).eval()
    return model, data, model.sample(data, np.random.default_rng(0))


def reached(model, loss, parts):
    """The names of the `parts` (name: module path) that get gradient from a loss."""
    model.zero_grad()
    loss.backward(retain_graph=True)
    return {
        name
        for name, path in parts.items()
        if any(weight.grad is not None and weight.grad.any() for weight in model.get_submodule(path).parameters())
    }


def observations(data, count=4):
    """(episodes, ticks, features): raw observations of the first training episodes."""
    return torch.from_numpy(data.episodes.observations()[:count])


@torch.no_grad()
def serve(model, observed):
    """(episodes, ticks): the actions of `Actor.step`, tick by tick."""
    memory, actions = model.actor.start(len(observed)), []
    for observation in observed.unbind(1):
        action, memory = model.actor.step(model.scaler(observation), observation, memory)
        actions.append(action)
    return torch.stack(actions, 1)


def trained_actions(name, dataset, **settings):
    """What a model serves after a few updates."""
    model, data, _ = make(name, dataset, updates=4, **settings)
    Updater(model, seed=0).run(data, 4)
    return serve(model.eval(), observations(data))
