"""The bidder protocol, and the bidders that need no training."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bidray_envs.errors import BidrayError
from bidray_envs.features import COLUMN, Campaigns
from bidray_envs.forecast import Forecast
from bidray_envs.hindsight import best_on_grid
from bidray_envs.jit import jit
from bidray_envs.score import DEFAULT_EXPONENT

MAX_MULTIPLIER = 1e30  # bids are float32
_CUSHION = 0.02  # a share of the budget that keeps the pacer's error finite at the end of the day
_LP_CEILING = 4.0  # over the target: a plan with money to spare would otherwise bid without limit
PerCampaign = float | np.ndarray


class Bidder(Protocol):
    """Decides for a batch of campaigns at once."""

    def reset(self, campaigns: Campaigns) -> None:
        """Start a new day."""

    def act(self, observation: np.ndarray) -> np.ndarray:
        """One multiplier per campaign, for a (campaigns, features) observation. Called once a tick, in order."""


def checked(amounts: np.ndarray, count: int, what: str) -> np.ndarray:
    """A policy's multipliers or bids as `count` non-negative floats."""
    amounts = np.asarray(amounts, float)
    if amounts.shape != (count,):
        raise BidrayError(f"the policy must return {count} {what}, and returned an array of shape {amounts.shape}")
    if not (amounts >= 0).all():
        raise BidrayError(f"the policy returned {what} that are negative or not a number")
    return np.minimum(np.abs(amounts), MAX_MULTIPLIER)  # abs turns -0.0, whose bits rank wrongly, into 0.0


@dataclass
class Fixed:
    """A fixed multiple of the target."""

    forecast: Forecast
    multiple: PerCampaign = 1.0

    def reset(self, campaigns: Campaigns) -> None:
        self._multiplier = self.multiple * self.forecast.unit(campaigns.target)

    def act(self, observation: np.ndarray) -> np.ndarray:
        return self._multiplier


@dataclass
class Pid:
    """A PI pacer on the log of the multiplier, under a ceiling that follows the CPA so far.

    The error is the log of the budget left over what the plan would have left. The defaults were tuned on validation
    days of the sparse market.
    """

    forecast: Forecast
    kp: PerCampaign = 0.95
    ki: PerCampaign = 0.045  # per tick of a 48-tick day
    start: PerCampaign = 0.84  # the multiplier over the target while spend is on plan
    ceiling: PerCampaign = 1.4  # the highest multiplier over the target while the CPA is on target
    slack_gain: PerCampaign = 1.0  # how the log of the ceiling follows the CPA slack
    haste: PerCampaign = 0.96  # above 1, spend ahead of the traffic
    follow_traffic: bool = True  # plan by the usual traffic; otherwise evenly over the ticks

    def reset(self, campaigns: Campaigns) -> None:
        traffic = self.forecast.traffic if self.follow_traffic else np.ones(campaigns.ticks)
        self._traffic_left = np.cumsum(traffic[::-1])[::-1] / traffic.sum()
        self._unit, self._capped = self.forecast.unit(campaigns.target), campaigns.target > 0
        self._integral, self._tick = np.zeros(len(campaigns)), 0

    def act(self, observation: np.ndarray) -> np.ndarray:
        planned = self._traffic_left[self._tick] ** self.haste
        error = np.log((observation[:, COLUMN["budget_left"]] + _CUSHION) / (planned + _CUSHION))
        self._integral = self._integral + error * 48 / len(self._traffic_left)
        self._tick += 1
        level = np.log(self.start) + self.kp * error + self.ki * self._integral
        ceiling = np.log(self.ceiling) + self.slack_gain * observation[:, COLUMN["slack"]]
        return self._unit * np.exp(np.where(self._capped, np.minimum(level, ceiling), level))


@dataclass
class OnlineLp:
    """Each tick, the multiplier that scores best if the rest of the day follows the forecast's mean curves."""

    forecast: Forecast
    exponent: float = DEFAULT_EXPONENT

    def reset(self, campaigns: Campaigns) -> None:
        if self.forecast.rest is None:
            raise BidrayError("online-lp plans on response curves, and this dataset has none")
        self._rest, self._tick = self.forecast.rest, 0

    def act(self, observation: np.ndarray) -> np.ndarray:
        so_far = observation[:, [COLUMN[name] for name in ("budget", "target", "spend", "expected")]].astype(float)
        self._tick += 1
        return _plan(self.forecast.grid, self._rest[self._tick - 1], np.ascontiguousarray(so_far), self.exponent)


@jit
def _plan(grid: np.ndarray, rest: np.ndarray, so_far: np.ndarray, exponent: float) -> np.ndarray:
    result = np.empty(len(so_far))
    for row in range(len(so_far)):
        budget, target, spend, expected = so_far[row]
        result[row] = best_on_grid(grid, rest[0], rest[1], budget, target, spend, expected, exponent)[0]
        if target > 0:
            result[row] = min(result[row], _LP_CEILING * target)
    return result
