"""One run, a validation at a time: an RLlib Algorithm, and the folder that records it."""

import copy
import gc
import hashlib
import logging
import math
import os
import platform
import shlex
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

import numpy as np
import ray
import safetensors.torch
from pydantic import Field

from bidray import events, runs
from bidray.checkpoints import remove_checkpoints, restore_checkpoint, save_checkpoint
from bidray.plugin_sources import SourceChangedError, get_durable_name, read_source
from bidray.run_specs import inherit_seen_days, require_same_work
from bidray_algos.model import Model, Source
from bidray_algos.registry import find_algorithm
from bidray_algos.rllib import LearnerLost, OfflineAlgorithm, algorithm_class
from bidray_algos.rllib.algorithm import next_stop
from bidray_algos.update import Diverged, build_model
from bidray_algos.weights import save_weights
from bidray_envs import seen
from bidray_envs.errors import BidrayError, StorageError, brief
from bidray_envs.formats import RUN
from bidray_envs.settings import Settings
from bidray_envs.storage import Location

CHECKPOINT_SECONDS = 60.0  # the interval of checkpoints between validations
MAX_CHECKPOINT_OVERHEAD = 0.02  # The interval grows if writing takes a larger fraction of the time.
START_KEPT = "is that of --init: no validation after the start scored higher"
NO_VALIDATION = "there is nothing to validate on, so the run keeps its last policy"

logging.getLogger("ray.tune.trainable.trainable").setLevel(logging.WARNING)  # advice on Tune after any slow start


class Options(Settings):
    """How a run is made, apart from its algorithm's settings."""

    seed: int = Field(0, ge=0, lt=1 << 32)
    learners: int = Field(1, ge=1, le=1_024)
    threads: int = Field(1, ge=1, le=1_024)
    """Torch threads, and CPUs, of each learner."""
    gpus: float = Field(0, ge=0, le=1)
    """Each learner's share of a GPU."""


def source_of(data: runs.Where, eval_data: runs.Where | None) -> Source:
    """Paths become absolute. Other names, such as URIs and presets, are the model's to interpret."""

    def absolute(where: runs.Where) -> str:
        return str(Location.of(where)) if os.path.exists(os.path.expanduser(str(where))) else str(where)

    return Source(absolute(data), None if eval_data is None else absolute(eval_data))


def check_model(work: Mapping[str, Any], init: Location | None = None) -> None:
    """Fail before anything is written if the model cannot be built, or the initial weights do not fit it."""
    model_type = find_algorithm(work["algorithm"])
    model = build_model(model_type, model_type.settings_type.parse(work["settings"]), work["facts"], 0)
    if init is None:
        return
    weights = runs.read_weights(init)
    for name, parameter in model.named_parameters():
        if name not in weights or weights[name].shape != parameter.shape:
            raise BidrayError(
                f"the weights in {init} have no {name} of shape {list(parameter.shape)}; "
                f"use that run's algorithm, and its sizes with --config {init / runs.CONFIG}"
            )


