"""From two predictions per action to a decision. Nothing here is learned, so all of it changes without retraining."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field
from scipy.special import expit, softmax

from bidray_envs.pacing.state import ACTIONS, DEFAULT_ACTION, Days, budget_use, cost_rise
from bidray_envs.settings import Settings

SIGMOID_SLOPE = 10.0  # over the horizon: the weight is within 1% of its ends on the last day and at the horizon


class Choice(Settings):
    shape: Literal["step", "linear", "sigmoid"] = "sigmoid"
    """How the weight of cost rises with the days left."""
    cost_weight: float = Field(13.0, ge=0, le=1e6)
    """The weight of cost against budget use, far from a campaign's end."""
    last_weight: float = Field(1.0, ge=0, le=1e6)
    """That weight on its last day. At 1, the day's clicks are what counts."""
    horizon: int = Field(7, ge=1, le=10_000)
    """The weight is `cost_weight` once this many days follow today."""
    top_k: int = Field(2, ge=1, le=ACTIONS)
    """Actions are drawn from this many of the best."""
    temperature: float = Field(0.001, ge=1e-9)
    """The difference in merged lift that makes one action e times as likely as another."""
    exploration: float = Field(0.0, ge=0, le=1)
    """Share of decisions drawn evenly from all nine actions, so that tomorrow's log can judge any policy."""
    guard_use: float = Field(0.15, ge=0, le=1)
    """A campaign that spent less than this share of its last day's budget gets the default gains."""
    guard_cost: float = Field(2.0, gt=1)
    """So does one whose last day's cost per click was more than this many times that of its earlier days."""

    def weight(self, days_left: np.ndarray) -> np.ndarray:
        """`days_left` counts today."""
        distance = ((days_left - 1) / self.horizon).clip(0, 1)
        ends = expit(SIGMOID_SLOPE * np.array([-0.5, 0.5]))
        rise = {
            "step": np.floor(distance),
            "linear": distance,
            "sigmoid": (expit(SIGMOID_SLOPE * (distance - 0.5)) - ends[0]) / (ends[1] - ends[0]),
        }[self.shape]
        return self.last_weight + (self.cost_weight - self.last_weight) * rise

    def guarded(self, days: Days) -> np.ndarray:
        return (budget_use(days, "last") < self.guard_use) | (cost_rise(days) > self.guard_cost)

    def probabilities(self, heads: np.ndarray, days: Days) -> np.ndarray:
        """(rows, ACTIONS), from (rows, ACTIONS, 2) predictions of budget use and cost."""
        merged = heads[..., 0] - self.weight(days["days_left"])[:, None] * heads[..., 1]
        np.put_along_axis(merged, np.argsort(-merged, axis=1, kind="stable")[:, self.top_k :], -np.inf, axis=1)
        result = (1 - self.exploration) * softmax(merged / self.temperature, axis=1) + self.exploration / ACTIONS
        result[self.guarded(days)] = np.eye(ACTIONS)[DEFAULT_ACTION]
        return result


def draw(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    cumulative = probabilities.cumsum(1)
    return (cumulative <= rng.random((len(cumulative), 1)) * cumulative[:, -1:]).sum(1)


@dataclass(frozen=True)
class GainPolicy:
    """A predictor and a way to choose. Calling it draws each campaign-day's action."""

    predict: Callable[[Days], np.ndarray]  # (rows, ACTIONS, 2): lifts in budget use and cost per click
    choice: Choice

    def __call__(self, days: Days, rng: np.random.Generator) -> np.ndarray:
        return draw(self.choice.probabilities(self.predict(days), days), rng)
