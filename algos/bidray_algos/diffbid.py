"""DiffBid (Guo et al., 2024, arXiv 2405.16141): plan the day's states by diffusion, then infer the action.

A denoiser learns the trajectory of states, with the seen ticks held fixed and the return as a condition that is
sometimes dropped. In serving, classifier-free guidance steers the plan towards the return target, and an
inverse-dynamics net gives the action that leads to the plan's next state.

Departures: the denoiser is an MLP that predicts the clean plan, in place of a temporal U-Net that predicts noise; it
also reads the current features; and sampling runs at temperature 0, so the policy is deterministic.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from bidray_algos.data import BiddingData, Widths, tensors
from bidray_algos.model import Batch, Losses
from bidray_algos.networks import masked_mean, mlp
from bidray_algos.return_target import ConditionedActor, ConditionedModel, TargetSettings
from bidray_algos.scaler import tick_of

PLANNED = ("last_pace", "last_cpa")  # the scaler's inputs that make a planned state: speed of spending, and its CPA


class DiffBidSettings(TargetSettings):
    updates: int = Field(2_500, ge=1, le=10**9)
    learning_rate: float = Field(8e-3, gt=0)
    validations: int = Field(3, ge=1, le=10_000)
    hidden: Widths = (128, 128)
    """Hidden layers of the denoiser and of the inverse-dynamics net."""
    diffusion_steps: int = Field(5, ge=1, le=200)
    """Noise levels, and denoising steps per decision."""
    guidance: float = Field(1.0, ge=0, le=100)
    """0 plans without the return, 1 plans given the return, and more exaggerates the difference."""
    condition_dropout: float = Field(0.2, ge=0, lt=1)
    """The share of training plans whose return is hidden."""
    next_state_weight: float = Field(10.0, ge=0)
    """Weight of the next state's error, on top of the mean error of the whole plan."""


