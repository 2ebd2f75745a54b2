"""A dataset as bidding algorithms see it: scaled, memory-mapped, and split into days to learn from and to judge on."""

from collections.abc import Iterator
from datetime import date
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, field_validator

from bidray_algos.model import Batch, Source, TrainSettings
from bidray_algos.scaler import Scaler
from bidray_envs import seen
from bidray_envs.cache import Arrays, cached
from bidray_envs.dataset import Dataset
from bidray_envs.episodes import Episodes
from bidray_envs.errors import BidrayError
from bidray_envs.features import COLUMN
from bidray_envs.hindsight import best_scores, hold
from bidray_envs.outcomes import Outcomes
from bidray_envs.score import DEFAULT_EXPONENT, score

_FIT_EPISODES = 5_000  # scalers are fitted on about this many, from evenly spaced training days
_PROBE_EPISODES = 32

Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(min_length=1, max_length=16)]


class BiddingSettings(TrainSettings):
    score_exponent: float = Field(DEFAULT_EXPONENT, ge=0, le=20)
    """The exponent of the CPA penalty, in training and in validation."""
    conversions: Literal["expected", "observed"] = "expected"
    """What state, reward and return-to-go count: summed value, or the conversions that were recorded."""
    train_days: str | int | list[int] | None = None
    """Days to learn from, such as `7-20`. Default: all before the validation and test days."""
    validation_days: str | int | list[int] | None = None
    """Days on which the best checkpoint is chosen. Default: the tenth before the last."""

    @field_validator("train_days", "validation_days", mode="before")
    @classmethod
    def _format_dates(cls, days: Any) -> Any:
        """YAML parses 2024-01-31 as a date."""
        if isinstance(days, list | tuple) and any(isinstance(day, date | str) for day in days):
            return ",".join(map(str, days))
        return str(days) if isinstance(days, date) else days


