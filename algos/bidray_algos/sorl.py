"""Sustainable online RL (Mou et al., 2022, arXiv 2210.07006): the learning half of a round.

V-CQL on what exploring has logged, anchored to the safe policy's Q, and judged in the live market where there is one.
`bidray.sorl` runs the loop around it.

The usual label, reward + V(next state), is mostly luck that no bid affects. Here a tick's label is its gain: the
outlook of the ledger after it, less that of the ledger before it, both in the next state. The second term does not
depend on the action, so Q keeps its shape.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from bidray_algos.bidding import BiddingModel
from bidray_algos.cql import CqlActor
from bidray_algos.data import BiddingData, tensors
from bidray_algos.explorer import Explorer
from bidray_algos.ledger import Outlook, book, observed_with, shifted
from bidray_algos.model import Batch, Losses, Source
from bidray_algos.networks import follow, frozen_copy, mlp
from bidray_algos.policy import Policy
from bidray_algos.vcql import VcqlSettings, divergence
from bidray_envs.cache import Arrays, cached
from bidray_envs.dataset import Dataset
from bidray_envs.episodes import Episodes
from bidray_envs.errors import BidrayError
from bidray_envs.features import COLUMN
from bidray_envs.market import Market, load_market
from bidray_envs.market.trial import live_outcomes
from bidray_envs.seen import compute_signatures, describe_holdout_overlap, exclude_seen_days

ROUND_UPDATES = 1_800
USUAL_NOISE = 0.003  # of a tick's gain, as a share of what the budget buys
CRITIC_HASTE = 3  # the critics' learning rate, over the policy's
_LEAST_LEFT = 0.03  # errors of the outlook count relative to the budget left, plus this
_USUAL_OFFSET = 0.2  # of an explored action from the policy's


class SorlSettings(VcqlSettings):
    updates: int = Field(5 * ROUND_UPDATES, ge=1, le=10**9)
    """Gradient updates in all rounds together; 1,800 by default with `logs`."""
    validations: int = Field(1, ge=1, le=10_000)
    """Validations in each round."""
    learning_rate: float = Field(1.5e-3, gt=0)
    conservatism: float = Field(0.008, ge=0)
    anchoring: float = Field(0.0008, ge=0)
    sharpness: float = Field(4.0, gt=0)
    """Multiplies Q's labels, so that they outweigh the conservative term. Round N takes sqrt(N) times as much."""
    rounds: int = Field(5, ge=0, le=1_000)
    """Rounds of exploring and retraining; 1 by default with `logs`. With 0 the run only writes the exploring policy."""
    start: str | None = None
    """The `cql`, `vcql` or `sorl` run that holds the safe policy. Default: train `vcql` first."""
    start_updates: int | None = Field(None, ge=1, le=10**9)
    """Updates of that first training, in place of `vcql`'s default."""
    logs: tuple[str, ...] = ()
    """Datasets logged by the exploring policy in real traffic. The run then simulates no exploring."""
    market: str | None = None
    """A preset or market file to explore and validate in. Default: the market that the data was simulated in."""
    days: int = Field(180, ge=1, le=100_000)
    """Fresh market days in each round."""
    explorers: int = Field(12, ge=1)
    """Seats that explore on each day, at most a third of the market's."""
    control_days: int = Field(20, ge=1, le=100_000)
    """How many of a round's days the safe policy also plays, to measure what exploring costs."""
    max_cost: float = Field(0.05, gt=0, le=1)
    """The share of the safe policy's score that exploring may cost. The band is halved until it holds."""
    band: float = Field(0.3, gt=0, le=5)
    """The paper's xi: how far an explored action may lie from the safe one, in the log of the multiplier."""
    spread: float = Field(0.16, gt=0)
    """The paper's sigma: the deviation of explored actions before Q tilts them."""
    explore_temperature: float = Field(0.02, gt=0)
    """The paper's lambda: the advantage that makes an action e times as likely to be tried."""
    window: float = Field(0.75, gt=0, le=1)
    """The share of a day's ticks in which a campaign explores."""
    validation_seats: int = Field(3, ge=1)
    """Seats that a policy takes, one at a time, on each validation day."""

    @model_validator(mode="before")
    @classmethod
    def _read_logs(cls, given: Any) -> Any:
        if logs := given.get("logs"):
            return {"rounds": 1, "updates": ROUND_UPDATES, **given, "logs": [logs] if isinstance(logs, str) else logs}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.logs and self.rounds != 1:
            raise ValueError(f"logs make one round, not {self.rounds}; leave out rounds")
        if self.discount != 1:
            raise ValueError("sorl learns the score of the whole day; leave out discount")
        if self.updates < self.rounds:
            raise ValueError(f"updates={self.updates} leaves nothing for some of {self.rounds} rounds")
        return self