class DiffBidActor(ConditionedActor):
    """A plan is (batch, ticks, planned), rotated to begin at the next tick: the ticks seen so far are its last rows."""

    kind = "diffbid"

    def __init__(
        self,
        inputs: int,
        ticks: int,
        planned: Sequence[int],
        hidden: Sequence[int],
        steps: int,
        guidance: float,
        target: dict[str, Any],
    ) -> None:
        sizes = {"inputs": inputs, "ticks": ticks, "planned": list(planned), "hidden": list(hidden), "steps": steps}
        super().__init__(target, **sizes, guidance=guidance)
        self.ticks, self.planned, self.steps, self.guidance = ticks, list(planned), steps, guidance
        size, width = ticks * len(planned), hidden[0]
        self.embed_plan, self.embed_features = nn.Linear(size, width, bias=False), nn.Linear(inputs, width)
        self.embed_to_go, self.embed_level = nn.Linear(1, width), nn.Parameter(torch.zeros(steps, width))
        self.denoiser = mlp(width, hidden[1:], size)
        self.inverse = mlp(inputs + len(planned), hidden)

    def signal(self, level: int) -> float:
        """The clean plan's weight in a noisy one, by the cosine schedule: 0 at the last level, 1 at level -1."""
        return math.cos(math.pi / 2 * (level + 1) / self.steps)

    def ahead(self, left: Tensor) -> Tensor:
        """(batch, ticks, 1): the plan's rows that are still to come when this many ticks are left."""
        return (torch.arange(1, self.ticks + 1, device=left.device) < left.unsqueeze(1)).unsqueeze(-1)

    def denoise(self, embedded: Tensor) -> Tensor:
        """The clean plan, from the summed embeddings of a noisy plan, its level, the features and the return."""
        return self.denoiser(functional.silu(embedded)).unflatten(-1, (self.ticks, -1))

    def plan(self, seen: Tensor, ahead: Tensor, features: Tensor, to_go: Tensor) -> Tensor:
        """Deterministic (DDIM) sampling from the mean of the noise, with the seen rows held fixed."""
        context, condition = self.embed_features(features), self.embed_to_go(to_go.unsqueeze(-1))
        noisy = torch.zeros_like(seen)
        for level in reversed(range(self.steps)):
            embedded = self.embed_plan(torch.where(ahead, noisy, seen).flatten(1)) + context + self.embed_level[level]
            clean = self.denoise(embedded + condition)
            if self.guidance != 1:
                clean = torch.lerp(self.denoise(embedded), clean, self.guidance)
            now, after = self.signal(level), self.signal(level - 1)
            kept = math.sqrt((1 - after**2) / (1 - now**2))  # of the noise that `clean` implies
            noisy = (after - kept * now) * clean + kept * noisy
        return torch.where(ahead, noisy, seen)

    def act(self, features: Tensor, next_state: Tensor) -> Tensor:
        return self.inverse(torch.cat([features, next_state], -1)).squeeze(-1)

    def start(self, batch: int) -> list[Tensor]:
        return [torch.zeros(batch, self.ticks, len(self.planned))]

    def step(self, features: Tensor, observation: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        seen = torch.cat([memory[0][:, 1:], features[:, None, self.planned]], 1)
        ahead = self.ahead(self.ticks - tick_of(observation, self.ticks))
        plan = self.plan(seen, ahead, features, self.target.to_go(features, observation))
        return self.act(features, plan[:, 0] * ahead[:, 0]), [seen]  # no state follows the day's last tick


class DiffBid(ConditionedModel):
    settings_type = DiffBidSettings
    actor: DiffBidActor

    def __init__(self, settings: DiffBidSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        planned = [self.scaler.names.index(name) for name in PLANNED]
        sampling = settings.diffusion_steps, settings.guidance, self.target(settings.score_exponent)
        self.actor = DiffBidActor(self.scaler.size, facts["ticks"], planned, settings.hidden, *sampling)

    def sample(self, data: BiddingData, rng: np.random.Generator) -> Batch:
        count, actor = self.settings.batch_size, self.actor
        episode, tick = data.draw_ticks(count, rng)
        batch = {name: data.steps[name][episode, tick] for name in ("features", "action", "to_go")}
        rows = episode[:, None] * data.ticks + (tick[:, None] + np.arange(data.ticks + 1)) % data.ticks
        cells = np.stack([rows[:, 1:] * self.scaler.size + column for column in actor.planned], -1)
        batch["plan"] = data.steps["features"].take(cells)
        # A state is learned if a bid led to it and it was logged.
        batch["logged"] = (data.steps["usable"].take(rows[:, :-1]) > data.steps["done"].take(rows[:, :-1]))[..., None]
        batch["left"] = data.ticks - tick
        batch["level"] = rng.integers(actor.steps, size=count)
        batch["signal"] = np.array([actor.signal(level) for level in range(actor.steps)], np.float32)[batch["level"]]
        batch["conditioned"] = rng.random((count, 1)) >= self.settings.condition_dropout
        return tensors(batch)

    def forward(self, batch: Batch) -> Losses:
        actor, plan, features = self.actor, batch["plan"], batch["features"]
        ahead, signal = actor.ahead(batch["left"]), batch["signal"][:, None, None]
        noisy = torch.where(ahead, signal * plan + (1 - signal.square()).sqrt() * torch.randn_like(plan), plan)
        embedded = actor.embed_plan(noisy.flatten(1)) + actor.embed_features(features)
        embedded = embedded + functional.embedding(batch["level"], actor.embed_level)
        condition = actor.embed_to_go(batch["to_go"].unsqueeze(-1)) * batch["conditioned"]
        error = (actor.denoise(embedded + condition) - plan).square()
        learned = (ahead & batch["logged"]).expand_as(plan).float()
        return {
            "plan": masked_mean(error, learned),
            "next_state": masked_mean(error[:, 0], learned[:, 0]),
            "action": (actor.act(features, plan[:, 0] * learned[:, 0]) - batch["action"]).square().mean(),
        }

    def loss_weights(self) -> dict[str, float]:
        return {"next_state": self.settings.next_state_weight}
