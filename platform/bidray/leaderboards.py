"""`bidray leaderboard`: train algorithms on one dataset, on Ray, and compare them on its test days.

leaderboard.json   what was asked for, and the table
runs/NAME/SEED/    a training run, and in `scores.json` its evaluation
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import chdir
from dataclasses import asdict, dataclass, field
from functools import partial
from time import process_time
from typing import Any

from bidray import console, runs
from bidray.plugin_sources import PluginSource, read_source
from bidray.results import ONE_DAY_NOTE, Row, describe_warnings, merge_seeds, paired
from bidray_algos.class_handle import ClassHandle
from bidray_algos.registry import find_algorithm, get_algorithm_name
from bidray_envs.errors import BidrayError
from bidray_envs.formats import LEADERBOARD, SCORES
from bidray_envs.plugins import absolute_plugin, is_plugin
from bidray_envs.score import DEFAULT_EXPONENT
from bidray_envs.settings import Config, layered, parse_overrides
from bidray_envs.storage import Location

MAX_SEEDS = 100
GROUPS = ("nothing", "trajectories", "curves", "market")  # what a row learns from


@dataclass(frozen=True)
class Entry:
    """One row: an algorithm with its settings or, with none, a baseline."""

    name: str
    algorithm: str
    settings: dict[str, Any] | None
    plugin: PluginSource | None = field(default=None, compare=False)

    @property
    def folder(self) -> str:
        return re.sub(r"[^\w.=-]+", "_", self.name).lstrip(".")

    @property
    def explores(self) -> bool:
        return self.settings is not None and find_algorithm(self.algorithm).explores


def leaderboard(
    algos: str | type | Sequence[str | type],
    data: runs.Where,
    out: runs.Where,
    *,
    seeds: int = 3,
    budget: str | Sequence[float] = (0.5, 1.0, 1.5),
    seats: int = 2,
    market: str | None = None,
    eval_data: runs.Where | None = None,
    resume: bool = False,
    workers: int | None = None,
    address: str | None = None,
    config: Config = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train each of `algos` with each seed, and return `leaderboard_summary`.

    An entry may carry settings of its own, as in "gave grounded=false"; `config` and `settings` go to all.
    `seats=0` skips the live market. With `resume`, finished runs are kept, and entries and seeds may be added.
    """
    from bidray import actors, cluster
    from bidray.evaluation import parse_budgets
    from bidray.policies import BASELINES
    from bidray.trainer import source_of
    from bidray_envs.dataset import Dataset
    from bidray_envs.market import Market, load_market
    from bidray_envs.market.trial import trial_seats

    if not 1 <= seeds <= MAX_SEEDS:
        raise BidrayError(f"--seeds must be between 1 and {MAX_SEEDS}, not {seeds}")
    actors.check_workers(workers)
    settings = layered(config, settings)
    source, root = source_of(data, eval_data), Location.of(out)
    judge = Dataset.open(source.eval_data or source.data)
    judge.require_curves("a leaderboard without --eval-data" if eval_data is None else "--eval-data")
    if market is None and judge.manifest.origin != "simulated":
        seats = 0
    live_market = None
    if seats:
        live_market = Market.parse(judge.manifest.settings) if market is None else load_market(market)
        trial_seats(live_market, 0, [], seats)
    names = map(get_algorithm_name, [algos] if isinstance(algos, str | type) else algos)
    entries = [_entry(name, settings) for name in names]
    if len({entry.folder for entry in entries}) < len(entries):
        raise BidrayError("an algorithm is named twice; name each once, and use --seeds to repeat it")
    entries += [Entry(name, name, None) for name in BASELINES]
    terms = {
        **asdict(source),
        "fingerprint": judge.fingerprint(),
        "budgets": parse_budgets(budget),
        "seats": seats,
        "market": market,
        "market_settings": live_market.model_dump(mode="json") if market and live_market else None,
        "score_exponent": settings.get("score_exponent", DEFAULT_EXPONENT),
    }
    with runs.resumable(root, LEADERBOARD.file, resume):
        if LEADERBOARD.is_in(root):
            _require_same_terms(root, terms)
        for entry in entries:
            _require_same_runs(root, entry, terms)
        tasks = [(entry, seed) for seed in range(seeds) for entry in entries if entry.settings is not None or not seed]
        notes = [*filter(None, [judge.split_note]), *([ONE_DAY_NOTE] if len(judge.split("test")) == 1 else [])]
        write_table = partial(_write, root, terms, notes, entries, seeds)
        write_table()
        waiting = [task for task in tasks if not SCORES.is_in(_folder(root, *task))]
        if waiting:
            with cluster.connect(address), console.progress("runs", len(tasks), len(tasks) - len(waiting)) as advance:
                cluster.require_visible(root)
                work = partial(_run_task, os.getcwd(), root, terms)
                # Exploring needs simulator actors of its own, so it runs from here once the others have freed theirs.
                own = [task for task in waiting if task[0].explores]
                pooled = actors.spread(
                    partial(console.quietly, work), [task for task in waiting if task not in own], workers=workers
                )
                for finished in (pooled, map(work, own)):
                    for _ in finished:
                        write_table()
                        advance(1)
    return leaderboard_summary(root)


def _require_same_terms(root: Location, terms: Mapping[str, Any]) -> None:
    earlier = LEADERBOARD.read(root)["terms"]
    if earlier["fingerprint"] != terms["fingerprint"]:
        raise BidrayError(
            f"{root} was scored on other data, then at {earlier['eval_data'] or earlier['data']}; "
            "resume it on that, or choose another --out"
        )
    runs.require_same(root, {"market_settings": terms["market_settings"]} | earlier, terms)


