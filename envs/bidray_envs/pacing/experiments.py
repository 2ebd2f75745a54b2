"""What is run on the simulator: tuning the default controller, exploring, and the A/B test."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import numpy as np
from pydantic import Field
from scipy.optimize import Bounds, minimize

from bidray_envs.pacing.campaigns import CampaignSettings, Chooser, Controller, Simulator, default_gains
from bidray_envs.pacing.choice import Choice, GainPolicy
from bidray_envs.pacing.estimators import METRICS, interval, lifts
from bidray_envs.pacing.state import ACTIONS, DEFAULT_ACTION, Days, ratio

_TUNING, _EXPLORING, _TESTING = range(3)  # each has random numbers of its own
TUNING_EVALUATIONS = 80
# For each of the controller's settings: a step that matters about as much as the others', and its limits.
_SEARCH = {
    "kp": (0.15, 0.01, 5.0),
    "ki": (0.006, 1e-4, 0.5),
    "haste": (0.15, 0.1, 3.0),
    "start": (0.06, 0.2, 5.0),
    "carry": (0.2, 0.0, 1.0),
}
SHAPES, HORIZONS = ("step", "linear", "sigmoid"), (3, 7, 14)
COST_WEIGHTS, BISECTIONS = (0.5, 512.0), 6
Advance = Callable[[float], None]


class ExploreSettings(CampaignSettings):
    campaigns: int = Field(40_000, ge=3)
    """Campaigns to log, shared among the three splits by their numbers of days."""
    tuning_campaigns: int = Field(1_500, ge=1)
    """Campaigns on the validation days, to tune each of the five settings below that is not given."""
    kp: float | None = Field(None, gt=0, le=10)
    """The default proportional gain."""
    ki: float | None = Field(None, gt=0, le=1)
    """The default integral gain."""
    haste: float | None = Field(None, gt=0, le=10)
    """Below 1, the plan spends later than the traffic comes."""
    start: float | None = Field(None, gt=0, le=10)
    """A day opens at this multiple of the campaign's bid level."""
    carry: float | None = Field(None, ge=0, le=1)
    """How far that level moves each night towards the day's mean bid."""


def totals(days: Days) -> np.ndarray:
    return np.array([days["spend"].sum(), days["expected_clicks"].sum()])


def tune_controller(
    simulator: Simulator, fixed: Mapping[str, float], count: int, seed: int, advance: Advance = lambda _: None
) -> Controller:
    """The controller that wins whole campaigns the most clicks, which weighs spend and cost per click equally."""
    first, free = Controller(**fixed), [name for name in Controller._fields if name not in fixed]
    rng = np.random.default_rng((seed, _TUNING))
    campaigns = simulator.draw(count, rng)
    # Reach and click rate only scale a campaign's clicks, so dividing them out removes noise and keeps the optimum.
    weight = 1 / (campaigns["reach"] * campaigns["rate"])

    origin = np.array([getattr(first, name) for name in free])
    unit, low, high = np.array([_SEARCH[name] for name in free]).reshape(-1, 3).T

    def build(point: np.ndarray) -> Controller:
        return first._replace(**dict(zip(free, (origin + unit * point).clip(low, high).tolist(), strict=True)))

    def loss(point: np.ndarray) -> float:
        days = simulator.run(campaigns, build(point), default_gains, rng)
        advance(1)
        return -float(np.log1p(days["expected_clicks"] @ weight[days["campaign"]]))

    if not free:
        return first
    bounds = Bounds((low - origin) / unit, (high - origin) / unit)
    options = {"maxfev": TUNING_EVALUATIONS, "initial_tr_radius": 0.5, "final_tr_radius": 0.02}
    return build(minimize(loss, np.zeros(len(free)), method="COBYQA", bounds=bounds, options=options).x)


def explore(simulator: Simulator, controller: Controller, campaigns: Days, rng: np.random.Generator) -> Days:
    """Draw each day's action evenly. The control bucket plays the same day from the same morning, at default gains."""
    days = simulator.run(campaigns, controller, lambda day, rng: rng.integers(ACTIONS, size=len(day["budget"])), rng)
    days["propensity"] = np.full(len(days["action"]), 1 / ACTIONS)
    days["control_spend"], days["control_expected"], _ = simulator.pace(days, controller, DEFAULT_ACTION)
    days["control_clicks"] = rng.poisson(days["control_expected"]).astype(float)
    return days


def exploring_generator(seed: int) -> np.random.Generator:
    return np.random.default_rng((seed, _EXPLORING))


