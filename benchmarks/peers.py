"""IQL's updates a second in bidray, RLlib's stock IQL and d3rlpy: the same transitions, 2 x 256 nets, batches of 256.

    python benchmarks/peers.py bidray|rllib|d3rlpy DATASET TRANSITIONS.npz

Each trains through its own usual entry point, on one thread, and prints the CPU and wall seconds of an update after a
warm-up. `bidray` also writes the transitions, so it goes first. d3rlpy pins another Gymnasium than Ray does, so it
needs an interpreter of its own, and this file imports bidray late.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from statistics import median

import numpy as np
import psutil
import torch

HIDDEN, BATCH = [256, 256], 256
ROUNDS, UPDATES, EPISODES = 5, 200, 1_000


def clock() -> np.ndarray:
    """The CPU time of this process and all that it started, and the wall time."""
    me = psutil.Process()
    return np.array([sum(sum(each.cpu_times()[:2]) for each in [me, *me.children(True)]), time.perf_counter()])


def per_update(train: Callable[[int], object]) -> dict[str, float]:
    """`train(count)` makes so many updates. What a call costs besides is measured with few, and taken off."""

    def seconds(count: int) -> np.ndarray:
        started = clock()
        train(count)
        return clock() - started

    seconds(UPDATES // 4)
    cpu, wall = np.transpose([seconds(UPDATES + UPDATES // 4) - seconds(UPDATES // 4) for _ in range(ROUNDS)])
    return {"cpu": median(cpu) / UPDATES, "wall": median(wall) / UPDATES}


def ours(dataset: str, file: str, scratch: str) -> dict[str, float]:
    import bidray
    from bidray_algos.iql import Iql, IqlSettings
    from bidray_algos.model import Source

    data = Iql.open_data(IqlSettings(), Source(dataset))
    np.savez(file, **{name: data.steps[name][:EPISODES] for name in ("features", "action", "reward")})
    settings = {"hidden": HIDDEN, "batch_size": BATCH, "validations": 1}
    return per_update(
        lambda count: bidray.train("iql", dataset, tempfile.mkdtemp(dir=scratch), updates=count, **settings)
    )


def logged(file: str) -> dict[str, np.ndarray]:
    arrays = np.load(file)
    features, (episodes, ticks) = arrays["features"].reshape(-1, arrays["features"].shape[-1]), arrays["action"].shape
    return {
        "obs": features,
        "new_obs": np.roll(features, -1, 0),
        "actions": (arrays["action"].reshape(-1, 1) / 4).clip(-0.99, 0.99),
        "rewards": arrays["reward"].ravel(),
        "terminateds": np.tile(np.arange(ticks) == ticks - 1, episodes),
    }


def d3rlpy(_: str, file: str, scratch: str) -> dict[str, float]:
    import d3rlpy

    rows, nets = logged(file), d3rlpy.models.VectorEncoderFactory(HIDDEN)
    data = d3rlpy.dataset.MDPDataset(rows["obs"], rows["actions"], rows["rewards"], rows["terminateds"])
    encoders = {f"{part}_encoder_factory": nets for part in ("actor", "critic", "value")}
    learner = d3rlpy.algos.IQLConfig(batch_size=BATCH, **encoders).create()
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    return per_update(lambda count: learner.fit(data, count, count, **quiet))


def rllib(_: str, file: str, scratch: str) -> dict[str, float]:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from gymnasium.spaces import Box
    from ray.rllib.algorithms.iql import IQLConfig
    from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
    from ray.rllib.core.models.base import ENCODER_OUT
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec

    from bidray import cluster
    from bidray_algos.networks import mlp

    rows = logged(file)
    pq.write_table(pa.table({name: list(column) for name, column in rows.items()}), f"{scratch}/rows.parquet")
    inputs = rows["obs"].shape[1]

    class PlainQ(torch.nn.Module):
        """In place of the stock Q encoder, which is five times as large."""

        def __init__(self) -> None:
            super().__init__()
            self.net = mlp(inputs + 1, HIDDEN)[:-1]

        def forward(self, batch: dict) -> dict:
            return {ENCODER_OUT: self.net(torch.cat([batch["obs"], batch["actions"]], -1))}

    class Catalog(SACCatalog):
        def build_qf_encoder(self, framework: str) -> PlainQ:
            return PlainQ()

    per_call = UPDATES // 4
    config = (
        IQLConfig()
        .environment(observation_space=Box(-np.inf, np.inf, (inputs,)), action_space=Box(-1, 1, (1,)))
        .offline_data(
            input_=[f"{scratch}/rows.parquet"],
            dataset_num_iters_per_learner=per_call,
            materialize_data=True,  # its quickest way: no preparing of batches while it trains
            materialize_mapped_data=True,
            map_batches_kwargs={"concurrency": 1},
        )
        .training(train_batch_size_per_learner=BATCH, tau=0.005)
        .rl_module(
            rl_module_spec=RLModuleSpec(catalog_class=Catalog),
            model_config={"fcnet_hiddens": HIDDEN, "fcnet_activation": "relu", "head_fcnet_hiddens": []},
        )
    )
    with cluster.connect():
        algorithm = config.build_algo()
        steps = []
        algorithm.learner_group._learner.get_optimizer("default_policy", "value").register_step_post_hook(
            lambda *_: steps.append(1)
        )

        def train(count: int) -> None:
            stop = len(steps) + count
            while len(steps) < stop:
                algorithm.train()
            assert len(steps) == stop

        figures = per_update(train)
        algorithm.stop()
        return figures


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        figures = {"bidray": ours, "rllib": rllib, "d3rlpy": d3rlpy}[sys.argv[1]](*sys.argv[2:], folder)
    print(json.dumps(figures))
