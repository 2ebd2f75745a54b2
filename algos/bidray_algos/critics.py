"""Q networks for a one-dimensional action. One pass over a state gives a table: Q at every action of a grid.

One tick's action moves a day's score by about 1%, while the state moves it by 100%. So the two have a network each.
"""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor, nn

from bidray_algos.data import BiddingSettings, Widths
from bidray_algos.model import Batch
from bidray_algos.networks import mlp

POINTS = 96
BUMPS = 20
ADVANTAGE_SCALE = 0.01  # as a share of a mean day's score
_TAIL = 1e-4  # bell curves end here, since subnormal floats are slow


class TdSettings(BiddingSettings):
    """What methods that bootstrap have in common."""

    batch_size: int = Field(512, ge=1, le=1 << 20)
    learning_rate: float = Field(3e-3, gt=0)
    hidden: Widths = (64, 64)
    """Hidden layers of each network."""
    discount: float = Field(1.0, ge=0, le=1)
    """Per tick."""
    target_update_rate: float = Field(0.1, gt=0, le=1)
    """How fast the target networks follow."""


def backup(batch: Batch, next_value: Tensor, discount: float) -> Tensor:
    return batch["reward"] + discount * (1 - batch["done"]) * next_value


class ActionTable(nn.Module):
    """A smooth function of the action for each state: a parabola plus `bumps` bell curves, over `span`."""

    grid: Tensor
    basis: Tensor

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        span: Sequence[float],
        bumps: int = BUMPS,
        scale: float = ADVANTAGE_SCALE,
    ) -> None:
        super().__init__()
        self.low, self.spacing = span[0], (span[1] - span[0]) / (POINTS - 1)
        grid, place = torch.linspace(span[0], span[1], POINTS), torch.linspace(0, bumps - 1, POINTS)
        bells = ((-(place - torch.arange(bumps).unsqueeze(1)).square() / 2).exp() - _TAIL).relu()
        self.register_buffer("grid", grid)
        self.register_buffer("basis", scale * torch.cat([torch.stack([3 * grid, 3 * grid.square()]), bells]))
        self.net = mlp(inputs, hidden, bumps + 2)

    def forward(self, features: Tensor) -> Tensor:
        """(batch, inputs) -> (batch, POINTS)."""
        return self.net(features) @ self.basis

    def read(self, table: Tensor, actions: Tensor) -> Tensor:
        """Interpolate (batch, POINTS) at (batch, count) actions. Beyond the grid a table is flat."""
        place = ((actions - self.low) / self.spacing).clamp(0, POINTS - 1)
        below = place.detach().floor().clamp(max=POINTS - 2)
        left, right = table.gather(-1, below.long()), table.gather(-1, below.long() + 1)
        return left + (place - below) * (right - left)

    def at(self, table: Tensor, action: Tensor) -> Tensor:
        """`read` for one action per state."""
        return self.read(table, action.unsqueeze(-1)).squeeze(-1)


class Critic(nn.Module):
    """Q(s, a) = level(s) + shape(s, a)."""

    def __init__(self, inputs: int, hidden: Sequence[int], span: Sequence[float], scale: float = ADVANTAGE_SCALE):
        super().__init__()
        self.level, self.shape = mlp(inputs, hidden), ActionTable(inputs, hidden, span, scale=scale)

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """(batch, inputs) and (batch, count) give (batch, count)."""
        return self.level(features) + self.shape.read(self.shape(features), actions)


class Twins(nn.ModuleList):
    """Two independent critics. The result has them on its first axis."""

    def __init__(self, inputs: int, hidden: Sequence[int], span: Sequence[float]) -> None:
        super().__init__(Critic(inputs, hidden, span) for _ in range(2))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        return torch.stack([critic(features, actions) for critic in self])
