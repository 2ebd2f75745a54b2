"""GAVE (Gao et al., 2025, arXiv 2504.14587), repaired so that it trains.

It keeps the paper's score-based return-to-go, beta exploration, expectile value head and four losses. It departs in
three ways, each of which removes a cause of the printed loss's collapse:

- The value-guidance loss trains beta alone. It cannot teach the return head to praise actions that have no label.
- The critics never see the return-to-go, and predict what is still to come from this tick on.
- One token a tick (the state, which holds the last action), so an explored action needs no second pass.

Returns are measured against what the budget left would buy at the target, so that small and large campaigns, and early
and late ticks, teach alike. When grounded, the critics' labels come from the response curves: the true score of
holding the logged multiplier, and a random one near it.
"""

from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from bidray_algos.bidding import BiddingModel
from bidray_algos.data import BiddingData, BiddingSettings
from bidray_algos.model import Batch, Losses
from bidray_algos.networks import expectile, masked_mean, mlp
from bidray_algos.policy import Actor
from bidray_algos.transformer import Transformer

BETA_RANGE = (0.5, 1.5)
AT_BOUND = 0.96  # beta counts as at a bound beyond this share of its reach
DIAGNOSTIC_EPISODES = 256
PAIRED = 0.9  # the share of the grounded return loss that lies on the difference between a day's two labels
ROOM_RANGE = (0.05, 4.0)  # in mean days' scores


class SequenceSettings(BiddingSettings):
    layers: int = Field(2, ge=1, le=48)
    """Transformer blocks."""
    width: int = Field(64, ge=4, le=4096)
    """Width of a token."""
    heads: int = Field(2, ge=1, le=64)
    """Attention heads."""
    inner: int = Field(128, ge=1, le=16_384)
    """Width of a block's MLP."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout in the blocks."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width={self.width} must be a multiple of heads={self.heads}")
        return self


class GaveSettings(SequenceSettings):
    updates: int = Field(4_000, ge=1, le=10**9)
    batch_size: int = Field(32, ge=1, le=1 << 20)
    learning_rate: float = Field(6e-3, gt=0)
    validations: int = Field(5, ge=1, le=10_000)
    layers: int = Field(1, ge=1, le=48)
    width: int = Field(32, ge=4, le=4096)
    inner: int = Field(64, ge=1, le=16_384)
    max_grad_norm: float | None = Field(1.0, gt=0)
    alpha_1: float = Field(20.0, ge=0)
    """Weight of the return loss."""
    alpha_2: float = Field(5.0, ge=0)
    """Weight of the action loss."""
    alpha_3: float = Field(1.0, ge=0)
    """Weight of the expectile loss."""
    alpha_4: float = Field(1.0, ge=0)
    """Weight of the value-guidance loss."""
    alpha_r: float = Field(100.0, ge=0)
    """How sharply the predicted gain of an explored action turns into its weight w."""
    tau_e: float = Field(0.9, gt=0, lt=1)
    """The expectile that the value head learns."""
    grounded: bool = True
    """Take the critics' labels from the response curves, when the dataset has them."""


