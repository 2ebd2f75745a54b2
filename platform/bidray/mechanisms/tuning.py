"""`bidray mechanism tune` and `frontier`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from bidray import console, runs
from bidray.mechanisms.evaluation import Bench, EvaluationSettings, Measures
from bidray.mechanisms.loading import load, open_saved
from bidray.runs import Where
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError, unknown
from bidray_envs.formats import FRONTIER, MECHANISM
from bidray_envs.intervals import ratio_interval
from bidray_envs.mechanisms import metrics, stored
from bidray_envs.mechanisms.draw import draw_requests, training_days
from bidray_envs.mechanisms.ranked import Ranked, Ugsp
from bidray_envs.mechanisms.tuning import UgspSettings, tune_ugsp
from bidray_envs.seen import compute_signatures
from bidray_envs.settings import Config, layered
from bidray_envs.storage import Location, claim

WEIGHTS = (0.0, 0.25, 0.5, 0.75)
MAX_RUNS = 1_000


def tune(data: Where, out: Where, *, config: Config = None, **settings: Any) -> dict[str, Any]:
    """Search uGSP's terms on the training days, and save the best on the validation days in `out`."""
    return _tune(Dataset.open(data), Location.of(out), UgspSettings.parse(layered(config, settings)))


def _tune(dataset: Dataset, folder: Location, settings: UgspSettings, resume: bool = False) -> dict[str, Any]:
    train_days, validation_days = training_days(dataset), dataset.split("validation")
    train, validation = (draw_requests(dataset, days, settings) for days in (train_days, validation_days))
    seen_days = compute_signatures(dataset, [*train_days, *validation_days])
    gsp = metrics.baseline(validation)
    with claim(folder, resume):
        found = tune_ugsp(train, validation, settings)
        facts = {"terms": asdict(found), "fingerprint": dataset.fingerprint(), "seen": seen_days}
        stored.write(folder, "ugsp", settings, facts, {})
    reached = metrics.means(validation, found.run(validation))
    summary = {f"{name}_over_gsp": reached[name] / gsp[name] for name in metrics.METRICS}
    summary["objective"] = settings.objective(reached, gsp)
    return {"kind": "ugsp", "path": str(folder), "terms": facts["terms"], "validation": summary}


def frontier(
    data: Where,
    out: Where,
    *,
    metric: str = "ctr",
    weights: Sequence[float] = WEIGHTS,
    seeds: int = 3,
    resume: bool = False,
    config: Config = None,
    **settings: Any,
) -> dict[str, Any]:
    """For each weight on `metric`, the rest on revenue: tune uGSP, train Deep GSP, and judge both on the test days.

    A point's `lead` is Deep GSP's objective at exact prices less uGSP's. uGSP was tuned for that same objective, so
    a positive lead puts the point above all of uGSP's curve. `settings` are Deep GSP's.
    """
    from bidray.training import train
    from bidray_algos.mechanisms.deep_gsp import DeepGspSettings

    given, weights = layered(config, settings), sorted(set(map(float, weights)))
    _check(metric, weights, seeds, given)
    mixes = [
        {**dict.fromkeys(metrics.Mix.model_fields, 0), "rpm_weight": 1 - w, f"{metric}_weight": w} for w in weights
    ]
    shared, dataset, root = DeepGspSettings.parse(given), Dataset.open(data), Location.of(out)
    bench = Bench(dataset, dataset.split("test"), EvaluationSettings.parse(shared.auction(), {"regret_probes": 0}))
    gsp = bench.row([bench.measure(Ugsp())])
    asked = {
        "metric": metric,
        "weights": weights,
        "seeds": seeds,
        "fingerprint": dataset.fingerprint(),
        "settings": shared.model_dump(mode="json", exclude=set(metrics.Mix.model_fields)),
    }
    with runs.resumable(root, FRONTIER.file, resume):
        if FRONTIER.is_in(root):
            earlier = FRONTIER.read(root)
            runs.require_same(root, {key: earlier.get(key) for key in asked}, asked)
        result = {"kind": "frontier", "path": str(root), "data": str(dataset.root), "days": bench.days, **asked}
        FRONTIER.write(root, result | {"gsp": gsp, "points": None})
        points = []
        for weight, mix in zip(weights, mixes, strict=True):
            console.note(f"weight {weight} on {metric}")
            tuned, objective = root / f"ugsp-{weight}", UgspSettings.parse(shared.auction(), mix)
            if not MECHANISM.is_in(tuned):
                _tune(dataset, tuned, objective, resume=True)
            trained = [root / f"deep-gsp-{weight}-seed-{seed}" for seed in range(seeds)]
            for seed, folder in enumerate(trained):
                train("deep-gsp", dataset.root, folder, seed=seed, resume=resume, config=given | mix)
            points.append({"weight": weight, **_point(bench, objective, tuned, trained)})
        notes = bench.describe_overlaps({"each mechanism": open_saved(trained[0]).seen})
        result |= {"gsp": gsp, "points": points, "notes": notes}
        FRONTIER.write(root, result)
    return result


def _check(metric: str, weights: Sequence[float], seeds: int, settings: Mapping[str, Any]) -> None:
    if metric not in metrics.METRICS[1:]:
        raise unknown("metric to trade against revenue", metric, metrics.METRICS[1:])
    if not weights or not all(0 <= weight <= 1 for weight in weights):
        raise BidrayError("--weights takes numbers from 0 to 1, such as 0,0.25,0.5")
    if not 1 <= seeds * len(weights) <= MAX_RUNS:
        raise BidrayError(f"--seeds times the number of weights must be between 1 and {MAX_RUNS:,}")
    if fixed := settings.keys() & metrics.Mix.model_fields.keys():
        raise BidrayError(f"a frontier sets {min(fixed)} itself; use --metric and --weights")


def _point(bench: Bench, mix: metrics.Mix, tuned: Location, trained: Sequence[Location]) -> dict[str, Any]:
    scale = {name: bench.gsp[name].mean() for name in metrics.METRICS}

    def judge(folder: Location) -> tuple[Measures, np.ndarray]:
        mechanism = load(folder)
        assert isinstance(mechanism, Ranked)
        return bench.measure(mechanism), mix.objective(bench.earnings(mechanism.run_exactly(bench.requests)), scale)

    (ugsp, to_beat), (deep, reached) = judge(tuned), zip(*map(judge, trained), strict=True)
    lead, interval = ratio_interval(np.array(reached) - to_beat, np.ones(len(to_beat)))
    return {"ugsp": bench.row([ugsp]), "deep_gsp": bench.row(deep), "lead": lead, "lead_interval": interval}
