"""What stands between a policy and the auction: bounds, smoothing and the fallback.

It runs on NumPy in `load_policy` and on torch in the ONNX graph, so both decide alike.
"""

from types import ModuleType
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from bidray_algos.scaler import Scaler
from bidray_envs.features import COLUMN, FEATURES, ArrayModuleUser, Vector
from bidray_envs.limits import MAX_AMOUNT, MAX_TICKS
from bidray_envs.settings import Settings

_FLOOR = np.array([-MAX_AMOUNT if name == "slack" else 0 for name in FEATURES], np.float32)
_WINDOWS_A_DAY = 12  # two hours each


class Limits(Settings):
    min_multiple: float | None = Field(None, gt=0, le=MAX_AMOUNT)
    """The lowest multiplier, over the target. Default: half the lowest in the training data."""
    max_multiple: float | None = Field(None, gt=0, le=MAX_AMOUNT)
    """The highest multiplier, over the target. Default: twice the highest in the training data."""
    max_step: float | None = Field(2.0, ge=1, le=MAX_AMOUNT)
    """The largest factor by which the multiplier rises or falls from one tick to the next; `null` for no limit."""
    smoothing: float = Field(0.0, ge=0, lt=1)
    """The weight of the mean multiplier over the last `window` ticks; the policy's own choice gets the rest."""
    window: int | None = Field(None, ge=1, le=MAX_TICKS)
    """Ticks in that mean. Default: two hours."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_multiple and self.max_multiple and self.min_multiple > self.max_multiple:
            raise ValueError(f"min_multiple={self.min_multiple} is above max_multiple={self.max_multiple}")
        return self


class Guard(ArrayModuleUser):
    """Its memory, `recent`, is (campaigns, window): the last multipliers served, newest last, and 0 for none."""

    def __init__(self, scaler: Scaler, limits: Limits, xp: ModuleType = np) -> None:
        low, high = scaler.action_range.exp().tolist()
        low = limits.min_multiple or min(low, limits.max_multiple or low)
        high = limits.max_multiple or max(high, low)
        window = limits.window or max(round(scaler.ticks / _WINDOWS_A_DAY), 1)
        self.limits = limits.model_copy(update={"min_multiple": low, "max_multiple": high, "window": window})
        self.typical_multiplier = float(scaler.typical_multiplier)
        self._low, self._high, self._window = low, high, window
        self._xp, self._floor = xp, xp.asarray(_FLOOR)

    def start(self, campaigns: int) -> Vector:
        return self._xp.zeros((campaigns, self._window), dtype=self._xp.float32)

    def unit(self, target: Vector) -> Vector:
        return self._xp.where(target > 0, target, self.typical_multiplier)

    def clean(self, observation: Vector) -> tuple[Vector, Vector]:
        """The observation with 0 for each impossible feature, which must not reach a memory, and which are valid."""
        valid = (observation >= self._floor) & (observation <= MAX_AMOUNT)
        return self._xp.where(valid, observation, 0.0), valid

    def serve(
        self, wanted: Vector, observation: Vector, valid: Vector, recent: Vector
    ) -> tuple[Vector, Vector, Vector]:
        """The multipliers to bid in place of the policy's `wanted`, where they are a fallback, and the new `recent`."""
        xp, limits, last = self._xp, self.limits, recent[:, -1]
        unit, begun = self.unit(observation[:, COLUMN["target"]]), last > 0
        fallback = ~(valid.all(1) & (wanted > 0) & (wanted <= MAX_AMOUNT))
        wanted = xp.where(fallback, xp.where(begun, last, unit), wanted)
        if limits.smoothing:
            mean = recent.sum(1) / (recent > 0).sum(1, dtype=recent.dtype).clip(min=1)
            wanted = xp.where(begun & ~fallback, wanted + limits.smoothing * (mean - wanted), wanted)
        if limits.max_step:
            stepped = xp.minimum(xp.maximum(wanted, last / limits.max_step), last * limits.max_step)
            wanted = xp.where(begun, stepped, wanted)
        bounded = xp.minimum(xp.maximum(wanted, unit * self._low), unit * self._high)
        spent = valid[:, COLUMN["budget_left"]] & (observation[:, COLUMN["budget_left"]] <= 0)
        bidding = valid[:, COLUMN["budget"]] & valid[:, COLUMN["target"]] & ~spent
        served = xp.where(bidding, bounded, 0.0)
        # A tick without bids leaves the step limit and the fallback where they were.
        shifted = xp.concatenate([recent[:, 1:], served[:, None]], 1)
        return served, fallback, xp.where(bidding[:, None], shifted, recent)