class BiddingData:
    """`steps` holds one row per training episode, with these (episodes, ticks) columns:

    features (scaled, with a last axis), action, reward (the change in score) and to_go (the score still to come), both
    over `return_scale`; spent and won (expected conversions) before the tick; acted (the seat bid), done (nothing
    follows), usable (acted, and done or followed by a logged tick), whole (acted, and the log reaches the day's end).
    budget (what is left when the log starts), target and unit have one value per episode.
    """

    def __init__(self, settings: BiddingSettings, source: Source, reward_exponent: float | None = None) -> None:
        self.settings = settings
        self.exponent = settings.score_exponent if reward_exponent is None else reward_exponent
        self.dataset = Dataset.open(source.data)
        self.judge = Dataset.open(source.eval_data) if source.eval_data else self.dataset
        self.ticks = self.dataset.manifest.ticks
        if source.eval_data:
            self.judge.require_curves("--eval-data")
        if self.judge.manifest.ticks != self.ticks:
            raise BidrayError(f"--eval-data has {self.judge.manifest.ticks} ticks a day and --data has {self.ticks}")
        self.notes = [note for note in [self.judge.split_note] if note]
        if not self.judge.manifest.has_curves:
            cause = self.judge.manifest.explain_missing_curves()
            self.notes.append(f"without --eval-data nothing can be validated, since {cause}")
        self.days = {split: self.judge.split(split) for split in ("validation", "test")}
        if settings.validation_days is not None:
            self.days["validation"] = self.judge.select_days(settings.validation_days)
        self.days["train"] = self._train_days()
        self._key = [self.dataset.fingerprint(self.days["train"]), settings.conversions, self.exponent]
        self._fitted = {name: array[0] for name, array in cached(["fit", *self._key], 1, self._fit).items()}
        self.scaler = Scaler(self.ticks, settings.conversions == "observed")
        self.scaler.load_state_dict({name: torch.tensor(self._fitted[name]) for name in self.scaler.state_dict()})
        self.return_scale = float(self._fitted["return_scale"])
        steps = partial(self.dataset.map, self.encode, self.days["train"])
        self.steps = cached(["steps", *self._key], self.dataset.count(self.days["train"]), steps)
        self._judged: dict[str, tuple[Episodes, np.ndarray]] = {}

    def compute_holdout_signatures(self, split: str) -> list[str]:
        return seen.compute_signatures(self.judge, self.days[split])

    def _train_days(self) -> list[int]:
        if self.settings.train_days is not None:
            return self.dataset.select_days(self.settings.train_days)
        days, validation = self.dataset.split("train"), []
        if self.judge.manifest.has_curves:
            validation = self.compute_holdout_signatures("validation")
        else:
            days = sorted({*days, *self.dataset.split("validation")})
        return seen.select_training_days(self.dataset, days, validation, self.compute_holdout_signatures("test"))

    def _fit(self) -> Iterator[Arrays]:
        days = set(self.days["train"])
        parts = [[day.day for day in part.days if day.day in days] for part in self.dataset.manifest.parts]
        parts = [part for part in parts if part]
        stride = max(self.dataset.count(self.days["train"]) // _FIT_EPISODES, 1)
        groups = list(self.dataset.scan([day for part in parts[::stride] for day in part]))
        if not any((episodes.action > 0).any() for episodes in groups):
            raise BidrayError(f"the training days of {self.dataset.root} hold no bids to learn from")
        scaler = Scaler(self.ticks, self.settings.conversions == "observed").fit(groups)
        scores = np.concatenate([self._scores(episodes)[:, -1] for episodes in groups])
        fitted = {name: tensor.numpy() for name, tensor in scaler.state_dict().items()}
        fitted["return_scale"] = np.array(scores.mean() or 1.0)
        yield {name: array[None] for name, array in fitted.items()}

    def _scores(self, episodes: Episodes) -> np.ndarray:
        """(episodes, ticks + 1): the score before each tick, and at the end."""
        counted = episodes.conversions if self.settings.conversions == "observed" else episodes.expected
        totals = (np.pad(column.cumsum(1, dtype=float), ((0, 0), (1, 0))) for column in (counted, episodes.spend))
        return score(next(totals), next(totals), episodes.target[:, None], self.exponent)

    def encode(self, episodes: Episodes) -> Arrays:
        """The rows of `steps` for these episodes."""
        raw = episodes.observations()
        observation, scores = torch.from_numpy(raw), self._scores(episodes) / self.return_scale
        acted = episodes.present & (episodes.action > 0)
        followed = np.pad(episodes.present[:, 1:], ((0, 0), (0, 1)))
        columns = {
            "features": self.scaler(observation).numpy() * episodes.present[..., None],
            "action": self.scaler.action(observation, torch.tensor(episodes.action)).numpy() * acted,
            "reward": np.diff(scores),
            "to_go": scores[:, -1:] - scores[:, :-1],
            "spent": raw[..., COLUMN["spend"]],
            "won": raw[..., COLUMN["expected"]],
            "acted": acted,
            "done": episodes.terminated,
            "usable": acted & (episodes.terminated | followed),
            "whole": acted & ~episodes.truncated.any(1, keepdims=True),
            "budget": episodes.opening_budget,
            "target": episodes.target,
            "unit": self.scaler.unit(observation[:, 0]).numpy(),
        }
        return {name: column.astype(np.float32) for name, column in columns.items()}

    def __len__(self) -> int:
        return len(self.steps["budget"])

    def draw_ticks(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The episode and tick of `count` usable transitions, drawn evenly."""
        usable = self.steps["usable"].ravel()
        found = rng.integers(len(usable), size=2 * count)
        found = found[usable[found] > 0]
        if len(found) < count:
            found = rng.choice(self._usable, count)
        return np.divmod(found[:count], self.ticks)

    @cached_property
    def _usable(self) -> np.ndarray:
        found = np.flatnonzero(self.steps["usable"])
        if not len(found):
            raise BidrayError(f"{self.dataset.root} has no two ticks in a row to learn from")
        return found

    def transitions(self, count: int, rng: np.random.Generator) -> Batch:
        """features, action, reward, done and next_features of random ticks."""
        episode, tick = self.draw_ticks(count, rng)
        row, features = episode * self.ticks + tick, self.steps["features"].reshape(-1, self.scaler.size)
        batch = {name: self.steps[name].take(row) for name in ("action", "reward", "done")}
        batch["features"], batch["next_features"] = features.take([row, row + (tick < self.ticks - 1)], 0)
        return tensors(batch)

    def sequences(self, rows: np.ndarray) -> Batch:
        """features, action, to_go, acted and whole of these episodes, with all their ticks."""
        return tensors({name: self.steps[name][rows] for name in ("features", "action", "to_go", "acted", "whole")})

    @cached_property
    def episodes(self) -> Episodes:
        """The training episodes with their curves, in the order of `steps`."""
        return self.dataset.mapped(self.days["train"])

    def held_return(self, episode: np.ndarray, tick: np.ndarray, action: np.ndarray) -> np.ndarray:
        """The true score still to come, over `return_scale`, if each action were held for the rest of the day."""
        episode, tick, action = np.broadcast_arrays(episode, tick, action)
        shape, episode, tick = episode.shape, episode.flatten(), tick.flatten()
        spent, won = (self.steps[name][episode, tick].astype(float) for name in ("spent", "won"))
        budget, target, unit = (self.steps[name][episode].astype(float) for name in ("budget", "target", "unit"))
        assert self.episodes.curves
        spend, value = hold(self.episodes.curves, episode, tick, unit * np.exp(action.ravel()), budget - spent)
        gain = score(won + value, spent + spend, target, self.exponent) - score(won, spent, target, self.exponent)
        return (gain / self.return_scale).astype(np.float32).reshape(shape)

    def judge_bidder(self, bidder: Any, split: str) -> dict[str, float]:
        """Replay a split's days at full budget."""
        exponent = self.settings.score_exponent
        if split not in self._judged:
            episodes = self.judge.mapped(self.days[split])
            self._judged[split] = episodes, best_scores(self.judge, episodes, 1.0, exponent)
        episodes, best = self._judged[split]
        means = Outcomes.replayed(bidder, episodes).means(exponent)
        share = means["expected_score"] / (float(best.mean()) or 1.0)
        return {"share_of_optimum": share} | {
            name: means[name] for name in ("expected_score", "budget_use", "cpa_excess")
        }

    @cached_property
    def probe_episodes(self) -> Episodes:
        """A few training episodes, for checks of a policy's behaviour."""
        return self.dataset.load(self.days["train"][-1:])[:_PROBE_EPISODES]

    def facts(self) -> dict[str, Any]:
        judged = self.judge.manifest.has_curves
        validation = self.compute_holdout_signatures("validation") if judged else []
        seen_days = {"train": seen.compute_signatures(self.dataset, self.days["train"]), "validation": validation}
        test = self.compute_holdout_signatures("test")
        return {
            "objective": "share_of_optimum" if judged else None,
            "notes": [*self.notes, *seen.describe_holdout_overlap(seen_days["train"], validation, test)],
            "ticks": self.ticks,
            "has_curves": self.dataset.manifest.has_curves,
            "return_scale": self.return_scale,
            "scaler": {name: tensor.tolist() for name, tensor in self.scaler.state_dict().items()},
            "fingerprint": self.dataset.fingerprint(self.days["train"]),
            "train_days": self.days["train"],
            "validation_days": self.days["validation"] if judged else [],
            "seen": seen_days,
        }


def tensors(arrays: dict[str, np.ndarray]) -> Batch:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
