"""How campaigns ended, and the means that evaluation and validation report."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bidray_envs.bidders import Bidder
from bidray_envs.episodes import Episodes
from bidray_envs.replay import replay
from bidray_envs.score import score

_REPLAY_BATCH = 600  # episodes at a time: a sequence policy's memory of more would not stay in the CPU's cache


class Outcomes(NamedTuple):
    """One entry per episode."""

    day: np.ndarray
    budget: np.ndarray
    target: np.ndarray
    spend: np.ndarray
    conversions: np.ndarray
    expected: np.ndarray

    @staticmethod
    def logged(episodes: Episodes) -> Outcomes:
        totals = (column.sum(1, dtype=float) for column in (episodes.spend, episodes.conversions, episodes.expected))
        return Outcomes(episodes.day, episodes.budget, episodes.target, *totals)

    @staticmethod
    def replayed(bidder: Bidder, episodes: Episodes, budget_scale: float = 1.0, seed: int = 0) -> Outcomes:
        groups = []
        for start in range(0, len(episodes), _REPLAY_BATCH):
            batch = episodes[start : start + _REPLAY_BATCH]
            day = replay(bidder, batch, budget_scale, seed)
            totals = day.spend.sum(1), day.conversions.sum(1), day.expected.sum(1)
            groups.append(Outcomes(batch.day, batch.budget * budget_scale, batch.target, *totals))
        return Outcomes.concatenate(groups)

    @staticmethod
    def concatenate(groups: Sequence[Outcomes]) -> Outcomes:
        return Outcomes(*map(np.concatenate, zip(*groups, strict=True)))

    def expected_score(self, exponent: float) -> np.ndarray:
        return score(self.expected, self.spend, self.target, exponent)

    def means(self, exponent: float) -> dict[str, float]:
        """`cpa_excess` is the share of all spend that lies above target x expected conversions."""
        capped = self.target > 0
        excess = (self.spend - self.target * self.expected).clip(min=0) * capped
        return {
            "score": float(score(self.conversions, self.spend, self.target, exponent).mean()),
            "expected_score": float(self.expected_score(exponent).mean()),
            "conversions": float(self.conversions.mean()),
            "cost": float(self.spend.mean()),
            "budget_use": float((self.spend / np.where(self.budget > 0, self.budget, 1)).mean()),
            "over_cpa_share": float((capped & (self.spend > self.target * self.conversions)).mean()),
            "cpa_excess": float(excess.sum() / (self.spend.sum() or 1)),
        }
