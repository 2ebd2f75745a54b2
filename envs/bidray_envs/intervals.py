"""95% intervals over days, and over seeds."""

import numpy as np
from scipy.special import stdtrit

Interval = list[float] | None


def ratio_interval(totals: np.ndarray, base: np.ndarray, minus: np.ndarray | None = None) -> tuple[float, Interval]:
    """sum(totals) / sum(base) and its t-interval, for (seeds, days) totals and a (days,) base. None for one day.

    Days are the independent units: the episodes of a day share their traffic and rivals. The variance between seeds
    is added, with Welch's degrees of freedom. With `minus`, another policy's totals, it is the paired difference.
    """
    sides = [np.asarray(side, float) for side in (totals, minus) if side is not None]
    daily = sides[0].mean(0) - (sides[1].mean(0) if minus is not None else 0)
    days, whole = len(base), float(np.sum(base)) or 1.0
    value = float(daily.sum() / whole)
    if days < 2:
        return value, None
    terms = [(np.var(daily - value * np.asarray(base), ddof=1) * days / whole**2, days - 1)]
    terms += [(np.var(side.sum(1) / whole, ddof=1) / len(side), len(side) - 1) for side in sides if len(side) > 1]
    variance = sum(term for term, _ in terms)
    if not variance:
        return value, [value, value]
    freedom = 1 / sum((term / variance) ** 2 / degrees for term, degrees in terms)
    half = float(stdtrit(freedom, 0.975) * np.sqrt(variance))
    return value, [value - half, value + half]