class SorlData(BiddingData):
    """The dataset, `explored` (the episodes of `logs`, under the dataset's scaler), and the live `market`."""

    def __init__(self, settings: SorlSettings, source: Source) -> None:
        super().__init__(settings, source)
        self.market = self._market(settings)
        holdout = [*self.compute_holdout_signatures("validation"), *self.compute_holdout_signatures("test")]
        self.logs = []
        for logs in map(Dataset.open, settings.logs):
            if logs.manifest.ticks != self.ticks:
                raise BidrayError(f"{logs.root} has {logs.manifest.ticks} ticks a day and --data has {self.ticks}")
            if not (days := exclude_seen_days(logs, logs.days, holdout)):
                raise BidrayError(f"{logs.root} holds only validation and test days; give logs of other days")
            self.logs.append((logs, days))
        self.logs_fingerprint = [logs.fingerprint(days) for logs, days in self.logs]
        if self.logs:
            count = sum(logs.count(days) for logs, days in self.logs)
            self.explored = cached(["ledgers", *self._key, self.logs_fingerprint], count, self._explored)
            self._explored_ticks = np.flatnonzero(self.explored["usable"])
            if not len(self._explored_ticks):
                raise BidrayError(f"{', '.join(settings.logs)} has no two ticks in a row to learn from")

    def _market(self, settings: SorlSettings) -> Market | None:
        if settings.market is not None:
            market = load_market(settings.market)
        elif self.judge.manifest.origin == "simulated":
            market = Market.parse(self.judge.manifest.settings)
        elif settings.logs or not settings.rounds:
            return None
        else:
            raise BidrayError(
                "imported days have no market to explore in; name one with market=, or for real traffic write the "
                "exploring policy with rounds=0 and learn from what it logged with logs="
            )
        if market.ticks != self.ticks:
            raise BidrayError(f"the market has {market.ticks} ticks a day and --data has {self.ticks}")
        return market

    def _explored(self) -> Iterator[Arrays]:
        return (self._with_ledgers(episodes) for logs, days in self.logs for episodes in logs.scan(days))

    def _with_ledgers(self, episodes: Episodes) -> Arrays:
        steps, observation = self.encode(episodes), episodes.observations()
        counted = "conversions" if self.scaler.observed else "expected"
        budget = np.where(episodes.budget > 0, episodes.budget, 1)[:, None]
        unit, left = steps["unit"][:, None], observation[..., COLUMN["budget_left"]]
        spent, won = observation[..., COLUMN["spend"]] / budget, observation[..., COLUMN[counted]] * unit / budget
        paid, early = episodes.spend / budget, np.arange(self.ticks) < self.ticks - 1
        columns = {
            "observation": observation,
            "ledger": np.stack([left, spent, won], -1),
            "paid": paid,
            "gained": getattr(episodes, counted) * unit / budget,
            "ran_out": (episodes.terminated & early) | (paid > 0.999 * left),
            "present": episodes.present,
            "usable": steps["usable"] * (episodes.budget > 0)[:, None],
        }
        columns |= {name: steps[name] for name in ("features", "action")}
        return {name: column.astype(np.float32) for name, column in columns.items()}

    def explored_ticks(self, count: int, rng: np.random.Generator) -> Batch:
        """Random ticks, with the features of their neighbours. Where a log has no neighbour, the tick stands in."""
        rows = {name: column.reshape(-1, *column.shape[2:]) for name, column in self.explored.items()}
        at = rng.choice(self._explored_ticks, count)
        tick = at % self.ticks
        names = "features", "action", "observation", "ledger", "paid", "gained", "ran_out"
        batch = {name: rows[name].take(at, 0) for name in names}
        for name, step in (("last_features", -1), ("next_features", 1)):
            beside = at - tick + (tick + step).clip(0, self.ticks - 1)
            batch[name] = rows["features"].take(np.where(rows["present"][beside], beside, at), 0)
        return tensors(batch | {"tick": tick, "noise": rng.standard_normal((count, 3), np.float32)})

    def facts(self) -> dict[str, Any]:
        facts = super().facts()
        facts["logs"] = self.logs_fingerprint
        for logs, days in self.logs:
            facts["seen"]["train"] += compute_signatures(logs, days)
        if self.market:
            days = self.days["validation"]
            facts["seen"]["validation"] = self.compute_holdout_signatures("validation")
            test = self.compute_holdout_signatures("test")
            notes = [note for note in [self.judge.split_note] if note]
            notes += describe_holdout_overlap(facts["seen"]["train"], facts["seen"]["validation"], test)
            facts |= {"objective": "live_score", "validation_days": days, "notes": notes}
            facts["market"] = self.market.model_dump(mode="json")
        return facts


