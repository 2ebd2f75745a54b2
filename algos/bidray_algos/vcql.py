"""Variance-suppressed CQL (Mou et al., 2022, arXiv 2210.07006).

CQL, plus KL(softmax Q || softmax Q_old) over the grid of actions, which is meant to make seeds agree. Q_old is the Q of
the policy that is deployed. Logs come without one, so it is fitted alongside: the logging policy's Q, as a parabola in
the action, which is the shape that the paper reports. `sorl` puts the previous round's Q in its place.
"""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from bidray_algos.cql import Cql, CqlActor, CqlSettings
from bidray_algos.critics import backup
from bidray_algos.model import Batch, Losses
from bidray_algos.networks import follow, frozen_copy, mlp


class VcqlSettings(CqlSettings):
    updates: int = Field(4_000, ge=1, le=10**9)
    conservatism: float = Field(0.02, ge=0)
    temperature: float = Field(0.006, gt=0)
    anchoring: float = Field(0.02, ge=0)
    """Weight of the KL term that holds Q's shape near Q_old's, on the scale of `conservatism`."""


def divergence(log_policy: Tensor, log_old: Tensor, temperature: float) -> Tensor:
    """KL(policy || old), in Q's units. It trains the policy alone."""
    return temperature * (log_policy.exp() * (log_policy - log_old.detach())).sum(-1).mean()


class Vcql(Cql):
    settings_type = VcqlSettings

    def __init__(self, settings: VcqlSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.old = CqlActor(self.scaler.size, settings.hidden, self.actor.arguments["span"], settings.temperature, 0)
        self.old_value = mlp(self.scaler.size, settings.hidden)
        self.target_old_value = frozen_copy(self.old_value)

    def forward(self, batch: Batch) -> Losses:
        losses, log_policy = self.conservative_losses(batch)
        old, features, action = self.old, batch["features"], batch["action"]
        with torch.no_grad():
            label = backup(batch, self.target_old_value(batch["next_features"]).squeeze(-1), self.settings.discount)
        table = old.table(features)
        log_old = old.log_policy(table)
        logged_advantage = label - self.old_value(features).squeeze(-1)
        advantage = old.table.at(table, action) - (log_old.detach().exp() * table).sum(-1)
        return losses | {
            "anchor": divergence(log_policy, log_old, old.temperature),
            "old_value": logged_advantage.square().mean(),
            "old_q": (advantage - logged_advantage.detach()).square().mean(),
            "old_conservative": -old.temperature * old.table.at(log_old, action).mean(),
        }

    def loss_weights(self) -> dict[str, float]:
        weights = {"anchor": self.settings.anchoring, "old_conservative": self.settings.conservatism}
        return super().loss_weights() | weights

    def after_update(self) -> None:
        super().after_update()
        follow(self.target_old_value, self.old_value, self.settings.target_update_rate)
