"""`bidray pacing`: keep the PID controller, and learn which gains to give each campaign each day.

`explore` or `import_logs` makes a log, and `bidray.train("pid-gains", ...)` learns from it. Then `tune` chooses how to
merge its heads, `estimate` and `ab` judge it, and `table` writes a day's gains. Lifts are shares: -0.005 is 0.5% lower.
"""

from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from bidray import console
from bidray.runs import Where, write_config
from bidray_envs import seen
from bidray_envs.dataset import Dataset
from bidray_envs.day_lists import parse_days
from bidray_envs.errors import BidrayError
from bidray_envs.output import all_or_nothing, new_file
from bidray_envs.pacing import estimators, experiments
from bidray_envs.pacing.campaigns import CampaignSettings, Controller, Simulator
from bidray_envs.pacing.choice import Choice, GainPolicy
from bidray_envs.pacing.experiments import AbTest, ExploreSettings
from bidray_envs.pacing.ingest import GainLogSettings, ingest
from bidray_envs.pacing.log import Log, LogManifest, Simulation
from bidray_envs.pacing.state import ACTIONS, Days, join, take
from bidray_envs.pacing.table import SUFFIXES, lookup_table, write_table
from bidray_envs.settings import Config, Settings, layered
from bidray_envs.storage import Location
from bidray_envs.streams import check_seed

if TYPE_CHECKING:
    from bidray_algos.pacing import PidGains

__all__ = ["ab", "estimate", "explore", "import_logs", "table", "tune"]

FEW_DAYS = 10
SUPPORT_DEVIATIONS = 4.0  # how far the mean importance weight may lie from 1


class _Sizes(Settings):
    campaigns: int = Field(ge=1)
    repeats: int = Field(0, ge=0, le=1_000)
    max_spend_loss: float = Field(0.0, ge=-1, le=1)


def explore(data: Where, out: Where, *, seed: int = 0, config: Config = None, **settings: Any) -> dict[str, Any]:
    """Tune the default controller on the validation days of `data`, then log campaigns whose gains are random.

    `ExploreSettings` lists the settings. Returns the log's summary.
    """
    chosen, dataset, root = ExploreSettings.parse(layered(config, settings)), Dataset.open(data), Location.of(out)
    world = CampaignSettings.parse(chosen.model_dump(include=set(CampaignSettings.model_fields)))
    fixed = chosen.model_dump(include=set(Controller._fields), exclude_none=True)
    splits = {name: dataset.split(name) for name in ("train", "validation", "test")}
    rng, total = experiments.exploring_generator(check_seed(seed)), sum(map(len, splits.values()))
    world.check_size(chosen.campaigns)
    with all_or_nothing(root):
        with console.progress("Tuning the default gains", experiments.TUNING_EVALUATIONS) as advance:
            validation = Simulator(dataset, "validation", world)
            controller = experiments.tune_controller(validation, fixed, chosen.tuning_campaigns, seed, advance)
        groups, count = list[Days](), 0
        with console.progress("Exploring days", total) as advance:
            for name, days in splits.items():
                simulator = validation if name == "validation" else Simulator(dataset, name, world)
                size = max(1, round(chosen.campaigns * len(days) / total))
                group = experiments.explore(simulator, controller, simulator.draw(size, rng), rng)
                groups.append(group | {"campaign": group["campaign"] + count})
                count += size
                advance(len(days))
        simulation = Simulation(campaigns=world, controller=controller)
        signatures = dict(zip(dataset.days, seen.compute_signatures(dataset, dataset.days), strict=True))
        manifest = LogManifest(step=world.step, splits=splits, simulation=simulation, signatures=signatures)
        log = Log.write(root, manifest, join(groups), [str(number) for number in range(count)])
    return log.summary() | {"notes": [note] if (note := dataset.split_note) else []}


def import_logs(files: Where | Iterable[Where], out: Where, *, config: Config = None, **options: Any) -> dict[str, Any]:
    """Import your own exploration log from files, folders or archives. `GainLogSettings` lists the options."""
    return ingest(files, Location.of(out), GainLogSettings.parse(layered(config, options)))


