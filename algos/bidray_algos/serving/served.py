"""`load_policy`, and the day of a batch of campaigns: `decide`, then `record`, once a tick."""

import logging
from collections.abc import Mapping
from os import PathLike
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from bidray_algos.policy import Policy
from bidray_algos.serving.familiar import Familiar, whose
from bidray_algos.serving.guard import Guard, Limits
from bidray_envs.errors import BidrayError
from bidray_envs.features import COLUMN, FEATURES, Campaigns, History, Tick
from bidray_envs.limits import MAX_AMOUNT

_log = logging.getLogger("bidray")


class Decision(NamedTuple):
    """For one campaign the first three are plain numbers; for a batch, arrays."""

    multiplier: Any  # bid this times each impression's value
    fallback: Any  # an input was bad, so the last multiplier is held
    unfamiliar: Any  # the campaign is far outside the training data
    notes: tuple[str, ...]  # why


def load_policy(path: str | PathLike[str], **limits: Any) -> ServedPolicy:
    """The policy in a run, sweep or policy folder. `limits` are the settings of `Limits`."""
    return ServedPolicy(Policy.load(path), Limits.parse(limits))


class ServedPolicy:
    """`start` gives a `Day`, which takes per-tick totals. `reset` and `act` make this a `Bidder` too."""

    def __init__(self, policy: Policy, limits: Limits) -> None:
        self.network, self.guard, self.familiar = policy, Guard(policy.scaler, limits), Familiar(policy.scaler)
        self.scaler, self.ticks, self.about = policy.scaler, policy.scaler.ticks, policy.about
        self._memory: _Memory | None = None

    def start(self, budget: ArrayLike, target: ArrayLike | None = None) -> Day:
        """A new day for one campaign, or for a batch. Days share nothing, so any number can run at once."""
        return Day(self, budget, 0.0 if target is None else target)

    def reset(self, campaigns: Any) -> None:
        """`campaigns` has `budget`, `target`, `category` and `ticks`, as attributes or as keys."""
        fields = SimpleNamespace(**campaigns) if isinstance(campaigns, Mapping) else campaigns
        if not (hasattr(fields, "budget") and hasattr(fields, "ticks")):
            raise BidrayError("reset(campaigns) takes an object or a mapping with budget, target, category and ticks")
        if fields.ticks != self.ticks:
            raise BidrayError(f"the policy was trained on {self.ticks} ticks a day, not {fields.ticks}")
        self._memory = _Memory(self, np.size(fields.budget))

    def act(self, observation: np.ndarray) -> np.ndarray:
        if self._memory is None or np.shape(observation) != (len(self._memory.recent), len(FEATURES)):
            raise BidrayError(f"call reset(campaigns), then act() with {len(FEATURES)} features for each of them")
        return self._memory.step(observation)[0]


