"""`bidray train`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from bidray import cluster, console, runs
from bidray.run_specs import describe
from bidray.trainer import Options, Trainer, check_model, source_of, trainer_type
from bidray_algos.registry import get_algorithm_name
from bidray_algos.rllib import LearnerLost
from bidray_algos.update import Diverged
from bidray_envs.errors import BidrayError
from bidray_envs.plugins import is_plugin
from bidray_envs.settings import Config, layered
from bidray_envs.storage import Location

MAX_RESTARTS = 3  # in a row, with no checkpoint in between


def train(
    algo: str | type,
    data: runs.Where,
    out: runs.Where,
    *,
    seed: int = 0,
    eval_data: runs.Where | None = None,
    resume: bool = False,
    config: Config = None,
    init: runs.Where | None = None,
    address: str | None = None,
    learners: int = 1,
    threads: int = 1,
    gpus: float = 0,
    **settings: Any,
) -> dict[str, Any]:
    """Train `algo` on `data` into the run folder `out`, and return `runs.run_summary`.

    `algo` is a name, FILE.py:Class or a model class.
    `settings` win over `config`, a YAML file or a mapping. `init` is an earlier run whose best weights start this one.
    One learner trains in this process and starts no Ray, unless there is an `address` or this is a submitted job.
    """
    options = Options.parse({"seed": seed, "learners": learners, "threads": threads, "gpus": gpus})
    remote = learners > 1 or address is not None or cluster.JOB_MARK in os.environ
    if learners > 1 and 0 < gpus < 1:
        raise BidrayError("several learners cannot share a GPU; use --gpus 1")
    if gpus and not remote and not torch.cuda.is_available():
        raise BidrayError("this machine has no GPU that torch can use; drop --gpus, or name a cluster with --address")
    if not (gpus or remote) and torch.cuda.is_available():
        console.note("training on the CPU; add --gpus 1 to use this machine's GPU, which pays for large models")
    folder, start = Location.of(out), None if init is None else Location.of(init)
    with torch_threads(threads):
        work = describe(get_algorithm_name(algo), layered(config, settings), source_of(data, eval_data))
        if not runs.is_run(folder):
            check_model(work, start)
        with runs.resumable(folder, runs.RECORD, resume), ExitStack() as stack:
            if remote and not (runs.is_run(folder) and runs.read_run(folder)["status"] == "finished"):
                stack.enter_context(cluster.connect(address))
                cluster.require([{"CPU": threads, "GPU": gpus}] * learners, f"training with --learners {learners}")
                require_inputs_visible(work)
            trainer = trainer_type(work)(folder, work, options, init=start, remote=remote)
            stack.callback(trainer.stop)
            if not trainer.finished:
                _finish(trainer)
    summary = runs.run_summary(folder)
    for sentence in summary["notes"][len(trainer.record["notes"]) :]:  # The others preceded the training.
        console.note(sentence)
    return summary


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def require_inputs_visible(work: Mapping[str, Any]) -> None:
    plugin = work["algorithm"].rpartition(":")[0] if is_plugin(work["algorithm"]) else None
    for where in filter(None, (work["data"], work["eval_data"], plugin)):
        cluster.require_visible(Location.of(where))


def _finish(trainer: Trainer) -> None:
    for sentence in trainer.record["notes"]:
        console.note(sentence)
    name = os.path.basename(trainer.record["algorithm"])
    shown = restart_updates = trainer.checkpoint_updates
    restarts = 0
    with console.progress(f"{name} updates", trainer.record["settings"]["updates"], shown) as advance:

        def show(count: int) -> None:
            nonlocal shown
            shown += count
            advance(count)

        trainer.on_updates = show
        while not trainer.finished:
            try:
                trainer.advance()
            except Diverged as error:
                best = trainer.record["best"]
                kept = f" (the policy of update {best['updates']:,} is kept in {trainer.folder})" if best else ""
                raise Diverged(f"{error}{kept}") from None
            except LearnerLost as error:
                restarts = 1 if trainer.checkpoint_updates > restart_updates else restarts + 1
                restart_updates = trainer.checkpoint_updates
                if restarts > MAX_RESTARTS:
                    raise BidrayError(f"{error} {restarts} times in a row; check memory, then add --resume") from None
                console.note(f"{error}; going on from update {restart_updates:,}")
                trainer.stop()
                show(restart_updates - shown)
