"""What a policy would have changed on the logged days: IPS, self-normalised and doubly robust estimates.

Each estimates total spend and clicks under the policy and under the default gains, on the mornings that the log holds.
So it is a one-day lift: what today's action does to later budgets is left out. Only a day's difference from its
`reference` is reweighted, which keeps the estimates unbiased however poor the reference is.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from bidray_envs.pacing.state import ACTIONS, DEFAULT_ACTION, Days, ratio, reference, usual_cost

ESTIMATORS = ("ips", "snips", "dr")
# Each metric's logarithm, as a mix of those of spend and clicks.
METRICS = {"spend": (1, 0), "cpc": (1, -1), "clicks": (0, 1)}
MAX_LIFT = 0.5  # predictions beyond this are not believed


def lifts(totals: np.ndarray, default: np.ndarray) -> dict[str, float]:
    """Relative change of each metric, from totals of spend and clicks."""
    return {name: float(np.expm1(np.log(totals / default) @ mix)) for name, mix in METRICS.items()}


def interval(lift: float, variance: float, freedom: int) -> list[float] | None:
    """95%, for a lift whose logarithm has this variance."""
    if freedom < 1:
        return None
    half = stdtrit(freedom, 0.975) * np.sqrt(variance)
    return np.expm1(np.log1p(lift) + np.array([-half, half]).clip(-50, 50)).tolist()


def clustered_variance(influence: np.ndarray, groupings: Sequence[np.ndarray]) -> tuple[float, int]:
    """The variance of a sum of centred terms that may be correlated within any group, and its degrees of freedom.

    For two groupings this is Cameron, Gelbach and Miller's estimate, held at or above that of either alone.
    """

    def one_way(sums: np.ndarray) -> float:
        return float(sums @ sums) * len(sums) / max(len(sums) - 1, 1)

    sums = [np.bincount(groups, influence) for groups in groupings] or [influence]
    alone = [one_way(each) for each in sums]
    return max(*alone, sum(alone) - (len(alone) - 1) * one_way(influence)), min(map(len, sums)) - 1


def weights(days: Days, probabilities: np.ndarray) -> np.ndarray:
    return probabilities[np.arange(len(probabilities)), days["action"]] / days["propensity"]


def default_weights(days: Days) -> np.ndarray:
    return (days["action"] == DEFAULT_ACTION) / days["propensity"]


def estimate(
    days: Days, probabilities: np.ndarray, predicted: np.ndarray, clusters: Sequence[str] = ("campaign", "day")
) -> list[dict[str, Any]]:
    """One row per estimator. `predicted` is (rows, ACTIONS, 2): `day_lifts` as a model has them.

    A lift is None where the log is too thin to give positive totals.
    """
    base, rows = reference(days), np.arange(len(probabilities))
    difference = np.stack([days["spend"], days["clicks"]], axis=1) - base
    use, cost = predicted.clip(-MAX_LIFT, MAX_LIFT).transpose(2, 0, 1)
    clicks = ratio(use - cost, usual_cost(days)[:, None], 0.0)
    modelled = days["budget"][:, None, None] * np.stack([use, clicks], axis=2)

    def terms(estimator: str, target: np.ndarray) -> np.ndarray:
        """(rows, 2), whose mean is the estimate and whose spread is that of the estimate's linearisation."""
        weight = weights(days, target)[:, None]
        if estimator == "ips":
            return base + weight * difference
        if estimator == "snips":
            mean = (weight * difference).sum(0) / weight.sum()
            return base + mean + weight / weight.mean() * (difference - mean)
        return base + np.einsum("ra,rak->rk", target, modelled) + weight * (difference - modelled[rows, days["action"]])

    default = np.broadcast_to(np.eye(ACTIONS)[DEFAULT_ACTION], probabilities.shape)
    groupings = [np.unique(days[name], return_inverse=True)[1] for name in clusters]
    table = []
    for estimator in ESTIMATORS:
        with np.errstate(invalid="ignore"):  # no logged action had any weight
            ours, theirs = terms(estimator, probabilities), terms(estimator, default)
        row: dict[str, Any] = {"estimator": estimator}
        row |= {key: None for name in METRICS for key in (name, f"{name}_interval")}
        if (ours.sum(0) > 0).all() and (theirs.sum(0) > 0).all():
            influence = ours / ours.sum(0) - theirs / theirs.sum(0)
            for name, lift in lifts(ours.sum(0), theirs.sum(0)).items():
                spread = clustered_variance(influence @ METRICS[name], groupings)
                row |= {name: lift, f"{name}_interval": interval(lift, *spread)}
        table.append(row)
    return table
