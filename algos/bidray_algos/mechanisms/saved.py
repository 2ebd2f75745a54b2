"""Exported mechanisms, loaded without Ray."""

from typing import Any

from bidray_algos.mechanisms.base import MechanismModel
from bidray_algos.mechanisms.cga import Cga
from bidray_algos.mechanisms.deep_gsp import DeepGsp
from bidray_algos.weights import load_weights
from bidray_envs.errors import damaged
from bidray_envs.mechanisms import stored
from bidray_envs.mechanisms.auction import Mechanism
from bidray_envs.storage import Location

MODELS: dict[str, type[MechanismModel]] = {DeepGsp.kind: DeepGsp, Cga.kind: Cga}


def load_learned(folder: Location, about: dict[str, Any]) -> Mechanism:
    """The mechanism whose weights are in `folder` and whose description is `about`."""
    if about["kind"] not in MODELS:
        raise damaged(f"the mechanism in {folder}", f"kind={about['kind']!r} is unknown")
    model_type = MODELS[about["kind"]]
    settings = model_type.settings_type.parse(about["settings"])
    return load_weights(lambda: model_type(settings, about["facts"]), folder / stored.WEIGHTS).mechanism()
