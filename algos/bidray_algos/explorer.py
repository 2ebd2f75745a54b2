"""SORL's exploring policy: a safe policy that, for part of the day, tries actions close to its own.

Its draws are a hash of the traffic that it observes, which no bid can change. So it is an ordinary deterministic
policy, which can be served and exported like any other, and what it did can be worked out again from a log.
"""

from typing import Any

import torch
from torch import Tensor

from bidray_algos.cql import CqlActor
from bidray_algos.policy import Actor
from bidray_envs.features import COLUMN

OFFSETS = 33  # actions across the band
_PRIME = (1 << 31) - 1  # its square fits in an int64
_VALUE_DIGITS = 2.0**30


def uniform(observation: Tensor, salt: int) -> Tensor:
    """One draw from [0, 1) per campaign. Integer arithmetic gives the same one on every runtime."""
    value = (observation[:, COLUMN["value_now"]] * _VALUE_DIGITS).clamp(max=2.0**62)
    words = [value, observation[:, COLUMN["impressions_now"]], observation[:, COLUMN["impressions"]]]
    state = torch.full_like(value, salt % _PRIME, dtype=torch.int64)
    for word in (*words, value):
        state = (state + word.long()) % _PRIME
        state = (state * (state + 48_271) + 1_013_904_223) % _PRIME
    return (state % (1 << 20)).float() / (1 << 20)


class Explorer(Actor):
    """Within `band` of the safe action, the odds are exp(-offset^2 / (2 spread^2) + Q / temperature).

    It explores for `window` ticks in a row, from a random tick and around the end of the day, so that all are tried.
    """

    kind = "explorer"
    offsets: Tensor

    def __init__(
        self, safe: dict[str, Any], band: float, spread: float, temperature: float, window: int, ticks: int, seed: int
    ) -> None:
        super().__init__(
            safe=safe, band=band, spread=spread, temperature=temperature, window=window, ticks=ticks, seed=seed
        )
        self.safe = CqlActor(**safe)
        self.spread, self.temperature, self.window, self.ticks, self.seed = spread, temperature, window, ticks, seed
        self.register_buffer("offsets", torch.linspace(-band, band, OFFSETS))

    def start(self, batch: int) -> list[Tensor]:
        """The tick at which each campaign's window opens; negative until it is drawn."""
        return [torch.full((batch,), -1.0)]

    def odds(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The safe action, and the (batch, OFFSETS) probability of each offset from it."""
        table = self.safe.table(features)
        safe = self.safe.choose(table)
        values = self.safe.table.read(table, safe.unsqueeze(-1) + self.offsets)
        return safe, (values / self.temperature - (self.offsets / self.spread).square() / 2).softmax(-1)

    def step(self, features: Tensor, observation: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        safe, odds = self.odds(features)
        draw = uniform(observation, 2 * self.seed).unsqueeze(-1)
        offset = self.offsets[(odds[:, :-1].cumsum(-1) <= draw).sum(-1)]
        opens = torch.where(memory[0] < 0, (uniform(observation, 2 * self.seed + 1) * self.ticks).floor(), memory[0])
        since = ((1 - observation[:, COLUMN["time_left"]]) * self.ticks).round() - opens
        inside = torch.where(since < 0, since + self.ticks, since) < self.window
        return torch.where(inside, safe + offset, safe), [opens]
