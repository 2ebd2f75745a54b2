"""Batch-constrained Q-learning (Fujimoto, Meger and Precup, 2019).

A model of the logs proposes actions, a second network moves each a little, and the policy takes the one with the
highest Q. The paper draws its proposals from a VAE. With one dimension, evenly spaced quantiles of the logged action
cover the same distribution without sampling, so the policy is deterministic.
"""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from bidray_algos.bidding import BiddingModel
from bidray_algos.critics import TdSettings, Twins, backup
from bidray_algos.model import Batch, Losses
from bidray_algos.networks import follow, frozen_copy, mlp
from bidray_algos.policy import Actor


class BcqSettings(TdSettings):
    updates: int = Field(3_200, ge=1, le=10**9)
    proposals: int = Field(2, ge=1, le=1_000)
    """Actions proposed in each state."""
    perturbation: float = Field(0.15, ge=0)
    """How far a proposal may be moved, in the log of the multiplier."""
    pessimism: float = Field(0.75, ge=0, le=1)
    """The weight of the lower of the two critics in the backup."""


class BcqActor(Actor):
    """Its critics are the target networks."""

    kind = "bcq"

    def __init__(
        self, inputs: int, hidden: Sequence[int], span: Sequence[float], proposals: int, perturbation: float
    ) -> None:
        super().__init__(
            inputs=inputs, hidden=list(hidden), span=list(span), proposals=proposals, perturbation=perturbation
        )
        self.quantiles, self.shift = mlp(inputs, hidden, proposals), mlp(inputs, hidden, proposals)
        self.target_q = Twins(inputs, hidden, span).requires_grad_(False)
        self.perturbation = perturbation

    def perturb(self, features: Tensor, proposals: Tensor) -> Tensor:
        return proposals.detach() + self.perturbation * self.shift(features).tanh()

    def step(self, features: Tensor, observation: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        actions = self.perturb(features, self.quantiles(features))
        best = self.target_q(features, actions).mean(0).argmax(-1, keepdim=True)
        return actions.gather(-1, best).squeeze(-1), memory


class Bcq(BiddingModel):
    settings_type = BcqSettings
    actor: BcqActor

    def __init__(self, settings: BcqSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        span = self.scaler.action_range.tolist()
        self.actor = BcqActor(self.scaler.size, settings.hidden, span, settings.proposals, settings.perturbation)
        self.q = frozen_copy(self.actor.target_q).requires_grad_(True)

    def forward(self, batch: Batch) -> Losses:
        actor, features, following = self.actor, batch["features"], batch["next_features"]
        logged, count = batch["action"].unsqueeze(-1), self.settings.proposals
        with torch.no_grad():
            low, high = actor.target_q(following, actor.perturb(following, actor.quantiles(following))).aminmax(dim=0)
            label = backup(batch, high.lerp(low, self.settings.pessimism).amax(-1), self.settings.discount)
        proposals = actor.quantiles(features)
        levels, miss = (torch.arange(count, device=logged.device) + 0.5) / count, logged - proposals
        shape: Any = actor.target_q[0].shape
        return {
            "q": (self.q(features, logged).squeeze(-1) - label).square().mean(),
            "proposal": torch.maximum(levels * miss, (levels - 1) * miss).mean(),
            "improvement": -shape.read(shape(features), actor.perturb(features, proposals)).mean(),
        }

    def after_update(self) -> None:
        follow(self.actor.target_q, self.q, self.settings.target_update_rate)
