"""Write a dataset or policy in another tool's format."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from bidray import console
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError, unknown
from bidray_envs.logs.export import export_auctionnet
from bidray_envs.output import all_or_nothing, new_file
from bidray_envs.storage import Location

FORMATS = ("auctionnet", "minari", "onnx")


def export(
    path: str | PathLike[str], format: str, out: str | PathLike[str], limits: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Write a dataset as `auctionnet` or `minari`, or a policy as `onnx`, with the `limits` of `load_policy` built in.

    `out` must not exist yet. The result has `format`, `path` and `files`, a list of objects with a `path`.
    """
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if format == "onnx":
        return _onnx(path, Location.of(out), limits or {})
    if limits:
        raise BidrayError(f"--format {format} takes no settings; remove {next(iter(limits))}")
    dataset = Dataset.open(path)
    if format == "auctionnet":
        return export_auctionnet(dataset, Location.of(out))
    from bidray_envs.gym.to_minari import export_minari

    with console.progress("Exporting episodes", dataset.count(dataset.days)) as advance:
        return export_minari(dataset, Location.of(out), advance)


def _onnx(path: str | PathLike[str], out: Location, limits: Mapping[str, Any]) -> dict[str, Any]:
    """The model alone if `out` ends in .onnx; otherwise a folder that also has its metadata as a JSON file."""
    from bidray_algos.onnx_export import to_onnx
    from bidray_algos.policy import Policy
    from bidray_algos.serving import Limits, ServedPolicy

    policy = ServedPolicy(Policy.load(path), Limits.parse(limits))
    if out.name.lower().endswith(".onnx"):
        files, (model, guide) = [new_file(out)], to_onnx(policy)
        out.write_bytes(model)
    else:
        with all_or_nothing(out):
            files, (model, guide) = [out / "policy.onnx", out / "guide.json"], to_onnx(policy)
            files[0].write_bytes(model)
            files[1].write_json(guide)
    facts = {name: guide[name] for name in ("limits", "difference")}
    return {"format": "onnx", "path": str(out), **facts, "files": [{"path": str(file)} for file in files]}