def estimate(
    policy: Where,
    data: Where,
    *,
    split: str = "test",
    days: str | Iterable[int] | None = None,
    config: Config = None,
    **choice: Any,
) -> dict[str, Any]:
    """The policy's one-day lifts over the default gains, estimated from the log `data`. `choice` changes `Choice`."""
    log = Log.open(data)
    model, chooser = _load(policy, layered(config, choice), log=log)
    rows = log.explored(log.split(split) if days is None else parse_days(days))
    heads = chooser.predict(rows)
    probabilities, last = chooser.choice.probabilities(heads, rows), rows["days_left"] == 1
    estimates = [
        {"segment": segment, **row}
        for segment, some in {"all": np.ones_like(last), "last day": last, "other days": ~last}.items()
        if some.any()
        for row in estimators.estimate(take(rows, some), probabilities[some], heads[some])
    ]
    weights, used, notes = estimators.weights(rows, probabilities), np.unique(rows["day"]), []
    for name, each in {"the policy": weights, "the default gains": estimators.default_weights(rows)}.items():
        if abs(each.mean() - 1) > 0.01 + SUPPORT_DEVIATIONS * each.std() / np.sqrt(len(each)):
            notes.append(
                f"the importance weights of {name} average {each.mean():.2f}, not 1: the propensities are wrong or "
                "some actions were never tried, so the estimates are biased"
            )
    if len(used) < FEW_DAYS:
        notes.append(f"intervals rest on the spread between days, and there are only {len(used)}")
    if "seen" in model.facts or model.facts["simulation"]:
        notes += _describe_overlap(model, log.compute_signatures(used.tolist()))
    elif not log.manifest.simulation and (seen_count := np.intersect1d(used, model.facts["days"]).size):
        notes.append(f"the policy was trained or chosen on days with the numbers of {seen_count} of these {len(used)}")
    return {
        **_about("pacing-estimate", policy, data, chooser),
        "days": len(used),
        "rows": len(weights),
        "effective_rows": float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0,
        "guarded": float(chooser.choice.guarded(rows).mean()),
        "estimates": estimates,
        "notes": notes,
    }


def ab(
    policy: Where,
    data: Where,
    *,
    split: str = "test",
    campaigns: int = 1_000,
    repeats: int = 20,
    seed: int = 0,
    config: Config = None,
    **choice: Any,
) -> dict[str, Any]:
    """Simulate `repeats` A/B tests of `campaigns` whole campaigns against the default gains, on the dataset `data`."""
    sizes = _Sizes.parse({"campaigns": campaigns, "repeats": repeats})
    model, chooser = _load(policy, layered(config, choice))
    simulation, dataset = _simulation(model, policy), Dataset.open(data)
    days = dataset.split(split)
    return {
        **_about("pacing-ab", policy, data, chooser),
        "split": split,
        "days": len(days),
        "campaigns": sizes.campaigns,
        "repeats": sizes.repeats,
        "controller": simulation.controller._asdict(),
        **_test(dataset, split, simulation, sizes, seed).run(chooser),
        "notes": _describe_overlap(model, seen.compute_signatures(dataset, days)),
    }


