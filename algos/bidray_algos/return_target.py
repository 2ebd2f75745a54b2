"""The score that a return-conditioned policy is asked for when it is served, and what is left of it during the day."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from bidray_algos.bidding import BiddingModel
from bidray_algos.data import BiddingData, BiddingSettings
from bidray_algos.policy import Actor, Policy
from bidray_envs.features import COLUMN
from bidray_envs.outcomes import Outcomes
from bidray_envs.score import score

CHOICE_EPISODES = 480  # of the validation days, on which the targets are compared

Factors = Annotated[tuple[Annotated[float, Field(gt=0, le=100)], ...], Field(min_length=1, max_length=32)]


class TargetSettings(BiddingSettings):
    return_target: float = Field(2.5, ge=0, le=1000)
    """The day's score to ask of a campaign of typical size, as a multiple of the mean training day's."""
    target_factors: Factors = (0.6, 0.8, 1.0, 1.25, 1.6)
    """Each validation tries these multiples of `return_target`, and the policy keeps the best."""
    budget_power: float = Field(0.0, ge=0, le=2)
    """That score grows with (budget / target CPA) to this power; 0 asks the same of every campaign."""
    countdown: Literal["traffic", "score"] = "traffic"
    """Whether the score still asked for falls with the day's usual traffic, or by the score won so far."""


@dataclass(frozen=True)
class ReturnTarget:
    """Plain numbers, so that they travel in an actor's JSON arguments."""

    day: float  # over `return_scale`
    size_input: int  # the scaled input that holds log(budget / unit)
    size_slope: float
    return_scale: float
    exponent: float
    counted: str  # the feature that counts conversions so far
    traffic: Sequence[float] | None = None  # to count down by traffic: its input, and that input's deviation and mean

    def to_go(self, features: Tensor, observation: Tensor) -> Tensor:
        """What is left of the day's target, over `return_scale`."""
        asked = self.day * (self.size_slope * features[..., self.size_input]).exp()
        if self.traffic:
            column, deviation, mean = self.traffic
            return asked * (features[..., int(column)] * deviation + mean)
        won, spend, target = (observation[..., COLUMN[name]] for name in (self.counted, "spend", "target"))
        return asked - score(won, spend, target, self.exponent) / self.return_scale


class ConditionedActor(Actor):
    def __init__(self, target: dict[str, Any], **arguments: Any) -> None:
        super().__init__(**arguments, target=target)
        self.target = ReturnTarget(**target)

    def ask(self, day: float) -> None:
        self.target = replace(self.target, day=day)
        self.arguments["target"] = asdict(self.target)


class ConditionedModel(BiddingModel):
    """Training ignores the target. So each validation chooses it anew, and it is stored with those weights."""

    actor: ConditionedActor
    asked: Tensor

    def __init__(self, settings: TargetSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.register_buffer("asked", torch.tensor(settings.return_target, dtype=torch.float64))

    def target(self, exponent: float) -> dict[str, Any]:
        """The actor's `target` argument."""
        settings, fitted = self.settings, self.facts["scaler"]
        size, left = map(self.scaler.names.index, ("budget", "traffic_left"))
        deviation = [1 / scale if scale else 0.0 for scale in fitted["scale"]]  # an input that never varied has 0
        slope, scale = settings.budget_power * deviation[size], self.facts["return_scale"]
        counted = "conversions" if settings.conversions == "observed" else "expected"
        traffic = [left, deviation[left], fitted["mean"][left]] if settings.countdown == "traffic" else None
        return asdict(ReturnTarget(settings.return_target, size, slope, scale, exponent, counted, traffic))

    def policy(self, run: dict[str, Any] | None = None) -> Policy:
        self.actor.ask(self.asked.item())
        return super().policy(run)

    def validate(self, data: BiddingData, split: str = "validation") -> dict[str, float]:
        if split == "validation":
            self.asked.fill_(self._best_target(data))
        return super().validate(data, split) | {"return_target": self.asked.item()}

    def _best_target(self, data: BiddingData) -> float:
        days = [factor * self.settings.return_target for factor in self.settings.target_factors]
        if len(days) == 1:
            return days[0]
        episodes, scores = data.judge.mapped(data.days["validation"])[-CHOICE_EPISODES:], []
        for day in days:
            self.asked.fill_(day)
            scores.append(Outcomes.replayed(self.policy(), episodes).expected_score(self.settings.score_exponent).sum())
        return days[int(np.argmax(scores))]
