"""A campaign-day: the nine actions, and what is known on its morning. Simulation, import and serving share `Past`."""

from typing import Any

import numpy as np

Days = dict[str, np.ndarray]  # columns, with one entry per campaign-day

STEPS = np.array([(kp, ki) for kp in (-1, 0, 1) for ki in (-1, 0, 1)])  # by action: the steps of kp and ki
ACTIONS, DEFAULT_ACTION = len(STEPS), 4
DEFAULT_STEP = 0.2
TOTALS = ("budget", "spend", "clicks")
PAST = ("age", "first_budget", *(f"{when}_{name}" for when in ("past", "last") for name in TOTALS))
FEATURES = 13


def gain_factors(action: np.ndarray, step: float) -> np.ndarray:
    """(2, rows): what each action multiplies the default kp and ki by."""
    return 1 + step * STEPS[action].T


def take(days: Days, rows: Any) -> Days:
    return {name: column[rows] for name, column in days.items()}


def join(groups: list[Days]) -> Days:
    return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}


def ratio(top: np.ndarray, bottom: np.ndarray, otherwise: float) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(np.broadcast(top, bottom).shape, otherwise), where=bottom > 0)


class Past:
    """Each campaign's earlier days: call `recall`, then `record`, once a day."""

    def __init__(self, campaigns: int) -> None:
        self._columns = {name: np.zeros(campaigns) for name in PAST}

    def recall(self, campaign: np.ndarray) -> Days:
        return take(self._columns, campaign)

    def record(self, campaign: np.ndarray, day: Days) -> None:
        past = self._columns
        past["first_budget"][campaign] += day["budget"] * (past["first_budget"][campaign] == 0)
        past["age"][campaign] += 1
        for name in TOTALS:
            past[f"past_{name}"][campaign] += day[name]
            past[f"last_{name}"][campaign] = day[name]


def budget_use(days: Days, when: str) -> np.ndarray:
    """Over the `past` days or on the `last`; 1 for a new campaign."""
    return ratio(days[f"{when}_spend"], days[f"{when}_budget"], 1.0)


def cost_rise(days: Days) -> np.ndarray:
    """The last day's cost per click over that of the days before it; 1 where there is nothing to compare."""
    before = ratio(days["past_spend"] - days["last_spend"], days["past_clicks"] - days["last_clicks"], 0.0)
    return ratio(days["last_spend"] / days["last_clicks"].clip(min=1), before, 1.0)


def features(days: Days) -> np.ndarray:
    """(rows, FEATURES), from what is known before the day starts. What is unknown gives 0."""

    def log(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
        quotient = ratio(top, bottom, 1.0)
        return np.log(np.where(quotient > 0, quotient, 1.0))

    budget, left, clicks = days["budget"], days["days_left"], days["past_clicks"]
    cost = ratio(days["past_spend"], clicks, 0.0)
    columns = [
        *(np.log(left), 1 / left, 1 / (1 + days["age"])),
        *(np.log1p(budget), log(budget, days["first_budget"]), log(budget, days["last_budget"])),
        *(1 - budget_use(days, "past"), 1 - budget_use(days, "last")),
        *(log(days["past_spend"], clicks), np.log(cost_rise(days).clip(0.5, 2)), log(clicks, days["age"])),
        *(log(days["max_bid"], days["bid"]), log(days["bid"], cost)),
    ]
    return np.stack(columns, axis=1, dtype=np.float32)


def reference(days: Days) -> np.ndarray:
    """(rows, 2): spend and clicks to measure a day against, which its action cannot have changed.

    They are the control bucket's or, without one, what the campaign's past suggests for this budget.
    """
    spend = days["budget"] * budget_use(days, "past")
    usual = np.stack([spend, spend * ratio(days["past_clicks"], days["past_spend"], 0.0)], axis=1)
    control = np.stack([days["control_spend"], days["control_clicks"]], axis=1)
    return np.where(np.isnan(control), usual, control)


def usual_cost(days: Days) -> np.ndarray:
    """The campaign's cost per click over its past and the day's reference; 0 without a click."""
    spend, clicks = reference(days).T
    return ratio(days["past_spend"] + spend, days["past_clicks"] + clicks, 0.0)


def day_lifts(days: Days) -> np.ndarray:
    """(rows, 2): a day's lift over its reference in budget use and in cost per click, as shares of its budget.

    The lift in cost is the extra spend beyond what the extra clicks usually cost, which is to first order what the day
    adds to the campaign's cost per click. The ratio of two days' own costs would miss that spending more on a dear day
    raises the campaign's, even when it leaves that day's alone.
    """
    spend, clicks = np.stack([days["spend"], days["clicks"]]) - reference(days).T
    return np.stack([spend, spend - usual_cost(days) * clicks], axis=1) / days["budget"][:, None]
