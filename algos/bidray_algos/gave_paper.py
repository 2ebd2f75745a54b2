"""GAVE (Gao et al., 2025, arXiv 2504.14587) as printed, built up from the Decision Transformer by its ablations.

Each class adds to the one before: `Dt` copies actions, `GaveNoExploration` also predicts the next return-to-go,
`GaveSteady` explores, and `GavePrinted` guides exploration with a value head. An explored action is one extra token on
the real history, where the authors' code replaces all of a window's actions in a second pass.

The authors' loss weights apply to raw multipliers and to scores / 2,000. Here the networks work in log(multiplier /
target) and in mean days' scores, and `action_unit` and `return_unit` convert their errors to the authors' units.
"""

from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from bidray_algos.data import BiddingData, tensors
from bidray_algos.decision_transformer import DtActor
from bidray_algos.gave import SequenceSettings, alphas, exploration_series
from bidray_algos.model import Batch, Losses, Source
from bidray_algos.networks import expectile, masked_mean, mlp
from bidray_algos.return_target import ConditionedModel, Factors, TargetSettings

CRITIC_HIDDEN, BETA_HIDDEN = (128, 16), (16, 8)
BETA_START = 0.01  # of the usual initial weights, in beta's last layer
DIAGNOSTIC_TICKS = 4096


class DtSettings(SequenceSettings, TargetSettings):
    updates: int = Field(2_800, ge=1, le=10**9)
    batch_size: int = Field(128, ge=1, le=1 << 20)
    """Windows per update and learner."""
    learning_rate: float = Field(8e-3, gt=0)
    max_grad_norm: float | None = Field(1.0, gt=0)
    validations: int = Field(2, ge=1, le=10_000)
    width: int = Field(32, ge=4, le=4096)
    inner: int = Field(64, ge=1, le=16_384)
    window: int = Field(3, ge=1, le=1024)
    """Ticks that a decision sees, its own included; at most a day."""
    reward_exponent: float | None = Field(None, ge=0, le=20)
    """The CPA penalty's exponent in the return-to-go, if not `score_exponent`: 1 is linear, 0 counts conversions."""
    action_error: Literal["log", "linear"] = "log"
    """Whether the action loss compares multipliers or their logarithms."""


class NoExplorationSettings(DtSettings):
    updates: int = Field(2_400, ge=1, le=10**9)
    batch_size: int = Field(96, ge=1, le=1 << 20)
    alpha_1: float = Field(200.0, ge=0)
    """Weight of the return loss."""
    alpha_2: float = Field(1.0, ge=0)
    """Weight of the action loss."""
    action_unit: float = Field(100.0, gt=0)
    """What a multiplier equal to the target counts as in the action loss."""
    return_unit: float = Field(0.01, gt=0)
    """What a mean day's score counts as in the other losses and in w."""


class SteadySettings(NoExplorationSettings):
    updates: int = Field(1_800, ge=1, le=10**9)
    alpha_4: float = Field(0.1, ge=0)
    """Weight of the loss that guides exploration; the authors' is 100."""
    alpha_r: float = Field(1.0, ge=0)
    """How sharply the predicted gain of an explored action turns into its weight w."""
    beta_reach: float = Field(0.01, gt=0, lt=1)
    """Beta stays within this distance of 1; the paper's is 0.5."""


class PrintedSettings(SteadySettings):
    updates: int = Field(1_200, ge=1, le=10**9)
    batch_size: int = Field(64, ge=1, le=1 << 20)
    learning_rate: float = Field(4e-4, gt=0)
    max_grad_norm: float | None = Field(0.25, gt=0)
    validations: int = Field(4, ge=1, le=10_000)
    target_factors: Factors = (0.6, 1.0, 1.6, 3.0)
    reward_exponent: float | None = Field(1.0, ge=0, le=20)
    action_error: Literal["log", "linear"] = "linear"
    alpha_4: float = Field(100.0, ge=0)
    alpha_r: float = Field(100.0, ge=0)
    beta_reach: float = Field(0.5, gt=0, lt=1)
    alpha_3: float = Field(100.0, ge=0)
    """Weight of the expectile loss."""
    tau_e: float = Field(0.99, gt=0, lt=1)
    """The expectile that the value head learns."""


