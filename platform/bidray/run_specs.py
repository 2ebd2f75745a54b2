"""What identifies a run: its algorithm and source, its settings and the facts of its data. Resuming compares these."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

from bidray import runs
from bidray.plugin_sources import read_source, require_same_source
from bidray_algos.class_handle import ClassHandle
from bidray_algos.model import Source
from bidray_algos.registry import find_algorithm
from bidray_envs import seen
from bidray_envs.errors import BidrayError
from bidray_envs.plugins import absolute_plugin
from bidray_envs.storage import Location


def describe(algorithm: str, settings: Mapping[str, Any], source: Source) -> dict[str, Any]:
    """What identifies some work on some data, as it reads back from JSON. Bad settings and bad data raise here."""
    model_type, plugin = find_algorithm(algorithm), read_source(algorithm)
    parsed = model_type.settings_type.parse(settings)
    facts = model_type.describe(model_type.open_data(parsed, source))
    return {
        "algorithm": absolute_plugin(algorithm),
        "plugin": plugin and plugin.to_record(),
        "data": source.data,
        "eval_data": source.eval_data,
        "settings": parsed.model_dump(mode="json"),
        "facts": json.loads(json.dumps(facts)),
    }


def require_same_work(out: Location, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse to resume with another algorithm, other source, other settings or other data. Files may have moved."""

    def get_identity(work: Mapping[str, Any]) -> dict[str, Any]:
        name = work["algorithm"].label if isinstance(work["algorithm"], ClassHandle) else work["algorithm"]
        return {"algorithm": os.path.basename(name), "settings": work["settings"]}

    runs.require_same(out, get_identity(earlier), get_identity(now))
    require_same_source(out, earlier, now)
    if not _has_same_facts(earlier["facts"], now["facts"]):
        paths = " and ".join(filter(None, (earlier["data"], earlier["eval_data"])))
        raise BidrayError(
            f"{out} was started on other data, then at {paths}; resume it on that, or choose another --out"
        )


def _has_same_facts(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """A run's `seen` grows beyond its data's with the days of its --init run, and older runs store less of each day."""
    if "seen" in earlier and not seen.contains_exact_days(earlier["seen"], now.get("seen", [])):
        return False
    ignored: dict[str, Any] = {"notes": None, "seen": None}
    if earlier.get("simulation") and now.get("simulation"):  # Older `pid-gains` runs store `seen` in here.
        now = {**now, "simulation": now["simulation"] | {"seen": earlier["simulation"].get("seen")}}
    return _is_close({**earlier, **ignored}, {**now, **ignored})


def _is_close(one: Any, other: Any) -> bool:
    """Equal JSON, but for the rounding by which scalers fitted on two machines differ."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_close(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_close, one, other, strict=True))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-4, abs_tol=1e-6)
    return one == other


def inherit_seen_days(facts: Mapping[str, Any], parent_facts: Mapping[str, Any]) -> dict[str, Any]:
    """`facts` for a model that continues from the weights of a model with `parent_facts`."""
    if "seen" not in facts:
        return dict(facts)
    return {**facts, "seen": seen.merge_seen_days(facts["seen"], seen.get_seen_days(parent_facts))}