class AbTest:
    """Every campaign runs from start to end in both arms. Clicks are counted at their expectation.

    Unspent budget carries over, so days are not independent and no formula over days gives an interval. Instead the
    test is repeated, each time with new campaigns on days drawn with replacement, and the interval is the spread of one
    such test. With `repeats=0` it runs once, on the days as they are.
    """

    def __init__(self, simulator: Simulator, controller: Controller, count: int, repeats: int, seed: int) -> None:
        self._simulator, self._controller, self._seed = simulator, controller, seed
        rng, days = np.random.default_rng((seed, _TESTING)), len(simulator.days)
        self._campaigns = simulator.draw(count, rng, rng.integers(days, size=(repeats, days)) if repeats else None)
        self._freedom = min(repeats, days) - 1
        self.default = self._play(default_gains)

    def _play(self, choose: Chooser) -> Days:
        rng = np.random.default_rng((self._seed, _TESTING, 1))
        days = self._simulator.run(self._campaigns, self._controller, choose, rng)
        return {name: days[name] for name in ("replica", "days_left", "spend", "expected_clicks", "action")}

    def arm(self, days: Days) -> dict[str, Any]:
        spend, clicks = totals(days)
        return {
            "spend": float(spend),
            "clicks": float(clicks),
            "cpc": float(spend / clicks) if clicks else None,
            "budget_use": float(spend / self._campaigns["total_budget"].sum()),
            "actions": (np.bincount(days["action"], minlength=ACTIONS) / len(days["action"])).tolist(),
        }

    def run(self, choose: Chooser) -> dict[str, Any]:
        """Both `arms`, and `lifts` over whole campaigns, on their last days and on their other days."""
        days, last = self._play(choose), self.default["days_left"] == 1
        segments = {"all": np.ones_like(last), "last day": last, "other days": ~last}
        return {
            "arms": [{"arm": "default", **self.arm(self.default)}, {"arm": "policy", **self.arm(days)}],
            "lifts": [{"segment": name, **self._lifts(days, rows)} for name, rows in segments.items() if rows.any()],
        }

    def _lifts(self, days: Days, rows: np.ndarray) -> dict[str, Any]:
        ours, theirs = (
            np.stack([np.bincount(arm["replica"], arm[name] * rows) for name in ("spend", "expected_clicks")], axis=1)
            for arm in (days, self.default)
        )
        tiny = np.finfo(float).tiny ** 0.5  # campaigns that win nothing in either arm have no lift
        by_replica, result = np.log(ratio(ours + tiny, theirs, 1.0)), dict[str, Any]()
        for name, lift in lifts(ours.sum(0) + tiny, theirs.sum(0) + tiny).items():
            variance = (by_replica @ METRICS[name]).var(ddof=1) if self._freedom > 0 else 0.0
            result |= {name: lift, f"{name}_interval": interval(lift, variance, self._freedom)}
        return result


def curves_to_try(pinned: Mapping[str, Any]) -> list[dict[str, Any]]:
    shapes = [pinned["shape"]] if "shape" in pinned else SHAPES
    horizons = [pinned["horizon"]] if "horizon" in pinned else HORIZONS
    return [{"shape": shape, "horizon": horizon} for shape, horizon in product(shapes, horizons)]


def tune_choice(
    test: AbTest, policy: GainPolicy, curves: list[dict[str, Any]], max_loss: float, advance: Advance = lambda _: None
) -> list[dict[str, Any]]:
    """For each curve, the `cost_weight` with the lowest cost per click that loses at most `max_loss` of the spend.

    The best curve comes first. Spend falls as the weight rises, so the weight is found by bisection.
    """

    def rank(row: dict[str, Any]) -> tuple[float, float]:
        return max(-row["spend"], max_loss), row["cpc"]

    table = []
    for curve in curves:
        (low, high), tried = COST_WEIGHTS, []
        for _ in range(BISECTIONS):
            weight = float(f"{np.sqrt(low * high):.3g}")
            choice = Choice.parse(policy.choice.model_dump(), curve, {"cost_weight": weight})
            found = test.run(GainPolicy(policy.predict, choice))["lifts"][0]
            tried.append({**curve, "cost_weight": weight, **{name: found[name] for name in METRICS}})
            low, high = (weight, high) if -found["spend"] <= max_loss else (low, weight)
            advance(1)
        table.append(min(tried, key=rank))
    return sorted(table, key=rank)
