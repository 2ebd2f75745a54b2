"""The folder of a sweep. Reading it needs neither Ray nor torch.

sweep.json                 the sweep file as resolved, and every trial; only the driver writes it
best.yaml                  the winner's settings, as `train --config` takes them
policy/                    the winner's best policy on the validation days
source/                    a copy of a user's algorithm, and of the user's modules that it imports
trials/NNN/seed-S/         an ordinary run folder per trial and seed
trials/NNN/score/          the trial's score by update, and its row of TensorBoard's HParams tab
retrained/NAME/seed-S/     runs of the winner and the defaults on fresh seeds
"""

from collections.abc import Mapping, Sequence
from typing import Any

from bidray.plugin_sources import get_durable_name
from bidray.runs import POLICY, Where
from bidray_envs.formats import SWEEP
from bidray_envs.storage import Location

BEST_CONFIG = "best.yaml"
SCORE_EVENTS = "score"

NOISE_VERDICTS = {True: "yes", False: "not confirmed", None: None}  # by `beyond_noise`

Trial = dict[str, Any]


def new_trial(folder: str, config: Mapping[str, Any], seeds: Sequence[int]) -> Trial:
    """`curve` gets one point per validation: the share of the updates made, and each seed's best score so far."""
    progress: Trial = {"status": "unfinished", "score": None, "scores": None, "updates": 0, "curve": [], "error": None}
    return {"folder": folder, "config": dict(config), "seeds": list(seeds), **progress}


def run_folders(trial: Mapping[str, Any]) -> list[str]:
    """Each seed's run, relative to the sweep."""
    return [f"{trial['folder']}/seed-{seed}" for seed in trial["seeds"]]


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    """Finished trials by score, then the rest."""
    return sorted(trials, key=lambda t: (t["status"] != "finished", t["score"] is None, -(t["score"] or 0)))


def sweep_summary(where: Where) -> dict[str, Any]:
    """What `inspect` and `sweep` report.

    `trials` are ranked. Each has its number `trial`, `config`, `score` (the mean of `scores`, by seed) and `status`:
    finished, stopped, diverged, failed or unfinished. `importance` and `test` are None until the sweep has finished.
    """
    folder = Location.of(where)
    record = SWEEP.read(folder)
    files = {"policy": POLICY, "best_config": BEST_CONFIG}
    return {
        "kind": "sweep",
        "path": str(folder),
        **{key: str(folder / name) if record["best"] else None for key, name in files.items()},
        "objective": record["facts"]["objective"],
        **record,
        "algorithm": get_durable_name(record, folder),
        "trials": ranked(record["trials"]),
    }