def tune(
    policy: Where,
    data: Where,
    out: Where,
    *,
    max_spend_loss: float = 0.0015,
    campaigns: int = 2_000,
    seed: int = 0,
    config: Config = None,
    **choice: Any,
) -> dict[str, Any]:
    """Choose the weight's shape, horizon and size by A/B tests on the validation days, and write them as a config.

    The winner has the lowest cost per click among those that lose at most `max_spend_loss` of the spend.
    """
    sizes, file = _Sizes.parse({"campaigns": campaigns, "max_spend_loss": max_spend_loss}), new_file(Location.of(out))
    if (suffix := PurePosixPath(file.name).suffix.lower()) not in ("", ".yaml", ".yml", ".json"):
        raise BidrayError(f"tune writes a config file, but --out ends in {suffix}; name a .yaml or .json file")
    pinned = layered(config, choice)
    if "cost_weight" in pinned:
        raise BidrayError("tune searches cost_weight; drop that setting, or judge it with `bidray pacing ab`")
    model, chooser = _load(policy, pinned)
    test = _test(Dataset.open(data), "validation", _simulation(model, policy), sizes, seed)
    curves = experiments.curves_to_try(chooser.choice.model_dump(include=set(pinned)))
    with console.progress("A/B tests", len(curves) * experiments.BISECTIONS) as advance:
        found = experiments.tune_choice(test, chooser, curves, sizes.max_spend_loss, advance)
    best = model.policy(pinned, {key: value for key, value in found[0].items() if key in Choice.model_fields})
    if suffix == ".json":
        file.write_json(best.choice.model_dump())
    else:
        write_config(file, best.choice.model_dump())
    missed = -found[0]["spend"] > sizes.max_spend_loss
    notes = ["no weight keeps the spend within the limit, so the one that spends most was taken"] if missed else []
    return {**_about("pacing-tuning", policy, data, best), "path": str(file), "curves": found, "notes": notes}


def table(
    policy: Where,
    data: Where,
    out: Where,
    *,
    day: int | None = None,
    seed: int = 0,
    config: Config = None,
    **choice: Any,
) -> dict[str, Any]:
    """Write the gains of every campaign on a day of the log `data`, by default its last, to a Parquet or CSV file."""
    file, log = new_file(Location.of(out)), Log.open(data)
    if not file.name.lower().endswith(SUFFIXES):
        raise BidrayError(f"cannot tell the format of {file}; end its name with {' or '.join(SUFFIXES)}")
    chooser = _load(policy, layered(config, choice), log=log)[1]
    day = int(log.days["day"].max()) if day is None else day
    gains = lookup_table(log, chooser, day, check_seed(seed))
    quoted = write_table(gains, file)
    return {
        **_about("pacing-table", policy, data, chooser),
        "path": str(file),
        "day": day,
        "campaigns": len(gains),
        "guarded": float(gains["guarded"].to_numpy().mean()),
        "actions": np.bincount(gains["action"].to_numpy(), minlength=ACTIONS).tolist(),
        "notes": [f"{quoted:,} ids that look like formulas got a ' in front; Parquet keeps them"] if quoted else [],
    }


def _load(policy: Where, changes: Mapping[str, Any], log: Log | None = None) -> tuple[PidGains, GainPolicy]:
    from bidray_algos.pacing import PidGains

    model = PidGains.load(policy)
    if log and log.manifest.step != model.facts["step"]:
        raise BidrayError(
            f"{policy} learned steps of {model.facts['step']:g} and {log.root} has {log.manifest.step:g}; "
            "train on a log with the same step"
        )
    if log and model.facts["has_bids"] and not log.has_bids:
        raise BidrayError(f"{policy} reads the columns bid and max_bid; add them to {log.root}, or train without them")
    return model, model.policy(changes)


def _describe_overlap(model: PidGains, signatures: list[str]) -> list[str]:
    return [f"the policy {warning}" for warning in seen.describe_overlap(seen.get_seen_days(model.facts), signatures)]


def _simulation(model: PidGains, policy: Where) -> Simulation:
    if not model.facts["simulation"]:
        raise BidrayError(f"{policy} learned from an imported log, which cannot be simulated; use `pacing estimate`")
    return Simulation.model_validate(model.facts["simulation"])


def _test(dataset: Dataset, split: str, simulation: Simulation, sizes: _Sizes, seed: int) -> AbTest:
    simulator = Simulator(dataset, split, simulation.campaigns)
    return AbTest(simulator, simulation.controller, sizes.campaigns, sizes.repeats, check_seed(seed))


def _about(kind: str, policy: Where, data: Where, chooser: GainPolicy) -> dict[str, Any]:
    places = {"policy": str(Location.of(policy)), "data": str(Location.of(data))}
    return {"kind": kind, **places, "choice": chooser.choice.model_dump()}
