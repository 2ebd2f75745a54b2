"""What a usual day looks like, from past days: what planning bidders know in advance."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bidray_envs.episodes import Episodes
from bidray_envs.hindsight import fine_grid, summed_curves


@dataclass(frozen=True)
class Forecast:
    traffic: np.ndarray  # (ticks,): mean impressions
    typical_multiplier: float  # the median logged one
    grid: np.ndarray  # multipliers
    rest: np.ndarray | None  # (ticks, 2, grid): mean spend and value from each tick to the day's end

    def unit(self, target: np.ndarray) -> np.ndarray:
        """What multipliers are measured against: the target or, without one, the typical multiplier."""
        return np.where(target > 0, target, self.typical_multiplier)

    @staticmethod
    def of(groups: Iterable[Episodes]) -> Forecast:
        traffic, seen = np.zeros(1), np.zeros(1)
        medians, sums, grid = [], [], np.zeros(0)
        for episodes in groups:
            traffic, seen = traffic + episodes.impressions.sum(0, dtype=float), seen + episodes.present.sum(0)
            if (episodes.action > 0).any():
                medians.append(np.median(episodes.action[episodes.action > 0]))
            if episodes.curves:
                if not len(grid):
                    centre = int(np.median(episodes.curves.centre[episodes.present]))
                    grid = fine_grid(centre - 1, centre + 1)
                sums.append((summed_curves(episodes.curves, grid), len(episodes)))
        rest = None
        if sums:
            mean = np.sum([total for total, _ in sums], axis=0) / sum(count for _, count in sums)
            rest = np.ascontiguousarray(np.cumsum(mean[::-1], axis=0)[::-1])
        return Forecast(traffic / np.maximum(seen, 1), float(np.median(medians)) if medians else 1.0, grid, rest)