class Sorl(BiddingModel):
    """`outlook` values ledgers under the policy. `critic` is a tick's gain as a parabola around the policy's action,
    free of the conservative term: it takes the effect of exploring out of the outlook's labels."""

    settings_type: ClassVar[type[SorlSettings]] = SorlSettings
    explores = True
    actor: CqlActor

    @classmethod
    def open_data(cls, settings: SorlSettings, source: Source) -> SorlData:
        return SorlData(settings, source)

    def __init__(self, settings: SorlSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        inputs, span = self.scaler.size, self.scaler.action_range.tolist()
        self.actor = CqlActor(inputs, settings.hidden, span, settings.temperature)
        self.outlook = Outlook(self.scaler, settings.hidden[0], settings.score_exponent)
        self.critic = mlp(inputs, settings.hidden, 5)
        self.old, self.target_outlook = frozen_copy(self.actor), frozen_copy(self.outlook)

    @property
    def learns_from(self) -> str:
        return "market"

    def follow_on(self, weights: Mapping[str, Tensor], safe: Mapping[str, Tensor]) -> None:
        """Go on from those `weights` that this model shares, with the Q of the `safe` weights as Q_old."""
        own = self.state_dict()
        old = {name: safe[name.replace("old.", "actor.")] for name in own if name.startswith("old.")}
        self.load_state_dict({name: weights.get(name, tensor) for name, tensor in own.items()} | old)

    def sample(self, data: Any, rng: np.random.Generator) -> Batch:
        return data.explored_ticks(self.settings.batch_size, rng)

    def forward(self, batch: Batch) -> Losses:
        """Tensors of (2, batch) hold each tick on its logged ledger, and on a shifted one."""
        actor, features, action, tick = self.actor, batch["features"], batch["action"], batch["tick"]
        observation, ledger = batch["observation"], batch["ledger"]
        capped = (observation[:, COLUMN["target"]] > 0).float()
        table = actor.table(features)
        log_policy = actor.log_policy(table)
        with torch.no_grad():
            before = torch.stack([ledger, shifted(ledger, batch["noise"])])
            after = book(before, batch["paid"], batch["gained"], batch["ran_out"])
            outlooks = self.target_outlook(
                batch["next_features"], features, tick + 1, capped, torch.cat([after, before])
            )
            gain = outlooks[:2] - outlooks[2:]
            other = self.scaler(observed_with(observation, before[1] - ledger, self.scaler.unit(observation)))
            chosen = actor.choose(torch.stack([table, actor.table(other)]))
            offset = ((action - chosen) / _USUAL_OFFSET).clamp(-3, 3)
            log_old = self.old.log_policy(self.old.table(features))

        # Gains differ a hundredfold between ticks, so each is fitted on the scale of its own noise.
        log_noise, level, slope, curvature, mean_gain = self.critic(torch.stack([features, other])).float().unbind(-1)
        noise = USUAL_NOISE * (log_noise.clamp(max=10).exp() + 0.1)
        scale = noise.detach()
        weight, effect = USUAL_NOISE / scale, scale * offset * (slope + curvature * offset / 2)
        critic_error = scale * level + effect - gain

        advantage = actor.table.at(table, action) - (log_policy.detach().exp() * table).sum(-1)
        q_error = advantage + self.settings.sharpness * (scale * mean_gain - gain)[0]

        outlook = self.outlook(features, batch["last_features"], tick, capped, before)
        errors = outlook - (outlooks[:2] - effect.detach())
        return {
            "q": (weight[0] * q_error.square()).mean(),
            "conservative": -actor.temperature * actor.table.at(log_policy, action).mean(),
            "anchor": divergence(log_policy, log_old, actor.temperature),
            "outlook": ((errors[1] - errors[0]) / (ledger[:, 0] + _LEAST_LEFT)).square().mean(),
            "critic": (weight * critic_error.square()).mean(),
            "noise": (critic_error.detach().abs() / noise + (noise / USUAL_NOISE).log()).mean(),
        }

    def loss_weights(self) -> dict[str, float]:
        """The last two bring `critic`'s losses to the size of `q`, with which they share a network."""
        settings, size = self.settings, self.settings.sharpness**2
        weights = {"conservative": settings.conservatism, "anchor": settings.anchoring}
        return weights | {"critic": 2 * size, "noise": 4 * size * USUAL_NOISE**2}

    def parameter_groups(self) -> list[dict[str, Any]]:
        critics = [*self.outlook.parameters(), *self.critic.parameters()]
        return [
            {"params": list(self.actor.parameters())},
            {"params": critics, "lr": CRITIC_HASTE * self.settings.learning_rate},
        ]

    def after_update(self) -> None:
        follow(self.target_outlook, self.outlook, self.settings.target_update_rate)

    def validate(self, data: Any, split: str = "validation") -> dict[str, float]:
        """`live_score` is the mean expected score in the live market. The rest comes from replay, given curves."""
        metrics = super().validate(data, split) if data.judge.manifest.has_curves else {}
        if data.market:
            seats, seed = min(self.settings.validation_seats, data.market.advertisers), data.judge.manifest.seed or 0
            outcomes = live_outcomes(data.market, seed, data.days[split], self.policy(), seats)
            metrics["live_score"] = float(outcomes.expected_score(self.settings.score_exponent).mean())
        return metrics

    def explorer(self, band: float, seed: int) -> Policy:
        """The policy that explores around the current one."""
        settings, safe, ticks = (
            self.settings,
            self.policy({"algorithm": "sorl-explorer", "seed": seed}),
            self.scaler.ticks,
        )
        window = max(round(settings.window * ticks), 1)
        actor = Explorer(self.actor.arguments, band, settings.spread, settings.explore_temperature, window, ticks, seed)
        actor.safe.load_state_dict(safe.actor.state_dict())
        return Policy(safe.scaler, actor, safe.about).eval().requires_grad_(False)
