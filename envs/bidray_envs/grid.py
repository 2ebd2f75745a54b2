"""The layout of response curves: each (episode, tick) keeps 147 points around its own centre, usually the power of two
nearest mean price / mean value. `curves.py` fills and reads them; this part needs no compiler.

A curve is smooth between its points, unless its table starts with a spend of -0.0. That sign bit marks a stepped
curve, as value tiers under a floor price give. A steep segment then rises at once, at added spend / added value.
"""

from typing import NamedTuple

import numpy as np

SPEND, VALUE, WINS = range(3)
BINS_PER_DOUBLING = 32

# Points in each doubling from 1/256 to 128 times the centre: most where curves are steep and multipliers usually lie.
_DENSITY = dict(zip(range(-8, 7), (1, 1, 1, 1, 16, 32, 32, 32, 16, 4, 4, 1, 1, 1, 1), strict=True))
# The finite, positive points, in bins from the centre.
OFFSETS = np.append(
    np.concatenate([(doubling + np.arange(count) / count) * BINS_PER_DOUBLING for doubling, count in _DENSITY.items()]),
    7 * BINS_PER_DOUBLING,
).astype(int)
# Multipliers over the centre. The table has one more point, for an infinite multiplier.
GRID = np.append(0, 2.0 ** (OFFSETS // BINS_PER_DOUBLING) * (1 + OFFSETS % BINS_PER_DOUBLING / BINS_PER_DOUBLING))
POINTS = len(GRID) + 1


def _bend_weights() -> np.ndarray:
    """(segments, 2): what the rises of the segments before and after each one say of its curvature."""
    width = np.diff(GRID)
    before, own, after = width[:-2], width[1:-1], width[2:]
    weights = np.zeros((POINTS - 1, 2))
    weights[1:-2] = (own**2 / (before + 2 * own + after))[:, None] / np.stack([before, after], 1)
    return weights


BEND = _bend_weights()


class Curves(NamedTuple):
    centre: np.ndarray  # (episodes, ticks) int16: log2 of the multiplier at the grid's centre
    table: np.ndarray  # (episodes, ticks, 3, POINTS) float32: cumulative spend, value and wins

    @staticmethod
    def empty(episodes: int, ticks: int) -> Curves:
        return Curves(np.zeros((episodes, ticks), np.int16), np.zeros((episodes, ticks, 3, POINTS), np.float32))