def _require_same_runs(root: Location, entry: Entry, terms: Mapping[str, Any]) -> None:
    """Refuse to add to the stored runs of `entry` if its settings, source or training data have changed."""
    from bidray.run_specs import describe, require_same_work
    from bidray_algos.model import Source

    home = root / "runs" / entry.folder
    directories = [home / name for name in home.listing() if runs.is_run(home / name)]
    if directories and entry.settings is not None:
        work = describe(entry.algorithm, entry.settings, Source(terms["data"], terms["eval_data"]))
        for directory in directories:
            require_same_work(directory, runs.read_run(directory), work)


def _entry(text: str, shared: Mapping[str, Any]) -> Entry:
    if isinstance(text, ClassHandle):
        _checked(text, shared)
        return Entry(text.model_type.__name__, text, dict(shared), read_source(text))
    algorithm, *words = [text] if is_plugin(text) and "=" not in text else shlex.split(text) or [""]
    settings = {**shared, **parse_overrides(words)}
    _checked(algorithm, settings)
    name = " ".join([algorithm.rpartition("/")[2], *words])
    return Entry(name, absolute_plugin(algorithm), settings, read_source(algorithm))


def _checked(algorithm: str, settings: Mapping[str, Any]) -> Any:
    from bidray_algos.data import BiddingSettings

    parsed = find_algorithm(algorithm).settings_type.parse(settings)
    if not isinstance(parsed, BiddingSettings):
        raise BidrayError(f"{algorithm} does not train a bidding policy, so it cannot join a leaderboard")
    return parsed


def _folder(root: Location, entry: Entry, seed: int) -> Location:
    return root / "runs" / entry.folder / str(seed)


def _run_task(working_directory: str, root: Location, terms: Mapping[str, Any], task: tuple[Entry, int]) -> None:
    """Run in the command's working directory where this node has it, so that relative paths resolve as in `train`."""
    if plugin := task[0].plugin:
        plugin.require_unchanged()
    with chdir(working_directory if os.path.isdir(working_directory) else os.curdir):
        _train_and_score(root, terms, task)


def _train_and_score(root: Location, terms: Mapping[str, Any], task: tuple[Entry, int]) -> None:
    from bidray.actors import here
    from bidray.evaluation import evaluate

    entry, seed = task
    folder, policy = _folder(root, entry, seed), entry.algorithm
    scores: dict[str, Any] = {"cpu_seconds": None}
    if entry.settings is not None:
        from bidray.training import train
        from bidray_algos.update import Diverged

        undisturbed, start, policy = not runs.is_run(folder), process_time(), str(folder)
        try:
            train(
                entry.algorithm,
                terms["data"],
                folder,
                seed=seed,
                eval_data=terms["eval_data"],
                resume=True,
                config=entry.settings,
            )
        except Diverged as error:
            scores["error"] = str(error)
        if undisturbed and not entry.explores:  # otherwise part of the work was done in another process
            scores["cpu_seconds"] = process_time() - start
    if entry.settings is None or runs.read_run(folder)["best"]:
        judge = partial(evaluate, policy, terms["eval_data"] or terms["data"], score_exponent=terms["score_exponent"])
        scores["replay"] = judge(budget=terms["budgets"])["results"]
        if terms["seats"]:
            live = judge(protocol="market", market=terms["market"], seats=terms["seats"], spread=here)
            scores["market"] = live["results"][0]
    SCORES.write(folder, scores)


def _write(root: Location, terms: Mapping[str, Any], notes: list[str], entries: Sequence[Entry], seeds: int) -> None:
    rows = [row for entry in entries if (row := _row(root, entry, seeds))]
    scored = [row for row in rows if row["replay"]]
    if scored:
        main = terms["budgets"].index(1.0) if 1.0 in terms["budgets"] else 0
        scored.sort(key=lambda row: -row["replay"][main]["share_of_optimum"])
        for row in scored:
            row["behind_leader"] = paired(scored[0]["replay"][main], row["replay"][main])
            if row["market"]:
                row["live_behind_leader"] = paired(scored[0]["market"], row["market"])
        scored.sort(key=lambda row: GROUPS.index(row["learns_from"]))
    table = scored + [row for row in rows if not row["replay"]]
    LEADERBOARD.write(root, {"terms": terms, "rows": table, "notes": notes})


def _row(root: Location, entry: Entry, seeds: int) -> Row | None:
    folders = [_folder(root, entry, seed) for seed in range(seeds)]
    found = [SCORES.read(folder) for folder in folders if SCORES.is_in(folder)]
    scored = [scores for scores in found if "replay" in scores]
    times = [scores["cpu_seconds"] for scores in found if scores["cpu_seconds"] is not None]
    if not found:
        return None
    return {
        "name": entry.name,
        "learns_from": (scored[0]["replay"][0]["learns_from"] if scored else None) or GROUPS[0],
        "seeds": len(scored),
        "source_hash": entry.plugin and entry.plugin.hash,
        "cpu_seconds": sum(times) / len(times) if times else None,
        "errors": [scores["error"] for scores in found if "error" in scores],
        "replay": [merge_seeds(rows, entry.name) for rows in zip(*(each["replay"] for each in scored), strict=True)],
        "market": merge_seeds([each["market"] for each in scored], entry.name)
        if scored and "market" in scored[0]
        else None,
    }


def leaderboard_summary(where: runs.Where) -> dict[str, Any]:
    """`rows` are grouped by what they learn from, best first. Each has `evaluate`'s rows in `replay` and `market`."""
    root = Location.of(where)
    record = LEADERBOARD.read(root)
    notes = list(record.get("notes", []))
    for row in record["rows"]:
        notes += describe_warnings(row["name"], filter(None, [*row["replay"], row["market"]]))
    return {"kind": "leaderboard", "path": str(root), "terms": record["terms"], "rows": record["rows"], "notes": notes}
