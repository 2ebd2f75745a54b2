"""USCB (He et al., KDD 2021).

The critic regresses, without bootstrapping, on the day's result if a multiplier were held to the end, and the policy
climbs it, changing the last multiplier by a bounded share each tick. Here the result is the score, read from the
response curves at logged states, and the policy also chooses the day's first multiplier.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from bidray_algos.bidding import BiddingModel
from bidray_algos.critics import Critic
from bidray_algos.data import BiddingData, BiddingSettings, Widths, tensors
from bidray_algos.model import Batch, Losses
from bidray_algos.networks import mlp
from bidray_algos.policy import Actor
from bidray_envs.features import COLUMN

HELD_SCALE = 0.2  # how far a held multiplier moves the score, as a share of a mean day's


class UscbSettings(BiddingSettings):
    updates: int = Field(9_000, ge=1, le=10**9)
    batch_size: int = Field(128, ge=1, le=1 << 20)
    learning_rate: float = Field(8e-3, gt=0)
    hidden: Widths = (64, 64)
    """Hidden layers of each network."""
    max_change: float = Field(0.2, gt=0, lt=1)
    """The share by which the multiplier may rise or fall in a tick."""
    probes: int = Field(4, ge=1, le=256)
    """Multipliers that the critic learns in each state."""
    probe_spread: float = Field(0.6, gt=0)
    """Deviation of those multipliers around the logged one, in the logarithm."""


class UscbActor(Actor):
    """The network names the action that it wants, and the policy goes as far towards it as a tick allows."""

    kind = "uscb"

    def __init__(self, inputs: int, hidden: Sequence[int], max_change: float, typical_multiplier: float) -> None:
        super().__init__(
            inputs=inputs, hidden=list(hidden), max_change=max_change, typical_multiplier=typical_multiplier
        )
        self.net = mlp(inputs, hidden)
        self.limits, self.typical_multiplier = (math.log1p(-max_change), math.log1p(max_change)), typical_multiplier

    def step(self, features: Tensor, observation: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        wanted = self.net(features).squeeze(-1)
        target, multiplier = observation[:, COLUMN["target"]], observation[:, COLUMN["last_multiplier"]]
        unit = torch.where(target > 0, target, self.typical_multiplier)
        last = torch.where(multiplier > 0, (multiplier / unit).log(), wanted)
        return last + (wanted - last).clamp(*self.limits), memory


class Uscb(BiddingModel):
    settings_type = UscbSettings
    needs_curves = True
    actor: UscbActor

    def __init__(self, settings: UscbSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        scaler = self.scaler
        self.actor = UscbActor(scaler.size, settings.hidden, settings.max_change, scaler.typical_multiplier.item())
        self.q = Critic(scaler.size, settings.hidden, scaler.action_range.tolist(), HELD_SCALE)

    def sample(self, data: BiddingData, rng: np.random.Generator) -> Batch:
        episode, tick = data.draw_ticks(self.settings.batch_size, rng)
        noise = self.settings.probe_spread * rng.standard_normal((len(tick), self.settings.probes), np.float32)
        probes = (data.steps["action"][episode, tick, None] + noise).clip(*data.scaler.action_range.tolist())
        held = data.held_return(episode[:, None], tick[:, None], probes)
        return tensors({"features": data.steps["features"][episode, tick], "probes": probes, "held": held})

    def forward(self, batch: Batch) -> Losses:
        features, shape = batch["features"], self.q.shape
        table = shape(features)
        error = self.q.level(features) + shape.read(table, batch["probes"]) - batch["held"]
        return {
            "q": error.square().mean(),
            "improvement": -shape.read(table.detach(), self.actor.net(features)).mean(),
        }
