"""Learned PID gains: the A/B test, the ablation of rewards, and the coverage of the estimators' intervals.

python benchmarks/pacing.py DATASET FOLDER [ab|baselines|ablation|coverage]... [KEY=VALUE]...

FOLDER keeps the log and the runs for later calls. KEY=VALUE are settings of `pacing explore`, or `shape` and `horizon`
to narrow the search.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import bidray
from bidray import pacing
from bidray_algos.pacing import PidGains
from bidray_envs.dataset import Dataset
from bidray_envs.pacing.campaigns import Chooser, Simulator
from bidray_envs.pacing.choice import GainPolicy, draw
from bidray_envs.pacing.estimators import ESTIMATORS, METRICS, estimate, lifts
from bidray_envs.pacing.experiments import AbTest, explore, tune_choice
from bidray_envs.pacing.log import Log
from bidray_envs.pacing.state import ACTIONS, take
from bidray_envs.settings import parse_overrides, read_config

SEEDS = 3
MAX_SPEND_LOSS = 0.0015
LOGS, LOGS_AT_ONCE, LOG_DAYS, LOG_CAMPAIGNS = 400, 20, 28, 300


def timed(what: str, work: Callable[[], Any]) -> Any:
    started = time.process_time()
    result = work()
    print(f"({what}: {time.process_time() - started:.1f} CPU-seconds)")
    return result


def show(label: object, row: dict[str, Any]) -> None:
    cells = (
        f"{name} {row[name]:+.3%}" + "".join(f" {end:+.3%}" for end in row.get(f"{name}_interval") or ())
        for name in ("cpc", "spend", "clicks")
    )
    print(f"{label!s:44}", " | ".join(cells), flush=True)


class Bench:
    def __init__(self, data: str, folder: Path, settings: dict[str, Any]) -> None:
        self.data, self.folder, self.log = data, folder, folder / "log"
        self.pins = {key: settings.pop(key) for key in ("shape", "horizon") if key in settings}
        if not self.log.exists():
            print(timed("explore", lambda: pacing.explore(data, self.log, **settings)))
        self.simulation = Log.open(self.log).manifest.simulation
        self.controller = self.simulation.controller

    def simulator(self, split: str) -> Simulator:
        return Simulator(Dataset.open(self.data), split, self.simulation.campaigns)

    @cached_property
    def validation(self) -> AbTest:
        return AbTest(self.simulator("validation"), self.controller, 2_000, repeats=0, seed=0)

    @cached_property
    def test(self) -> AbTest:
        return AbTest(self.simulator("test"), self.controller, 1_000, repeats=20, seed=0)

    def run(self, rewards: str = "relative", seed: int = 0) -> Path:
        run, train = self.folder / f"{rewards}-{seed}", bidray.train
        if not run.exists():
            timed("train", lambda: train("pid-gains", self.log, run, seed=seed, rewards=rewards))
        return run

    def policy(self) -> GainPolicy:
        return PidGains.load(self.run()).policy(read_config(self.folder / "choice.yaml"))

    def ab(self) -> None:
        file, run = self.folder / "choice.yaml", self.run()
        file.unlink(missing_ok=True)
        curves = timed("tune", lambda: pacing.tune(run, self.data, file, **self.pins))["curves"]
        best: dict[str, dict[str, Any]] = {}
        for row in curves:
            curve = {key: row[key] for key in ("shape", "horizon", "cost_weight")}
            show(f"validation {list(curve.values())}", row)
            best.setdefault(row["shape"], curve)
        for curve in best.values():
            result = self.test.run(PidGains.load(run).policy(curve))
            for row in result["lifts"]:
                show(f"test {list(curve.values())} {row['segment']}", row)
        print("default arm:", result["arms"][0])

    def baselines(self) -> None:
        """Choices that need no model, picked on the validation days."""

        def rule(early: int, late: int, days: int) -> Chooser:
            return lambda day, rng: np.where(day["days_left"] <= days, late, early)

        def clicks(choose: Chooser) -> float:
            return self.validation.run(choose)["lifts"][0]["clicks"]

        fixed = max(range(ACTIONS), key=lambda action: clicks(rule(action, action, 0)))
        show(f"test, always action {fixed}", self.test.run(rule(fixed, fixed, 0))["lifts"][0])
        tried = {days: self.validation.run(rule(0, ACTIONS - 1, days))["lifts"][0] for days in range(1, 8)}
        days = min(tried, key=lambda days: (max(-tried[days]["spend"], MAX_SPEND_LOSS), tried[days]["cpc"]))
        show(f"test, low gains until {days} days are left", self.test.run(rule(0, ACTIONS - 1, days))["lifts"][0])

    def ablation(self) -> None:
        """Every run gets its own cost weight, on the curve that `ab` chose."""
        curve = self.policy().choice.model_dump(include={"shape", "horizon"})
        for rewards in ("relative", "absolute"):
            for seed in range(SEEDS):
                model = PidGains.load(self.run(rewards, seed))
                weight = tune_choice(self.validation, model.policy(), [curve], MAX_SPEND_LOSS)[0]["cost_weight"]
                tested = self.test.run(model.policy(curve, {"cost_weight": weight}))
                show(f"test, {rewards}, seed {seed}, weight {weight}", tested["lifts"][0])

    def coverage(self) -> None:
        """Each log has new campaigns, on days drawn from the test days. The truth pools the mornings of all logs."""
        simulator, policy, rng = self.simulator("test"), self.policy(), np.random.default_rng(0)
        true_totals, found = np.zeros((2, 2)), []
        for _ in range(LOGS // LOGS_AT_ONCE):
            calendars = rng.integers(len(simulator.days), size=(LOGS_AT_ONCE, LOG_DAYS))
            days = explore(simulator, self.controller, simulator.draw(LOG_CAMPAIGNS, rng, calendars), rng)
            heads = policy.predict(days)
            probabilities = policy.choice.probabilities(heads, days)
            true_totals[0] += simulator.pace(days, self.controller, draw(probabilities, rng))[:2].sum(1)
            true_totals[1] += days["control_spend"].sum(), days["control_expected"].sum()
            for replica in range(LOGS_AT_ONCE):
                rows = np.flatnonzero(days["replica"] == replica)
                for label, clusters in {"clustered": ("campaign", "slot"), "by row": ()}.items():
                    found += [
                        (label, r) for r in estimate(take(days, rows), probabilities[rows], heads[rows], clusters)
                    ]
        truth, sums = lifts(*true_totals), Counter[tuple[str, ...]]()
        show("true one-day lift", truth)
        for label, row in found:
            for name in METRICS:
                low, high = row[f"{name}_interval"]
                values = {"covers": low <= truth[name] <= high, "half": (high - low) / 2, "mean": row[name]}
                sums.update({(label, row["estimator"], name, key): value / LOGS for key, value in values.items()})
        for estimator in ESTIMATORS:
            for name in METRICS:
                covers, half, mean = (sums["clustered", estimator, name, key] for key in ("covers", "half", "mean"))
                naive = sums["by row", estimator, name, "covers"]
                print(f"{estimator:6}{name:7} mean {mean:+.3%} +/-{half:.3%} covers {covers:.1%}, by row {naive:.1%}")
        result = pacing.estimate(self.run(), self.log, config=self.folder / "choice.yaml")
        print({key: result[key] for key in ("rows", "effective_rows", "guarded", "notes")})
        for row in result["estimates"]:
            show(f"the log's test days, {row['segment']}, {row['estimator']}", row)


def main(data: str, folder: str, *words: str) -> None:
    bench = Bench(data, Path(folder), parse_overrides(word for word in words if "=" in word))
    for part in [word for word in words if "=" not in word] or ["ab", "baselines", "ablation", "coverage"]:
        timed(part, getattr(bench, part))


if __name__ == "__main__":
    main(*sys.argv[1:])
