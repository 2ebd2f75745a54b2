"""Replay gradient: ascend the expected score itself, through a whole day of interpolated response curves.

Replay is kinder than the market: it charges the lowest winning price and shows every win. So a share of the training
days is played on curves bent to match what the logs really paid and won. The policy is not told which.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from bidray_algos.bidding import BiddingModel
from bidray_algos.data import BiddingData, BiddingSettings, Widths, tensors
from bidray_algos.model import Batch, Losses
from bidray_algos.networks import mlp
from bidray_algos.policy import Actor
from bidray_algos.scaler import CLAMP, log_ratio, tick_of
from bidray_envs.features import FEATURES, Campaigns, History, Tick
from bidray_envs.grid import BEND, GRID, SPEND, VALUE, WINS
from bidray_envs.replay import affordable
from bidray_envs.score import score

CALIBRATION_TICKS = 20_000
LAST_TICK_GAINS = 8.0, 3.0, 1.0, 4.0  # bring each of `last_tick`'s ratios to a deviation of about 1
_MARKUPS = np.linspace(1, 2, 41)


class ReplayGradientSettings(BiddingSettings):
    updates: int = Field(450, ge=1, le=10**9)
    batch_size: int = Field(512, ge=1, le=1 << 16)
    """Days per update."""
    learning_rate: float = Field(1e-2, gt=0)
    max_grad_norm: float | None = Field(1.0, gt=0)
    hidden: Widths = (64, 64)
    """Hidden layers of the policy. The first feeds its memory."""
    memory: int = Field(24, ge=1, le=4096)
    """Width of the policy's recurrent memory."""
    min_budget_scale: float = Field(0.6, gt=0)
    """The lowest of the log-uniform factors on each training day's budget."""
    max_budget_scale: float = Field(1.5, gt=0)
    """The highest."""
    live_share: float = Field(0.1, ge=0, le=1)
    """The share of training days played at the logs' real prices and exposure."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_budget_scale > self.max_budget_scale:
            raise ValueError("min_budget_scale must not exceed max_budget_scale")
        return self


def last_tick(observation: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
    """Four log ratios on the last tick alone, and the `before` of the next call.

    An observation has only means over ticks, which blur a jump in price. Its sums less those `before` undo that.
    """
    raw = dict(zip(FEATURES, observation.unbind(-1), strict=True))
    ticks = before[:, -1]  # those with impressions, which are what the means are over
    sums = torch.stack([raw["price"] * ticks, raw["value"] * ticks, raw["win_rate"] * ticks, ticks], -1).detach()
    price, value, win_rate, happened = (sums - before[:, :-1]).unbind(-1)
    above = torch.stack([price, raw["value_now"], 20 * win_rate + 0.02, 1.6 * raw["last_multiplier"] * value], -1)
    below = torch.stack([raw["recent_price"], value, torch.ones_like(price), price], -1)
    known = (above > 0) & (below > 0) & (happened > 0).unsqueeze(-1)
    return log_ratio(above, below, known), torch.cat([sums, (ticks + (raw["impressions_now"] > 0)).unsqueeze(-1)], -1)


class RecurrentActor(Actor):
    """An MLP with an embedding of the tick, and a GRU that sums up how the market has answered so far."""

    kind = "recurrent"
    gains: Tensor

    def __init__(self, inputs: int, hidden: Sequence[int], memory: int, ticks: int) -> None:
        super().__init__(inputs=inputs, hidden=list(hidden), memory=memory, ticks=ticks)
        self.register_buffer("gains", torch.tensor(LAST_TICK_GAINS))
        self.embed = nn.Linear(inputs + len(LAST_TICK_GAINS), hidden[0])
        self.by_tick = nn.Parameter(torch.zeros(ticks + 1, hidden[0]))
        self.cell, self.head = nn.GRUCell(hidden[0], memory), mlp(hidden[0] + memory, hidden[1:])

    def start(self, batch: int) -> list[Tensor]:
        return [self.by_tick.new_zeros(batch, width) for width in (self.cell.hidden_size, 5)]

    def step(self, features: Tensor, observation: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        tick, (last, sums) = tick_of(observation, len(self.by_tick) - 1), last_tick(observation, memory[1])
        inputs = torch.cat([features, (last * self.gains).clamp(-CLAMP, CLAMP)], -1)
        now = (self.embed(inputs) + self.by_tick.index_select(0, tick)).relu()
        remembered = self.cell(now, memory[0])
        return self.head(torch.cat([now, remembered], -1)).squeeze(-1), [remembered, sums]


class CurveReader(nn.Module):
    """`curves.respond` with a gradient: (rows, 3, points) tables read at multiplier / centre give (3, rows)."""

    grid: Tensor
    segments: Tensor
    neighbours: Tensor

    def __init__(self) -> None:
        super().__init__()
        segments = np.column_stack([GRID, np.append(np.diff(GRID), 1), BEND])
        self.register_buffer("grid", torch.tensor(GRID).float(), persistent=False)
        self.register_buffer("segments", torch.tensor(segments).float(), persistent=False)
        neighbours = (torch.arange(len(GRID))[:, None] + torch.arange(-1, 3)).clamp(0, len(GRID))
        self.register_buffer("neighbours", neighbours, persistent=False)

    def forward(self, table: Tensor, ratio: Tensor) -> Tensor:
        with torch.no_grad():
            point = torch.bucketize(ratio, self.grid[1:], right=True)
            start, width, back, ahead = self.segments[point].T
            points = self.neighbours[point].unsqueeze(1).expand(-1, 3, -1)
            before, low, high, after = table.gather(2, points).permute(2, 1, 0).contiguous()
            rise = high - low
            bend = (ahead * (after - high) - back * (low - before)).clamp(-rise, rise)
        weight = torch.where(point == len(GRID) - 1, 1 - start / ratio.clamp(min=1), (ratio - start) / width)
        return low + weight * (rise - (1 - weight) * bend)


def calibrate(data: BiddingData) -> list[float]:
    """The markup k and the factors e and c for which, at a logged multiplier m, value is closest to e x value(m / k)
    and spend to c x spend(m / k) on the curves. A bid needs a margin over the least winning cost to be shown often."""
    logs = data.episodes
    assert logs.curves
    episode, tick = data.draw_ticks(CALIBRATION_TICKS, np.random.default_rng(0))
    within_budget = ~logs.terminated[episode, tick]
    at = episode[within_budget], tick[within_budget]
    table, respond = torch.tensor(logs.curves.table[at]), CurveReader()
    ratio = torch.tensor(logs.action[at] * 2.0 ** -logs.curves.centre[at].astype(np.float32))
    best, least = [1.0, 1.0, 1.0], math.inf
    for markup in _MARKUPS.tolist():
        spend, value, _ = respond(table, ratio / markup).numpy().astype(float)
        if value.sum() > 0 and logs.expected[at].sum() > 0:
            shown = float(logs.expected[at].sum() / value.sum())
            error = np.abs(shown * value - logs.expected[at]).sum()
            if error < least:
                best, least = [markup, shown, float(logs.spend[at].sum() / spend.sum())], error
    return [float(f"{number:.4g}") for number in best]


class ReplayGradient(BiddingModel):
    settings_type = ReplayGradientSettings
    needs_curves = True
    compiles = False  # a day unrolls into some 17,000 operations

    @classmethod
    def describe(cls, data: BiddingData) -> dict[str, Any]:
        return data.facts() | {"live": calibrate(data)}

    def __init__(self, settings: ReplayGradientSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.actor = RecurrentActor(self.scaler.size, settings.hidden, settings.memory, self.scaler.ticks)
        self.respond = CurveReader()

    def sample(self, data: BiddingData, rng: np.random.Generator) -> Batch:
        settings, logs = self.settings, data.episodes
        assert logs.curves
        rows = rng.integers(len(logs), size=settings.batch_size)
        scale = np.exp(rng.uniform(math.log(settings.min_budget_scale), math.log(settings.max_budget_scale), len(rows)))
        markup, shown, paid = np.where(rng.random((len(rows), 1)) < settings.live_share, self.facts["live"], 1).T
        batch = {
            "budget": logs.budget[rows] * scale,
            "target": logs.target[rows],
            "value": logs.mean_value[rows],
            "impressions": logs.impressions[rows],
            "price": logs.price[rows],
            "per_centre": 2.0 ** -logs.curves.centre[rows].astype(float),
            "table": logs.curves.table[rows],
            "markup": markup,
            "shown": shown,
            "paid": paid,
        }
        return tensors({name: array.astype(np.float32, copy=False) for name, array in batch.items()})

    def play(self, batch: Batch) -> History:
        """The days of a batch under the current policy, differentiably."""
        budget = batch["budget"]
        history = History(Campaigns(budget, batch["target"], torch.zeros_like(budget), self.scaler.ticks), torch)
        memory = self.actor.start(len(budget))
        names = "value", "impressions", "price", "per_centre", "table"
        for value, impressions, price, per_centre, table in zip(
            *(batch[name].unbind(1) for name in names), strict=True
        ):
            observation, left = history.observe(value, impressions), history.remaining
            action, memory = self.actor.step(self.scaler(observation), observation, memory)
            multiplier = self.scaler.multiplier(observation, action.float())
            ratio = multiplier * per_centre
            wanted = self.respond(table, ratio / batch["markup"])
            with torch.no_grad():
                wins = self.respond(table, ratio)[WINS]
            spend = wanted[SPEND] * batch["paid"]
            share = affordable(spend, left)
            expected = wanted[VALUE] * batch["shown"] * share
            conversions = torch.poisson(expected.detach()) if self.scaler.observed else expected
            outcome = wins * share.detach(), spend * share, conversions, expected
            history.record(Tick(impressions, value, multiplier, multiplier * value, price, *outcome))
        return history

    def forward(self, batch: Batch) -> Losses:
        day = self.play(batch)
        scores = score(day.expected, day.spend, batch["target"], self.settings.score_exponent)
        return {"negative_score": -scores.mean() / self.facts["return_scale"]}
