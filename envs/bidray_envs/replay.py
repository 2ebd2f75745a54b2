"""Replay: bidding against logged prices, read from the curves, for a whole batch of episodes at once."""

from dataclasses import replace

import numpy as np

from bidray_envs.bidders import Bidder, checked
from bidray_envs.curves import respond
from bidray_envs.dataset import Dataset
from bidray_envs.episodes import Episodes
from bidray_envs.errors import BidrayError
from bidray_envs.features import History, Tick, Vector
from bidray_envs.jit import jit
from bidray_envs.streams import Purpose, check_seed, derive, poisson


def check_replayable(dataset: Dataset) -> None:
    if cause := dataset.manifest.get_replay_refusal():
        raise BidrayError(f"{dataset.root} cannot be replayed: {cause}")


class Replay:
    """Call `observe`, then `step`, once a tick. `rows` picks episodes, with repeats if wanted; the default is all.

    A bid at or above the logged least winning cost wins, pays that cost and is shown. A tick that would overspend is
    scaled down to the budget left. Conversions are drawn on the value won, from (seed, day, advertiser, tick) alone.
    """

    def __init__(
        self, episodes: Episodes, budget_scale: float | np.ndarray = 1.0, seed: int = 0, rows: np.ndarray | None = None
    ) -> None:
        assert episodes.curves
        self.curves = episodes.curves
        self._rows = np.arange(len(episodes)) if rows is None else rows
        campaigns = episodes.campaigns[self._rows]
        self.campaigns = replace(campaigns, budget=campaigns.budget * budget_scale)
        self.history = History(self.campaigns)
        # (ticks + 1, rows): the extra tick, without traffic, is what `observe` sees once the day is over.
        self._value, self._impressions, self._price = (
            np.pad(column[self._rows].T.astype(float, order="C"), ((0, 1), (0, 0)))
            for column in (episodes.mean_value, episodes.impressions, episodes.price)
        )
        self._keys = conversion_keys(check_seed(seed), episodes.day[self._rows], episodes.advertiser[self._rows])

    def observe(self) -> np.ndarray:
        return self.history.observe(self._value[self.history.tick], self._impressions[self.history.tick])

    def step(self, multipliers: np.ndarray) -> Tick:
        tick, left = self.history.tick, self.history.remaining
        multipliers = checked(multipliers, len(self._rows), "multipliers") * (left > _SPENT * self.campaigns.budget)
        wanted = respond(self.curves, self._rows, tick, multipliers)
        spend, expected, wins = wanted * affordable(wanted[0], left)
        value, conversions = self._value[tick], draw_conversions(self._keys, tick, expected)
        outcome = multipliers * value, self._price[tick], wins, spend, conversions, expected
        result = Tick(self._impressions[tick], value, multipliers, *outcome)
        self.history.record(result)
        return result


_SPENT = 1e-9  # a share of the budget below which only rounding is left


def affordable(spend: Vector, left: Vector) -> Vector:
    """The share of a tick's wins that the budget left can pay for. Takes torch tensors too."""
    over = 1.0 * (spend > left)
    return (over * left + (1 - over)) / (over * spend + (1 - over))


@jit
def conversion_keys(seed: int, day: np.ndarray, advertiser: np.ndarray) -> np.ndarray:
    keys = np.empty(len(day), np.int64)
    for row in range(len(day)):
        keys[row] = derive(derive(derive(seed, day[row]), Purpose.REPLAY.value), advertiser[row])
    return keys


@jit
def draw_conversions(keys: np.ndarray, tick: int, expected: np.ndarray) -> np.ndarray:
    result = np.empty(len(keys))
    for row in range(len(keys)):
        result[row] = poisson(keys[row], tick, expected[row])
    return result


def replay(bidder: Bidder, episodes: Episodes, budget_scale: float = 1.0, seed: int = 0) -> Tick:
    """Play every episode. Each field of the result is (episodes, ticks)."""
    day = Replay(episodes, budget_scale, seed)
    bidder.reset(day.campaigns)
    return stack_ticks([day.step(bidder.act(day.observe())) for _ in range(episodes.ticks)])


def stack_ticks(ticks: list[Tick]) -> Tick:
    return Tick(*(np.stack(column, axis=1) for column in zip(*ticks, strict=True)))
