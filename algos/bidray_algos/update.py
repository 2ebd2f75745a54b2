"""The gradient updates of any `Model`, without Ray.

The batch, the random draws and the learning rate of an update follow from (seed, rank, update counter). So a run
gives the same weights however it is cut into calls, and a checkpoint needs no generator state.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from bidray_algos.model import Batch, Losses, Model, TrainSettings
from bidray_algos.seeding import acquire_generator
from bidray_envs.errors import BidrayError

GRAPH_WARM_UPS = 3


class Diverged(BidrayError):
    """A loss or a weight is no longer finite."""


def build_model(model_type: type[Model], settings: TrainSettings, facts: dict[str, Any], seed: int) -> Model:
    """A model whose initial weights depend on `seed` alone."""
    with acquire_generator(seed):
        return model_type(settings, facts)


def learning_rate_factor(settings: TrainSettings, update: int) -> float:
    """The share of the peak learning rate at an update, counted from 0."""
    warmup = int(settings.warmup * settings.updates)
    if update < warmup:
        return (update + 1) / warmup
    if settings.schedule == "constant":
        return 1.0
    return 0.5 + 0.5 * math.cos(math.pi * min(1.0, (update - warmup) / max(1, settings.updates - warmup)))


def total_loss(losses: Losses, weights: Mapping[str, float]) -> torch.Tensor:
    return torch.stack([loss * weights[name] if name in weights else loss for name, loss in losses.items()]).sum()


class Updater:
    """Trains `model` in place. Data-parallel learners pass their synchronising wrapper of the model as `forward`."""

    def __init__(
        self,
        model: Model,
        seed: int,
        rank: int = 0,
        device: str | torch.device = "cpu",
        *,
        threads: int = 1,
        forward: Callable[[Batch], Losses] | None = None,
    ) -> None:
        torch.set_num_threads(threads)  # sums round differently on several threads
        self.device = torch.device(device)
        self.model, self.seed, self.rank = model.to(self.device), seed, rank
        self.updates = 0
        self._cuda = self.device.type == "cuda"
        self._captures = self._cuda and forward is None
        self._forward = forward or model
        if self._captures and model.compiles:
            torch.compiler.reset()  # an earlier trial's graph would turn this one's settings into host tensors
            self._forward = torch.compile(model, dynamic=False)
        self._replay: Callable[[Batch], Losses] | None = None
        self._loss_weights = model.loss_weights()
        self.optimizer = torch.optim.AdamW(
            model.parameter_groups(),
            lr=model.settings.learning_rate,
            weight_decay=model.settings.weight_decay,
            fused=True,
            capturable=self._captures,
        )
        groups = self.optimizer.param_groups
        self._peaks = [group["lr"] for group in groups]
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        if self._captures:
            for group in groups:
                group["lr"] = torch.tensor(group["lr"], device=self.device)

    def run(self, data: Any, count: int) -> dict[str, float]:
        """Make `count` updates and return the mean of each loss. Raises `Diverged` if anything is not finite."""
        self.model.train()
        losses: Losses = {}
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        with acquire_generator(devices=[self.device] if self._cuda else []):
            for _ in range(count):
                batch = self.model.sample(data, self._begin())
                if self._captures and self._replay is None:
                    self._replay = self._capture(batch)
                    self._begin()
                losses = (self._replay or self._step)(batch)
                total = total + torch.stack(list(losses.values()))
                self.updates += 1
        means = dict(zip(losses, (total / count).reshape(-1).tolist(), strict=False))
        broken = [f"the {name} loss" for name, mean in means.items() if not math.isfinite(mean)]
        if broken or not all(parameter.isfinite().all() for parameter in self._parameters):
            raise Diverged(
                f"{broken[0] if broken else 'a weight'} turned non-finite by update {self.updates:,}; "
                "lower learning_rate or set max_grad_norm"
            )
        return means

    def state_dict(self) -> dict[str, Any]:
        """All that resuming needs besides the model's own `state_dict`."""
        state = self.optimizer.state_dict()["state"]
        moments = {key: {name: part.cpu().clone() for name, part in parts.items()} for key, parts in state.items()}
        return {"updates": self.updates, "moments": moments}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates = state["updates"]
        moments = {key: {name: part.clone() for name, part in parts.items()} for key, parts in state["moments"].items()}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        self._replay = None  # it refers to the replaced tensors

    def _begin(self) -> np.random.Generator:
        """Set the learning rates and torch's seed for the next update, and return its NumPy generator."""
        factor = learning_rate_factor(self.model.settings, self.updates)
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            if self._captures:
                group["lr"].fill_(peak * factor)
            else:
                group["lr"] = peak * factor
        rng = np.random.default_rng((self.seed, self.rank, self.updates))
        seed = int(rng.bit_generator.random_raw())
        torch.default_generator.manual_seed(seed)
        if self._cuda:
            torch.cuda.manual_seed(seed)
        return rng

    def _step(self, batch: Batch) -> Losses:
        for parameter in self._parameters:  # zero_grad's bookkeeping costs 2% of a small net's update
            parameter.grad = None
        if self._cuda:
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                losses = self._forward({name: tensor.to(self.device) for name, tensor in batch.items()})
        else:
            losses = self._forward(batch)
        total_loss(losses, self._loss_weights).backward()
        if self.model.settings.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self._parameters, self.model.settings.max_grad_norm, foreach=True)
        self.optimizer.step()
        with torch.no_grad():
            self.model.after_update()
        return {name: loss.detach() for name, loss in losses.items()}

    def _capture(self, example: Batch) -> Callable[[Batch], Losses]:
        """Record a whole update as one CUDA graph. The warm-up updates that recording needs are undone."""
        inputs = {name: tensor.to(self.device, copy=True) for name, tensor in example.items()}
        weights = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        moments = {key: {n: part.clone() for n, part in parts.items()} for key, parts in self.optimizer.state.items()}
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(GRAPH_WARM_UPS):
                self._step(inputs)
        torch.cuda.current_stream().wait_stream(stream)
        self.optimizer.zero_grad()
        with torch.cuda.graph(graph, stream=stream):
            outputs = self._step(inputs)
        self.model.load_state_dict(weights)
        for key, parts in self.optimizer.state.items():
            for name, part in parts.items():
                part.copy_(moments[key][name]) if key in moments else part.zero_()

        def replay(batch: Batch) -> Losses:
            for name, tensor in batch.items():
                inputs[name].copy_(tensor)
            graph.replay()
            return outputs

        return replay
