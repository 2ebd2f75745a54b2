"""Conservative Q-learning (Kumar, Zhou, Tucker and Levine, 2020).

Q bootstraps from the policy's value, and a penalty lowers Q where the policy goes and the logs do not. The action has
one dimension, so nothing is sampled: the log-sum-exp runs over a grid, and the policy is softmax(Q / temperature)
itself, which the paper's actor only approximates. It bids that distribution's mean.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from bidray_algos.bidding import BiddingModel
from bidray_algos.critics import BUMPS, ActionTable, TdSettings, backup
from bidray_algos.model import Batch, Losses
from bidray_algos.networks import follow, frozen_copy, mlp
from bidray_algos.policy import Actor

LOGIT_RANGE = 20.0  # less likely actions count as this far below the best: their odds would be slow subnormal floats


class CqlSettings(TdSettings):
    updates: int = Field(6_500, ge=1, le=10**9)
    conservatism: float = Field(0.015, ge=0)
    """Weight of the conservative penalty, as a share of a mean day's score."""
    temperature: float = Field(0.012, gt=0)
    """The advantage, as a share of a mean day's score, that makes an action e times as likely."""


class CqlActor(Actor):
    """Q less its level, which no decision needs."""

    kind = "cql"

    def __init__(
        self, inputs: int, hidden: Sequence[int], span: Sequence[float], temperature: float, bumps: int = BUMPS
    ) -> None:
        super().__init__(inputs=inputs, hidden=list(hidden), span=list(span), temperature=temperature, bumps=bumps)
        self.table, self.temperature = ActionTable(inputs, hidden, span, bumps), temperature

    def log_policy(self, table: Tensor) -> Tensor:
        logits = table / self.temperature
        floor = logits.detach().amax(-1, keepdim=True) - LOGIT_RANGE
        return (logits + (floor - logits.detach()).relu()).log_softmax(-1)

    def choose(self, table: Tensor) -> Tensor:
        return (self.log_policy(table).exp() * self.table.grid).sum(-1)

    def step(self, features: Tensor, observation: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        return self.choose(self.table(features)), memory


class Cql(BiddingModel):
    """Q(s, a) = value(s) + table(s, a) - the table's mean under the policy, so `value` is the policy's value."""

    settings_type: ClassVar[type[CqlSettings]] = CqlSettings
    actor: CqlActor

    def __init__(self, settings: CqlSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.actor = CqlActor(
            self.scaler.size, settings.hidden, self.scaler.action_range.tolist(), settings.temperature
        )
        self.value = mlp(self.scaler.size, settings.hidden)
        self.target_value = frozen_copy(self.value)

    def forward(self, batch: Batch) -> Losses:
        return self.conservative_losses(batch)[0]

    def conservative_losses(self, batch: Batch) -> tuple[Losses, Tensor]:
        """The losses, and the log of the policy over the grid."""
        actor, features, action = self.actor, batch["features"], batch["action"]
        with torch.no_grad():
            label = backup(batch, self.target_value(batch["next_features"]).squeeze(-1), self.settings.discount)
        table = actor.table(features)
        log_policy = actor.log_policy(table)
        advantage = actor.table.at(table, action) - (log_policy.detach().exp() * table).sum(-1)
        error = self.value(features).squeeze(-1) + advantage - label
        # temperature x logsumexp(Q / temperature) - Q(logged action)
        gap = -actor.temperature * actor.table.at(log_policy, action)
        return {"q": error.square().mean(), "conservative": gap.mean()}, log_policy

    def loss_weights(self) -> dict[str, float]:
        return {"conservative": self.settings.conservatism}

    def after_update(self) -> None:
        follow(self.target_value, self.value, self.settings.target_update_rate)
