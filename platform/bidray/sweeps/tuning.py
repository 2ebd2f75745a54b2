"""Trials on Ray Tune.

A trial resumes from its own run folders, and the sweep from its record, so Tune's state is never read back.
"""

import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from types import SimpleNamespace
from typing import Any, override
from unittest.mock import patch

import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from bidray import events, runs
from bidray.plugin_sources import PluginSource, SourceChangedError
from bidray.run_specs import describe
from bidray.sweeps.record import SCORE_EVENTS, Trial, run_folders
from bidray.sweeps.spec import Asha, Spec
from bidray.trainer import Options, Trainer, trainer_type
from bidray.watchdog import create_temporary_directory
from bidray_algos.model import Source
from bidray_algos.update import Diverged
from bidray_envs.errors import BidrayError
from bidray_envs.storage import Location

MAX_RESTARTS = 3  # of a trial in a row, with no checkpoint in between
_UNLIMITED = -1
TUNE_SWITCHES = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner even at verbosity 0
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # the runs write their own TensorBoard files
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would end the search as if it were complete
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a diverged trial has no score
}


class SeedsTrainable(tune.Trainable):
    """One RLlib Algorithm per seed, in step. A result's `trial` holds the changes to the trial's record."""

    def setup(self, config: dict[str, Any]) -> None:
        self._job, self._trainers = config, list[Trainer]()
        # Tune has changed to a directory of its own, where relative paths would not resolve as they do in `train`.
        directories = config["working_directory"], os.environ.get("TUNE_ORIG_WORKING_DIR", os.curdir)
        os.chdir(next(filter(os.path.isdir, directories), os.curdir))

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        for trainer in self._trainers:
            trainer.stop()

    def step(self) -> dict[str, Any]:
        job, changes = self._job, {}
        try:
            if not self._trainers:
                torch.set_num_threads(job["options"]["threads"])
                if job["plugin"]:
                    job["plugin"].require_unchanged()
                work = describe(job["algorithm"], job["config"], Source(**job["source"]))
                self._trainers = [self._open(work, seed, folder) for seed, folder in job["runs"]]
                changes = {"worker": f"{socket.gethostname()}:{os.getpid()}", "started": time.time()}
            return self._advance(changes)
        except Diverged as error:
            return _ended("diverged", str(error), **changes)
        except Exception as error:
            if isinstance(error, OSError | SourceChangedError) or isinstance(error.__context__, OSError):
                return {"done": True, "fatal": error}  # the next trial would meet the same full disk or edited file
            kind = "" if isinstance(error, BidrayError) else f"{type(error).__name__}: "
            return _ended("failed", f"{kind}{error}", **changes)

    def _open(self, work: dict[str, Any], seed: int, folder: str) -> Trainer:
        job = self._job
        trainer = trainer_type(work)(Location.of(folder), work, Options(seed=seed, **job["options"]))
        if not trainer.finished:
            trainer.start()
        return trainer

    def _advance(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Bring every seed to the next validation. After a restart, those already made are read from the record."""
        count, scores = self.iteration + 1, []
        series = f"validation/{self._trainers[0].record['facts']['objective']}"
        for trainer in self._trainers:
            if len(trainer.record["history"]) < count:
                trainer.advance()
            history = trainer.record["history"][:count]
            scores.append(max(entry[series] for entry in history))
        updates, total = history[-1]["updates"], trainer.record["settings"]["updates"]
        if hparams := self._job["hparams"]:
            searched = {key: self._job["config"][key] for key in hparams["keys"]}
            events.write_trial(
                Location.of(hparams["folder"]), hparams["name"], searched, updates, series, fmean(scores)
            )
        changes |= {"score": fmean(scores), "scores": scores, "updates": updates, "ended": time.time()}
        return {"done": updates == total, "progress": updates / total, "score": fmean(scores), "trial": changes}


def _ended(status: str, error: str, **changes: Any) -> dict[str, Any]:
    outcome = {"status": status, "error": " ".join(error.split()), "score": None, "scores": None, "ended": time.time()}
    return {"done": True, "trial": changes | outcome}


class _Queue(Searcher):
    """Hands Tune the trials of an iterator, and writes their results into them."""

    def __init__(self, trials: Iterator[Trial], job: Callable[[Trial], dict], on_end: Callable[[Trial], None]) -> None:
        super().__init__(metric="score", mode="max")
        self._trials, self._job, self._on_end = trials, job, on_end
        self._live: dict[str, Trial] = {}
        self.fatal: BaseException | None = None

    @property
    def drained(self) -> bool:
        ended = all(trial["status"] != "unfinished" for trial in self._live.values())
        return ended and next(self._trials, None) is None

    def suggest(self, trial_id: str) -> Any:
        try:
            trial = None if self.fatal else next(self._trials, None)
        except (BidrayError, OSError) as error:
            trial, self.fatal = None, error
        if trial is None:
            return Searcher.FINISHED
        self._live[trial_id] = trial
        return self._job(trial)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        trial = self._live[trial_id]
        trial |= {key.removeprefix("trial/"): value for key, value in result.items() if key.startswith("trial/")}
        if "progress" in result:
            earlier = trial["curve"][: result["training_iteration"] - 1]
            trial["curve"] = [*earlier, {"progress": result["progress"], "scores": trial["scores"]}]

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        self.fatal = self.fatal or (result or {}).get("fatal")
        if self.fatal:
            return
        trial = self._live[trial_id]
        if result is None:
            trial |= _ended("failed", f"its worker was lost {MAX_RESTARTS + 1} times in a row; check memory")["trial"]
        else:
            self.on_trial_result(trial_id, result)
            if trial["status"] == "unfinished":
                trial["status"] = "finished" if result["progress"] == 1 else "stopped"
        try:
            self._on_end(trial)
        except (BidrayError, OSError) as failure:
            self.fatal = failure

    # Tune insists on saving its searcher.
    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        with open(checkpoint_path, "wb"):
            pass


class _RestartLimit(tune.Callback):
    """Lets Tune restart a trial without limit while its runs reach new checkpoints between the losses of its worker."""

    def __init__(self) -> None:
        self._updates_at_loss: dict[str, int] = {}  # by trial id, summed over the trial's runs
        self._loss_counts: Counter[str] = Counter()

    @override
    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._reset_on_progress(trial)
        self._loss_counts[trial.trial_id] += 1
        if self._loss_counts[trial.trial_id] >= MAX_RESTARTS:
            trial.max_failures = 0

    @override
    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: dict, **info: Any) -> None:
        if self._loss_counts[trial.trial_id]:
            self._reset_on_progress(trial)

    def _reset_on_progress(self, trial: Any) -> None:
        directories = [directory for _, directory in trial.config["runs"] if runs.is_run(directory)]
        updates = sum(runs.get_checkpoint_updates(runs.read_run(directory)) for directory in directories)
        if updates > self._updates_at_loss.get(trial.trial_id, 0):
            self._updates_at_loss[trial.trial_id] = updates
            self._loss_counts[trial.trial_id] = 0
            trial.max_failures = _UNLIMITED


class _StopOnFatal(tune.Stopper):
    def __init__(self, queue: _Queue) -> None:
        self._queue = queue

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._queue.fatal is not None


def asha_scheduler(asha: Asha, earlier: Sequence[Trial]) -> ASHAScheduler:
    """Tune's ASHA, told of the trials that ended before this command."""
    scheduler: Any = ASHAScheduler("progress", "score", "max", 1, asha.grace, asha.reduction)  # type: ignore[arg-type]
    for trial in earlier:
        handle = SimpleNamespace(trial_id=trial["folder"])
        scheduler.on_trial_add(None, handle)
        for point in trial["curve"]:
            scheduler.on_trial_result(None, handle, {"progress": point["progress"], "score": fmean(point["scores"])})
    return scheduler


def run_trials(
    trials: Iterator[Trial],
    on_end: Callable[[Trial], None],
    *,
    spec: Spec,
    plugin: PluginSource | None,
    source: Source,
    out: Location,
    concurrency: int,
    scheduler: ASHAScheduler | None = None,
) -> None:
    """Run `trials`, taking each from the iterator only when there is room for it."""

    def job(trial: Mapping[str, Any]) -> dict[str, Any]:
        row = {"folder": str(out / trial["folder"] / SCORE_EVENTS), "keys": list(spec.space)}
        return {
            "algorithm": spec.algorithm,
            "plugin": plugin,
            "working_directory": os.getcwd(),
            "config": trial["config"],
            "source": asdict(source),
            "options": {"threads": spec.threads, "gpus": spec.gpus},
            "runs": [(seed, str(out / run)) for seed, run in zip(trial["seeds"], run_folders(trial), strict=True)],
            "hparams": row | {"name": f"{trial['trial']:03d} {out.name}"} if "trial" in trial else None,
        }

    queue = _Queue(trials, job, on_end)
    chatter = logging.getLogger("ray.tune")
    with (
        create_temporary_directory("bidray-tune-") as scratch,
        patch.dict(os.environ, TUNE_SWITCHES),
        patch.object(chatter, "handlers", [logging.NullHandler()]),  # tracebacks for what the record says in a line
        patch.object(chatter, "propagate", False),
    ):
        tune.Tuner(
            tune.with_resources(SeedsTrainable, {"cpu": spec.threads, "gpu": spec.gpus}),
            tune_config=tune.TuneConfig(
                search_alg=queue,
                scheduler=scheduler,
                num_samples=-1,
                max_concurrent_trials=concurrency,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=scratch,
                stop=_StopOnFatal(queue),
                failure_config=tune.FailureConfig(max_failures=_UNLIMITED),
                callbacks=[_RestartLimit()],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
    if queue.fatal:
        raise queue.fatal
    if not queue.drained:
        raise BidrayError("Tune ended before its trials did; repeat the command with --resume")
