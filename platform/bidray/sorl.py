"""SORL's loop: explore around the safe policy, retrain, and adopt the result if it is better.

Beside what every run has, the folder holds:

    start/       the `vcql` run that gave the first safe policy, unless `start` names one
    data/        the dataset of the exploring seats' days, from all rounds
    rounds/N/    the run that retrained in round N
    explorer/    the policy that explores around `policy/`

A round follows from the record and the seed alone, so one that was interrupted is simply made again.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch

from bidray import actors, console, events, runs
from bidray.run_specs import describe, inherit_seen_days
from bidray.trainer import Options, Trainer
from bidray_algos.model import Source
from bidray_algos.registry import find_algorithm
from bidray_algos.sorl import Sorl, SorlSettings
from bidray_algos.update import Diverged, build_model
from bidray_envs import dataset
from bidray_envs.episodes import Episodes
from bidray_envs.errors import BidrayError
from bidray_envs.market import Market
from bidray_envs.market.exploring import explore_days
from bidray_envs.market.simulate import days_per_batch
from bidray_envs.outcomes import Outcomes
from bidray_envs.storage import Location

START, DATA, ROUNDS, EXPLORER = "start", "data", "rounds", "explorer"
STARTS = ("cql", "vcql", "sorl")
MAX_HALVINGS = 6
_FRESH_SEED = 1 << 61  # plus the run's seed: exploring days are drawn apart from any dataset's
_KEPT = ("hidden", "temperature", "conversions", "score_exponent")  # what gives the start's weights their meaning


def check_start(work: Mapping[str, Any]) -> None:
    start = work["settings"]["start"]
    record = runs.read_run(start)
    if record["algorithm"] not in STARTS:
        raise BidrayError(f"{start} is a run of {record['algorithm']}; sorl needs the Q of one of {', '.join(STARTS)}")
    if record["facts"]["fingerprint"] != work["facts"]["fingerprint"]:
        raise BidrayError(f"{start} was trained on other days, of {record['data']}; use its --data and train_days")
    for key in _KEPT:
        if record["settings"][key] != work["settings"][key]:
            raise BidrayError(f"{start} was trained with {key}={record['settings'][key]}; give sorl the same")
    runs.read_weights(start)


class SorlTrainer(Trainer):
    """One `advance` is one round. Round 0 judges the safe policy."""

    def __init__(
        self,
        folder: Location,
        work: Mapping[str, Any],
        options: Options,
        *,
        init: Location | None = None,
        remote: bool = False,
    ) -> None:
        if init is not None:
            raise BidrayError(f"sorl names its first policy in a setting; replace --init with start={init}")
        self._type = cast(type[Sorl], find_algorithm(work["algorithm"]))
        self.settings: SorlSettings = self._type.settings_type.parse(work["settings"])
        if self.settings.start and not (runs.is_run(folder) and runs.read_run(folder)["history"]):
            check_start(work)
        super().__init__(folder, work, options, remote=remote)
        self._source = Source(work["data"], work["eval_data"])
        self._stack = ExitStack()
        self._pool: actors.Pool | None = None

    def _get_parent_run(self) -> runs.Where | None:
        return self.settings.start

    def start(self) -> Any:
        """Each round builds its own Algorithm."""

    def stop(self) -> None:
        self._pool = None
        self._stack.close()

    def advance(self) -> None:
        if self.finished:
            raise BidrayError("with rounds=0 there is no training to sweep; give sorl at least one round")
        started, number = time.perf_counter(), len(self.record["history"])
        try:
            model, series = self._round(number) if number else self._first_policy()
        except Diverged as error:
            self._commit(status="diverged", error=str(error))
            raise
        self._end_round(number, model, series, started)

    def _model(self, number: int, safe: int | None = None) -> Sorl:
        """The model that round `number` left, anchored to that of round `safe`.

        It is read from the round's own run, since this run's weights may be a round ahead of its record.
        """

        def weights(of: int) -> dict[str, torch.Tensor]:
            return runs.read_weights(
                self.folder / ROUNDS / str(of) if of else self.settings.start or self.folder / START
            )

        model = cast(Sorl, build_model(self._type, self.settings, self.record["facts"], self.options.seed))
        model.follow_on(weights(number), weights(number if safe is None else safe))
        return model.eval()

    def _updates(self, rounds: int) -> int:
        return self.settings.updates * rounds // max(self.settings.rounds, 1)

    def _note(self, sentence: str) -> None:
        if self.on_updates:  # a sweep's trials keep quiet
            console.note(sentence)

    def _train(self, folder: Location, algorithm: str, settings: Mapping[str, Any], init: Sorl | None = None) -> None:
        trainer = Trainer(folder, describe(algorithm, settings, self._source), self.options, remote=self.remote)
        try:
            if init:
                trainer.on_updates = self.on_updates
                trainer.start().load_parameters(init.state_dict())
            while not trainer.finished:
                trainer.advance()
        finally:
            trainer.stop()
        runs.close_run(folder)

    def _first_policy(self) -> tuple[Sorl, dict[str, Any]]:
        settings = self.settings
        if settings.start is None:
            self._note("round 0: training vcql as the safe policy")
            shared = settings.model_dump(mode="json", include={*_KEPT, "train_days", "validation_days"})
            length = {"updates": settings.start_updates} if settings.start_updates else {}
            self._train(self.folder / START, "vcql", shared | length)
        model = self._model(0)
        metrics = model.validate(model.open_data(settings, self._source))
        return model, {f"validation/{name}": value for name, value in metrics.items()}

    def _round(self, number: int) -> tuple[Sorl, dict[str, Any]]:
        """Learning goes on from the last round, adopted or not. Exploring and the anchor stay with the safe policy."""
        safe = self.record["best"]["round"]
        series = {} if self.settings.logs else self._explore(number, self._model(safe))
        folder = self.folder / ROUNDS / str(number)
        folder.remove()
        logs = [str(Location.of(logs)) for logs in self.settings.logs or [self.folder / DATA]]
        updates = self._updates(number) - self._updates(number - 1)
        settings = self.record["settings"] | {"logs": logs, "rounds": 1, "updates": updates}
        settings["sharpness"] *= number**0.5  # the labels' noise averages out as the data grows
        self._train(folder, self.algorithm_name, settings, self._model(number - 1, safe))
        record = runs.read_run(folder)
        self.record["facts"] = inherit_seen_days(self.record["facts"], record["facts"])  # the explored days
        kept = next(entry for entry in record["history"] if entry["updates"] == record["best"]["updates"])
        return self._model(number), series | {key: value for key, value in kept.items() if "/" in key}

    def _spread(self, function: Callable[[range], Episodes], days: Sequence[range]) -> Iterator[tuple[range, Episodes]]:
        self._pool = self._pool or self._stack.enter_context(actors.Pool())
        return self._pool.spread(function, days)

    def _explore(self, number: int, safe: Sorl) -> dict[str, float]:
        """Find a band that costs little enough on the round's first days, then log all its days with that band."""
        settings, market = self.settings, Market.parse(self.record["facts"]["market"])
        seed, seats = _FRESH_SEED + self.options.seed, min(settings.explorers, max(market.advertisers // 3, 1))
        days, size = range((number - 1) * settings.days, number * settings.days), days_per_batch(market)

        def play(policy: Any, span: range) -> Iterator[tuple[range, Episodes]]:
            blocks = [span[start : start + size] for start in range(0, len(span), size)]
            return self._spread(partial(explore_days, market, seed, policy, seats), blocks)

        def score(played: Mapping[range, Episodes]) -> float:
            episodes = Episodes.concatenate([played[block] for block in sorted(played, key=min)])
            return float(Outcomes.logged(episodes).expected_score(settings.score_exponent).sum())

        control, rest = days[: settings.control_days], days[settings.control_days :]
        safe_score = score(dict(play(safe.policy(), control)))
        for halvings in range(MAX_HALVINGS + 1):
            band = settings.band / 2**halvings
            explorer = safe.explorer(band, self.options.seed + number)
            played = dict(play(explorer, control))
            cost = 1 - score(played) / safe_score if safe_score else 0.0
            if cost <= settings.max_cost:
                break
        else:
            raise BidrayError(f"exploring costs {cost:.2%} even with band={band:.2g}; raise max_cost or control_days")
        root = self.folder / DATA
        earlier = dataset.read_manifest(root).parts if number > 1 else []
        parts = [part for part in earlier if part.days[0].day < days.start]
        for block, episodes in (*played.items(), *play(explorer, rest)):
            parts.append(dataset.write_part(root, f"{block.start:06d}", episodes))
        about = {"settings": self.record["facts"]["market"], "seed": seed, "seats": [EXPLORER], "ticks": market.ticks}
        dataset.finish(root, dataset.Manifest(origin="simulated", has_curves=False, **about), parts)
        return {"exploring/cost": cost, "exploring/band": band, "exploring/episodes": float(len(days) * seats)}

    def _end_round(self, number: int, model: Sorl, series: dict[str, Any], started: float) -> None:
        updates, adopted = self._updates(number), self._improves(series)
        if adopted:
            band = series.get("exploring/band", self.settings.band)
            model.explorer(band, self.options.seed + number + 1).save(self.folder / EXPLORER)
        if number:
            events.write_series(self.folder / runs.EVENTS, updates, series)
        place, done = {"round": number, "updates": updates}, number == self.settings.rounds
        data = model.open_data(self.settings, self._source)
        self._conclude(model, data, place, {"adopted": adopted, **series}, started, done)
        objective, score = self.record["facts"]["objective"], self._score(series)
        words = [f"{objective} {score:.4g}" if score is not None else "nothing to validate on"]
        words += [f"exploring cost {series['exploring/cost']:.1%}"] if "exploring/cost" in series else []
        words += ["adopted" if adopted else "not adopted"] if number else []
        self._note(f"round {number}: {', '.join(words)}")
