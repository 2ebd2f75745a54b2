"""An algorithm outside the package: copy the logged multipliers, most of all where the rest of the day went well.

bidray train examples/algorithm.py:WeightedCloning --data DATASET --out RUN temperature=0.2
"""

from pydantic import Field

from bidray_algos.bidding import BiddingModel
from bidray_algos.data import BiddingSettings
from bidray_algos.networks import masked_mean, mlp
from bidray_algos.policy import MlpActor


class Settings(BiddingSettings):
    updates: int = Field(2_000, ge=1)
    batch_size: int = Field(16, ge=1)
    temperature: float = Field(0.1, gt=0)
    """The advantage, as a share of a mean day's score, that multiplies a weight by e."""


class WeightedCloning(BiddingModel):
    settings_type = Settings

    def __init__(self, settings, facts):
        super().__init__(settings, facts)
        self.actor = MlpActor(self.scaler.size, [64, 64])
        self.baseline = mlp(self.scaler.size, [64, 64])

    def sample(self, data, rng):
        return data.sequences(rng.integers(len(data), size=self.settings.batch_size))

    def forward(self, batch):
        advantage = batch["to_go"] - self.baseline(batch["features"]).squeeze(-1)
        weight = (advantage.detach() / self.settings.temperature).clamp(max=3).exp()
        error = self.actor(batch["features"]) - batch["action"]
        return {
            "baseline": masked_mean(advantage.square(), batch["whole"]),
            "action": masked_mean(weight * error.square(), batch["whole"]),
        }
