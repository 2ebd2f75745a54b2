"""Learned PID gains, after Pinterest's "Reinforcement Learning for Controller Parameters in the Auto-Bidding System".

A contextual bandit: from a campaign's morning, a shared trunk and two heads predict each action's lift in budget use
and in cost per click over the default gains. `bidray_envs.pacing.choice` merges the heads when it decides.

Departures: a head is a quadratic in the steps of kp and ki, so that every logged action informs all nine; the lift in
cost is what the day adds to the campaign's cost per click (`day_lifts`); and days with few clicks count less.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from bidray_algos.data import Widths
from bidray_algos.model import Batch, Losses, Model, Source, TrainSettings
from bidray_algos.networks import mlp
from bidray_algos.weights import load_weights, save_weights
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError
from bidray_envs.formats import GAINS
from bidray_envs.pacing.campaigns import Simulator
from bidray_envs.pacing.choice import Choice, GainPolicy
from bidray_envs.pacing.estimators import METRICS, estimate
from bidray_envs.pacing.experiments import AbTest
from bidray_envs.pacing.log import Log
from bidray_envs.pacing.state import DEFAULT_ACTION, FEATURES, STEPS, Days, day_lifts, features, ratio, take, usual_cost
from bidray_envs.seen import compute_signatures, describe_holdout_overlap
from bidray_envs.storage import Location

WEIGHTS = "gains.safetensors"
HEADS = ("use", "cost")
MAX_LABEL = 1.0  # a larger lift comes from a handful of clicks, not from a step in the gains
MAX_FEATURE = 5.0  # deviations
SECOND_ORDER = 0.2  # the size of a head's quadratic terms against its linear ones
VALIDATION_CAMPAIGNS = 2_000
_CHUNK = 1 << 14  # rows per forward pass outside training


class PidGainsSettings(TrainSettings, Choice):
    updates: int = Field(1_500, ge=1, le=10**9)
    batch_size: int = Field(1_024, ge=1, le=1 << 20)
    """Campaign-days per update."""
    learning_rate: float = Field(3e-3, gt=0)
    weight_decay: float = Field(0.1, ge=0)
    validations: int = Field(3, ge=1, le=10_000)
    hidden: Widths = (64, 64)
    """Hidden layers of the trunk."""
    rewards: Literal["relative", "absolute"] = "relative"
    """Predict lifts over the default gains, or budget use and cost per click themselves."""


class GainsData:
    """A pacing log and, as `eval_data`, a market on which to judge by A/B test."""

    def __init__(self, settings: PidGainsSettings, source: Source) -> None:
        self.log, self.rewards = Log.open(source.data), settings.rewards
        self.train = self.log.explored(self.log.split("train"))
        if not self.train["spend"].sum() > 0 < self.train["clicks"].sum():
            raise BidrayError(f"the training days of {self.log.root} have no spend or no clicks; log more days")
        self.mean_cost = float(self.train["spend"].sum() / self.train["clicks"].sum())
        self.typical_clicks = max(float(np.median(self.train["clicks"])), 1.0)
        self.market = Dataset.open(source.eval_data) if source.eval_data else None
        if self.market and not self.log.manifest.simulation:
            raise BidrayError(f"{self.log.root} was imported, so its campaigns cannot be simulated; drop --eval-data")
        self._tests: dict[str, AbTest] = {}

    def examples(self, days: Days) -> Batch:
        """Labels and weights are (rows, 2), by head."""
        spend, clicks, budget = days["spend"], days["clicks"], days["budget"]
        if self.rewards == "relative":
            label, usual_clicks = day_lifts(days).clip(-MAX_LABEL, MAX_LABEL), ratio(budget, usual_cost(days), 0.0)
            known = [np.ones(len(spend)), usual_clicks / (usual_clicks + self.typical_clicks)]
        else:
            label = np.stack([spend / budget, ratio(spend, clicks, 0.0) / self.mean_cost], axis=1)
            known = [np.ones(len(spend)), clicks > 0]
        arrays = {"features": features(days), "label": label, "weight": np.stack(known, axis=1)}
        batch = {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}
        return batch | {"action": torch.tensor(days["action"])}

    @cached_property
    def table(self) -> Batch:
        return self.examples(self.train)

    def test(self, split: str) -> AbTest:
        simulation = self.log.manifest.simulation
        assert self.market and simulation
        if split not in self._tests:
            simulator = Simulator(self.market, split, simulation.campaigns)
            self._tests[split] = AbTest(simulator, simulation.controller, VALIDATION_CAMPAIGNS, repeats=0, seed=0)
        return self._tests[split]


class PidGains(Model):
    settings_type = PidGainsSettings
    centre: Tensor
    spread: Tensor
    basis: Tensor

    @classmethod
    def open_data(cls, settings: PidGainsSettings, source: Source) -> GainsData:
        return GainsData(settings, source)

    @classmethod
    def describe(cls, data: GainsData) -> dict[str, Any]:
        log, table = data.log, {name: column.numpy().astype(float) for name, column in data.table.items()}
        simulation, controlled = log.manifest.simulation, np.isfinite(data.train["control_spend"]).all()
        validation, test = (cls.compute_holdout_signatures(data, split) for split in ("validation", "test"))
        seen_days = {
            "train": log.compute_signatures(log.split("train")),
            "validation": list(dict.fromkeys([*log.compute_signatures(log.split("validation")), *validation])),
        }
        notes = [] if controlled else ["days without a control bucket are measured against the campaign's past"]
        return {
            "objective": "ab_clicks" if data.market else "fit",
            "notes": [*notes, *describe_holdout_overlap(seen_days["train"], validation, test)],
            "seen": seen_days,
            "fingerprint": log.fingerprint(),
            "days": sorted({*log.split("train"), *log.split("validation")}),
            "step": log.manifest.step,
            "has_bids": log.has_bids,
            "simulation": simulation and simulation.model_dump(mode="json"),
            # Features, then labels.
            "centre": [*table["features"].mean(0).tolist(), *table["label"].mean(0).tolist()],
            "spread": [*table["features"].std(0).clip(0.01).tolist(), *table["label"].std(0).clip(1e-4).tolist()],
        }

    @classmethod
    def compute_holdout_signatures(cls, data: GainsData, split: str) -> list[str]:
        if data.market:
            return compute_signatures(data.market, data.market.split(split))
        return data.log.compute_signatures(data.log.split(split))

    def __init__(self, settings: PidGainsSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        kp, ki = STEPS.T
        basis = np.stack([kp * 0 + 1, kp, ki, *SECOND_ORDER * np.stack([kp * kp, kp * ki, ki * ki])])
        for name, values in {"centre": facts["centre"], "spread": facts["spread"], "basis": basis}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))
        self.trunk = mlp(FEATURES, settings.hidden)[:-1]
        self.heads = nn.ModuleDict({name: nn.Linear(settings.hidden[-1], len(basis)) for name in HEADS})
        for parameter in self.heads.parameters():
            nn.init.zeros_(parameter)

    def outputs(self, raw: Tensor) -> Tensor:
        """(rows, ACTIONS, 2), in the labels' units."""
        scaled = ((raw - self.centre[:FEATURES]) / self.spread[:FEATURES]).clamp(-MAX_FEATURE, MAX_FEATURE)
        shared = self.trunk(scaled)
        heads = torch.stack([head(shared) @ self.basis for head in self.heads.values()], dim=2)
        return self.centre[FEATURES:] + self.spread[FEATURES:] * heads

    def sample(self, data: GainsData, rng: np.random.Generator) -> Batch:
        rows = torch.from_numpy(rng.integers(len(data.train["action"]), size=self.settings.batch_size))
        return {name: column.index_select(0, rows) for name, column in data.table.items()}

    def forward(self, batch: Batch) -> Losses:
        """Each head's squared error on the logged action, as a share of its label's variance."""
        chosen = self.outputs(batch["features"]).gather(1, batch["action"][:, None, None].expand(-1, 1, 2))[:, 0]
        error, weight = (chosen - batch["label"]) / self.spread[FEATURES:], batch["weight"]
        return dict(zip(HEADS, (weight * error.square()).sum(0) / weight.sum(0).clamp(min=1e-6), strict=True))

    @torch.no_grad()
    def predict(self, days: Days) -> np.ndarray:
        """(rows, ACTIONS, 2): each action's difference from the default gains, in budget use and in cost."""
        heads = torch.cat([self.outputs(chunk) for chunk in torch.from_numpy(features(days)).split(_CHUNK)])
        return (heads - heads[:, DEFAULT_ACTION, None]).numpy().astype(float)

    def policy(self, *changes: Mapping[str, Any]) -> GainPolicy:
        """The policy that training was set up with, or with other settings of `Choice`."""
        choice = Choice.parse(self.settings.model_dump(include=set(Choice.model_fields)), *changes)
        return GainPolicy(self.predict, choice)

    def diagnostics(self, data: GainsData, rng: np.random.Generator) -> dict[str, float | np.ndarray]:
        rows = rng.integers(len(data.train["action"]), size=self.settings.batch_size)
        days = take(data.train, rows)
        policy, heads = self.policy(), self.predict(days)
        series: dict[str, float | np.ndarray] = {
            f"pacing/{name}": heads[..., i].ravel() for i, name in enumerate(HEADS)
        }
        return series | {"pacing/actions": policy(days, rng), "pacing/guarded": policy.choice.guarded(days).mean()}

    def validate(self, data: GainsData, split: str = "validation") -> dict[str, float]:
        """`fit` is the share of the labels' variance explained, `dr_*` are one-day lifts and `ab_*` lifetime ones."""
        days, policy = data.log.explored(data.log.split(split)), self.policy()
        with torch.no_grad():
            losses = self(data.examples(days))
        heads = self.predict(days)
        robust = estimate(days, policy.choice.probabilities(heads, days), heads)[-1]
        found = {"fit": 1 - float(sum(losses.values())) / len(losses)}
        found |= {f"dr_{name}": robust[name] for name in METRICS if robust[name] is not None}
        if data.market:
            tested = data.test(split).run(policy)["lifts"][0]
            found |= {f"ab_{name}": tested[name] for name in METRICS}
        return found

    def export(self, folder: Location, run: dict[str, Any]) -> None:
        save_weights(self, folder / WEIGHTS)
        GAINS.write(folder, {"settings": self.settings.model_dump(mode="json"), "facts": self.facts, "run": run})

    @classmethod
    def load(cls, path: Any) -> PidGains:
        """From an exported folder, or the run or sweep that holds one."""
        if not (folder := GAINS.find(root := Location.of(path))):
            raise BidrayError(f"there are no learned gains at {root}; make them with `bidray train pid-gains`")
        about = GAINS.read(folder)
        return load_weights(lambda: cls(PidGainsSettings.parse(about["settings"]), about["facts"]), folder / WEIGHTS)
