"""The folder of a tuned or trained mechanism: a JSON description and, for a net, safetensors."""

from os import PathLike
from typing import Any

from bidray_envs.errors import BidrayError
from bidray_envs.formats import MECHANISM
from bidray_envs.settings import Settings
from bidray_envs.storage import Location

WEIGHTS = "mechanism.safetensors"


def write(folder: Location, kind: str, settings: Settings, facts: dict[str, Any], run: dict[str, Any]) -> None:
    MECHANISM.write(folder, {"kind": kind, "settings": settings.model_dump(mode="json"), "facts": facts, "run": run})


def read(path: str | PathLike[str]) -> tuple[Location, dict[str, Any]]:
    """The mechanism folder at `path`, or in the run or sweep there, and its description."""
    if folder := MECHANISM.find(root := Location.of(path)):
        return folder, MECHANISM.read(folder)
    raise BidrayError(
        f"there is no mechanism at {root}; make one with `bidray mechanism tune`, or `bidray train` deep-gsp or cga"
    )
