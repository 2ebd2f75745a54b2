"""Networks and loss terms that several algorithms share."""

import copy
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class _Mlp(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = layer.forward(x)  # calling a small layer, with its checks for hooks, costs as much as running it
        return x


def mlp(inputs: int, hidden: Sequence[int], outputs: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width_in, width_out in pairwise([inputs, *hidden]):
        layers += [nn.Linear(width_in, width_out), nn.ReLU(inplace=True)]
    return _Mlp(*layers, nn.Linear([inputs, *hidden][-1], outputs))


class TwinQ(nn.Module):
    """Two Q networks: features (..., inputs) and actions (...) give values (2, ...)."""

    def __init__(self, inputs: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.nets = nn.ModuleList(mlp(inputs + 1, hidden) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        # Actions vary by about a third where features vary by one.
        joined = torch.cat([features, 3 * action.unsqueeze(-1)], -1)
        return torch.stack([net(joined).squeeze(-1) for net in self.nets])


def frozen_copy[Net: nn.Module](net: Net) -> Net:
    return copy.deepcopy(net).requires_grad_(False)


def follow(target: nn.Module, source: nn.Module, rate: float) -> None:
    """Move a target network's weights towards its source's."""
    torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), rate)


def expectile(error: Tensor, level: float) -> Tensor:
    """Squared `error` (label - prediction), weighted by `level` where the prediction is too low."""
    return torch.where(error > 0, level, 1 - level) * error.square()


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)
