"""Train, sweep and evaluate ad auto-bidding policies on Ray. Each command is a function, imported on first use."""

from importlib import import_module
from typing import Any

import bidray_envs.gym  # noqa: F401  (registers the Gymnasium environments)

_HOMES = {
    "BidrayError": "bidray_envs.errors",
    "auctionnet_strategy": "bidray_algos.serving",
    "evaluate": "bidray.evaluation",
    "export": "bidray.exporting",
    "import_logs": "bidray.importing",
    "inspect": "bidray.inspection",
    "leaderboard": "bidray.leaderboards",
    "load_policy": "bidray_algos.serving",
    "quickstart": "bidray.tour",
    "report": "bidray.reports",
    "simulate": "bidray.simulation",
    "submit": "bidray.jobs",
    "sweep": "bidray.sweeps",
    "train": "bidray.training",
}
# Groups of commands are modules.
_GROUPS = {"jobs": "bidray.jobs", "mechanism": "bidray.mechanisms", "pacing": "bidray.pacing"}
__all__ = [*_HOMES, *_GROUPS]


def __getattr__(name: str) -> Any:
    if name in _GROUPS:
        return import_module(_GROUPS[name])
    if name not in _HOMES:
        raise AttributeError(f"module 'bidray' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
