"""The Decision Transformer's network (Chen et al., 2021): three tokens a tick, over a sliding window of ticks."""

from typing import Any

import torch
from torch import Tensor, nn

from bidray_algos.model import Batch
from bidray_algos.return_target import ConditionedActor
from bidray_algos.scaler import tick_of
from bidray_algos.transformer import Memory, Transformer

PLACES = {"to_go": 0, "action": 2, "state": 1}  # within a tick, the action follows the state


class DtActor(ConditionedActor):
    """A window is a batch of (batch, window) `to_go`, `action`, `tick` and `acted`, and `features` with a last axis.

    Ticks where `acted` is 0 are padding, which no other tick sees.
    """

    kind = "dt"

    def __init__(self, inputs: int, ticks: int, window: int, trunk: dict[str, Any], target: dict[str, Any]) -> None:
        super().__init__(target, inputs=inputs, ticks=ticks, window=window, trunk=trunk)
        self.inputs, self.ticks, self.window = inputs, ticks, window
        self.trunk = Transformer(**trunk)
        width = self.trunk.width
        self.embed_to_go, self.embed_action = nn.Linear(1, width), nn.Linear(1, width)
        self.embed_state, self.embed_tick = nn.Linear(inputs, width), nn.Embedding(ticks, width)
        nn.init.normal_(self.embed_tick.weight, std=0.1)
        self.embed_norm = nn.LayerNorm(width)
        self.action = nn.Linear(width, 1)

    def forward(self, window: Batch, last: int) -> tuple[Tensor, Memory]:
        """The outputs at the `last` tokens, (batch, last, width), and the keys and values of all.

        Tokens lie by kind, in the order of `PLACES`, so that the ones that heads read come last.
        """
        to_go, action = window["to_go"].unsqueeze(-1), window["action"].unsqueeze(-1)
        parts = self.embed_to_go(to_go), self.embed_action(action), self.embed_state(window["features"])
        tokens = self.embed_norm((torch.stack(parts, 1) + self.embed_tick(window["tick"]).unsqueeze(1)).flatten(1, 2))
        return self.trunk(tokens, _visible(window["acted"]), last=last)

    def instead(self, window: Batch, action: Tensor, memory: Memory) -> Tensor:
        """The output at each action token, had that tick's action alone been replaced.

        Each replacement is one extra token that sees the real history up to its tick's state, and itself.
        """
        tokens = self.embed_norm(self.embed_action(action.unsqueeze(-1)) + self.embed_tick(window["tick"]))
        size = action.shape[1]
        itself = torch.eye(size, dtype=torch.bool, device=action.device).expand(len(action), 1, -1, -1)
        return self.trunk(tokens, torch.cat([_visible(window["acted"])[:, :, -size:], itself], -1), memory)[0]

    def start(self, batch: int) -> list[Tensor]:
        """The window's features, returns-to-go, actions and `acted`: all padding."""
        return [torch.zeros(batch, self.window, self.inputs), *(torch.zeros(batch, self.window) for _ in range(3))]

    def step(self, features: Tensor, observation: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        to_go = self.target.to_go(features, observation)
        newest = features, to_go, torch.zeros_like(to_go), torch.ones_like(to_go)
        slid = [torch.cat([old[:, 1:], new.unsqueeze(1)], 1) for old, new in zip(memory, newest, strict=True)]
        window = dict(zip(("features", "to_go", "action", "acted"), slid, strict=True))
        now = tick_of(observation, self.ticks).unsqueeze(1)
        window["tick"] = (now + torch.arange(1 - self.window, 1, device=now.device)).clamp(0, self.ticks - 1)
        action = self.action(self(window, 1)[0].squeeze(1))
        slid[2] = torch.cat([slid[2][:, :-1], action], 1)
        return action.squeeze(1), slid


def _visible(acted: Tensor) -> Tensor:
    """(batch, 1, tokens, tokens): a token sees itself and the earlier ones that are not padding."""
    tick = torch.arange(acted.shape[1], device=acted.device)
    time = torch.cat([len(PLACES) * tick + place for place in PLACES.values()])
    real = (acted > 0).repeat(1, len(PLACES))
    return ((time.unsqueeze(1) > time) & real[:, None, None]) | (time.unsqueeze(1) == time)
