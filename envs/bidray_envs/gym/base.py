"""What the environments share: observations, actions and reward, for a batch of campaigns that move in step."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from pydantic import Field

from bidray_envs.bidders import MAX_MULTIPLIER
from bidray_envs.errors import BidrayError, unknown
from bidray_envs.features import FEATURES, RECENT_TICKS, Campaigns, Tick
from bidray_envs.forecast import Forecast
from bidray_envs.limits import MAX_AMOUNT
from bidray_envs.score import DEFAULT_EXPONENT, score
from bidray_envs.settings import Settings

CLAMP = 10.0  # scaled observations are cut off here
MAX_ENVS = 1 << 16
_USUAL_WIN_RATE = 0.1
_LARGEST = float(np.finfo(np.float32).max)

Info = dict[str, Any]


class RenderModeError(BidrayError, TypeError):
    """Stable-Baselines3 asks for `rgb_array`, and tries again without a render mode after a `TypeError`."""


def pop_make_options(keywords: Info) -> Info:
    """Remove the keywords that `gymnasium.make` and `make_vec` pass on to any environment."""
    return {name: keywords.pop(name, None) for name in ("render_mode", "max_episode_steps")}


def _check_make_options(ticks: int, render_mode: str | None, max_episode_steps: int | None) -> None:
    if render_mode is not None:
        raise RenderModeError(f"render_mode must be None, not {render_mode!r}: bidray's environments do not render")
    if max_episode_steps is not None and 0 <= max_episode_steps < ticks:
        raise BidrayError(
            f"max_episode_steps={max_episode_steps} is below the {ticks} ticks of a day; "
            "to truncate episodes, use gymnasium.make or vectorization_mode='sync'"
        )


def add_step_limit(spec: EnvSpec, ticks: int) -> EnvSpec:
    """d3rlpy needs a `max_episode_steps`. At `ticks`, `TimeLimit` would mark each day's last step as truncated."""
    return replace(spec, max_episode_steps=ticks + 1)


class EnvSettings(Settings):
    raw: bool = False
    """Observe the features as they are and act with the multiplier itself, as a `Bidder` does."""
    reach: float = Field(2.0, gt=1, le=1e6)
    """An action of 1 bids this multiple of the target, and -1 that fraction of it."""
    budget_scale: float = Field(1.0, gt=0, le=MAX_AMOUNT)
    """Multiplies the agents' budgets."""
    conversions: Literal["expected", "observed"] = "expected"
    """What the reward counts: summed value, or sampled conversions."""
    reward_scale: float = Field(1.0, gt=0, le=MAX_AMOUNT)
    """Multiplies the rewards, which otherwise add up to the day's score."""
    score_exponent: float = Field(DEFAULT_EXPONENT, ge=0, le=20)
    """The exponent of the CPA penalty."""


def spaces(raw: bool) -> tuple[Box, Box]:
    """One campaign's observation and action."""
    if raw:
        return Box(-_LARGEST, _LARGEST, (len(FEATURES),)), Box(0, MAX_MULTIPLIER, (1,))
    return Box(-CLAMP, CLAMP, (len(FEATURES),)), Box(-1, 1, (1,))


@dataclass(frozen=True)
class Usual:
    """A market's usual day, by which observations are scaled."""

    forecast: Forecast
    value: float

    def sizes(self, campaigns: Campaigns) -> np.ndarray:
        """(campaigns, features): what each feature is divided by, so that all are near 1."""
        unit, volume, ticks = self.forecast.unit(campaigns.target), self.forecast.traffic.sum(), campaigns.ticks
        budget = np.where(campaigns.budget > 0, campaigns.budget, 1.0)
        bid, rate = unit * self.value, _USUAL_WIN_RATE * self.value
        sizes = {
            **dict.fromkeys(["time_left", "budget_left", "slack"], 1.0),
            **dict.fromkeys(["bid", "recent_bid", "price", "recent_price"], bid),
            **dict.fromkeys(["value", "recent_value", "value_now"], self.value),
            **dict.fromkeys(["conversion_rate", "expected_rate"], rate),
            **dict.fromkeys(["recent_conversion_rate", "recent_expected_rate"], rate),
            **dict.fromkeys(["win_rate", "recent_win_rate"], _USUAL_WIN_RATE),
            **dict.fromkeys(["conversions", "expected"], budget / unit),
            "impressions_now": volume / ticks,
            "recent_impressions": RECENT_TICKS * volume / ticks,
            "impressions": volume,
            "budget": unit * rate * volume,
            "target": self.forecast.typical_multiplier,
            "spend": budget,
            "last_multiplier": unit,
            "last_spend": budget / ticks,
            "last_expected": budget / unit / ticks,
        }
        return np.stack(np.broadcast_arrays(*(sizes[name] for name in FEATURES))).T


def check_count(num_envs: int) -> int:
    if not isinstance(num_envs, int | np.integer) or not 1 <= num_envs <= MAX_ENVS:
        raise BidrayError(f"num_envs must be between 1 and {MAX_ENVS:,}, not {num_envs!r}")
    return int(num_envs)


