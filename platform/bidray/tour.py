"""`bidray quickstart`: the main job from end to end, at a size that takes a few minutes."""

from functools import partial
from os import PathLike
from shlex import quote
from typing import Any

from bidray import actors, cluster, console
from bidray.evaluation import evaluate
from bidray.policies import BASELINES
from bidray.simulation import simulate
from bidray.sweeps import sweep
from bidray_envs.storage import Location, claim

DAYS = 150
UPDATES = {"gave": 2_000, "iql": 7_000}
TRIALS, TRIAL_UPDATES = 4, 300


def quickstart(out: str | PathLike[str], *, address: str | None = None) -> dict[str, Any]:
    """Simulate a market, train GAVE and IQL, sweep GAVE, and return `evaluate`'s answer with the `next` commands."""
    root = Location.of(out)
    data, swept = str(root / "data"), str(root / "sweep")
    gave, iql = (str(root / name) for name in UPDATES)
    with claim(root), cluster.connect(address):
        console.note(f"1/4 simulating {DAYS} days of 48 advertisers and 500,000 impressions")
        simulate("sparse", days=DAYS, out=data)
        console.note("2/4 training GAVE and IQL side by side")
        for (name, _), run in actors.spread(partial(console.quietly, _train, root), UPDATES.items()):
            console.note(f"{name}: {run['best']['score']:.3f} of the optimum on the validation days")
        console.note("3/4 sweeping GAVE's value loss, in short trials")
        sweep("gave-value-loss", data, swept, trials=TRIALS, seeds=1, retrain=0, updates=TRIAL_UPDATES)
    console.note("4/4 replaying the test days")
    answer = evaluate([gave, iql, swept, *BASELINES], data)
    runs, on_data = f"{quote(gave)} {quote(iql)}", f"--data {quote(data)}"
    return answer | {
        "path": str(root),
        "next": [
            f"tensorboard --logdir {quote(str(root))}",
            f"bidray report {runs} {quote(swept)} {on_data} --out {quote(str(root / 'report.html'))}",
            f"bidray evaluate {runs} pid {on_data} --protocol market",
            f"bidray train replay-gradient {on_data} --out {quote(str(root / 'replay-gradient'))}",
        ],
    }


def _train(root: Location, task: tuple[str, int]) -> dict[str, Any]:
    from bidray.training import train

    name, updates = task
    return train(name, root / "data", root / name, resume=True, updates=updates, validations=5)
