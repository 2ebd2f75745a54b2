"""What an algorithm is: typed settings and a torch module that maps a batch to named losses.

The RLlib adapters drive any `Model`; `bidding.BiddingModel` adds what bidding algorithms share.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field

from bidray_envs.settings import Settings
from bidray_envs.storage import Location

Batch = dict[str, torch.Tensor]
Losses = dict[str, torch.Tensor]


class TrainSettings(Settings):
    """Settings that every algorithm has. Subclasses add their own and change the defaults."""

    updates: int = Field(10_000, ge=1, le=10**9)
    """Gradient updates in the whole run."""
    batch_size: int = Field(256, ge=1, le=1 << 20)
    """Samples per update and learner: ticks, or whole days for sequence models."""
    learning_rate: float = Field(1e-3, gt=0)
    """Peak learning rate."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """Learning rate after the warm-up: cosine decay to zero, or constant."""
    warmup: float = Field(0.05, ge=0)
    """Share of the updates over which the learning rate rises to its peak."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float | None = Field(None, gt=0)
    """Gradients are clipped to this norm."""
    validations: int = Field(10, ge=1, le=10_000)
    """How many times the run stops to validate and checkpoint."""


@dataclass(frozen=True)
class Source:
    """Where a run's data is: absolute paths or URIs, so that any process can open it."""

    data: str
    eval_data: str | None = None


class Model(torch.nn.Module, ABC):
    """One algorithm. All that changes in training is in its `state_dict`, so that a checkpoint resumes exactly."""

    settings_type: ClassVar[type[TrainSettings]]
    explores: ClassVar[bool] = False  # it gathers its own data between rounds, on simulator actors, in SORL's loop
    compiles: ClassVar[bool] = True  # on a GPU, with `torch.compile`; its updates are captured either way

    @classmethod
    @abstractmethod
    def open_data(cls, settings: Any, source: Source) -> Any:
        """Open the data for `sample` and `validate`. Cheap after the first call on a node. Bad data raises here."""

    @classmethod
    @abstractmethod
    def describe(cls, data: Any) -> dict[str, Any]:
        """The JSON `facts` about the data that `__init__` needs and a run records: sizes, scalers, the days used.

        `facts["notes"]` lists sentences for the user. `facts["objective"]` names the entry of `validate` to maximise,
        and is None when there is nothing to validate on. `facts["seen"]` lists the days used: see `bidray_envs.seen`.
        """

    @classmethod
    def compute_holdout_signatures(cls, data: Any, split: str) -> list[str]:
        """The `bidray_envs.seen` signatures of the days on which `validate` scores `split`."""
        return []

    def __init__(self, settings: Any, facts: dict[str, Any]) -> None:
        super().__init__()
        self.settings = settings
        self.facts = facts

    @abstractmethod
    def sample(self, data: Any, rng: np.random.Generator) -> Batch:
        """Draw one batch, of the same shapes every time."""

    @abstractmethod
    def forward(self, batch: Batch) -> Losses:
        """Named scalar losses. Their weighted sum gets one backward pass, so `detach` decides what trains what."""

    def loss_weights(self) -> dict[str, float]:
        """The weight of each loss in the sum; 1 for those not named."""
        return {}

    def parameter_groups(self) -> list[dict[str, Any]]:
        """AdamW's groups. A group may set its own peak `lr`."""
        return [{"params": [parameter for parameter in self.parameters() if parameter.requires_grad]}]

    def after_update(self) -> None:
        """Runs after each optimiser step, without gradients: the place to move target networks."""

    def diagnostics(self, data: Any, rng: np.random.Generator) -> dict[str, float | np.ndarray]:
        """Extra TensorBoard series, by full name. An array becomes a histogram."""
        return {}

    def find_warnings(self, data: Any) -> list[str]:
        """What users must know about the current weights, as phrases that follow "the policy"."""
        return []

    @abstractmethod
    def validate(self, data: Any, split: str = "validation") -> dict[str, float]:
        """Metrics of the current weights on the `validation` or `test` days."""

    @abstractmethod
    def export(self, folder: Location, run: dict[str, Any]) -> None:
        """Write the current policy as safetensors and JSON. `run` (algorithm, seed, updates) is stored with it."""
