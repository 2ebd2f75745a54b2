"""Steady rates on one core, in this process and without start-up."""

import tempfile
import time
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np
import pyarrow as pa
import torch
from measure import cpu_seconds

from bidray_algos.model import Source
from bidray_algos.policy import Policy
from bidray_algos.registry import find_algorithm
from bidray_algos.serving import Limits, ServedPolicy
from bidray_algos.update import Updater, build_model
from bidray_envs.dataset import Dataset
from bidray_envs.episodes import Episodes
from bidray_envs.market import Market, plan_parts, simulate_part
from bidray_envs.outcomes import Outcomes
from bidray_envs.replay import replay
from bidray_envs.storage import Location

Row = dict[str, Any]
ALGORITHMS = "iql gave replay-gradient bc cql vcql bcq td3bc uscb dt diffbid gave-printed".split()  # noqa: SIM905
HELD_OUT_DAYS, SERVED_CAMPAIGNS = 10, 20

torch.set_num_threads(1)
pa.set_cpu_count(1)


def market_day(market: Market, curves: bool, days: int = 20) -> float:
    """CPU seconds a day, its bidders and its Parquet files included."""
    with tempfile.TemporaryDirectory() as folder:
        simulate = partial(simulate_part, market, 0, root=Location.of(folder), curves=curves, impressions=False)
        simulate(range(1))
        return float(np.median([cpu_seconds(partial(simulate, part)) / len(part) for part in plan_parts(market, days)]))


@cache
def trained(algorithm: str, data: str, updates: int = 20) -> tuple[Policy, float]:
    """A briefly trained policy of the default size, and the CPU seconds of an update."""
    kind = find_algorithm(algorithm)
    settings = kind.settings_type.parse({"updates": updates + 2})
    opened = kind.open_data(settings, Source(data))
    updater = Updater(model := build_model(kind, settings, kind.describe(opened), 0), 0)
    updater.run(opened, 2)
    seconds = cpu_seconds(partial(updater.run, opened, updates)) / updates
    return model.policy(), seconds


@cache
def held_out(data: str) -> Episodes:
    dataset = Dataset.open(data)
    return dataset.load(dataset.split("test")[:HELD_OUT_DAYS], curves=True)


def _decisions(policy: ServedPolicy, episodes: Episodes) -> list[float]:
    """The CPU milliseconds of each `decide` and `record`, for one campaign at a time."""
    played, times = replay(policy, episodes := episodes[:SERVED_CAMPAIGNS]), []
    for row in range(len(episodes)):
        day = policy.start(episodes.budget[row], episodes.target[row])
        for t in range(episodes.ticks):
            totals = {name: getattr(played, name)[row, t] for name in ("spend", "expected", "wins", "mean_price")}
            started = time.process_time()
            day.decide(played.mean_value[row, t], played.impressions[row, t])
            day.record(**totals)
            times.append(1e3 * (time.process_time() - started))
    return times


def algorithms(data: str, names: list[str] = ALGORITHMS) -> Iterator[Row]:
    episodes = held_out(data)
    for name in names:
        policy, update = trained(name, data)
        decisions = _decisions(ServedPolicy(policy, Limits()), episodes)
        seconds = min(cpu_seconds(partial(Outcomes.replayed, policy, episodes)) for _ in range(2))
        yield {
            "algorithm": name,
            "update ms": 1e3 * update,
            "replayed advertiser-days a second": len(episodes) / seconds,
            "decision ms": np.median(decisions),
            "99% ms": np.quantile(decisions, 0.99),
        }


def steps_a_second(name: str, count: int, **arguments: Any) -> float:
    """Of a vector environment. A step that only resets takes time, and is not counted."""
    batch, rng = gymnasium.make_vec(f"bidray/{name}-v0", count, **arguments), np.random.default_rng(0)
    batch.reset(seed=0)
    batch.step(np.zeros((count, 1)))  # loads the compiled code
    taken, started = 0, time.process_time()
    while True:
        taken += count * (stepped := "budget" not in batch.step(rng.uniform(-1, 0.3, (count, 1)))[-1])
        if not stepped and time.process_time() > started + 0.5:
            return taken / (time.process_time() - started)
