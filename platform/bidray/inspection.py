"""`bidray inspect`: what a folder holds. Each kind imports only what its own summary needs, and none torch or Ray."""

from math import prod
from os import PathLike
from typing import Any

from bidray_envs import formats
from bidray_envs.errors import BidrayError, damaged
from bidray_envs.storage import Location


def inspect(path: str | PathLike[str]) -> dict[str, Any]:
    """The summary of any folder that bidray writes. Its `kind` says which."""
    root = Location.of(path)
    if formats.DATASET.is_in(root):
        from bidray_envs.dataset import Dataset

        return Dataset.open(root).summary()
    if formats.RUN.is_in(root):
        from bidray.runs import run_summary

        return run_summary(root)
    if formats.SWEEP.is_in(root):
        from bidray.sweeps import sweep_summary

        return sweep_summary(root)
    if formats.PACING_LOG.is_in(root):
        from bidray_envs.pacing.log import Log

        return Log.open(root).summary()
    if formats.POLICY.is_in(root):
        return _policy(root)
    if formats.LEADERBOARD.is_in(root):
        from bidray.leaderboards import leaderboard_summary

        return leaderboard_summary(root)
    for plain in formats.FRONTIER, formats.GAINS, formats.MECHANISM:
        if plain.is_in(root):
            stored = plain.read(root)
            made_by = stored.get("run") or ({"algorithm": stored.get("kind")} if plain is formats.MECHANISM else {})
            return stored | made_by | {"kind": plain.kind, "path": str(root)}
    raise BidrayError(f"there is no dataset, run, sweep, leaderboard or policy at {root}")


def _policy(root: Location) -> dict[str, Any]:
    from safetensors import SafetensorError, deserialize

    from bidray_algos.weights_checksum import read_verified_weights

    stored = formats.POLICY.read(root)
    try:
        tensors = deserialize(read_verified_weights(root / "policy.safetensors"))
    except SafetensorError as error:
        raise damaged(f"the policy in {root}", error) from None
    weight_count = sum(prod(tensor["shape"]) for name, tensor in tensors if name.startswith("actor."))
    sizes = {"actor": stored["actor"]["kind"], "ticks": stored["scaler"]["ticks"], "weights": weight_count}
    metadata = {key: value for key, value in stored["about"].items() if key != "seen"}
    return {"kind": "policy", "path": str(root), **sizes, **metadata}
