"""Response curves of an imported day, from its histograms of price / value."""

from typing import NamedTuple

import numpy as np

from bidray_envs import curves, grid
from bidray_envs.grid import BINS_PER_DOUBLING, SPEND, VALUE, WINS
from bidray_envs.jit import jit

BIN_COUNT = 256 * BINS_PER_DOUBLING  # every float32 has its `ratio_bin` below this

_BELOW, _ABOVE = 8 * BINS_PER_DOUBLING, 7 * BINS_PER_DOUBLING + 2  # the reach that `accumulate` needs
_MIN_TICK_STEP_ROWS, _MIN_DAY_STEP_ROWS = 4, 8
_STEP_HEIGHT = 6  # a step's bin holds this many times the impressions of either neighbour
_STEPPED_SHARE = 0.15
_MIN_TAIL_ROWS = 8  # with fewer impressions, only an extreme outlier shows a heavy tail
_OPERATING_VALUE_SHARE = 0.999


class RatioBins(NamedTuple):
    """The occupied bins of a day, sorted by episode, tick and bin."""

    episode: np.ndarray
    tick: np.ndarray
    ratio_bin: np.ndarray
    totals: np.ndarray  # (bins, 3): spend, value and wins


def build_curves(
    bins: RatioBins, price_sum: np.ndarray, value_sum: np.ndarray, typical_spend: np.ndarray, tie_count: np.ndarray
) -> grid.Curves:
    """`price_sum`, which leaves out outliers, and `value_sum` are (episodes, ticks); the others are by episode.

    `tie_count` counts the lost auctions whose price is the bid. They share the logged multiplier as their ratio, which
    does not make the market stepped.
    """
    response = grid.Curves.empty(*price_sum.shape)
    _fill_curves(response, bins, price_sum, value_sum, typical_spend, tie_count)
    return response


@jit
def _fill_curves(
    response: grid.Curves,
    bins: RatioBins,
    price_sum: np.ndarray,
    value_sum: np.ndarray,
    typical_spend: np.ndarray,
    tie_count: np.ndarray,
) -> None:
    histogram = np.empty((_BELOW + _ABOVE, 3))
    day_totals = np.zeros((BIN_COUNT, 3))
    episode_starts = np.searchsorted(bins.episode, np.arange(len(price_sum) + 1))
    for episode in range(len(price_sum)):
        start, episode_end = episode_starts[episode], episode_starts[episode + 1]
        if start == episode_end:
            continue
        # Only the occupied range of `day_totals` is summed over, and cleared for the next episode.
        lowest_bin = max(bins.ratio_bin[start:episode_end].min(), 1)
        occupied_totals = day_totals[lowest_bin : bins.ratio_bin[start:episode_end].max() + 1]
        for index in range(start, episode_end):
            for quantity in range(3):
                day_totals[bins.ratio_bin[index], quantity] += bins.totals[index, quantity]
        step_count = _count_step_impressions(bins, start, episode_end, day_totals) - tie_count[episode]
        is_stepped = step_count > _STEPPED_SHARE * (day_totals[0, WINS] + occupied_totals[:, WINS].sum())
        operating_bin = lowest_bin + _find_operating_bin(occupied_totals, typical_spend[episode])
        operating_centre = round((operating_bin - curves.centre_bin(0)) / BINS_PER_DOUBLING)
        day_totals[0] = occupied_totals[:] = 0
        while start < episode_end:
            tick, end = bins.tick[start], start
            while end < episode_end and bins.tick[end] == tick:
                end += 1
            centre = curves.centre_of(price_sum[episode, tick], value_sum[episode, tick])
            centre = _adjust_centre(bins, start, end, centre, operating_centre)
            first_bin = curves.centre_bin(centre) - _BELOW
            histogram[:] = 0
            for index in range(start, end):
                row = min(max(bins.ratio_bin[index] - first_bin, 0), len(histogram) - 1)
                for quantity in range(3):
                    histogram[row, quantity] += bins.totals[index, quantity]
            response.centre[episode, tick] = centre
            curves.accumulate(histogram, first_bin, centre, response.table[episode, tick], is_stepped)
            start = end


@jit
def _count_step_impressions(bins: RatioBins, start: int, end: int, day_totals: np.ndarray) -> float:
    """An episode's impressions in isolated peaks of its day's or their tick's histogram."""
    stepped_count = 0.0
    for index in range(start, end):
        ratio_bin, count = bins.ratio_bin[index], bins.totals[index, WINS]
        if ratio_bin == 0:  # free impressions
            continue
        neighbour_count = 0.0
        for other in range(max(index - 1, start), min(index + 2, end)):
            if bins.tick[other] == bins.tick[index] and abs(bins.ratio_bin[other] - ratio_bin) == 1:
                neighbour_count = max(neighbour_count, bins.totals[other, WINS])
        day_neighbour_count = max(day_totals[ratio_bin - 1, WINS], day_totals[ratio_bin + 1, WINS])
        is_tick_step = count >= max(_MIN_TICK_STEP_ROWS, _STEP_HEIGHT * neighbour_count)
        is_day_step = day_totals[ratio_bin, WINS] >= max(_MIN_DAY_STEP_ROWS, _STEP_HEIGHT * day_neighbour_count)
        stepped_count += count * (is_tick_step or is_day_step)
    return stepped_count


@jit
def _find_operating_bin(histogram: np.ndarray, spend: float) -> int:
    """The first bin of an episode's `histogram` whose multiplier spends `spend`, or wins nearly all of the value."""
    remaining_spend = spend if spend > 0 else np.inf
    remaining_value = _OPERATING_VALUE_SHARE * histogram[:, VALUE].sum()
    for index in range(len(histogram)):
        remaining_spend -= histogram[index, SPEND]
        remaining_value -= histogram[index, VALUE]
        if remaining_spend <= 0 or remaining_value <= 0:
            return index
    return 0


@jit
def _adjust_centre(bins: RatioBins, start: int, end: int, centre: int, operating_centre: int) -> int:
    """A tick's `centre`, moved to the multipliers that matter if a heavy tail has pulled its mean ratio from them.

    The grid is dense from 1/16 to 2 times its centre.
    """
    if centre - 2 <= operating_centre <= centre + 1:
        return centre
    if bins.totals[start:end, WINS].sum() < _MIN_TAIL_ROWS and centre <= operating_centre + 4:
        return centre
    low_value = total_value = 0.0
    for index in range(start, end):
        total_value += bins.totals[index, VALUE]
        low_value += bins.totals[index, VALUE] * (0 < bins.ratio_bin[index] <= curves.centre_bin(centre - 2))
    has_heavy_tail = low_value > total_value / 2
    return min(max(operating_centre + 1, -curves.MAX_CENTRE), curves.MAX_CENTRE) if has_heavy_tail else centre
