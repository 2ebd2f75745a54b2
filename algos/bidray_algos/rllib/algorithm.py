"""The RLlib Algorithm that trains any `Model` from a fixed dataset, with no env runners."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import ray
import torch
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import COMPONENT_OPTIMIZER, COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.utils.checkpoints import Checkpointable

from bidray_algos.model import Model, TrainSettings
from bidray_algos.registry import find_algorithm
from bidray_algos.rllib.config import OfflineConfig
from bidray_algos.seeding import acquire_generator
from bidray_algos.update import Diverged
from bidray_envs.errors import BidrayError
from bidray_envs.plugins import absolute_plugin

UPDATES_PER_CALL = 50  # how often progress is reported and the losses are checked
LOSS_SECONDS = 60  # how long Ray may take to notice a lost node


class LearnerLost(BidrayError):
    """A learner's process or node is gone. A new Algorithm can go on from the last checkpoint."""

    def __init__(self, message: str = "a learner's process or node was lost") -> None:
        super().__init__(message)


def _is_lost(call: ray.ObjectRef) -> bool:
    return isinstance(call.future().exception(), RayActorError)


def next_stop(settings: TrainSettings, updates: int) -> int:
    """The update count at which a run that has made `updates` next validates."""
    stop = (updates * settings.validations) // settings.updates + 1
    return min(settings.updates, -(-stop * settings.updates // settings.validations))


class OfflineAlgorithm(Algorithm):
    """One `train()` makes the updates up to the next validation, and returns the series by their TensorBoard names.

    `model` is a copy of the learners' model on the CPU, as of the last `train()`: the one to validate and export.
    """

    config: Any
    learner_group: Any
    algorithm = ""
    on_updates: Callable[[int], None] | None = None

    @classmethod
    def get_default_config(cls) -> OfflineConfig:
        config = OfflineConfig(cls)
        config.algorithm = cls.algorithm
        return config

    def setup(self, config: Any) -> None:
        if (config.num_learners or config.num_env_runners or config.is_offline) and not ray.is_initialized():
            raise BidrayError(  # RLlib would call `ray.init()` with its defaults
                f"num_learners={config.num_learners}, num_env_runners={config.num_env_runners} and"
                f" input_={config.input_!r} need Ray; build the algorithm inside `with bidray.cluster.connect():`"
            )
        torch.set_num_threads(config.threads)
        self.data = config.open_data()
        self.config = config.copy(copy_frozen=False)
        self.config.facts = config.facts or find_algorithm(config.algorithm).describe(self.data)
        self.config.freeze()
        self._module = self.config.get_default_rl_module_spec().build()
        self.model: Model = self._module.model
        self.updates = 0
        try:
            super().setup(self.config)
        except RayActorError as error:
            if getattr(error, "actor_init_failed", False):
                raise
            raise LearnerLost from None
        if self.learner_group.is_local:
            self.learner_group._learner.data = self.data

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Lets Tune reuse the actor."""
        self.cleanup()
        config = self.get_default_config().update_from_dict(new_config)
        config.validate()
        self.setup(config)
        return True

    def _setup_logdir(self) -> None:
        if self._storage:  # outside Tune, Ray would leave an empty folder in ~/ray_results
            super()._setup_logdir()

    @classmethod
    def _should_create_evaluation_env_runners(cls, eval_config: Any) -> bool:
        return False

    def step(self) -> dict[str, Any]:
        before, started = self.updates, time.perf_counter()
        self.training_step()
        result: dict[str, Any] = {f"loss/{name}": mean for name, mean in self._losses.items()}
        result["speed/updates_per_second"] = (self.updates - before) / (time.perf_counter() - started)
        self._fetch_weights()
        result |= {f"validation/{name}": value for name, value in self.evaluate().items()}
        with self._judging():
            result |= self.model.diagnostics(self.data, np.random.default_rng(self.config.run_seed))
        return result | {"timesteps_total": self.updates, "done": self.updates >= self.model.settings.updates}

    def training_step(self) -> None:
        stop = next_stop(self.model.settings, self.updates)
        total, self._losses = stop - self.updates, dict[str, float]()
        placeholders = [None] * max(1, self.config.num_learners)  # RLlib demands some training data
        while self.updates < stop:
            count = min(UPDATES_PER_CALL, stop - self.updates)
            if self.learner_group.is_local:
                results = self.learner_group.update(data_iterators=placeholders, count=count)
            else:
                results = self._on_learners(lambda learner, count=count: learner.update(count=count))
            for result in results:
                if "diverged" in result:
                    raise Diverged(result["diverged"])
                for name, mean in result["losses"].items():
                    self._losses[name] = self._losses.get(name, 0.0) + mean * count / total / len(results)
            self.updates += count
            if self.on_updates:
                self.on_updates(count)

    def evaluate(self, *args: Any, split: str = "validation", **kwargs: Any) -> dict[str, float]:
        """The model's metrics on the `validation` or `test` days; none if there is nothing to validate on."""
        objective = self.model.facts["objective"]
        if objective is None:
            return {}
        with self._judging():
            metrics = self.model.validate(self.data, split)
        if not math.isfinite(metrics[objective]):
            raise Diverged(f"{objective} turned non-finite by update {self.updates:,}; lower learning_rate")
        return metrics

    @contextmanager
    def _judging(self) -> Iterator[None]:
        self.model.eval()
        with torch.no_grad(), acquire_generator(self.config.run_seed):
            yield

    def _on_learners(self, function: Callable[..., Any], first_only: bool = False) -> list[Any]:
        """Call `function(learner)`. RLlib's own way waits for all, even for those that wait for a lost one."""
        if self.learner_group.is_local:
            return [function(self.learner_group._learner)]
        actors = self.learner_group._workers
        calls = [actor.apply.remote(function) for actor in (actors[:1] if first_only else actors)]
        try:
            return ray.get(calls)
        except RayError as error:
            # A lost learner makes the others fail too, and their errors can come first.
            waiting = 0 if isinstance(error, RayActorError) else LOSS_SECONDS
            ended, _ = ray.wait(calls, num_returns=len(calls), timeout=waiting)
            lost = isinstance(error, RayActorError) or any(map(_is_lost, ended))
            for actor in actors:
                ray.kill(actor)
            if lost:
                raise LearnerLost from None
            raise error.cause if isinstance(error, RayTaskError) else error from error

    def _fetch_weights(self) -> None:
        (state,) = self._on_learners(lambda learner: learner.module[DEFAULT_MODULE_ID].get_state(), first_only=True)
        self._module.set_state(state)

    def load_parameters(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Start from the parameters in a `state_dict`. Buffers stay, since scalers must match this run's data."""
        self.model.load_state_dict({name: weights[name] for name, _ in self.model.named_parameters()}, strict=False)
        state = {COMPONENT_RL_MODULE: {DEFAULT_MODULE_ID: self._module.get_state()}}
        self._on_learners(lambda learner: learner.set_state(state))

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> Any:
        return self._module

    # The whole state passes through this process, so that a checkpoint can go to any filesystem from any node.
    def get_checkpointable_components(self) -> list[Any]:
        return []

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        parts = [COMPONENT_RL_MODULE, COMPONENT_OPTIMIZER]
        (state,) = self._on_learners(lambda learner: learner.get_state(parts), first_only=True)
        return {"learner": {part: state[part] for part in parts}, "training_iteration": self.iteration}

    def set_state(self, state: dict[str, Any]) -> None:
        learned = state["learner"]
        self._on_learners(lambda learner: learner.set_state(learned))
        self._fetch_weights()
        self.updates, self._iteration = learned[COMPONENT_OPTIMIZER]["updates"], state["training_iteration"]

    def restore_from_path(self, path: Any, *args: Any, **kwargs: Any) -> None:
        Checkpointable.restore_from_path(self, path, *args, **kwargs)  # Algorithm's goes on to sync env runners


def algorithm_class(name: str) -> type[OfflineAlgorithm]:
    """The RLlib Algorithm for a registered name or `FILE.py:Class`, as `tune.Tuner` takes it."""
    return _create_algorithm_class(absolute_plugin(name))


@cache  # by absolute name: after a change of directory, a relative one names another file
def _create_algorithm_class(name: str) -> type[OfflineAlgorithm]:
    return type(f"{find_algorithm(name).__name__}Algorithm", (OfflineAlgorithm,), {"algorithm": name})
