"""A trained policy: scaler and actor, as a `Bidder` and as a folder of safetensors and JSON."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from bidray_algos.networks import mlp
from bidray_algos.registry import find_actor
from bidray_algos.scaler import Scaler
from bidray_algos.weights import load_weights, save_weights
from bidray_envs.errors import BidrayError
from bidray_envs.features import Campaigns
from bidray_envs.formats import POLICY
from bidray_envs.storage import Location

WEIGHTS = "policy.safetensors"


class Actor(nn.Module):
    """The part of an algorithm that decides. It is rebuilt from its `kind` and JSON `arguments` alone."""

    kind: ClassVar[str]  # its name in `registry.ACTORS`

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.arguments = arguments

    def start(self, batch: int) -> list[Tensor]:
        """The memory at the start of a day. Each tensor has the batch first."""
        return []

    def step(self, features: Tensor, observation: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """One tick: scaled features and the raw observation give (batch,) actions and the new memory."""
        raise NotImplementedError


class MlpActor(Actor):
    kind = "mlp"

    def __init__(self, inputs: int, hidden: Sequence[int]) -> None:
        super().__init__(inputs=inputs, hidden=list(hidden))
        self.net = mlp(inputs, hidden)

    def forward(self, features: Tensor) -> Tensor:
        return self.net(features).squeeze(-1)

    def step(self, features: Tensor, observation: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        return self(features), memory


class Policy(nn.Module):
    """`about` records where it came from: algorithm, settings, seed, and the days it `seen`."""

    def __init__(self, scaler: Scaler, actor: Actor, about: dict[str, Any]) -> None:
        super().__init__()
        self.scaler, self.actor, self.about = scaler, actor, about
        self._memory: list[Tensor] = []

    def forward(self, observation: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """One tick: raw (batch, features) give (batch,) multipliers and the new memory."""
        action, memory = self.actor.step(self.scaler(observation), observation, memory)
        return self.scaler.multiplier(observation, action), memory

    def reset(self, campaigns: Campaigns) -> None:
        if campaigns.ticks != self.scaler.ticks:
            raise BidrayError(f"the policy was trained on {self.scaler.ticks} ticks a day, not {campaigns.ticks}")
        self._memory = self.actor.start(len(campaigns))

    @torch.no_grad()
    def act(self, observation: np.ndarray) -> np.ndarray:
        multipliers, self._memory = self(torch.from_numpy(observation.astype(np.float32, order="C")), self._memory)
        return multipliers.numpy().astype(float)

    def save(self, folder: Location) -> None:
        save_weights(self, folder / WEIGHTS)
        scaler = {"ticks": self.scaler.ticks, "observed": self.scaler.observed}
        actor = {"kind": self.actor.kind, "arguments": self.actor.arguments}
        POLICY.write(folder, {"scaler": scaler, "actor": actor, "about": self.about})

    @staticmethod
    def load(path: Any) -> Policy:
        """From a policy folder, or the run or sweep that holds one. Nothing in the folder is run or unpickled."""
        if (folder := POLICY.find(root := Location.of(path))) is None:
            raise BidrayError(f"there is no policy at {root}; name a run, sweep or policy folder")
        stored = POLICY.read(folder)

        def build() -> Policy:
            actor = find_actor(stored["actor"]["kind"])(**stored["actor"]["arguments"])
            return Policy(Scaler(**stored["scaler"]), actor, dict(stored["about"]))

        return load_weights(build, folder / WEIGHTS)
