"""A served policy as one ONNX file: raw features and memory in; the bounded multiplier and new memory out.

The file's metadata holds the feature definitions, the memory at the start of a day and one worked episode.
"""

import json
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bidray_algos.serving import ServedPolicy
from bidray_algos.serving.guard import Guard
from bidray_envs.errors import BidrayError
from bidray_envs.extras import require
from bidray_envs.features import FEATURES

FORMAT_VERSION = 1
METADATA_KEY = "bidray"
TOLERANCE = 1e-4  # relative
_BUDGETS = (1.0, 0.6, 1.5)  # of the campaigns that the file is checked on, over the usual; the first is kept in it
_WARM_TICKS = 2  # torch takes a dimension of 0 or 1 for a constant, so the traced memory has to be longer

Step = dict[str, Any]


class _Graph(nn.Module):
    def __init__(self, policy: ServedPolicy) -> None:
        super().__init__()
        self.network, self.guard = policy.network, Guard(policy.network.scaler, policy.guard.limits, torch)

    def start(self, campaigns: int) -> list[Tensor]:
        return [self.guard.start(campaigns), *self.network.actor.start(campaigns)]

    def forward(self, observation: Tensor, memory: list[Tensor]) -> tuple[Tensor, ...]:
        observation, valid = self.guard.clean(observation)
        wanted, kept = self.network(observation, memory[1:])
        return *self.guard.serve(wanted, observation, valid, memory[0]), *kept


def to_onnx(policy: ServedPolicy) -> tuple[bytes, dict[str, Any]]:
    """The file, checked in ONNX Runtime against `policy` over whole days, and the guide that its metadata holds."""
    require("onnx", "onnx", "onnxscript", "onnxruntime")
    graph, steps = _Graph(policy).eval(), list(_worked_days(policy))
    start = {f"memory_{index}": tensor.numpy() for index, tensor in enumerate(graph.start(1))}
    try:
        model = _convert(graph, torch.tensor(steps[0]["features"], dtype=torch.float32), list(start))
        difference = _difference(model.SerializeToString(), start, steps)
    except Exception as error:  # the exporter and the runtime have many kinds, and any actor may provoke one
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise _refusal(policy, f"{type(error).__name__}: {cause}") from error
    if not difference <= TOLERANCE:
        raise _refusal(policy, f"its multipliers would differ by a share of {difference:.2g}")
    guide = {
        "format": "bidray-onnx",
        "version": FORMAT_VERSION,
        "algorithm": policy.about.get("algorithm"),
        "ticks": policy.ticks,
        "features": [{"name": name, "meaning": meaning} for name, meaning in FEATURES.items()],
        "limits": policy.guard.limits.model_dump(),
        "training_ranges": policy.familiar.ranges,
        "memory": [
            {"name": name, "dtype": str(array.dtype), "shape": array.shape[1:], "start": array.ravel().tolist()}
            for name, array in start.items()
        ],
        "episode": [{name: column[0].tolist() for name, column in step.items()} for step in steps],
        "difference": difference,
    }
    model.metadata_props.add(key=METADATA_KEY, value=json.dumps(guide, allow_nan=False))
    return model.SerializeToString(), guide


def _refusal(policy: ServedPolicy, cause: str) -> BidrayError:
    kind = policy.network.actor.kind
    return BidrayError(f"this {kind} policy cannot be exported to ONNX ({cause}); serve it with bidray.load_policy")


def _worked_days(policy: ServedPolicy) -> Iterator[Step]:
    """Campaigns of the usual size in a made-up market, where spend grows with the square of the multiplier."""
    scaler, ticks = policy.network.scaler, policy.ticks
    usual, unit = dict(zip(scaler.names, scaler.mean.tolist(), strict=True)), policy.guard.typical_multiplier
    ones, traffic = np.ones(len(_BUDGETS)), scaler.traffic[:ticks, 0].numpy().astype(float).round()
    budget = unit * math.exp(usual["budget"]) * np.array(_BUDGETS)
    target, left = ones * unit * (usual["has_target"] >= 0.5), budget
    day = policy.start(budget, target)
    for tick, count in enumerate(traffic):
        value = math.exp(usual["value_level"] + 0.2 * math.sin(tick))
        price = unit * value * math.exp(usual["price"])
        multiplier = day.decide(value, count).multiplier
        spend = np.minimum(budget[0] * count / max(traffic.sum(), 1) * (multiplier / unit) ** 2, left)
        expected = spend / np.where(multiplier > 0, 0.8 * multiplier, 1)
        wins = np.minimum(np.round(expected / (1.5 * value)), count)
        totals = {"spend": spend, "expected": expected, "conversions": expected.round(), "wins": wins}
        totals["mean_price"], left = ones * price, left - spend
        told = {"mean_value": ones * value, "impressions": ones * count}
        yield told | {"features": day.observation, "multiplier": multiplier} | totals
        day.record(**totals)


def _convert(graph: _Graph, observation: Tensor, names: list[str]) -> Any:
    memory = start = graph.start(len(observation))
    with torch.no_grad():
        for _ in range(_WARM_TICKS):
            memory = [tensor.contiguous() for tensor in graph(observation, memory)[2:]]
    axes = [
        {0: "campaigns"} | {axis: "past" for axis in range(1, now.ndim) if now.shape[axis] != first.shape[axis]}
        for first, now in zip(start, memory, strict=True)
    ]
    with _quiet():
        program = torch.onnx.export(
            graph,
            (observation, memory),
            input_names=["observation", *names],
            output_names=["multiplier", "fallback", *(f"next_{name}" for name in names)],
            dynamic_shapes=({0: "campaigns"}, axes),
            dynamo=True,
            verbose=False,
        )
    assert program
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own workings, such as other libraries' operators that it lacks."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _difference(model: bytes, start: dict[str, np.ndarray], steps: list[Step]) -> float:
    """The largest relative difference between the file's multipliers and the policy's, for a batch and for one."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, gaps = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]), []
    for count in (len(_BUDGETS), 1):
        memory = {name: array.repeat(count, 0) for name, array in start.items()}
        for step in steps:
            served, _, *kept = session.run(None, {"observation": step["features"][:count].astype(np.float32), **memory})
            memory, wanted = dict(zip(memory, kept, strict=True)), step["multiplier"][:count]
            gaps.append(np.abs(served - wanted) / np.where(wanted > 0, wanted, 1))
    return float(np.concatenate(gaps).max())
