"""The folder of a training run. Reading it needs no Ray, and its summary no torch.

    run.json              what was asked for, the facts about the data, and the metrics at each validation
    config.yaml           every setting, as `train --config` takes it
    policy/               the best policy
    weights.safetensors   the whole model behind that policy, critics included
    source/               a copy of a user's algorithm, and of the user's modules that it imports
    tensorboard/          one event file
    checkpoints/N/        RLlib's checkpoint after N updates; only --resume reads it

`run.json` is written last, so whatever it mentions is complete.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import TYPE_CHECKING, Any

import yaml

from bidray.checkpoints import remove_checkpoints
from bidray.plugin_sources import get_durable_name, resolve_algorithm
from bidray_algos.registry import find_algorithm, get_algorithm_name
from bidray_envs.errors import BidrayError, brief
from bidray_envs.formats import KEPT, RUN
from bidray_envs.storage import Location, claim, is_transient

if TYPE_CHECKING:
    import torch

    from bidray_algos.model import Model

Where = str | PathLike[str] | Location

RECORD = RUN.file
CONFIG = "config.yaml"
POLICY = KEPT
WEIGHTS = "weights.safetensors"
EVENTS = "tensorboard"
CHECKPOINTS = "checkpoints"


def is_run(where: Where) -> bool:
    return RUN.is_in(Location.of(where))


def read_run(where: Where) -> dict[str, Any]:
    """The content of `run.json`."""
    if not is_run(where):
        raise BidrayError(f"there is no training run at {where}")
    return RUN.read(Location.of(where))


def run_summary(where: Where) -> dict[str, Any]:
    """What `inspect` and `train` report. `updates` and `fingerprint` are those of the latest weights.

    `status` is finished, unfinished, diverged, or stopped (by a sweep). `history` has one entry per validation:
    `updates`, `seconds` and each scalar series by its TensorBoard name. `best` describes the policy that was kept.
    """
    folder = Location.of(where)
    record = read_run(folder)
    warnings = [f"the policy {warning}" for warning in (record["best"] or {}).get("warnings", [])]
    record |= {"algorithm": get_durable_name(record, folder), "notes": [*record["notes"], *warnings]}
    policy = str(folder / POLICY) if record["best"] else None
    return {"kind": "run", "path": str(folder), "policy": policy, "objective": record["facts"]["objective"], **record}


def read_weights(where: Where) -> dict[str, torch.Tensor]:
    """The `state_dict` of a run's best model."""
    from bidray_algos.weights import read_state_dict

    record = read_run(where)
    if record["best"] is None:
        raise BidrayError(f"the run at {where} has no weights yet; finish it with --resume")
    # An unfinished run can have written newer weights than its record describes.
    fingerprint = record["best"]["fingerprint"] if record["status"] == "finished" else None
    return read_state_dict(Location.of(where) / WEIGHTS, fingerprint)


def load_model(where: Where, algorithm: str | type | None = None) -> Model:
    """A run's best model, critics included, in evaluation mode. `algorithm` replaces the run's own.

    For a user's algorithm this runs code: the original file if it is unchanged, and otherwise the run's copy.
    """
    from bidray_algos.update import build_model

    record = read_run(where)
    name = resolve_algorithm(record, Location.of(where)) if algorithm is None else get_algorithm_name(algorithm)
    model_type = find_algorithm(name)
    settings, weights = model_type.settings_type.parse(record["settings"]), read_weights(where)
    try:
        model = build_model(model_type, settings, record["facts"], record["seed"])
        model.load_state_dict(weights)
    except (KeyError, TypeError, RuntimeError) as error:
        raise BidrayError(f"the run at {where} is damaged, or was not trained by {name} ({brief(error)})") from error
    return model.eval()


def write_config(file: Location, settings: Mapping[str, Any]) -> None:
    file.write_bytes(yaml.safe_dump(dict(settings), sort_keys=False).encode())


def close_run(folder: Location) -> None:
    """Give up resuming: drop the checkpoints, and mark the run as stopped if it had not ended."""
    if is_run(folder) and (record := read_run(folder))["status"] == "unfinished":
        RUN.write(folder, record | {"status": "stopped"})
    remove_checkpoints(folder / CHECKPOINTS)


def get_checkpoint_updates(record: Mapping[str, Any]) -> int:
    """The update count of a run's latest checkpoint: `checkpoint` describes one made since the last validation."""
    return (record.get("checkpoint") or record)["updates"]


def require_same(out: Location, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse to resume work that was asked for differently."""
    for key in {**earlier, **now}:
        before, after = earlier.get(key), now.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            require_same(out, before, after)
        elif before != after:
            raise BidrayError(
                f"{out} was started with {key}={before!s:.80}, not {after!s:.80}; "
                "resume it as it was started, or choose another --out"
            )


@contextmanager
def resumable(out: Location, record: str, resume: bool) -> Iterator[None]:
    """Claim `out` for work that its file `record` describes, and say how to go on when the storage fails."""
    started = (out / record).is_file()
    if started and not resume:
        raise BidrayError(f"{out} already exists; add --resume to continue it, or choose another --out")
    if not started and not all(map(is_transient, out.listing())):
        raise BidrayError(f"{out} already exists and has no {record}; choose another --out")
    try:
        with claim(out, resume):
            yield
    except OSError as error:
        cause = " ".join(str(error).split())
        raise BidrayError(f"{cause}; what was finished is kept in {out}: fix that, then add --resume") from error
