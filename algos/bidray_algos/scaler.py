"""Raw observations to network inputs, and actions to multipliers. Money appears only in ratios."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from bidray_envs.episodes import Episodes
from bidray_envs.features import COLUMN, FEATURES, RECENT_TICKS
from bidray_envs.forecast import Forecast

CLAMP = 6.0  # standardised inputs are cut off here
_HARMONICS = 6  # of the time of day
_OUTLIERS = 0.001  # the share of logged multipliers, at each end, that does not widen the action range
_ACTION_MARGIN = math.log(2)
_RATIOS = (
    *("budget", "budget_pace", "cpa", "last_cpa", "last_pace", "last_multiplier", "bid", "recent_bid", "price"),
    *("recent_price", "price_now", "price_trend", "price_level", "value_level", "value_change", "recent_value_change"),
    *("yield", "recent_yield", "win_rate", "recent_win_rate", "traffic", "recent_traffic", "traffic_so_far"),
)
_OBSERVED = ("observed_cpa", "observed_yield", "recent_observed_yield")
_PLAIN = ("time_left", "budget_left", "traffic_left", "traffic_now", "has_target", "slack", "slack_of_rest", "won")


def tick_of(observation: Tensor, ticks: int) -> Tensor:
    return ((1 - observation[..., COLUMN["time_left"]].detach()) * ticks).round().long().clamp(0, ticks)


def log_ratio(above: Tensor, below: Tensor, known: Tensor) -> Tensor:
    """0 where it is not `known`, with finite gradients."""
    return (torch.where(known, above, 1) / torch.where(known, below, 1)).log()


class Scaler(nn.Module):
    """An action is log(multiplier / unit), the unit being the target or, without one, the typical multiplier.

    With `observed`, sampled conversions are inputs too. Otherwise none are: they arrive late in real traffic.
    """

    traffic: Tensor
    typical_multiplier: Tensor
    mean: Tensor
    scale: Tensor
    action_range: Tensor
    seen: Tensor

    def __init__(self, ticks: int, observed: bool) -> None:
        super().__init__()
        self.ticks, self.observed = ticks, observed
        waves = [f"{wave}_{k + 1}" for wave in ("sin", "cos") for k in range(_HARMONICS)]
        self.names = [*_RATIOS, *(_OBSERVED if observed else ()), *_PLAIN, *waves]
        # Usual impressions by tick: now, in the last tick, in the last three, so far, and from now on.
        self.register_buffer("traffic", torch.ones(ticks + 1, 5))
        self.register_buffer("typical_multiplier", torch.ones(()))
        self.register_buffer("mean", torch.zeros(self.size))
        self.register_buffer("scale", torch.ones(self.size))
        self.register_buffer("action_range", torch.zeros(2))
        self.register_buffer("seen", torch.zeros(2, self.size))  # the lowest and highest of each input in training

    @property
    def size(self) -> int:
        return len(self.names)

    def fit(self, groups: Sequence[Episodes]) -> Scaler:
        forecast = Forecast.of(groups)
        now = np.append(forecast.traffic, 0)
        so_far = np.cumsum(now) - now
        recent = so_far - np.append([0] * RECENT_TICKS, so_far)[: len(now)]
        self.traffic[:] = torch.tensor(np.stack([now, np.append(0, now[:-1]), recent, so_far, now.sum() - so_far], 1))
        self.typical_multiplier.fill_(forecast.typical_multiplier)
        acted = [episodes.present & (episodes.action > 0) for episodes in groups]
        rows = torch.tensor(np.concatenate([e.observations()[at] for e, at in zip(groups, acted, strict=True)]))
        multipliers = torch.tensor(np.concatenate([e.action[at] for e, at in zip(groups, acted, strict=True)]))
        inputs = self.unscaled(rows)
        deviation = inputs.std(0, correction=0)
        self.mean[:] = inputs.mean(0)
        self.scale[:] = torch.where(deviation > 1e-4, 1 / deviation, 0)  # an input that never varied is ignored
        self.seen[0], self.seen[1] = inputs.aminmax(dim=0)
        actions = (multipliers / self.unit(rows)).log().numpy()
        low, high = np.quantile(actions, [_OUTLIERS, 1 - _OUTLIERS], method="nearest")
        self.action_range[0], self.action_range[1] = float(low) - _ACTION_MARGIN, float(high) + _ACTION_MARGIN
        return self

    def unit(self, observation: Tensor) -> Tensor:
        target = observation[..., COLUMN["target"]]
        return torch.where(target > 0, target, self.typical_multiplier)

    def action(self, observation: Tensor, multiplier: Tensor) -> Tensor:
        return (multiplier / self.unit(observation)).log().clamp(self.action_range[0], self.action_range[1])

    def multiplier(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.unit(observation) * action.clamp(self.action_range[0], self.action_range[1]).exp()

    def forward(self, observation: Tensor) -> Tensor:
        """(..., features) -> (..., size)."""
        return ((self.unscaled(observation) - self.mean) * self.scale).clamp(-CLAMP, CLAMP)

    def unscaled(self, observation: Tensor) -> Tensor:
        raw = dict(zip(FEATURES, observation.unbind(-1), strict=True))
        tick = tick_of(observation, self.ticks)
        usual_now, usual_last, usual_recent, usual_so_far, usual_rest = self.traffic[tick].unbind(-1)
        usual_day = self.traffic[0, 4]
        unit, budget, value_now = self.unit(observation), raw["budget"], raw["value_now"]
        value, recent_value, recent_price = raw["value"], raw["recent_value"], raw["recent_price"]
        one, crumb = torch.ones_like(unit), budget * 1e-4  # keeps logarithms finite where nothing is spent or left
        left, worth = budget * raw["budget_left"] + crumb, unit * raw["expected"]
        ratios = [
            (budget, unit),
            (left * usual_day, unit * usual_rest),
            (raw["spend"] + crumb, worth + crumb),
            (raw["last_spend"] + crumb, unit * raw["last_expected"] + crumb),
            ((raw["last_spend"] + crumb) * usual_rest, left * usual_last),
            (raw["last_multiplier"], unit),
            (raw["bid"], unit * value),
            (raw["recent_bid"], unit * recent_value),
            (raw["price"], unit * value),
            (recent_price, unit * recent_value),
            (recent_price, unit * value_now),
            (recent_price, raw["price"]),
            (recent_price * 1e3, unit),
            (value_now, one),
            (value_now, value),
            (value_now, recent_value),
            (raw["expected_rate"] + 1e-3 * value, value),
            (raw["recent_expected_rate"] + 1e-3 * recent_value, recent_value),
            (raw["win_rate"] + 1e-3, one),
            (raw["recent_win_rate"] + 1e-3, one),
            (raw["impressions_now"], usual_now),
            (raw["recent_impressions"], usual_recent),
            (raw["impressions"], usual_so_far),
        ]
        if self.observed:
            ratios += [
                (raw["spend"] + unit, unit * (raw["conversions"] + 1)),
                (raw["conversion_rate"] + 1e-2 * value, value),
                (raw["recent_conversion_rate"] + 1e-2 * recent_value, recent_value),
            ]
        above, below = (torch.stack(side) for side in zip(*ratios, strict=True))
        known = (above > 0) & (below > 0)  # before the first tick, and in logs without prices, some are not
        logs = log_ratio(above, below, known)
        plain = [
            *(raw["time_left"], raw["budget_left"], usual_rest / usual_day, usual_now / usual_day * self.ticks),
            *((raw["target"] > 0).float(), raw["slack"].clamp(-1, 1)),
            (raw["slack"] / (raw["budget_left"] + 0.1)).clamp(-1, 1),
            (worth / (budget + 1e-3 * unit)).log1p(),
        ]
        phase = raw["time_left"].unsqueeze(-1) * (torch.arange(1, _HARMONICS + 1, device=unit.device) * math.tau)
        return torch.cat([logs.movedim(0, -1), torch.stack(plain, -1), phase.sin(), phase.cos()], -1)
