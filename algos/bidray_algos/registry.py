"""Algorithms by name, imported on demand."""

import os
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from bidray_algos.class_handle import ClassHandle
from bidray_envs.errors import BidrayError, unknown
from bidray_envs.plugins import is_plugin, load_plugin

if TYPE_CHECKING:
    from bidray_algos.model import Model

ALGORITHMS = {
    "gave": "bidray_algos.gave:Gave",
    "iql": "bidray_algos.iql:Iql",
    "replay-gradient": "bidray_algos.replay_gradient:ReplayGradient",
    "bc": "bidray_algos.bc:Bc",
    "bcq": "bidray_algos.bcq:Bcq",
    "cql": "bidray_algos.cql:Cql",
    "vcql": "bidray_algos.vcql:Vcql",
    "sorl": "bidray_algos.sorl:Sorl",
    "td3bc": "bidray_algos.td3bc:Td3Bc",
    "uscb": "bidray_algos.uscb:Uscb",
    "diffbid": "bidray_algos.diffbid:DiffBid",
    "dt": "bidray_algos.gave_paper:Dt",
    "gave-paper": "bidray_algos.gave_paper:GavePaper",
    "gave-printed": "bidray_algos.gave_paper:GavePrinted",
    "gave-steady": "bidray_algos.gave_paper:GaveSteady",
    "gave-no-value": "bidray_algos.gave_paper:GaveNoValue",
    "gave-no-exploration": "bidray_algos.gave_paper:GaveNoExploration",
    "pid-gains": "bidray_algos.pacing:PidGains",
    "deep-gsp": "bidray_algos.mechanisms.deep_gsp:DeepGsp",
    "cga": "bidray_algos.mechanisms.cga:Cga",
}
# What a stored policy may name. Loading a policy imports nothing else.
ACTORS = {
    "mlp": "bidray_algos.policy:MlpActor",
    "gave": "bidray_algos.gave:GaveActor",
    "recurrent": "bidray_algos.replay_gradient:RecurrentActor",
    "bcq": "bidray_algos.bcq:BcqActor",
    "cql": "bidray_algos.cql:CqlActor",
    "explorer": "bidray_algos.explorer:Explorer",
    "uscb": "bidray_algos.uscb:UscbActor",
    "diffbid": "bidray_algos.diffbid:DiffBidActor",
    "dt": "bidray_algos.gave_paper:DtActor",
}


def get_algorithm_name(algorithm: Any) -> str:
    """The name that `find_algorithm` takes, for a name, a path, a model class or the result of `algorithm_class`."""
    if isinstance(algorithm, str | os.PathLike):
        return os.fspath(algorithm)
    if isinstance(name := getattr(algorithm, "algorithm", None), str):
        return name
    model_type = _require_model_type(algorithm, f"{algorithm!r:.80}")
    names_by_home = {home: name for name, home in ALGORITHMS.items()}
    home = f"{model_type.__module__}:{model_type.__qualname__}"
    return names_by_home.get(home) or ClassHandle.from_class(model_type)


def find_algorithm(name: str) -> type[Model]:
    """The model class for a registered name or for `FILE.py:Class`."""
    if isinstance(name, ClassHandle):
        return name.model_type
    if is_plugin(name):
        return _require_model_type(load_plugin(name), name)
    return _find("algorithm", name, ALGORITHMS)


def _require_model_type(candidate: Any, name: str) -> type[Model]:
    from bidray_algos.model import Model

    if not (isinstance(candidate, type) and issubclass(candidate, Model)):
        raise BidrayError(f"{name} is not an algorithm; give a subclass of bidray_algos.bidding.BiddingModel")
    return candidate


def find_actor(kind: str) -> type:
    return _find("kind of actor", kind, ACTORS)


def _find(what: str, name: str, homes: dict[str, str]) -> type:
    if name not in homes:
        raise unknown(what, str(name), homes)
    return resolve_name(homes[name])
