"""What training costs over a plain torch loop, and how soon a sweep's next trial starts.

python benchmarks/training.py DATASET [updates|trials]
"""

import sys
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from measure import cpu_seconds

import bidray
from bidray_algos.iql import Iql, IqlSettings
from bidray_algos.model import Source

ROUNDS, UPDATES = 5, 300
SETTINGS = IqlSettings()
INTERVAL = SETTINGS.updates // SETTINGS.validations  # what a default run makes between two validations


def plain_loop(model: Iql, table: dict[str, torch.Tensor], fused: bool | None) -> None:
    """The same nets and losses on tensors in memory, with no schedule, check, validation or checkpoint."""
    optimizer = torch.optim.AdamW(model.parameter_groups(), fused=fused)
    for _ in range(UPDATES):
        rows = torch.randint(len(table["action"]), (SETTINGS.batch_size,))
        optimizer.zero_grad()
        sum(model({name: column[rows] for name, column in table.items()}).values()).backward()
        optimizer.step()
        with torch.no_grad():
            model.after_update()


def updates(dataset: str, scratch: Path) -> None:
    torch.set_num_threads(1)
    data = Iql.open_data(SETTINGS, Source(dataset))
    table = data.transitions(len(data) * data.ticks, np.random.default_rng(0))
    bidray.train("iql", dataset, scratch / "warm-up", updates=1)
    times: dict[str, list[float]] = {}
    for turn in range(ROUNDS):
        train = partial(bidray.train, "iql", dataset, validations=1)
        contenders = {
            "plain loop, default AdamW": partial(plain_loop, Iql(SETTINGS, data.facts()), table, None),
            "plain loop, fused AdamW": partial(plain_loop, Iql(SETTINGS, data.facts()), table, True),
            "train": partial(train, scratch / f"run-{turn}", updates=UPDATES),
            "fixed": partial(train, scratch / f"empty-{turn}", updates=1),
        }
        for name, work in contenders.items():
            times.setdefault(name, []).append(cpu_seconds(work))
    rounds = {name: np.array(seconds) for name, seconds in times.items()}
    fixed = np.median(rounds.pop("fixed"))  # building the Algorithm, one validation, checkpoint and export
    rounds["train, updates alone"] = alone = rounds.pop("train") - fixed
    rounds["train, with its validations"] = alone + fixed * UPDATES / INTERVAL
    print(f"IQL, {ROUNDS} interleaved rounds of {UPDATES} updates: CPU ms an update, and against the fused loop")
    for name, seconds in rounds.items():
        ratios = seconds / rounds["plain loop, fused AdamW"]
        spread = f"({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"{name:30} {median(seconds) / UPDATES * 1e3:6.2f} {median(ratios):6.2f}x {spread}")


def trials(dataset: str, scratch: Path) -> None:
    sweep = bidray.sweep("gave-value-loss", dataset, scratch / "sweep", trials=10, retrain=0, updates=10, validations=1)
    ordered = sorted(sweep["trials"], key=lambda trial: (trial["worker"], trial["started"]))
    gaps = [new["started"] - old["ended"] for old, new in pairwise(ordered) if old["worker"] == new["worker"]]
    print(f"GAVE, 2 seeds: {len(ordered)} trials in {len(ordered) - len(gaps)} processes")
    print(f"from a trial's end to the next one's first update: median {median(gaps):.2f} s, at most {max(gaps):.2f} s")


if __name__ == "__main__":
    for name in sys.argv[2:] or ["updates", "trials"]:
        with TemporaryDirectory() as folder:
            {"updates": updates, "trials": trials}[name](sys.argv[1], Path(folder))