class _Memory:
    """What the actor and the guard carry from tick to tick."""

    def __init__(self, policy: ServedPolicy, campaigns: int) -> None:
        self._network, self._guard = policy.network, policy.guard
        self.actor, self.recent = policy.network.actor.start(campaigns), policy.guard.start(campaigns)

    def step(self, observation: np.ndarray, hold: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The multipliers, and where they are a fallback. Campaigns on `hold` get one whatever the policy wants."""
        with np.errstate(over="ignore", invalid="ignore"), torch.inference_mode():
            observation, valid = self._guard.clean(np.ascontiguousarray(observation, np.float32))
            output, self.actor = self._network(torch.from_numpy(observation), self.actor)
            wanted = output.numpy() if hold is None else np.where(hold, np.nan, output.numpy())
            served, fallback, self.recent = self._guard.serve(wanted, observation, valid, self.recent)
        return served.astype(float), fallback


class Day:
    """A total that is missing, negative or not finite never raises: the campaign's last good one stands in for it, and
    the next decision holds the last multiplier. Each kind of note is also logged, once a day.
    """

    def __init__(self, policy: ServedPolicy, budget: ArrayLike, target: ArrayLike) -> None:
        self._policy, self._single = policy, np.ndim(budget) == 0 and np.ndim(target) == 0
        self._count = int(np.size(budget) if np.ndim(budget) else np.size(target))
        if not self._count:
            raise BidrayError("a day needs at least one campaign")
        self._good: dict[str, np.ndarray] = {}
        self._bad: dict[str, np.ndarray] = {}
        self._logged: set[str] = set()
        budgets, targets = self._read(budget=budget, target=target)
        self._unusable, self._bad = self._bad, {}
        for rows in self._unusable.values():
            budgets[rows] = 0
        self._history = History(Campaigns(budgets, targets, np.zeros(self._count, int), policy.ticks))
        self._memory = _Memory(policy, self._count)
        self._decided: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        self.observation = np.zeros((self._count, len(FEATURES)))
        """The (campaigns, features) behind the latest decision."""

    @property
    def tick(self) -> int:
        """How many ticks are recorded."""
        return self._history.tick

    def decide(self, mean_value: ArrayLike, impressions: ArrayLike) -> Decision:
        """The multiplier for the coming tick, given the mean value and the number of its impressions, or estimates."""
        policy = self._policy
        if self.tick == policy.ticks:
            raise BidrayError(f"the day's {policy.ticks} ticks are over; call start() for the next day")
        if self._decided:
            raise BidrayError(f"tick {self.tick} is decided; record() it first, with None for totals that are missing")
        value, count = self._read(mean_value=mean_value, impressions=impressions)
        bad, self._bad = self._bad | self._unusable, {}
        self.observation = self._history.observe(value, count)
        multiplier, fallback = self._memory.step(self.observation, np.any(list(bad.values()), 0) if bad else None)
        self._decided = multiplier.copy(), value, count
        unit = policy.guard.unit(self.observation[:, COLUMN["target"]])
        unfamiliar, notes = policy.familiar.check(self.observation, unit, self.tick)
        for name, rows in bad.items():
            result = "it does not bid" if name in self._unusable else "the last multiplier is held"
            notes[f"bad {name}"] = f"{whose(rows)}: {name} is missing, negative or not finite, so {result}"
        if not bad and fallback.any():
            notes["policy"] = f"{whose(fallback)}: the policy gave no usable multiplier, so the last one is held"
        for kind in notes.keys() - self._logged:
            _log.warning("tick %d, %s", self.tick, notes[kind])
        self._logged.update(notes)
        if self._single:
            return Decision(multiplier.item(), fallback.item(), unfamiliar.item(), tuple(notes.values()))
        return Decision(multiplier, fallback, unfamiliar, tuple(notes.values()))

    def record(
        self,
        *,
        spend: ArrayLike | None,
        expected: ArrayLike | None,
        wins: ArrayLike | None,
        mean_price: ArrayLike | None = None,
        conversions: ArrayLike | None = None,
        multiplier: ArrayLike | None = None,
        mean_value: ArrayLike | None = None,
        impressions: ArrayLike | None = None,
    ) -> None:
        """End the tick with its totals. `expected` is the summed value of the impressions shown.

        `mean_price`, the mean least winning cost, and `conversions` are needed only by policies trained on them. The
        last three replace what was decided and what `decide` was told, where the tick turned out otherwise.
        """
        if not self._decided:
            raise BidrayError(f"call decide() for tick {self.tick} before record()")
        decided, value, count = self._decided
        count, value, used, *outcome = self._read(
            impressions=count if impressions is None else impressions,
            mean_value=value if mean_value is None else mean_value,
            multiplier=decided if multiplier is None else multiplier,
            mean_price=0.0 if mean_price is None and not self._policy.familiar.has_prices else mean_price,
            wins=wins,
            spend=spend,
            conversions=0.0 if conversions is None and not self._policy.scaler.observed else conversions,
            expected=expected,
        )
        if multiplier is not None:
            self._memory.recent[used > 0, -1] = used[used > 0]
        self._history.record(Tick(count, value, used, used * value, *outcome))
        self._decided = None

    def _read(self, **given: Any) -> np.ndarray:
        """(names, campaigns), with stand-ins for bad entries, which are noted for the next decision."""
        table = np.empty((len(given), self._count))
        for row, (name, amounts) in zip(table, given.items(), strict=True):
            try:
                row[:] = amounts
            except TypeError, ValueError, OverflowError:
                if np.shape(np.asarray(amounts, object)) not in ((), row.shape):
                    raise BidrayError(f"{name} must be one number, or one for each of {len(row)} campaigns") from None
                row[:] = np.nan
        valid = (table >= 0) & (table <= MAX_AMOUNT)
        if not valid.all():
            for name, row, good in zip(given, table, valid, strict=True):
                if not good.all():
                    row[:], self._bad[name] = np.where(good, row, self._good.get(name, 0.0)), ~good
        self._good.update(zip(given, table, strict=True))
        return table
