"""The course of a sweep: search, retrain the winner and the defaults, and draw the conclusions."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from bidray import cluster, console, runs
from bidray.plugin_sources import get_durable_name, read_source, resolve_algorithm
from bidray.run_specs import describe, require_same_work
from bidray.sweeps.effects import SPARE, effects, seed_noise
from bidray.sweeps.record import BEST_CONFIG, Trial, new_trial, ranked, run_folders
from bidray.sweeps.search import suggest
from bidray.sweeps.spec import DEFAULT_TRIALS, Spec
from bidray.sweeps.tuning import asha_scheduler, run_trials
from bidray.training import require_inputs_visible, torch_threads
from bidray_algos.model import Model, Source
from bidray_algos.seeding import acquire_generator
from bidray_envs import seen
from bidray_envs.errors import BidrayError
from bidray_envs.formats import SWEEP
from bidray_envs.intervals import ratio_interval
from bidray_envs.storage import Location

MAY_CHANGE = {"algorithm", "trials", "retrain", "concurrency", "threads", "gpus"}  # the algorithm's file may move


def run_sweep(spec: Spec, source: Source, out: Location, resume: bool, address: str | None) -> None:
    with torch_threads(spec.threads):
        work = describe(spec.algorithm, spec.settings, source)
        if work["facts"]["objective"] is None:
            causes = "; ".join(work["facts"].get("notes", [])) or "add --eval-data"
            raise BidrayError(f"{source.data} has nothing to score trials on: {causes}")
        count = spec.count
        with runs.resumable(out, SWEEP.file, resume):
            sweep = _Sweep(spec, work, source, out)
            if sweep.complete:
                return
            with cluster.connect(address):
                cluster.require([{"CPU": spec.threads, "GPU": spec.gpus}], "a trial")
                require_inputs_visible(work)
                cluster.require_visible(out)
                for sentence in sweep.record["notes"]:
                    console.note(sentence)
                sweep.search(count)
                arms = sweep.retrain()
            sweep.conclude(arms)


def _identity(spec: dict[str, Any]) -> dict[str, Any]:
    """What a resumed sweep must share with its beginning. The order of the space is the order of a grid."""
    return {"searched": list(spec["space"])} | {key: value for key, value in spec.items() if key not in MAY_CHANGE}


class _Sweep:
    def __init__(self, spec: Spec, work: dict[str, Any], source: Source, out: Location) -> None:
        self.spec, self.source, self.out = spec, source, out
        self.plugin = read_source(spec.algorithm)
        stored_name = {"algorithm": get_durable_name(work, out)}
        asked = spec.model_dump(mode="json") | stored_name
        self.record: dict[str, Any] = {"trials": [], "retrained": [], "best": None}
        self.complete = False
        if SWEEP.is_in(out):
            self.record = SWEEP.read(out)
            earlier = self.record["spec"]
            require_same_work(out, self.record, work)
            runs.require_same(out, _identity(earlier), _identity(asked))
            nothing_more = len(self.record["trials"]) >= spec.count and earlier["retrain"] >= spec.retrain
            has_failure = any(t["status"] == "failed" for t in (*self.record["trials"], *self.record["retrained"]))
            self.complete = self.record["status"] == "finished" and nothing_more and not has_failure
        self.trials: list[Trial] = self.record["trials"]
        if not self.complete:
            self.record |= {**work, **stored_name, "spec": asked, "status": "unfinished"}
            self.record |= {"importance": None, "test": None, "notes": list(work["facts"].get("notes", []))}
            if spec.search != "grid" and spec.count < (spec.trials or DEFAULT_TRIALS):
                self.record["notes"].append(f"the space has only {spec.count} settings, so there are as many trials")

    def save(self) -> None:
        SWEEP.write(self.out, self.record)

    def search(self, count: int) -> None:
        spec, first = self.spec, self.spec.seed
        waiting = self._waiting(self.trials)
        ended = [trial for trial in self.trials if trial["status"] != "unfinished"]

        def queue() -> Iterator[Trial]:
            yield from waiting
            while (number := len(self.trials)) < count:
                config = spec.settings | spec.trial_settings | suggest(spec, self.trials)
                trial = new_trial(f"trials/{number:03d}", config, range(first, first + spec.seeds))
                self.trials.append(trial := {"trial": number, **trial})
                self.save()
                yield trial

        self.save()
        if self.plugin:
            self.plugin.write(self.out)
        scheduler = asha_scheduler(spec.asha, ended) if spec.asha else None
        self._run("trials", queue(), max(count, len(self.trials)), len(ended), scheduler)
        winner = ranked(self.trials)[0]
        if winner["status"] != "finished":
            cause = next(trial["error"] for trial in self.trials if trial["error"])
            raise BidrayError(f"no trial finished; the first error was: {cause}")

    def retrain(self) -> dict[str, list[Trial]]:
        """The runs of `winner` and `defaults` on seeds that the search never used."""
        spec, winner = self.spec, ranked(self.trials)[0]
        first, retrained = spec.seed + spec.seeds, self.record["retrained"]
        defaults = spec.settings | {key: self.record["settings"][key] for key in spec.space}
        named = {"winner": (f"trial-{winner['trial']:03d}", self._config(winner)), "defaults": ("defaults", defaults)}
        arms: dict[str, list[Trial]] = {}
        for arm, (name, config) in named.items():
            folder = f"retrained/{'defaults' if config == defaults else name}"
            for seed in range(first, first + spec.retrain):
                trial = next((t for t in retrained if t["folder"] == folder and t["seeds"] == [seed]), None)
                if trial is None:
                    retrained.append(trial := new_trial(folder, config, [seed]))
                arms.setdefault(arm, []).append(trial)
        distinct = list({id(trial): trial for arm in arms.values() for trial in arm}.values())
        waiting = self._waiting(distinct)
        self._run("retraining", iter(waiting), len(distinct), len(distinct) - len(waiting))
        return arms

    def conclude(self, arms: dict[str, list[Trial]]) -> None:
        self._keep_best(arms.get("winner", []))
        best_run = runs.read_run(self.out / self.record["best"]["run"])
        self.record["notes"] += [f"the sweep's policy {warning}" for warning in best_run["best"].get("warnings", [])]
        self.record["importance"] = self._importance(arms)
        if arms:
            self.record["test"] = self._test(arms)
        self.record["status"] = "finished"
        self.save()

    def _waiting(self, trials: Sequence[Trial]) -> list[Trial]:
        """The unfinished trials. A failure may have been the machine's, so those trials get another try."""
        for trial in trials:
            if trial["status"] == "failed":
                trial |= {"status": "unfinished", "error": None}
        return [trial for trial in trials if trial["status"] == "unfinished"]

    def _run(self, what: str, trials: Iterator[Trial], total: int, done: int, scheduler: Any = None) -> None:
        if done >= total:
            return
        with console.progress(what, total, done) as advance:

            def on_end(trial: Trial) -> None:
                self._keep_best([])
                self.save()
                if trial["status"] != "failed":
                    for run in run_folders(trial):
                        runs.close_run(self.out / run)
                if trial["error"]:
                    console.note(f"{trial['folder']} {trial['status']}: {trial['error']}")
                advance(1)

            where: dict[str, Any] = {"spec": self.spec, "plugin": self.plugin, "source": self.source, "out": self.out}
            run_trials(trials, on_end, **where, concurrency=self._concurrency(), scheduler=scheduler)

    def _concurrency(self) -> int:
        need = {key: amount for key, amount in {"CPU": self.spec.threads, "GPU": self.spec.gpus}.items() if amount}
        room = sum(min(int(node.get(key, 0) / need[key] + 1e-6) for key in need) for node in cluster.nodes().values())
        return self.spec.concurrency or max(1, room)

    def _config(self, trial: Trial) -> dict[str, Any]:
        """A trial's settings without those that only made it cheaper."""
        return self.spec.settings | {key: trial["config"][key] for key in self.spec.space}

    def _keep_best(self, retrained: Sequence[Trial]) -> None:
        """Of the winning settings' runs, the best on the validation days gives the sweep's policy."""
        winner, kept = ranked(self.trials)[0], self.record["best"]
        if winner["status"] != "finished" or (kept and kept["trial"] == winner["trial"] and not retrained):
            return
        finished = [trial for trial in (winner, *retrained) if trial["status"] == "finished"]
        score, run = max(pair for t in finished for pair in zip(t["scores"], run_folders(t), strict=True))
        policy = self.out / run / runs.POLICY
        for name in policy.listing():
            (self.out / runs.POLICY / name).write_bytes((policy / name).read_bytes())
        config = self._config(winner)
        runs.write_config(self.out / BEST_CONFIG, config)
        best = {"trial": winner["trial"], "score": winner["score"], "config": config}
        self.record["best"] = best | {"run": run, "run_score": score}

    def _importance(self, arms: dict[str, list[Trial]]) -> dict[str, Any]:
        """Trials are compared at the last validation that all of them reached."""
        scored = [trial for trial in self.trials if trial["status"] in ("finished", "stopped")]
        progress = min(trial["curve"][-1]["progress"] for trial in scored)
        scores = [next(point for point in t["curve"] if point["progress"] >= progress)["scores"] for t in scored]
        again = {arm[0]["folder"]: [t["score"] for t in arm if t["status"] == "finished"] for arm in arms.values()}
        noise = seed_noise(scores if self.spec.seeds > 1 else list(filter(None, again.values())))
        settings = effects(self.spec.space, [trial["config"] for trial in scored], scores, noise)
        if any(setting["importance"] is None for setting in settings.values()):
            terms = sum(len(d.choices) - 1 if d.choices else 1 for d in self.spec.space.values())
            self.record["notes"].append(
                f"{len(scored)} trials cannot tell every setting's importance; that takes {terms + 1 + SPARE} or more"
            )
        elif noise[0] is None:
            self.record["notes"].append("one seed per setting does not show the seed noise; use --seeds 2 or more")
        return {"progress": progress, "trials": len(scored), "seed_noise": noise[0], "settings": settings}

    def _test(self, arms: dict[str, list[Trial]]) -> dict[str, Any] | None:
        """Each arm's objective on the test days, by seed, and the winner's gain over the defaults, paired by seed."""
        try:
            tested = {arm: [self._test_run(trial) for trial in trials] for arm, trials in arms.items()}
        except BidrayError as error:
            self.record["notes"].append(f"the retrained runs were not tested: {error}")
            return None
        objective = self.record["facts"]["objective"]
        result: dict[str, Any] = {"seeds": [trial["seeds"][0] for trial in arms["winner"]]}
        for arm, by_seed in tested.items():
            done = list(filter(None, by_seed))
            means = {name: fmean(metrics[name] for metrics in done) for name in (done[0] if done else ())}
            result[arm] = _estimate([metrics and metrics[objective] for metrics in by_seed])
            result[arm]["metrics"] = {name: mean if math.isfinite(mean) else None for name, mean in means.items()}
        pairs = zip(result["winner"]["scores"], result["defaults"]["scores"], strict=True)
        return result | {"gain": _estimate([None if a is None or b is None else a - b for a, b in pairs])}

    def _test_run(self, trial: Trial) -> dict[str, float] | None:
        if trial["status"] != "finished":
            return None
        model = runs.load_model(self.out / run_folders(trial)[0], resolve_algorithm(self.record, self.out))
        data = model.open_data(model.settings, self.source)
        with torch.no_grad(), acquire_generator(trial["seeds"][0]):
            metrics = model.validate(data, "test")
        self._note_overlap(model, data)
        return metrics if math.isfinite(metrics[model.facts["objective"]]) else None

    def _note_overlap(self, model: Model, data: Any) -> None:
        signatures = model.compute_holdout_signatures(data, "test")
        for warning in seen.describe_overlap(seen.get_seen_days(model.facts), signatures):
            if (note := f"on the test days, a retrained run {warning}") not in self.record["notes"]:
                self.record["notes"].append(note)


def _estimate(scores: Sequence[Any]) -> dict[str, Any]:
    """The mean over the seeds that gave a score, and its 95% t-interval."""
    known = [float(score) for score in scores if score is not None]
    mean, interval = ratio_interval(np.array([known]), np.ones(len(known))) if known else (None, None)
    return {"scores": [None if score is None else float(score) for score in scores], "mean": mean, "interval": interval}
