"""Mechanisms by name or folder."""

from dataclasses import dataclass
from typing import Any, get_args

from pydantic import TypeAdapter

from bidray.results import get_lineage
from bidray.runs import Where
from bidray_envs.errors import damaged, unknown
from bidray_envs.mechanisms import stored
from bidray_envs.mechanisms.auction import Mechanism
from bidray_envs.mechanisms.draw import AuctionSettings
from bidray_envs.mechanisms.ranked import Pricing, Ugsp
from bidray_envs.seen import SeenDays
from bidray_envs.storage import Location

PRICINGS = get_args(Pricing)
BUILT_IN = (*PRICINGS, "page-vcg", "optimal")


@dataclass(frozen=True)
class Saved:
    mechanism: Mechanism
    kind: str
    settings: dict[str, Any]
    auction: dict[str, Any]  # those of `settings` that say how requests are drawn
    data: str  # the fingerprint of the dataset that it was made on
    seen: SeenDays
    lineage: list[Any]  # see `results.get_lineage`


def load(path: Where) -> Mechanism:
    """The mechanism in a folder from `tune`, or in a run or sweep. It needs no Ray."""
    return open_saved(path).mechanism


def open_saved(path: Where) -> Saved:
    if "/" not in str(path) and not Location.of(path).exists():
        raise unknown("mechanism or folder", str(path), BUILT_IN)
    folder, about = stored.read(str(path))
    try:
        settings, facts = dict(about["settings"]), about["facts"]
        auction = {name: settings[name] for name in AuctionSettings.model_fields}
        if about["kind"] == "ugsp":
            mechanism: Mechanism = TypeAdapter(Ugsp).validate_python(facts["terms"])
        else:
            from bidray_algos.mechanisms.saved import load_learned

            mechanism = load_learned(folder, about)
        lineage = get_lineage(about["run"] or {}, facts["seen"])
        return Saved(mechanism, about["kind"], settings, auction, facts["fingerprint"], facts["seen"], lineage)
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(f"the mechanism in {folder}", error) from None
