"""Implicit Q-learning (Kostrikov, Nair and Levine, 2021).

V learns an upper expectile of Q over logged actions, Q bootstraps from V, and the policy copies logged actions with
weights exp(advantage / temperature). The reward is the change in score, so the CPA penalty is part of the objective.
"""

from typing import Any

import torch
from pydantic import Field

from bidray_algos.bidding import BiddingModel
from bidray_algos.data import BiddingSettings, Widths
from bidray_algos.model import Batch, Losses
from bidray_algos.networks import TwinQ, expectile, follow, frozen_copy, mlp
from bidray_algos.policy import MlpActor

MAX_LOG_WEIGHT = 4.6  # weights stop at 100


class IqlSettings(BiddingSettings):
    updates: int = Field(9_000, ge=1, le=10**9)
    learning_rate: float = Field(3e-3, gt=0)
    hidden: Widths = (64, 64)
    """Hidden layers of the policy, V and each Q."""
    expectile: float = Field(0.85, gt=0, lt=1)
    """The expectile of Q that V learns."""
    temperature: float = Field(0.01, gt=0)
    """The advantage, as a share of a mean day's score, that multiplies an action's weight by e."""
    discount: float = Field(1.0, ge=0, le=1)
    """Per tick."""
    target_update_rate: float = Field(0.05, gt=0, le=1)
    """How fast the target Q follows."""


class Iql(BiddingModel):
    settings_type = IqlSettings

    def __init__(self, settings: IqlSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.actor = MlpActor(self.scaler.size, settings.hidden)
        self.value = mlp(self.scaler.size, settings.hidden)
        self.q = TwinQ(self.scaler.size, settings.hidden)
        self.target_q = frozen_copy(self.q)

    def forward(self, batch: Batch) -> Losses:
        features, action = batch["features"], batch["action"]
        with torch.no_grad():
            logged_q = self.target_q(features, action).amin(0)
            future = (1 - batch["done"]) * self.value(batch["next_features"]).squeeze(-1)
            backup = batch["reward"] + self.settings.discount * future
        advantage = logged_q - self.value(features).squeeze(-1)
        weight = (advantage.detach() / self.settings.temperature).clamp(max=MAX_LOG_WEIGHT).exp()
        return {
            "value": expectile(advantage, self.settings.expectile).mean(),
            "q": (self.q(features, action) - backup).square().mean(),
            "action": (weight * (self.actor(features) - action).square()).mean(),
        }

    def after_update(self) -> None:
        follow(self.target_q, self.q, self.settings.target_update_rate)
