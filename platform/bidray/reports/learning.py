"""The sections on training: curves, GAVE's exploration, and the metrics of models that do not bid."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np

from bidray import events, runs
from bidray.reports.figures import INK, Trace, axis, figure, label, line, numbers, rule
from bidray.reports.page import Chart, Panel, Section, Table
from bidray.reports.sources import Subject, Summary
from bidray_envs.storage import Location

SMALL = 210  # the height of a chart among many
DASHES = "solid", "dash", "dot", "dashdot", "longdash"
WIDE = 20  # lengths of training that differ by this factor get a log axis


def _series(run: Summary, tag: str, across: str = "updates") -> tuple[list[Any], list[Any]]:
    entries = [entry for entry in run["history"] if tag in entry]
    return [entry[across] for entry in entries], [entry[tag] for entry in entries]


def _tags(run: Summary, group: str) -> list[str]:
    return list(dict.fromkeys(tag for entry in run["history"] for tag in entry if tag.startswith(f"{group}/")))


def _trained(subjects: Sequence[Subject]) -> list[Subject]:
    return [subject for subject in subjects if subject.runs and subject.runs[0]["history"]]


def training(subjects: Sequence[Subject]) -> Section | None:
    trained, groups = _trained(subjects), defaultdict(list)
    for subject in trained:
        run = subject.runs[0]
        if run["objective"]:
            groups["" if run["objective"] == "share_of_optimum" else run["algorithm"], run["objective"]].append(subject)
    panels = [Panel(_validation(group, *key)) for key, group in groups.items()]
    if losses := [_losses(subject) for subject in trained if _tags(subject.runs[0], "loss")]:
        reading = "One seed each, before weighting. Compare their shapes: heights depend on the algorithm."
        panels.append(Panel(losses, title="Losses", reading=reading, columns=3))
    lead = "From each run's own record, on its own validation days. A sweep is shown by its best run."
    return Section("Training", lead, panels) if panels else None


def _validation(subjects: Sequence[Subject], algorithm: str, objective: str) -> list[Chart]:
    title, charts = objective.replace("_", " "), []
    readings = {
        "updates": "One line per seed; higher is better. A line that still rises at its end wants more updates.",
        "seconds": "The same lines against the clock. It includes validation, and depends on the machine's load.",
    }
    for across, reading in readings.items():
        data: list[Trace] = [
            line(each.name, each.colour, *_series(run, f"validation/{objective}", across))
            | {"legendgroup": str(group), "showlegend": run is each.runs[0]}
            for group, each in enumerate(subjects)
            for run in each.runs
        ]
        ends = [trace["x"][-1] for trace in data if trace["x"]]
        x = axis(across, type="log" if ends and max(ends) > WIDE * min(ends) > 0 else "linear")
        heading = f"Validation {title} by {across}" + (f" ({algorithm.rpartition('/')[2]})" if algorithm else "")
        charts.append(Chart(heading, reading, figure(data, x, axis(title))))
    return charts


def _losses(subject: Subject) -> Chart:
    run = subject.runs[0]
    data = [
        line(tag.removeprefix("loss/"), subject.colour, *_series(run, tag), dash)
        for tag, dash in zip(_tags(run, "loss"), cycle(DASHES))
    ]
    for trace in data:
        trace["mode"] = "lines" if len(trace["x"]) > 1 else "markers"  # markers hide the dashes of a legend
    values = [value for trace in data for value in trace["y"] if value is not None]
    y = axis(type="log", dtick=1, exponentformat="power") if values and max(values) > 100 * min(values) > 0 else axis()
    return Chart(subject.name, "", figure(data, axis("updates"), y, SMALL + 20))


def read_histograms(run: Summary, updates: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    return events.read_histograms(Location.of(run["path"]) / runs.EVENTS, updates)


def _bars(name: str, colour: str, edges: np.ndarray, counts: np.ndarray) -> Trace:
    width = float(edges[1] - edges[0])
    points = {"x": (edges - width / 2).tolist(), "y": numbers(counts / counts.sum()), "width": width}
    return {"type": "bar", "name": label(name), "marker": {"color": colour}, **points}


def exploration(subjects: Sequence[Subject]) -> Section | None:
    panels = [_explored(subject) for subject in _trained(subjects) if _tags(subject.runs[0], "exploration")]
    lead = (
        "GAVE tries the logged multiplier times beta, and moves towards it with a weight w that grows with the gain it "
        "predicts. Exploration helps only if that gain is real."
    )
    return Section("GAVE's exploration", lead, panels) if panels else None


def _explored(subject: Subject) -> Panel:
    run, name, colour = subject.runs[0], subject.name, subject.colour
    is_validated = run["best"] and run["best"]["updates"]  # The start of an --init run has no histograms.
    updates = (run["best"] if is_validated else run["history"][-1])["updates"]
    histograms, charts = read_histograms(run, updates), []
    for tag, neutral, reading in (
        ("beta", 1.0, "Right of 1 it explores higher bids. Piles at the ends mean that it has saturated."),
        ("w", 0.5, "Right of 0.5 it trusts the explored bid more than the logged one."),
    ):
        if found := histograms.get(f"exploration/{tag}"):
            axes = axis(tag), axis("share of ticks", ".0%")
            chart = figure([_bars(name, colour, *found)], *axes, SMALL, shapes=[rule(neutral, "x")])
            charts.append(Chart(f"Spread of {tag}", reading, chart))
    missing = "" if charts else " Its TensorBoard files, which hold the histograms, are missing or damaged."
    bound = line(name, colour, *_series(run, "exploration/beta_at_bound"), showlegend=False)
    chart = figure([bound], axis("updates"), axis("share of ticks", ".0%", range=[-0.03, 1.03]), SMALL)
    charts.append(Chart("Beta at a bound", "Near 100%, beta only ever takes its most extreme values.", chart))
    gains = [line("predicted", colour, *_series(run, "exploration/predicted_gain"))]
    title, reading = "Predicted gain", "The true gain needs response curves, and this run's data has none."
    if (true := _series(run, "exploration/true_gain"))[0]:
        gains.append(line("true", INK, *true, "dot"))
        title, reading = (
            "Predicted and true gain",
            "A prediction far above the truth means the model fools itself.",
        )
    chart = figure(gains, axis("updates"), axis("mean gain in score"), SMALL - 20, shapes=[rule(0, "y")])
    charts.append(Chart(title, reading, chart))
    policy = "kept" if is_validated else "last"
    about = f"Seed {run['seed']}, on training days. The histograms are of the {policy} policy, at update {updates:,}."
    return Panel(charts, title=name, reading=about + missing, columns=4)


def own_metrics(subjects: Sequence[Subject]) -> Section | None:
    """A table for each algorithm that trains something other than a bidding policy."""
    groups = defaultdict(list)
    for subject in subjects:
        if subject.runs and (run := subject.runs[0])["best"] and run["objective"] not in (None, "share_of_optimum"):
            groups[run["algorithm"].rpartition("/")[2]].append(subject)
    tables = []
    for algorithm, group in groups.items():
        kept = {each.name: each.runs[0]["best"] for each in group}
        rows: list[dict[str, Any]] = [{"": "updates"} | {name: f"{best['updates']:,}" for name, best in kept.items()}]
        for metric in dict.fromkeys(metric for best in kept.values() for metric in best["metrics"]):
            values = {name: best["metrics"].get(metric) for name, best in kept.items()}
            rows.append({"": metric} | {k: None if v is None else f"{v:.4g}" for k, v in values.items()})
        objectives = ", ".join(dict.fromkeys(each.runs[0]["objective"] for each in group))
        tables.append(Table(algorithm, f"The weights with the highest {objectives} were kept.", rows))
    lead = (
        "These models do not pick multipliers, so they are not on the leaderboard. The figures are from the validation "
        "days that chose their weights; the pacing and mechanism commands judge them on the test days."
    )
    return Section("Gain tuners and auctions", lead, [Panel(tables=tables)]) if tables else None
