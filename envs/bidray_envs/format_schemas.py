"""The keys that the JSON description of each format must have, as `storage.schema` checks them.

A key that is added within a version is optional, and is not listed here.
"""

from typing import Any

from bidray_envs.storage.schema import Nullable

type Schema = dict[str, Any]

_NUMBER = int | float
_OPTIONAL_NUMBER = int | float | None
_INTERVAL = Nullable([_NUMBER])
_SEEN_DAYS = {"train": [str], "validation": [str]}


def get_dataset_schema(manifest: dict[str, Any]) -> Schema:
    """`Manifest` checks the rest, but has defaults for these."""
    has_market = manifest.get("origin") == "simulated" and manifest.get("settings")
    settings = {"pricing": str} if has_market else dict
    flags = dict.fromkeys(("has_prices", "has_impressions", "complete"), bool)
    return {"settings": settings, "seed": int | None, "seats": [str], "parts": list, **flags}


PACING_LOG = {
    "step": _NUMBER,
    "splits": dict.fromkeys(("train", "validation", "test"), list),
    "simulation": dict | None,
}


def _get_policy_metadata_schema(metadata: dict[str, Any]) -> Schema:
    """A policy that was built without a `BiddingModel` need have none."""
    if "learns_from" not in metadata:
        return {}
    return {"settings": {"score_exponent": _NUMBER}, "seen": _SEEN_DAYS, "data": str}


POLICY = {
    "scaler": {"ticks": int, "observed": bool},
    "actor": {"kind": str, "arguments": dict},
    "about": _get_policy_metadata_schema,
}
GAINS = {
    "settings": dict,
    "facts": {"fingerprint": str, "days": [int], "step": _NUMBER, "has_bids": bool, "simulation": dict | None},
    "run": dict | None,
}
MECHANISM = {"kind": str, "settings": dict, "facts": {"fingerprint": str, "seen": [str]}, "run": dict | None}

_RUN_SPEC = {
    "algorithm": str,
    "data": str,
    "eval_data": str | None,
    "settings": {"updates": int},
    "facts": {"objective": str | None},
    "status": str,
    "notes": [str],
}


def get_run_schema(run: dict[str, Any]) -> Schema:
    return _RUN_SPEC | {
        "seed": int,
        "learners": int,
        "init": str | None,
        "error": str | None,
        "updates": int,
        "fingerprint": str | None,
        "best": Nullable({"updates": int, "score": _OPTIONAL_NUMBER, "metrics": dict, "fingerprint": str}),
        "history": [{"updates": int, "seconds": _NUMBER}],
        **({"ray": str} if run.get("updates") else {}),
    }


_TRIAL = {
    "folder": str,
    "config": dict,
    "seeds": [int],
    "status": str,
    "score": _OPTIONAL_NUMBER,
    "scores": list | None,
    "updates": int,
    "curve": [{"progress": _NUMBER, "scores": list}],
    "error": str | None,
}
_SEARCH_DIMENSION = dict.fromkeys(("choices", "low", "high", "log"), object)
_SETTING_IMPORTANCE = {"importance": _OPTIONAL_NUMBER, "effect": _OPTIONAL_NUMBER, "beyond_noise": bool | None}
_TEST_RESULT = {"scores": list, "mean": _OPTIONAL_NUMBER, "interval": _INTERVAL}


def get_sweep_schema(sweep: dict[str, Any]) -> Schema:
    spec = sweep.get("spec")
    searched_settings = spec.get("space", ()) if isinstance(spec, dict) else ()
    return _RUN_SPEC | {
        "spec": {
            "space": dict.fromkeys(searched_settings, _SEARCH_DIMENSION),
            "search": str,
            "seeds": int,
            "retrain": int,
            "asha": object,
        },
        "trials": [_TRIAL | {"trial": int, "config": dict.fromkeys(searched_settings, object)}],
        "retrained": [_TRIAL],
        "best": Nullable({"trial": int, "score": _NUMBER, "config": dict, "run": str, "run_score": _NUMBER}),
        "importance": Nullable(
            {
                "progress": _NUMBER,
                "trials": int,
                "seed_noise": _OPTIONAL_NUMBER,
                "settings": dict.fromkeys(searched_settings, _SETTING_IMPORTANCE),
            }
        ),
        "test": Nullable({"seeds": [int], **dict.fromkeys(("winner", "defaults", "gain"), _TEST_RESULT)}),
    }


_DAILY_SUMS = {"episodes": list, "score": list, "expected_score": list}
_LIVE_ROW = {
    "policy": str,
    "runs": [str],
    "overlap": int,
    "learns_from": str | None,
    "daily": _DAILY_SUMS,
    **dict.fromkeys(("budget", "episodes", "score", "expected_score", "conversions", "cost"), _NUMBER),
    **dict.fromkeys(("budget_use", "over_cpa_share", "cpa_excess"), _OPTIONAL_NUMBER),
    **dict.fromkeys(("score_interval", "expected_score_interval"), _INTERVAL),
}
_REPLAY_ROW = _LIVE_ROW | {
    "daily": _DAILY_SUMS | {"optimum": list},
    "optimum": _NUMBER,
    "share_of_optimum": _OPTIONAL_NUMBER,
    "interval": _INTERVAL,
    "share_by_seed": list,
}
_PAIRED_DIFFERENCE = {"difference": _OPTIONAL_NUMBER, "interval": _INTERVAL}


def get_scores_schema(scores: dict[str, Any]) -> Schema:
    """A run that diverged before its first validation has only an `error`."""
    schema: Schema = {"cpu_seconds": _OPTIONAL_NUMBER}
    if "replay" in scores or "error" not in scores:
        schema["replay"] = [_REPLAY_ROW]
    if "market" in scores:
        schema["market"] = _LIVE_ROW
    return schema


def _get_leaderboard_row_schema(row: dict[str, Any]) -> Schema:
    return {
        "name": str,
        "learns_from": str,
        "seeds": int,
        "cpu_seconds": _OPTIONAL_NUMBER,
        "errors": [str],
        "replay": [_REPLAY_ROW],
        "market": Nullable(_LIVE_ROW),
        **({"behind_leader": _PAIRED_DIFFERENCE} if row.get("replay") else {}),
        **({"live_behind_leader": _PAIRED_DIFFERENCE} if row.get("market") else {}),
    }


LEADERBOARD = {
    "terms": {
        "data": str,
        "eval_data": str | None,
        "fingerprint": str,
        "budgets": [_NUMBER],
        "seats": int | None,
        "market": object,
        "score_exponent": _OPTIONAL_NUMBER,
    },
    "rows": [_get_leaderboard_row_schema],
}


def get_frontier_schema(frontier: dict[str, Any]) -> Schema:
    metrics = dict.fromkeys(("rpm_over_gsp", f"{frontier.get('metric')}_over_gsp", "isic"), _OPTIONAL_NUMBER)
    result = metrics | {"monotonicity": object, "least_utility_over_gsp": object, "intervals": dict}
    point = {"weight": _NUMBER, "ugsp": result, "deep_gsp": result, "lead": _NUMBER, "lead_interval": _INTERVAL}
    return {"metric": str, "days": [int], "gsp": result, "points": Nullable([point])}
