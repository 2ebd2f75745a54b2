"""Rows of evaluation results: means with intervals, merged over seeds, and paired differences."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bidray_envs.intervals import ratio_interval
from bidray_envs.outcomes import Outcomes
from bidray_envs.score import score
from bidray_envs.seen import SeenDays, get_labels

Row = dict[str, Any]
ONE_DAY_NOTE = "one day cannot rank policies: it gives no interval, so any difference may be chance"
_MEANS = "score", "expected_score", "conversions", "cost", "budget_use", "over_cpa_share", "cpa_excess"


def result_row(policy: str, budget: float, outcomes: Outcomes, exponent: float, optimum: np.ndarray | None) -> Row:
    """One policy at one budget. `daily` holds the sums by day behind the intervals, with one list per seed."""
    index = np.unique(outcomes.day, return_inverse=True)[1]
    daily = {
        "episodes": np.bincount(index).tolist(),
        "score": [np.bincount(index, score(outcomes.conversions, outcomes.spend, outcomes.target, exponent)).tolist()],
        "expected_score": [np.bincount(index, outcomes.expected_score(exponent)).tolist()],
    }
    row = {"policy": policy, "budget": budget, "episodes": len(index), "runs": [policy], **outcomes.means(exponent)}
    if optimum is not None:
        row["optimum"], daily["optimum"] = float(optimum.mean()), np.bincount(index, optimum).tolist()
    return _with_intervals(row | {"daily": daily})


def merge_seeds(rows: Sequence[Row], name: str | None = None) -> Row:
    """One row for runs that differ only in their seed."""
    first = rows[0]
    merged: Row = {key: float(np.mean([row[key] for row in rows])) for key in _MEANS}
    daily = {key: [seed for row in rows for seed in row["daily"][key]] for key in ("score", "expected_score")}
    runs = [run for row in rows for run in row["runs"]]
    if "overlap" in first:
        merged["overlap"] = max(row["overlap"] for row in rows)
        merged["warnings"] = list(dict.fromkeys(warning for row in rows for warning in _get_warnings(row)))
    return _with_intervals(
        first | merged | {"policy": name or ", ".join(runs), "runs": runs, "daily": first["daily"] | daily}
    )


def _get_warnings(row: Row) -> list[str]:
    if "warnings" in row:
        return row["warnings"]
    return [f"has seen {row['overlap']} of the test days, which flatters it"] if row["overlap"] else []


def describe_warnings(name: str, rows: Iterable[Row]) -> list[str]:
    """The warnings in the `rows` of one policy, as sentences about `name`. Older stored rows hold only `overlap`."""
    return list(dict.fromkeys(f"{name} {warning}" for row in rows for warning in _get_warnings(row)))


def get_lineage(origin: Mapping[str, Any], seen: SeenDays) -> list[Any]:
    """What runs must share, besides algorithm, settings and training days, to count as seeds of one another."""
    validation = get_labels(seen.get("validation", ())) if isinstance(seen, Mapping) else None
    return [origin.get("init"), origin.get("learners", 1), origin.get("source_hash"), validation]


def _with_intervals(row: Row) -> Row:
    daily = row["daily"]
    for key in ("score", "expected_score"):
        row[f"{key}_interval"] = ratio_interval(daily[key], daily["episodes"])[1]
    if "optimum" in daily:
        row["share_of_optimum"], row["interval"] = ratio_interval(daily["expected_score"], daily["optimum"])
        row["share_by_seed"] = [
            ratio_interval(np.array([seed]), daily["optimum"])[0] for seed in daily["expected_score"]
        ]
    return row


def paired(row: Mapping[str, Any], baseline: Mapping[str, Any]) -> dict[str, Any]:
    """`row` minus `baseline` on the same days: in share of optimum under replay, otherwise in expected score."""
    daily = row["daily"]
    metric, base = ("share_of_optimum", "optimum") if "optimum" in daily else ("expected_score", "episodes")
    value, interval = ratio_interval(daily["expected_score"], daily[base], baseline["daily"]["expected_score"])
    if row is baseline and interval:  # its seeds are then the same draws on both sides
        interval = [0.0, 0.0]
    return {"against": baseline["policy"], "metric": metric, "difference": value, "interval": interval}
