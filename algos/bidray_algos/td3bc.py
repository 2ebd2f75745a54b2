"""TD3+BC (Fujimoto and Gu, 2021).

Twin critics bootstrap from the lower of their targets at a noisy policy action. The policy climbs the first critic
while a squared error holds it near the logged action. It climbs that critic's target copy, a running mean, at every
update; the paper gets the same steadiness by skipping every other policy update.
"""

from typing import Any

import torch
from pydantic import Field

from bidray_algos.bidding import BiddingModel
from bidray_algos.critics import TdSettings, Twins, backup
from bidray_algos.model import Batch, Losses
from bidray_algos.networks import follow, frozen_copy
from bidray_algos.policy import MlpActor

NOISE_CLIP = 2.5  # in deviations
MIN_Q_SCALE = 0.05  # an untrained critic's values are near 0


class Td3BcSettings(TdSettings):
    updates: int = Field(3_600, ge=1, le=10**9)
    target_update_rate: float = Field(0.3, gt=0, le=1)
    q_weight: float = Field(3.0, ge=0)
    """The paper's alpha: the weight of Q, over its mean size, against copying the logs."""
    target_noise: float = Field(0.2, ge=0)
    """Deviation of the noise on the next action, in the log of the multiplier."""


class Td3Bc(BiddingModel):
    settings_type = Td3BcSettings

    def __init__(self, settings: Td3BcSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.actor = MlpActor(self.scaler.size, settings.hidden)
        self.q = Twins(self.scaler.size, settings.hidden, self.scaler.action_range.tolist())
        self.target_actor, self.target_q = frozen_copy(self.actor), frozen_copy(self.q)

    def forward(self, batch: Batch) -> Losses:
        features, logged, following = batch["features"], batch["action"].unsqueeze(-1), batch["next_features"]
        with torch.no_grad():
            noise = self.settings.target_noise * torch.randn_like(logged).clamp(-NOISE_CLIP, NOISE_CLIP)
            future = self.target_q(following, self.target_actor(following).unsqueeze(-1) + noise)
            label = backup(batch, future.amin(0).squeeze(-1), self.settings.discount)
        action = self.actor(features).unsqueeze(-1)
        value = self.target_q[0](features, action)
        return {
            "q": (self.q(features, logged).squeeze(-1) - label).square().mean(),
            "improvement": -value.mean() / value.detach().abs().mean().clamp(min=MIN_Q_SCALE),
            "action": (action - logged).square().mean(),
        }

    def loss_weights(self) -> dict[str, float]:
        return {"improvement": self.settings.q_weight}

    def after_update(self) -> None:
        follow(self.target_q, self.q, self.settings.target_update_rate)
        follow(self.target_actor, self.actor, self.settings.target_update_rate)