class PaperSettings(PrintedSettings):
    updates: int = Field(400_000, ge=1, le=10**9)
    batch_size: int = Field(128, ge=1, le=1 << 20)
    learning_rate: float = Field(1e-4, gt=0)
    schedule: Literal["cosine", "constant"] = "constant"
    warmup: float = Field(0.025, ge=0)  # 10,000 updates
    weight_decay: float = Field(1e-4, ge=0)
    validations: int = Field(1, ge=1, le=10_000)
    layers: int = Field(8, ge=1, le=48)
    width: int = Field(512, ge=4, le=4096)
    heads: int = Field(16, ge=1, le=64)
    inner: int = Field(1024, ge=1, le=16_384)
    dropout: float = Field(0.1, ge=0, lt=1)
    window: int = Field(20, ge=1, le=1024)
    action_unit: float = Field(8.0, gt=0)
    return_unit: float = Field(0.1, gt=0)
    return_target: float = Field(40.0, ge=0, le=1000)  # the authors' 4, over `return_unit`
    target_factors: Factors = (1.0,)
    countdown: Literal["traffic", "score"] = "score"


class Dt(ConditionedModel):
    settings_type: ClassVar[type[DtSettings]] = DtSettings
    actor: DtActor

    @classmethod
    def open_data(cls, settings: DtSettings, source: Source) -> BiddingData:
        return BiddingData(settings, source, settings.reward_exponent)

    def __init__(self, settings: DtSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        exponent = settings.score_exponent if settings.reward_exponent is None else settings.reward_exponent
        trunk = settings.model_dump(include={"width", "layers", "heads", "inner", "dropout"})
        ticks, target = facts["ticks"], self.target(exponent)
        self.actor = DtActor(self.scaler.size, ticks, min(settings.window, ticks), trunk, target)

    def sample(self, data: BiddingData, rng: np.random.Generator) -> Batch:
        return windows(data, *self.draw_windows(data, self.settings.batch_size, rng))

    def draw_windows(self, data: BiddingData, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The episode (count, 1) and ticks (count, window) of windows around evenly drawn ticks.

        One that would begin before the day begins with it instead, so the first ticks' short histories get their share.
        """
        size = self.actor.window
        episode, tick = data.draw_ticks(count, rng)
        first = (tick - rng.integers(size, size=count)).clip(0, data.ticks - size)
        return episode[:, None], first[:, None] + np.arange(size)

    def predict(self, batch: Batch) -> dict[str, Tensor]:
        """Every head's output, each (windows, ticks)."""
        state, _ = self.actor(batch, batch["tick"].shape[1])
        return {"action": self.actor.action(state).squeeze(-1)}

    def forward(self, batch: Batch) -> Losses:
        return self.losses(batch, self.predict(batch))

    def losses(self, batch: Batch, out: dict[str, Tensor]) -> Losses:
        return {"action": masked_mean(self.miss(out["action"], batch["action"]), batch["acted"])}

    def miss(self, action: Tensor, label: Tensor) -> Tensor:
        if self.settings.action_error == "linear":
            action, label = action.exp(), label.exp()
        return (action - label).square()


class GaveNoExploration(Dt):
    """The paper's GAVE-VA: without the value function and without exploration."""

    settings_type: ClassVar[type[DtSettings]] = NoExplorationSettings

    def __init__(self, settings: NoExplorationSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.returns = mlp(settings.width, CRITIC_HIDDEN)

    def predict(self, batch: Batch) -> dict[str, Tensor]:
        outputs, memory = self.actor(batch, 2 * batch["tick"].shape[1])
        action, state = outputs.chunk(2, 1)
        return self.heads(batch, state, action, memory)

    def heads(self, batch: Batch, state: Tensor, action: Tensor, memory: list[Tensor]) -> dict[str, Tensor]:
        return {"action": self.actor.action(state).squeeze(-1), "return": self.returns(action).squeeze(-1)}

    def losses(self, batch: Batch, out: dict[str, Tensor]) -> Losses:
        error = self.settings.return_unit * (out["return"] - batch["next_to_go"])
        return {"return": masked_mean(error.square(), batch["whole"])} | super().losses(batch, out)

    def miss(self, action: Tensor, label: Tensor) -> Tensor:
        return self.settings.action_unit**2 * super().miss(action, label)

    def loss_weights(self) -> dict[str, float]:
        return {"return": self.settings.alpha_1, "action": self.settings.alpha_2}


class GaveSteady(GaveNoExploration):
    """The authors' steadier loss: mean(1 - w) raises the explored action's predicted return, with no value head."""

    settings_type: ClassVar[type[DtSettings]] = SteadySettings

    def __init__(self, settings: SteadySettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.beta = mlp(settings.width, BETA_HIDDEN)
        # Beta starts near 1. A policy mostly follows its last bid, so a chance lean would add up over the day's ticks.
        for parameter in self.beta[-1].parameters():
            parameter.data *= BETA_START

    def heads(self, batch: Batch, state: Tensor, action: Tensor, memory: list[Tensor]) -> dict[str, Tensor]:
        out = super().heads(batch, state, action, memory)
        out["beta"] = 1 + self.settings.beta_reach * (2 * self.beta(state).squeeze(-1).float().sigmoid() - 1)
        explored = self.actor.instead(batch, batch["action"] + out["beta"].log(), memory)
        out["explored_return"] = self.returns(explored).squeeze(-1)
        return out

    def weight(self, out: dict[str, Tensor]) -> Tensor:
        """w: how far the action head should follow the explored action."""
        gain = self.settings.return_unit * (out["explored_return"] - out["return"].detach())
        return (self.settings.alpha_r * gain).sigmoid()

    def losses(self, batch: Batch, out: dict[str, Tensor]) -> Losses:
        w, logged = self.weight(out).detach(), batch["action"]
        explored = logged + out["beta"].detach().log()
        blend = (1 - w) * self.miss(out["action"], logged) + w * self.miss(out["action"], explored)
        return super().losses(batch, out) | {"action": masked_mean(blend, batch["acted"])} | self.guidance(batch, out)

    def guidance(self, batch: Batch, out: dict[str, Tensor]) -> Losses:
        """The losses that tell beta where to go."""
        return {"exploration": masked_mean(1 - self.weight(out), batch["acted"])}

    def loss_weights(self) -> dict[str, float]:
        return super().loss_weights() | {"exploration": self.settings.alpha_4}

    @torch.no_grad()
    def diagnostics(self, data: BiddingData, rng: np.random.Generator) -> dict[str, float | np.ndarray]:
        episode, tick = self.draw_windows(data, max(DIAGNOSTIC_TICKS // self.actor.window, 1), rng)
        batch = windows(data, episode, tick)
        out = self.predict({name: tensor.to(self.scaler.mean.device) for name, tensor in batch.items()})
        row, column = np.nonzero(batch["acted"].numpy())
        shown = out["beta"], self.weight(out), (out["explored_return"] - out["return"]) * data.return_scale
        beta, w, gain = (tensor.cpu().numpy()[row, column] for tensor in shown)
        return exploration_series(data, episode[row, 0], tick[row, column], beta, w, gain, self.settings.beta_reach)


class GaveNoValue(GaveSteady):
    """The paper's GAVE-V. Without the value function, what is left is the steadier loss: this is `GaveSteady`."""


class GavePrinted(GaveSteady):
    """The paper's four losses. As in the authors' code, value guidance also trains the return head and the trunk."""

    settings_type: ClassVar[type[DtSettings]] = PrintedSettings

    def __init__(self, settings: PrintedSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.value = mlp(settings.width, CRITIC_HIDDEN)

    def heads(self, batch: Batch, state: Tensor, action: Tensor, memory: list[Tensor]) -> dict[str, Tensor]:
        return super().heads(batch, state, action, memory) | {"value": self.value(state).squeeze(-1)}

    def guidance(self, batch: Batch, out: dict[str, Tensor]) -> Losses:
        value_error = self.settings.return_unit * (batch["next_to_go"] - out["value"])
        distance = self.settings.return_unit * (out["explored_return"] - out["value"].detach())
        return {
            "expectile": masked_mean(expectile(value_error, self.settings.tau_e), batch["whole"]),
            "value_guidance": masked_mean(distance.square(), batch["acted"]),
        }

    def loss_weights(self) -> dict[str, float]:
        return alphas(self.settings)


class GavePaper(GavePrinted):
    """The same at the paper's size, with the authors' optimiser settings and return target."""

    settings_type = PaperSettings


def windows(data: BiddingData, episode: np.ndarray, tick: np.ndarray) -> Batch:
    """The windows that `DtActor` reads, with the critics' label `next_to_go` and its mask `whole`."""
    batch = {name: data.steps[name][episode, tick] for name in ("features", "action", "to_go", "acted", "whole")}
    return tensors(batch | {"next_to_go": batch["to_go"] - data.steps["reward"][episode, tick], "tick": tick})
