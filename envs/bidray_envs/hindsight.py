"""What holding one multiplier would bring, read from the curves: the optimum, and labels for training."""

from typing import NamedTuple

import numpy as np

from bidray_envs.cache import cached
from bidray_envs.curves import compute_step_weight, is_stepped_curve, locate, read
from bidray_envs.dataset import Dataset
from bidray_envs.episodes import Episodes
from bidray_envs.grid import SPEND, VALUE, Curves
from bidray_envs.jit import inline, jit
from bidray_envs.score import DEFAULT_EXPONENT, score

_STEPS, _CLOSE_POINTS = 16, 49
_score = inline(score)


class Optimum(NamedTuple):
    score: np.ndarray  # expected score, per episode
    multiplier: np.ndarray


@jit
def fine_grid(low: int, high: int) -> np.ndarray:
    """0, then 16 multipliers a doubling over the grids of centres from `low` to `high`, then two far ones."""
    doublings = high - low + 15
    grid = np.zeros(doublings * _STEPS + 4)
    for index in range(len(grid) - 3):
        doubling, step = divmod(index, _STEPS)
        grid[index + 1] = 2.0 ** (low - 8 + doubling) * (1 + step / _STEPS)
    grid[-2], grid[-1] = grid[-3] * 8, grid[-3] * 4096
    return grid


@jit
def best_on_grid(
    grid: np.ndarray,
    spend: np.ndarray,
    value: np.ndarray,
    budget: float,
    target: float,
    spent: float,
    won: float,
    exponent: float,
) -> tuple[float, float]:
    """The multiplier with the best final score within budget, and that score, for linear `spend` and `value` curves.

    Along a segment the score peaks only at an end, where the budget runs out or where the CPA meets the target.
    """
    best, best_score = grid[0], _score(won + value[0], spent + spend[0], target, exponent)
    for high in range(1, len(grid)):
        cost, gain = spent + spend[high - 1], won + value[high - 1]
        more_cost, more_gain = spend[high] - spend[high - 1], value[high] - value[high - 1]
        if cost >= budget:
            break
        if more_gain <= 0:
            continue
        end = min((budget - cost) / more_cost, 1.0)
        crossing = (target * gain - cost) / (more_cost - target * more_gain)
        for share in (crossing, end):
            if 0 < share <= end:
                reached = _score(gain + share * more_gain, cost + share * more_cost, target, exponent)
                if reached > best_score:
                    best, best_score = grid[high - 1] + share * (grid[high] - grid[high - 1]), reached
    return best, best_score


@inline
def _hold(curves: Curves, episode: int, start: int, multiplier: float, left: float) -> tuple[float, float]:
    # An episode's ticks are all stepped or all smooth, but one without impressions does not say which.
    tick = start
    while tick < curves.centre.shape[1] and curves.table[episode, tick, VALUE, -1] == 0:
        tick += 1
    if tick < curves.centre.shape[1] and is_stepped_curve(curves.table, episode, tick):
        return _sum_ticks(curves, episode, start, multiplier, left, True)
    return _sum_ticks(curves, episode, start, multiplier, left, False)


@inline
def _sum_ticks(
    curves: Curves, episode: int, start: int, multiplier: float, left: float, is_stepped: bool
) -> tuple[float, float]:
    """`is_stepped` is a constant at each call, so the loop over smooth curves compiles without that branch."""
    spend = value = 0.0
    centre, point, grid_weight = -1000, 0, 0.0
    for tick in range(start, curves.centre.shape[1]):
        if curves.centre[episode, tick] != centre:
            centre = curves.centre[episode, tick]
            point, grid_weight = locate(centre, multiplier)
        weight = grid_weight
        if is_stepped:
            weight = compute_step_weight(curves.table, episode, tick, point, grid_weight, multiplier)
        cost = read(curves.table, episode, tick, SPEND, point, weight)
        gain = read(curves.table, episode, tick, VALUE, point, weight)
        if spend + cost > left:
            return left, value + gain * (left - spend) / cost
        spend, value = spend + cost, value + gain
    return spend, value


