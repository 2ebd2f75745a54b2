"""Behaviour cloning: regress the logged action on the state. It shows what the logs are worth without any learning
from rewards.
"""

from typing import Any

from pydantic import Field
from torch.nn import functional

from bidray_algos.bidding import BiddingModel
from bidray_algos.data import BiddingSettings, Widths
from bidray_algos.model import Batch, Losses
from bidray_algos.policy import MlpActor


class BcSettings(BiddingSettings):
    updates: int = Field(15_000, ge=1, le=10**9)
    learning_rate: float = Field(3e-3, gt=0)
    weight_decay: float = Field(1.0, ge=0)
    hidden: Widths = (64, 64)
    """Hidden layers of the policy."""
    outlier: float = Field(1.0, gt=0)
    """Errors in the log of the multiplier count squared up to this size, and linearly beyond it."""


class Bc(BiddingModel):
    settings_type = BcSettings

    def __init__(self, settings: BcSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.actor = MlpActor(self.scaler.size, settings.hidden)

    def forward(self, batch: Batch) -> Losses:
        predicted = self.actor(batch["features"])
        return {"action": functional.huber_loss(predicted, batch["action"], delta=self.settings.outlier)}
