"""The uGSP weights that maximise a mix of metrics."""

import numpy as np
from scipy.optimize import minimize

from bidray_envs.mechanisms.auction import Requests
from bidray_envs.mechanisms.draw import AuctionSettings
from bidray_envs.mechanisms.metrics import Mix, baseline, means
from bidray_envs.mechanisms.ranked import BONUSES, Ugsp, per_click

SEARCH_REQUESTS = 10_000
STEPS = (0.5, 0.25, 0.1)  # the size of each restart's first simplex
EVALUATIONS = 200  # per restart


class UgspSettings(AuctionSettings, Mix):
    """The requests to tune on, and the objective."""


def tune_ugsp(train: Requests, validation: Requests, mix: Mix) -> Ugsp:
    """Search all six terms, of either sign, on `train` by restarted Nelder-Mead; keep the best on `validation`."""
    train = train.thinned(SEARCH_REQUESTS)
    gsp = baseline(train)
    level, typical_click = float(train.level.mean()), float(train.click.mean())
    sizes = [float((train.click * per_click(train, name)).mean()) for name in BONUSES]

    def build(point: np.ndarray) -> Ugsp:
        """A step of 1 in any bonus adds about one usual bid to the score, and squashing leaves its size alone."""
        *weights, squash, offset = point.tolist()
        unit = level * typical_click**squash
        bonus = {name: weight * unit / size for name, weight, size in zip(BONUSES, weights, sizes, strict=True)}
        return Ugsp(bonus, 1 + squash, offset * unit)

    def loss(point: np.ndarray, requests: Requests) -> float:
        return -float(mix.objective(means(requests, build(point).run(requests)), gsp))

    found = [np.zeros(len(BONUSES) + 2)]
    for step in STEPS:
        simplex = found[-1] + step * np.eye(len(found[-1]) + 1, len(found[-1]), k=-1)
        options = {"initial_simplex": simplex, "maxfev": EVALUATIONS, "xatol": 0.01, "fatol": 1e-5, "adaptive": True}
        found.append(minimize(loss, found[-1], (train,), "Nelder-Mead", options=options).x)
    return build(min(found, key=lambda point: loss(point, validation)))