@jit
def hold(curves: Curves, episode: np.ndarray, tick: np.ndarray, multiplier: np.ndarray, left: np.ndarray) -> np.ndarray:
    """(2, rows): spend and value of holding each multiplier from its tick until the day or the money `left` ends."""
    result = np.empty((2, len(episode)))
    for row in range(len(episode)):
        result[0, row], result[1, row] = _hold(curves, episode[row], tick[row], multiplier[row], max(left[row], 0.0))
    return result


@jit
def _search(
    curves: Curves, episode: int, grid: np.ndarray, budget: float, target: float, exponent: float
) -> tuple[float, float]:
    spend, value, end = np.zeros(len(grid)), np.zeros(len(grid)), 0
    while end < len(grid) and (end == 0 or spend[end - 1] < budget):
        spend[end], value[end] = _hold(curves, episode, 0, grid[end], np.inf)
        end += 1
    return best_on_grid(grid[:end], spend, value, budget, target, 0.0, 0.0, exponent)


@jit
def _optimum(curves: Curves, budget: np.ndarray, target: np.ndarray, exponent: float) -> np.ndarray:
    result = np.zeros((2, len(budget)))
    for episode in range(len(budget)):
        low, high = 1000, -1000
        for tick, centre in enumerate(curves.centre[episode]):
            if curves.table[episode, tick, VALUE, -1] > 0:
                low, high = min(low, centre), max(high, centre)
        if low > high:
            continue
        grid = fine_grid(low, high)
        found = _search(curves, episode, grid, budget[episode], target[episode], exponent)
        # Curves bend between grid points, so look again, closely, around the best.
        near = int(np.searchsorted(grid, found[0]))
        close = np.linspace(grid[max(near - 2, 0)], grid[min(near + 1, len(grid) - 1)], _CLOSE_POINTS)
        found = _search(curves, episode, close, budget[episode], target[episode], exponent)
        result[1, episode], result[0, episode] = found
    return result


def optimum(episodes: Episodes, budget_scale: float = 1.0, exponent: float = DEFAULT_EXPONENT) -> Optimum:
    """The best expected score of any one multiplier held all day within budget, chosen in hindsight."""
    assert episodes.curves
    return Optimum(*_optimum(episodes.curves, episodes.budget * budget_scale, episodes.target, float(exponent)))


def best_scores(dataset: Dataset, episodes: Episodes, budget_scale: float, exponent: float) -> np.ndarray:
    """The `optimum` of each episode of some whole days of a dataset, through the node's cache."""
    key = ["optimum", dataset.fingerprint(np.unique(episodes.day).tolist()), float(budget_scale), float(exponent)]
    found = cached(key, len(episodes), lambda: iter([{"score": optimum(episodes, budget_scale, exponent).score}]))
    return found["score"].copy()


@jit
def summed_curves(curves: Curves, grid: np.ndarray) -> np.ndarray:
    """(ticks, 2, grid): spend and value at each multiplier of `grid`, summed over episodes."""
    episodes, ticks = curves.centre.shape
    result = np.zeros((ticks, 2, len(grid)))
    # Tables with one centre share their points, so they are added up first and interpolated once.
    low, high = curves.centre.min(), curves.centre.max()
    sums = np.zeros((high - low + 1, ticks, 2, curves.table.shape[3]))
    for episode in range(episodes):
        for tick in range(ticks):
            for quantity in range(2):
                total = sums[curves.centre[episode, tick] - low, tick, quantity]
                row = curves.table[episode, tick, quantity]
                for point in range(len(total)):
                    total[point] += row[point]
    for centre in range(low, high + 1):
        for index, multiplier in enumerate(grid):
            point, weight = locate(centre, multiplier)
            for tick in range(ticks):
                for quantity in range(2):
                    result[tick, quantity, index] += read(sums, centre - low, tick, quantity, point, weight)
    return result
