"""What the PATHs of a report name: policies to judge, the runs behind them, sweeps and leaderboards."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from bidray import leaderboards, runs
from bidray.policies import BASELINES
from bidray.reports.figures import GREY
from bidray.results import Row
from bidray.sweeps import sweep_summary
from bidray_envs import formats
from bidray_envs.errors import BidrayError
from bidray_envs.plugins import absolute_plugin, is_plugin
from bidray_envs.storage import Location

Summary = dict[str, Any]


@dataclass(eq=False)
class Subject:
    """One name and one colour throughout the report. `policies` and `runs` have an entry for each seed."""

    name: str
    policies: list[str] = field(default_factory=list)  # as `evaluate` takes them; only those that bid
    runs: list[Summary] = field(default_factory=list)
    sweep: Summary | None = None
    board: Summary | None = None  # the leaderboard that `rows` and `live` were read from
    rows: dict[float, Row] = field(default_factory=dict)  # by budget
    live: Row | None = None
    colour: str = GREY

    @property
    def row(self) -> Row:
        return self.rows[1.0]


def read_sources(paths: Sequence[str], notes: list[str]) -> list[Subject]:
    """A policy that is named twice, or that a leaderboard holds too, is kept once."""
    places = list(dict.fromkeys(map(identity, paths)))
    boards = [place for place in places if _is_board(place)]
    names, subjects = _short_names(places), list[Subject]()
    for place in boards:
        subjects += _board(place, f"{names[place]}: " if len(boards) > 1 else "", notes)
    names = _short_names([place for place in places if place not in boards], {subject.name for subject in subjects})
    subjects += [_subject(place, name, notes) for place, name in names.items()]
    kept, seen, taken = [], set[str](), Counter[str]()
    for subject in subjects:
        if not subject.policies or not seen.issuperset(subject.policies):
            seen.update(subject.policies)
            taken[subject.name] += 1
            subject.name += f" ({taken[subject.name]})" if taken[subject.name] > 1 else ""
            kept.append(subject)
    return kept


def identity(path: str) -> str:
    """The same for every spelling of a path."""
    if is_baseline(path):
        return path
    return absolute_plugin(path) if is_plugin(path) else str(Location.of(path))


def is_baseline(name: str) -> bool:
    return name in BASELINES or name.startswith("fixed:")


def _is_board(place: str) -> bool:
    return not is_baseline(place) and formats.LEADERBOARD.is_in(Location.of(place))


def _short_names(places: Sequence[str], taken: Container[str] = ()) -> dict[str, str]:
    """The shortest end of each path that no other shares. `policy` or a seed's number alone says too little."""
    parts = {place: (place.partition("?")[0] if "://" in place else place).rstrip("/").split("/") for place in places}
    names = {}
    for place, own in parts.items():
        length = 2 if own[-1] in taken or own[-1] == runs.POLICY or own[-1].removeprefix("seed-").isdigit() else 1
        while length < len(own) and sum(other[-length:] == own[-length:] for other in parts.values()) > 1:
            length += 1
        names[place] = "/".join(own[-length:])
    return names


def _subject(place: str, name: str, notes: list[str]) -> Subject:
    if is_baseline(place) or is_plugin(place):
        return Subject(name, [place])
    root = Location.of(place)
    subject = Subject(name, [place] if formats.POLICY.find(root) else [])
    if runs.is_run(root):
        subject.runs = [record := runs.run_summary(root)]
    elif formats.SWEEP.is_in(root):
        subject.sweep = record = sweep_summary(root)
        if record["best"] and runs.is_run(best := root / record["best"]["run"]):
            subject.runs = [runs.run_summary(best)]
    elif subject.policies:
        return subject
    else:
        raise BidrayError(
            f"there is nothing to report on at {root}; name a run, sweep or leaderboard, a bidding policy's folder, "
            "pid, online-lp, fixed:K or FILE.py:Class"
        )
    if record["status"] != "finished":
        shown = "its best result so far is shown" if record["best"] else "it has no result to show"
        notes.append(f"{name} has the status {record['status']}, and {shown}")
    return subject


def _board(place: str, prefix: str, notes: list[str]) -> list[Subject]:
    board, subjects = leaderboards.leaderboard_summary(place), []
    if not board["rows"]:
        notes.append(f"the leaderboard {place} has no finished run yet")
    for row in board["rows"]:
        name = row["name"]
        subject = Subject(name, [name], board=board, live=row["market"])
        subject.rows = {each["budget"]: each for each in row["replay"]}
        if name not in BASELINES:
            home = Location.of(place) / "runs" / leaderboards.Entry(name, name, None).folder
            scored = [home / seed for seed in home.listing() if formats.SCORES.is_in(home / seed)]
            subject.name, subject.policies = prefix + name, [str(run) for run in scored if formats.POLICY.find(run)]
            subject.runs = [runs.run_summary(run) for run in scored if runs.is_run(run)]
        notes += [f"{subject.name}: {error}" for error in row["errors"]]
        subjects.append(subject)
    return subjects