class Head(nn.Module):
    """An MLP on a token and one number. `context` does the token's share of the work once for many numbers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.context = nn.Linear(width, width)
        self.number = nn.Parameter(torch.randn(width))
        self.hidden, self.out = nn.Linear(width, width // 2), nn.Linear(width // 2, 1)

    def forward(self, context: Tensor, number: Tensor, frozen: bool = False) -> Tensor:
        """When `frozen`, gradient reaches `number` alone."""
        inputs = [context, self.number, self.hidden.weight, self.hidden.bias, self.out.weight, self.out.bias]
        context, direction, *weights = [tensor.detach() for tensor in inputs] if frozen else inputs
        hidden = functional.silu(torch.addcmul(context, number.unsqueeze(-1), direction))
        return functional.linear(functional.silu(functional.linear(hidden, *weights[:2])), *weights[2:]).squeeze(-1)


class GaveActor(Actor):
    """The trunk, the value head and the action head. In serving, the value head supplies the return-to-go."""

    kind = "gave"

    def __init__(self, inputs: int, width: int, layers: int, heads: int, inner: int, dropout: float) -> None:
        super().__init__(inputs=inputs, width=width, layers=layers, heads=heads, inner=inner, dropout=dropout)
        self.embed = nn.Linear(inputs, width)
        self.trunk = Transformer(width, layers, heads, inner, dropout)
        self.value = mlp(width, [width])
        self.action = Head(width)

    def start(self, batch: int) -> list[Tensor]:
        return self.trunk.empty_memory(batch)

    def step(self, features: Tensor, observation: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        token, memory = self.trunk(self.embed(features).unsqueeze(1), memory=memory)
        token = token.squeeze(1)
        return self.action(self.action.context(token), self.value(token).squeeze(-1)), memory


class Gave(BiddingModel):
    settings_type = GaveSettings
    actor: GaveActor

    def __init__(self, settings: GaveSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.grounded = settings.grounded and facts["has_curves"]
        shape = settings.width, settings.layers, settings.heads, settings.inner, settings.dropout
        self.actor = GaveActor(self.scaler.size, *shape)
        self.returns, self.beta = Head(settings.width), Head(settings.width)

    @property
    def learns_from(self) -> str:
        return "curves" if self.grounded else "trajectories"

    def sample(self, data: BiddingData, rng: np.random.Generator) -> Batch:
        rows = rng.integers(len(data), size=self.settings.batch_size)
        batch, room = data.sequences(rows), _room(data, rows)
        batch["to_go"] /= torch.from_numpy(room)
        if self.grounded:
            logged = batch["action"].numpy()
            probe = logged + np.log(rng.uniform(*BETA_RANGE, logged.shape), dtype=np.float32)
            labels = data.held_return(rows[:, None], np.arange(data.ticks), np.stack([logged, probe])) / room
            batch["probe"], batch["to_go"], batch["probe_to_go"] = map(torch.from_numpy, (probe, *labels))
        return batch

    def explore(self, batch: Batch) -> dict[str, Tensor]:
        """Every head's output, each (episodes, ticks)."""
        actor, action = self.actor, batch["action"]
        token, _ = actor.trunk(actor.embed(batch["features"]))
        context = self.returns.context(token)
        beta = BETA_RANGE[0] + self.beta(self.beta.context(token), action).sigmoid()
        outputs = {
            "beta": beta,
            "return": self.returns(context, action),
            "explored_return": self.returns(context, action + beta.log(), frozen=True),
            "value": actor.value(token).squeeze(-1),
            "action": actor.action(actor.action.context(token), batch["to_go"]),
        }
        outputs["w"] = (self.settings.alpha_r * (outputs["explored_return"] - outputs["return"])).sigmoid().detach()
        if self.grounded:
            outputs["probe_return"] = self.returns(context, batch["probe"])
        return outputs

    def forward(self, batch: Batch) -> Losses:
        out, logged = self.explore(batch), batch["action"]
        explored, w = logged + out["beta"].detach().log(), out["w"]
        miss = out["return"] - batch["to_go"]
        return_error = miss.square()
        if self.grounded:
            # The day's luck is in both labels, so their difference shows the action's effect with far less noise.
            other = out["probe_return"] - batch["probe_to_go"]
            return_error = (1 - PAIRED) * (return_error + other.square()) / 2 + PAIRED * (miss - other).square()
        value_error = batch["probe_to_go" if self.grounded else "to_go"] - out["value"]
        action_error = (1 - w) * (out["action"] - logged).square() + w * (out["action"] - explored).square()
        shortfall = (out["value"].detach() - out["explored_return"]).relu()
        return {
            "return": masked_mean(return_error, batch["whole"]),
            "action": masked_mean(action_error, batch["acted"]),
            "expectile": masked_mean(expectile(value_error, self.settings.tau_e), batch["whole"]),
            "value_guidance": masked_mean(shortfall.square(), batch["acted"]),
        }

    def loss_weights(self) -> dict[str, float]:
        return alphas(self.settings)

    def diagnostics(self, data: BiddingData, rng: np.random.Generator) -> dict[str, float | np.ndarray]:
        rows = rng.integers(len(data), size=DIAGNOSTIC_EPISODES)
        batch = {name: tensor.to(self.scaler.mean.device) for name, tensor in data.sequences(rows).items()}
        with torch.no_grad():
            out = self.explore(batch | {"probe": batch["action"]})
        episode, tick = np.nonzero(batch["acted"].cpu().numpy())
        predicted = out["explored_return"] - out["return"]
        beta, w, gain = (tensor.cpu().numpy()[episode, tick] for tensor in (out["beta"], out["w"], predicted))
        gain = gain * _room(data, rows)[episode, tick] * data.return_scale
        return exploration_series(data, rows[episode], tick, beta, w, gain)


def _room(data: BiddingData, rows: np.ndarray) -> np.ndarray:
    """(episodes, ticks): the score that the budget left would buy at the target, over the return scale."""
    left = data.steps["budget"][rows, None] - data.steps["spent"][rows]
    return (left / data.steps["unit"][rows, None] / data.return_scale + ROOM_RANGE[0]).clip(*ROOM_RANGE)


def alphas(settings: Any) -> dict[str, float]:
    weights = settings.alpha_1, settings.alpha_2, settings.alpha_3, settings.alpha_4
    return dict(zip(("return", "action", "expectile", "value_guidance"), weights, strict=True))


def exploration_series(
    data: BiddingData,
    episode: np.ndarray,
    tick: np.ndarray,
    beta: np.ndarray,
    w: np.ndarray,
    gain: np.ndarray,
    reach: float = BETA_RANGE[1] - 1,
) -> dict[str, float | np.ndarray]:
    """TensorBoard's view of exploration at these ticks. `gain` is the predicted gain in score.

    The true gain compares holding the explored multiplier with holding the logged one, so it needs curves.
    """
    if not len(beta):
        return {}
    series: dict[str, float | np.ndarray] = {
        "exploration/beta": beta,
        "exploration/w": w,
        "exploration/beta_at_bound": float((np.abs(beta - 1) > AT_BOUND * reach).mean()),
        "exploration/predicted_gain": float(gain.mean()),
    }
    if data.dataset.manifest.has_curves:
        logged = data.steps["action"][episode, tick]
        before, after = data.held_return(episode, tick, np.stack([logged, logged + np.log(beta)]))
        series["exploration/true_gain"] = float((after - before).mean() * data.return_scale)
    return series
