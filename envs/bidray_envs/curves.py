"""Response curves: what any multiplier would have spent and won in a tick, at the logged least winning costs.

An impression is won when multiplier >= price / value, so a curve is the cumulative histogram of that ratio. The top
bits of a float32 name its bin, 32 to a doubling, with no logarithm.
"""

import math

import numpy as np

from bidray_envs.grid import BEND, BINS_PER_DOUBLING, GRID, OFFSETS, POINTS, SPEND, VALUE, WINS, Curves
from bidray_envs.jit import add32, float_bits, float_from_bits, inline, jit, shift32

MAX_CENTRE = 100
_BIN_SHIFT = 18  # float32 has 23 mantissa bits; a bin keeps the top 5
_UNIT_BIN = 127 * BINS_PER_DOUBLING  # the bin whose upper edge is 1.0
_STORED_SHIFT = 13  # tables keep 10 mantissa bits (0.05%), which halves them on disk
_STEP_STEEPNESS = 6
_STEP_TOLERANCE = 1e-5  # a multiplier at a step wins it, whatever float32 has made of both
_POINT_OF_BIN = np.searchsorted(OFFSETS, np.arange(OFFSETS[0] - 1, OFFSETS[-1]), side="right")


@inline
def ratio_bin(price: float, value: float) -> int:
    """The bin of price / value: the first whose upper edge, as a multiplier, wins. Needs price >= 0 and value > 0."""
    return shift32(add32(float_bits(np.float32(price) / np.float32(value)), (1 << _BIN_SHIFT) - 1), _BIN_SHIFT)


@inline
def centre_of(price: float | np.float32, value: float) -> int:
    """log2 of the power of two nearest price / value."""
    if not (price > 0 and value > 0):
        return 0
    return min(max(round(math.log2(price / value)), -MAX_CENTRE), MAX_CENTRE)


@inline
def centre_bin(centre: int) -> int:
    return _UNIT_BIN + centre * BINS_PER_DOUBLING


@jit
def accumulate(histogram: np.ndarray, first_bin: int, centre: int, table: np.ndarray, is_stepped: bool = False) -> None:
    """Write one (3, POINTS) `table` from a (bins, 3 or more) histogram of spend, value and wins.

    Row 0 is bin `first_bin`. The first and last rows also hold whatever fell beyond them, so the histogram must
    reach from 8 doublings below the centre to more than 7 above it. Impressions without value belong in no row.
    A stepped table is not rounded, since its steps are located from differences of its entries.
    """
    spend = value = wins = 0.0
    row = 0
    table[:, 0] = 0
    if is_stepped:
        table[SPEND, 0] = -0.0
    for point in range(1, POINTS):
        end = len(histogram)
        if point < POINTS - 1:
            end = min(centre_bin(centre) + OFFSETS[point - 1] - first_bin + 1, end - 1)
        while row < end:
            spend += histogram[row, SPEND]
            value += histogram[row, VALUE]
            wins += histogram[row, WINS]
            row += 1
        for quantity, total in ((SPEND, spend), (VALUE, value), (WINS, wins)):
            table[quantity, point] = total if is_stepped else _stored(total)


@inline
def _stored(total: float) -> float:
    bits = float_bits(np.float32(total)) + (1 << (_STORED_SHIFT - 1))
    return float_from_bits(bits >> _STORED_SHIFT << _STORED_SHIFT)


@inline
def locate(centre: int, multiplier: float) -> tuple[int, float]:
    """The grid point at or below `multiplier`, and the weight of the next one."""
    ratio = multiplier * float_from_bits((127 - centre) << 23)
    if ratio >= GRID[-1]:
        return POINTS - 2, 1 - GRID[-1] / ratio
    offset = (float_bits(np.float32(ratio)) >> _BIN_SHIFT) - _UNIT_BIN
    point = _POINT_OF_BIN[min(max(offset - OFFSETS[0] + 1, 0), len(_POINT_OF_BIN) - 1)]
    return point, (ratio - GRID[point]) / (GRID[point + 1] - GRID[point])


@inline
def is_stepped_curve(table: np.ndarray, episode: int, tick: int) -> bool:
    return float_bits(table[episode, tick, SPEND, 0]) < 0


@inline
def _compute_slope(table: np.ndarray, episode: int, tick: int, point: int) -> float:
    """The value that a finite segment adds, per unit of multiplier / centre."""
    if not 0 <= point < len(GRID) - 1:
        return 0.0
    return (table[episode, tick, VALUE, point + 1] - table[episode, tick, VALUE, point]) / (
        GRID[point + 1] - GRID[point]
    )


@inline
def compute_step_weight(
    table: np.ndarray, episode: int, tick: int, point: int, weight: float, multiplier: float
) -> float:
    """`locate`'s `weight` on a stepped curve: 0 or 1 in a segment that is far steeper than one of its neighbours."""
    neighbour_slope = min(
        _compute_slope(table, episode, tick, point - 1), _compute_slope(table, episode, tick, point + 1)
    )
    if _compute_slope(table, episode, tick, point) < _STEP_STEEPNESS * neighbour_slope:
        return weight
    spend = table[episode, tick, SPEND, point + 1] - table[episode, tick, SPEND, point]
    value = table[episode, tick, VALUE, point + 1] - table[episode, tick, VALUE, point]
    return 1.0 if multiplier > 0 and multiplier * value * (1 + _STEP_TOLERANCE) >= spend else 0.0


@inline
def read(table: np.ndarray, episode: int, tick: int, quantity: int, point: int, weight: float) -> float:
    """A parabola between the two points, bent as their neighbours suggest but never so far that it falls.

    A straight line would overstate the steep foot of a curve by 2%.
    """
    before, low = table[episode, tick, quantity, max(point - 1, 0)], table[episode, tick, quantity, point]
    high, after = table[episode, tick, quantity, point + 1], table[episode, tick, quantity, min(point + 2, POINTS - 1)]
    rise = high - low
    bend = min(max(BEND[point, 1] * (after - high) - BEND[point, 0] * (low - before), -rise), rise)
    return max(low + weight * (rise - (1 - weight) * bend), 0.0)


@jit
def respond(curves: Curves, episodes: np.ndarray, tick: int, multipliers: np.ndarray) -> np.ndarray:
    """(3, episodes): the spend, value and wins of each multiplier in one tick, with no budget."""
    result = np.empty((3, len(episodes)))
    for row, episode in enumerate(episodes):
        point, weight = locate(curves.centre[episode, tick], multipliers[row])
        if is_stepped_curve(curves.table, episode, tick):
            weight = compute_step_weight(curves.table, episode, tick, point, weight, multipliers[row])
        for quantity in range(3):
            result[quantity, row] = read(curves.table, episode, tick, quantity, point, weight)
    return result