class BiddingVectorEnv(VectorEnv, ABC):
    """An episode is one campaign's day. It lasts every tick, so all end together, and the next step resets them all."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": []}  # noqa: RUF012
    options: ClassVar[tuple[str, ...]]  # what `reset` accepts

    def __init__(self, num_envs: int, settings: EnvSettings, usual: Usual, make_options: Info) -> None:
        self.num_envs, self.settings, self._usual = num_envs, settings, usual
        self.ticks = len(usual.forecast.traffic)
        _check_make_options(self.ticks, **make_options)
        self.single_observation_space, self.single_action_space = spaces(settings.raw)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.ticks_left: int | None = None

    @abstractmethod
    def _begin(self, **options: Any) -> tuple[Campaigns, Info]:
        """Start a day for each campaign. The info says which they are."""

    @abstractmethod
    def _observe(self) -> np.ndarray: ...

    @abstractmethod
    def _bid(self, multipliers: np.ndarray) -> Tick: ...

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        options = {name: value for name, value in (options or {}).items() if name != "minari_autoseed"}
        for name in options:
            if name not in self.options:
                raise unknown("reset option", name, self.options)
        self.campaigns, info = self._begin(**options)
        self._unit = self._usual.forecast.unit(self.campaigns.target)
        self._scale = None if self.settings.raw else (1 / self._usual.sizes(self.campaigns)).astype(np.float32, "C")
        self._spend = self._conversions = self._expected = self._score = np.zeros(self.num_envs)
        self.ticks_left = self.campaigns.ticks
        return self._observation(), self._masked(
            info | {"budget": self.campaigns.budget, "target": self.campaigns.target}
        )

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        if self.ticks_left is None:
            raise BidrayError("call reset() before step()")
        never = np.zeros(self.num_envs, bool)
        if not self.ticks_left:
            observation, info = self.reset()
            return observation, np.zeros(self.num_envs), never.copy(), never, _rename_episode_key(info)
        tick, settings = self._bid(self._multipliers(np.asarray(actions, float).ravel())), self.settings
        self.ticks_left -= 1
        self._spend, self._expected = self._spend + tick.spend, self._expected + tick.expected
        self._conversions = self._conversions + tick.conversions
        before = self._score
        conversions = self._expected if settings.conversions == "expected" else self._conversions
        self._score = score(conversions, self._spend, self.campaigns.target, settings.score_exponent)
        reward, ended = (self._score - before) * settings.reward_scale, np.full(self.num_envs, not self.ticks_left)
        info = {} if self.ticks_left else self._masked(self.get_totals())
        return self._observation(), reward, ended, never, info

    def _multipliers(self, actions: np.ndarray) -> np.ndarray:
        if len(actions) != self.num_envs or not (actions >= (0 if self.settings.raw else -np.inf)).all():
            kind = "a multiplier of 0 or more" if self.settings.raw else "a number"
            raise BidrayError(f"step() takes {kind} for each of {self.num_envs} campaigns, not {actions!s:.60}")
        return actions if self.settings.raw else self._unit * np.exp(actions.clip(-1, 1) * np.log(self.settings.reach))

    def _observation(self) -> np.ndarray:
        observation = self._observe().astype(np.float32, order="C")
        if self._scale is not None:
            observation *= self._scale
            observation.clip(-CLAMP, CLAMP, out=observation)
        return observation

    def get_totals(self, row: int | None = None) -> Info:
        """The day so far, as arrays, or as floats for one `row`, which are much faster to score."""
        columns: Any = self._spend, self._conversions, self._expected, self.campaigns.target
        spend, conversions, expected, target = columns if row is None else [column.item(row) for column in columns]
        return {
            "score": score(conversions, spend, target, self.settings.score_exponent),
            "expected_score": score(expected, spend, target, self.settings.score_exponent),
            "spend": spend,
            "conversions": conversions,
            "expected": expected,
        }

    def _masked(self, info: Info) -> Info:
        """Gymnasium pairs each entry with the environments that have it."""
        masks = {f"_{name}": np.ones(self.num_envs, bool) for name in info}
        return {name: column.copy() for name, column in info.items()} | masks


def _rename_episode_key(info: Info) -> Info:
    """Gymnasium's wrappers and Stable-Baselines3 reserve `episode` in a step's info for their own statistics."""
    return {name.replace("episode", "episode_index"): column for name, column in info.items()}


def one_info(info: Info, row: int) -> Info:
    return {name: column[row].item() for name, column in info.items() if not name.startswith("_")}


class BiddingEnv(gymnasium.Env):
    """A batch of one. Every info has the same keys, which Minari's `DataCollector` needs."""

    _spec: EnvSpec | None = None

    def __init__(self, batch: BiddingVectorEnv) -> None:
        self.batch = batch
        self.observation_space, self.action_space = batch.single_observation_space, batch.single_action_space

    @property
    def spec(self) -> EnvSpec | None:
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        """Set by `gymnasium.make`. The step limit depends on the data or market, so it cannot be registered."""
        if spec:
            paths = {name: os.fspath(value) for name, value in spec.kwargs.items() if isinstance(value, os.PathLike)}
            spec = add_step_limit(replace(spec, kwargs=spec.kwargs | paths), self.batch.ticks)  # Minari stores JSON
        self._spec = spec

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.batch.np_random = self.np_random
        observation, info = self.batch.reset(options=options)
        self._campaign_info = one_info(_rename_episode_key(info), 0)
        return observation[0], self._campaign_info | self.batch.get_totals(0)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Info]:
        if not self.batch.ticks_left:
            raise BidrayError("no day is in progress; call reset()")
        observation, reward, terminated, _, _ = self.batch.step(action)
        return observation[0], reward.item(), terminated.item(), False, self._campaign_info | self.batch.get_totals(0)


def chosen(name: str, given: Any, count: int, limit: int) -> np.ndarray:
    """A reset option as `count` whole numbers below `limit`."""
    numbers = np.ravel(given)
    if (
        numbers.dtype.kind not in "iu"
        or len(numbers) not in (1, count)
        or not 0 <= numbers.min() <= numbers.max() < limit
    ):
        raise BidrayError(f"the option {name} takes a whole number from 0 to {limit - 1}, or {count} of them")
    return np.broadcast_to(numbers, count).astype(np.int64)
