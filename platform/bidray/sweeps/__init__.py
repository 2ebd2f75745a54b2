"""`bidray sweep`: search an algorithm's settings with Ray Tune."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from bidray.runs import Where
from bidray.sweeps.record import sweep_summary
from bidray_envs.settings import Config, layered
from bidray_envs.storage import Location

__all__ = ["sweep", "sweep_summary"]


def sweep(
    name_or_file: str | PathLike[str] | Mapping[str, Any],
    data: Where,
    out: Where,
    *,
    trials: int | None = None,
    seeds: int | None = None,
    seed: int | None = None,
    retrain: int | None = None,
    concurrency: int | None = None,
    gpus: float | None = None,
    eval_data: Where | None = None,
    resume: bool = False,
    config: Config = None,
    address: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Run a built-in sweep, a sweep file or a mapping with such a file's keys into `out`, and return `sweep_summary`.

    `trials` to `gpus` replace the file's keys of those names; `retrain=0` skips the comparison on the test days.
    `settings`, and below them `config`, pin settings of the algorithm, which the search then leaves alone.
    """
    from bidray.sweeps.driver import run_sweep
    from bidray.sweeps.spec import load_spec
    from bidray.trainer import source_of

    given = {
        "trials": trials,
        "seeds": seeds,
        "seed": seed,
        "retrain": retrain,
        "concurrency": concurrency,
        "gpus": gpus,
    }
    options = {key: value for key, value in given.items() if value is not None}
    spec = load_spec(name_or_file, options, layered(config, settings))
    run_sweep(spec, source_of(data, eval_data), Location.of(out), resume, address)
    return sweep_summary(out)
