"""Which settings move the score, and by how much against the spread between seeds.

The trials' mean scores are fitted by a sum of one curve per setting. A setting's `importance` is the share of their
variance that the fit loses without it, and its `effect` the height of its curve over the values tried.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import fdtrc

from bidray.sweeps.spec import Dimension

LEVEL = 0.05  # the chance of calling any idle setting one that moves the score
SPARE = 3  # degrees of freedom that the residual needs before it is used


def seed_noise(groups: Sequence[Sequence[float]]) -> tuple[float | None, int]:
    """The pooled standard deviation between runs that differ only in seed, and its degrees of freedom."""
    freedom = sum(len(group) - 1 for group in groups)
    squares = sum(np.var(group) * len(group) for group in groups)
    return (float(np.sqrt(squares / freedom)) if freedom else None), freedom


def effects(
    space: Mapping[str, Dimension],
    configs: Sequence[Mapping[str, Any]],
    scores: Sequence[Sequence[float]],
    noise: tuple[float | None, int],
) -> dict[str, dict[str, Any]]:
    """`importance`, `effect`, `p_value` and `beyond_noise` by setting; None where the trials cannot tell."""
    result = {key: dict.fromkeys(["importance", "effect", "p_value", "beyond_noise"]) for key in space}
    if len(scores) < 2:
        return result
    means = np.array([np.mean(seeds) for seeds in scores])
    means -= means.mean()
    for degree in 2, 1:  # parabolas if the trials allow it, else lines
        terms = {key: _terms(space[key], [config[key] for config in configs], degree) for key in space}
        weights, residual, rank = _fit(list(terms.values()), means)
        if (spare := len(means) - 1 - rank) >= SPARE:
            break
    if spare < SPARE and len(means) < np.prod([len({repr(config[key]) for config in configs}) for key in space]):
        return result  # so few trials fit any scores, unless they are a whole grid

    deviation, seed_freedom = noise
    errors = [(residual / spare, spare)] if spare >= SPARE else []  # settings also act together
    if deviation is not None:
        errors.append((deviation**2 / len(scores[0]), seed_freedom))
    column = 0
    for key, own in terms.items():
        curve, column = own @ weights[column : column + own.shape[1]], column + own.shape[1]
        _, without, smaller = _fit([other for name, other in terms.items() if name != key], means)
        if smaller == rank:
            continue  # it never varied, or only along with others
        explained, freedom, total = max(0.0, without - residual), rank - smaller, float(means @ means)
        result[key] |= {"importance": explained / total if total else 0.0, "effect": float(np.ptp(curve))}
        if deviation is not None:
            floor = max(1e-12 * total, 1e-30)  # rounding error
            chance = max(fdtrc(freedom, left, explained / freedom / max(error, floor)) for error, left in errors)
            beyond = chance < LEVEL / len(space) and np.ptp(curve) > deviation
            result[key] |= {"p_value": float(chance), "beyond_noise": bool(beyond)}
    return result


def _terms(dimension: Dimension, values: Sequence[Any], degree: int) -> np.ndarray:
    """(trials, terms), centred: one indicator per choice, or powers of the position in the range."""
    if dimension.choices:
        columns = np.eye(len(dimension.choices))[[dimension.choices.index(value) for value in values]]
    else:
        scale = np.log if dimension.log else np.asarray
        position = (scale(values) - scale(dimension.low)) / (scale(dimension.high) - scale(dimension.low))
        columns = (2 * position[:, None] - 1) ** np.arange(1, degree + 1)
    return columns - columns.mean(0)


def _fit(terms: Sequence[np.ndarray], means: np.ndarray) -> tuple[np.ndarray, float, int]:
    """Least squares: the weights, the summed squared residual and the rank."""
    design = np.hstack([np.empty((len(means), 0)), *terms])
    design[np.abs(design) < 1e-12] = 0
    weights, _, rank, _ = np.linalg.lstsq(design, means, rcond=1e-9)
    return weights, float(np.square(means - design @ weights).sum()), int(rank)