class Trainer:
    """Starts the run in `folder`, or takes up the one that is there. The caller keeps other writers out."""

    def __init__(
        self,
        folder: Location,
        work: Mapping[str, Any],
        options: Options,
        *,
        init: Location | None = None,
        remote: bool = False,
    ) -> None:
        self.folder, self.options, self.init = folder, options, init
        self.remote = remote or options.learners > 1
        self.on_updates: Callable[[int], None] | None = None
        self._algorithm: OfflineAlgorithm | None = None
        self.algorithm_name: str = work["algorithm"]
        self._plugin = read_source(self.algorithm_name)
        if self._plugin and self._plugin.hash != work["plugin"]["hash"]:
            raise SourceChangedError(f"{self.algorithm_name} was edited while this command was starting; repeat it")
        asked = {"seed": options.seed, "learners": options.learners, "init": init and str(init)}
        locations = {"algorithm": get_durable_name(work, folder), "data": work["data"], "eval_data": work["eval_data"]}
        if runs.is_run(folder):
            earlier = runs.read_run(folder)
            require_same_work(folder, earlier, work)
            runs.require_same(folder, {key: earlier[key] for key in asked}, asked)
            self.record = {"plugin": work["plugin"]} | earlier | locations
        else:
            notes = [*work["facts"].get("notes", []), *([] if work["facts"]["objective"] else [NO_VALIDATION])]
            self.record = {**work, **locations, **asked, "notes": notes, **_get_versions()}
            if parent := self._get_parent_run():
                self._inherit(runs.read_run(parent))
            self._commit(status="unfinished", error=None, updates=0, fingerprint=None, best=None, history=[])
        if self._plugin:
            self._plugin.write(folder)
        if not (folder / runs.CONFIG).is_file():
            runs.write_config(folder / runs.CONFIG, work["settings"])

    def _get_parent_run(self) -> runs.Where | None:
        """The run whose weights start this one."""
        return self.init

    def _inherit(self, parent: Mapping[str, Any]) -> None:
        facts, parent_seen = self.record["facts"], seen.get_seen_days(parent["facts"])
        if isinstance(parent_seen, Mapping) and isinstance(facts.get("seen"), Mapping):
            warnings = seen.describe_overlap({"train": parent_seen["train"]}, facts["seen"]["validation"])
            self.record["notes"] += [f"on the validation days, the initial policy {warning}" for warning in warnings]
        self.record["facts"] = inherit_seen_days(facts, parent["facts"])
        self.record["init_fingerprint"] = parent["best"]["fingerprint"]

    @property
    def checkpoint_updates(self) -> int:
        return runs.get_checkpoint_updates(self.record)

    @property
    def finished(self) -> bool:
        return self.record["status"] == "finished"

    def advance(self) -> None:
        """Train to the next validation, keep the policy if it is the best so far, and checkpoint."""
        algorithm = self.start()
        started = time.perf_counter() - (self.record.get("checkpoint") or {}).get("seconds", 0)
        algorithm.on_updates = self._make_update_callback(algorithm, started)
        try:
            result = algorithm.train()
        except Diverged as error:
            self._commit(status="diverged", error=str(error))
            raise
        updates, series = algorithm.updates, {key: value for key, value in result.items() if "/" in key}
        scalars = _to_scalars(series)
        self._save_checkpoint(algorithm)
        events.write_series(self.folder / runs.EVENTS, updates, series)
        self._conclude(algorithm.model, algorithm.data, {"updates": updates}, scalars, started, result["done"])
        self._remove_old_checkpoints()

    def _make_update_callback(self, algorithm: OfflineAlgorithm, started: float) -> Callable[[int], None]:
        """Report progress, and checkpoint when validations are more than `CHECKPOINT_SECONDS` apart."""
        validation_updates = next_stop(algorithm.model.settings, algorithm.updates)
        due = time.perf_counter() + CHECKPOINT_SECONDS

        def on_updates(count: int) -> None:
            nonlocal due
            if self.on_updates:
                self.on_updates(count)
            if (now := time.perf_counter()) >= due and algorithm.updates < validation_updates:
                self._save_checkpoint(algorithm)
                self._commit(checkpoint={"updates": algorithm.updates, "seconds": now - started}, **_get_versions())
                self._remove_old_checkpoints()
                due = now + max(CHECKPOINT_SECONDS, (time.perf_counter() - now) / MAX_CHECKPOINT_OVERHEAD)

        return on_updates

    def start(self) -> OfflineAlgorithm:
        """The Algorithm, built on first use at the last checkpoint."""
        if self._algorithm is None:
            options = self.options
            if self._plugin:
                self._plugin.require_unchanged()
            algorithm_type = algorithm_class(self.algorithm_name)
            config = algorithm_type.get_default_config()
            config.update_from_dict({key: self.record[key] for key in ("data", "eval_data", "settings", "facts")})
            config.update_from_dict({"seed": options.seed, "threads": options.threads})
            config.learners(
                num_learners=options.learners if self.remote else 0,
                num_cpus_per_learner=options.threads,
                num_gpus_per_learner=options.gpus,
            )
            self._algorithm = algorithm_type(config)
            if self.checkpoint_updates:
                self._restore(self._algorithm)
            elif self.init:
                self._load_initial_weights(self._algorithm, self.init)
        return self._algorithm

    def _load_initial_weights(self, algorithm: OfflineAlgorithm, init: Location) -> None:
        """Training takes the parameters of `init`. Its whole model, scalers included, is the first candidate."""
        weights, model = runs.read_weights(init), algorithm.model
        algorithm.load_parameters(weights)
        if self.record["best"] or not self.record["facts"]["objective"]:
            return
        state = copy.deepcopy(model.state_dict())
        if all(name in weights and weights[name].shape == tensor.shape for name, tensor in state.items()):
            model.load_state_dict({name: weights[name] for name in state})
        with suppress(Diverged):
            scalars = _to_scalars({f"validation/{name}": value for name, value in algorithm.evaluate().items()})
            best = self._keep_model(model, algorithm.data, {"updates": 0}, scalars)
            self._commit(best=best | {"warnings": [START_KEPT, *best["warnings"]]})
        model.load_state_dict(state)

    def stop(self) -> None:
        """Release the learners and the models' memory. A later `advance` builds new ones."""
        algorithm, self._algorithm = self._algorithm, None
        if algorithm:
            algorithm.stop()
            model_reference = weakref.ref(algorithm.model)
            vars(algorithm).clear()  # RLlib's reference cycles would keep the models until a full garbage collection.
            if model_reference() is not None:  # The model has cycles of its own. A collection takes about 0.3 s.
                gc.collect()

    def _score(self, scalars: Mapping[str, Any]) -> float | None:
        return scalars.get(f"validation/{self.record['facts']['objective']}")

    def _improves(self, scalars: Mapping[str, Any]) -> bool:
        best, score = self.record["best"], self._score(scalars)
        return best is None or score is None or score > best["score"]

    def _keep_model(
        self, model: Model, data: Any, position: Mapping[str, int], scalars: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Write `model` as the run's best, and return the record's `best`."""
        record = self.record
        algorithm = os.path.basename(record["algorithm"])  # `source_hash` identifies a user's file, wherever it is.
        origin = {"algorithm": algorithm, "seed": self.options.seed, "updates": position["updates"]}
        lineage = {
            "init": record.get("init_fingerprint"),
            "learners": record["learners"] if record["learners"] > 1 else None,
            "source_hash": record["plugin"] and record["plugin"]["hash"],
        }
        save_weights(model, self.folder / runs.WEIGHTS)
        model.export(self.folder / runs.POLICY, origin | {key: value for key, value in lineage.items() if value})
        return {
            **position,
            "score": self._score(scalars),
            "metrics": {key.partition("/")[2]: v for key, v in scalars.items() if key.startswith("validation/")},
            "fingerprint": _compute_fingerprint(model),
            "warnings": model.find_warnings(data),
        }

    def _conclude(
        self,
        model: Model,
        data: Any,
        position: Mapping[str, int],
        scalars: Mapping[str, Any],
        started: float,
        done: bool,
    ) -> None:
        """Record a validation, and keep `model` if it is the best so far. `position` holds at least its `updates`."""
        best, history = self.record["best"], self.record["history"]
        if is_best := self._improves(scalars):
            best = self._keep_model(model, data, position, scalars)
        seconds = time.perf_counter() - started + (history[-1]["seconds"] if history else 0)
        self._commit(
            status="finished" if done else "unfinished",
            error=None,
            updates=position["updates"],
            fingerprint=best["fingerprint"] if is_best else _compute_fingerprint(model),
            best=best,
            history=[*history, {**position, "seconds": round(seconds, 3), **scalars}],
            checkpoint=None,
            **_get_versions(),
        )

    def _checkpoint(self, updates: int) -> Location:
        return self.folder / runs.CHECKPOINTS / str(updates)

    def _save_checkpoint(self, algorithm: OfflineAlgorithm) -> None:
        save_checkpoint(algorithm.save_to_path, self._checkpoint(algorithm.updates))

    def _remove_old_checkpoints(self) -> None:
        remove_checkpoints(self.folder / runs.CHECKPOINTS, keep=str(self.checkpoint_updates))

    def _restore(self, algorithm: OfflineAlgorithm) -> None:
        """The checkpoint is a pickle of arrays, which other versions of Python read. Ray's format may change."""
        checkpoint, record = self._checkpoint(self.checkpoint_updates), self.record
        python = f"Python {record['python']}" if "python" in record else "an unrecorded Python version"
        versions = (
            f"was written by Ray {record['ray']} on {python}, "
            f"and this is Ray {ray.__version__} on Python {platform.python_version()}"
        )
        if record["ray"] != ray.__version__:
            raise BidrayError(f"{checkpoint} {versions}; install that version of Ray, or {self._suggest_restart()}")
        try:
            restore_checkpoint(algorithm.restore_from_path, checkpoint)
        except LearnerLost, StorageError:
            raise
        except Exception as error:  # Unpickling can raise anything.
            cause = "is missing or damaged" if record.get("python") == platform.python_version() else versions
            raise BidrayError(
                f"the checkpoint {checkpoint} {cause} ({type(error).__name__}: {brief(error)}); "
                f"restore it, or {self._suggest_restart()}"
            ) from None

    def _suggest_restart(self) -> str:
        record = self.record
        arguments = ["bidray", "train", record["algorithm"], "--data", record["data"]]
        arguments += ["--eval-data", record["eval_data"]] if record["eval_data"] else []
        arguments += ["--config", str(self.folder / runs.CONFIG)]
        arguments += ["--init", str(self.folder)] if record["best"] else []
        action = "continue from the run's best weights" if record["best"] else "start again"
        return f"{action} with `{shlex.join(arguments)} --out NEW_DIRECTORY`"

    def _commit(self, **changes: Any) -> None:
        RUN.write(self.folder, self.record | changes)
        self.record |= changes


def _get_versions() -> dict[str, str]:
    return {"python": platform.python_version(), "ray": ray.__version__}


def _to_scalars(series: Mapping[str, Any]) -> dict[str, float | None]:
    return {key: float(value) if math.isfinite(value) else None for key, value in series.items() if not np.ndim(value)}


def _compute_fingerprint(model: Model) -> str:
    """The SHA-256 of the weights as safetensors without metadata, which a weights file may add."""
    tensors = {name: tensor.clone().contiguous() for name, tensor in model.state_dict().items()}
    return hashlib.sha256(safetensors.torch.save(tensors)).hexdigest()


def trainer_type(work: Mapping[str, Any]) -> type[Trainer]:
    return resolve_name("bidray.sorl:SorlTrainer") if find_algorithm(work["algorithm"]).explores else Trainer
