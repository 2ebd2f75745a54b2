"""A sweep's section: the score against each setting, which settings matter, and the winner against the defaults."""

from collections import Counter
from typing import Any

from bidray.console import counted, with_interval
from bidray.reports.figures import GREY, INK, Trace, axis, dots, figure, named_axis, rule, whiskers
from bidray.reports.page import Chart, Panel, Section, Table
from bidray.reports.sources import Subject, Summary
from bidray.sweeps.record import NOISE_VERDICTS, Trial

SHOWN_TRIALS = 10


def search(subject: Subject) -> Section | None:
    if not (sweep := subject.sweep):
        return None
    statuses = Counter(trial["status"] for trial in sweep["trials"])
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items()) or "none yet"
    lead = f"Trials of {sweep['algorithm'].rpartition('/')[2]}: {counts};"
    lead += f" {counted(sweep['spec']['seeds'], 'seed')} each."
    scored = [trial for trial in sweep["trials"] if trial["score"] is not None]
    charts = [_setting(sweep, key, scored, subject.colour) for key in sweep["spec"]["space"]] if scored else []
    if charts:
        lead += (
            " A dot is a trial's mean on the validation days, its bar the range of its seeds, and the dashed line the "
            "default. The other settings vary too, so look for a trend."
        )
    if any(trial["status"] != "finished" for trial in scored):
        lead += " Hollow dots trained less, and so tend to lie lower."
    lead += "".join(f" Note: {note}." for note in sweep["notes"])
    tables = [table for table in (_test(sweep), _trials(sweep)) if table]
    return Section(f"Sweep {subject.name}", lead, [Panel(charts, tables, columns=3 if len(charts) > 2 else 2)])


def _setting(sweep: Summary, key: str, trials: list[Trial], colour: str) -> Chart:
    dimension = sweep["spec"]["space"][key]
    choices, default = dimension["choices"], sweep["settings"].get(key)

    def cloud(name: str, some: list[Trial], **marker: Any) -> Trace:
        values, scores = [trial["config"][key] for trial in some], [trial["score"] for trial in some]
        ranges = [(min(trial["scores"]), max(trial["scores"])) for trial in some]
        return dots(name, map(choices.index, values) if choices else values, scores, {"size": 8} | marker) | {
            "text": [f"trial {trial['trial']:d}" for trial in some],
            "error_y": whiskers(scores, ranges, marker["color"]) | {"thickness": 0.8, "width": 0},
        }

    finished = [trial for trial in trials if trial["status"] == "finished"]
    data = [
        cloud("finished", finished[1:], color=colour),
        cloud("cut short", trials[len(finished) :], color=GREY, symbol="circle-open"),
        cloud("best", finished[:1], color=INK, symbol="star", size=13),
    ]
    if choices:
        x, default = named_axis(choices), choices.index(default) if default in choices else None
    else:
        x = axis(style="~g", type="log" if dimension["log"] else "linear")
        if dimension["log"] and dimension["high"] >= 100 * dimension["low"]:
            x["dtick"] = 1
    marked = isinstance(default, int | float) and (default > 0 or not dimension["log"])
    y = axis(sweep["objective"].replace("_", " "))
    chart = figure([trace for trace in data if trace["x"]], x, y, 220, shapes=[rule(default, "x")] if marked else [])
    return Chart(key, _importance(sweep, key), chart)


def _importance(sweep: Summary, key: str) -> str:
    found = sweep["importance"] and sweep["importance"]["settings"][key]
    if not found or found["importance"] is None:
        return "Its importance is not known."
    sentence = f"Explains {found['importance']:.0%} of the variance and moves the score by {found['effect']:.2g}."
    if found["beyond_noise"] is None:
        return sentence
    noise, verdict = sweep["importance"]["seed_noise"], NOISE_VERDICTS[found["beyond_noise"]]
    return f"{sentence} Seeds differ by {noise:.2g} (s.d.). Beyond seed noise: {verdict}."


def _test(sweep: Summary) -> Table | None:
    if not (test := sweep["test"]):
        return None
    title = sweep["objective"].replace("_", " ")
    rows = [
        {
            "settings": arm,
            title: with_interval(test[arm]["mean"], test[arm]["interval"], style),
            "runs": sum(score is not None for score in test[arm]["scores"]),
        }
        for arm, style in (("winner", ".4f"), ("defaults", ".4f"), ("gain", "+.4f"))
    ]
    reading = "Both retrained on fresh seeds and judged on the sweep's test days"
    reading += ", with 95% intervals over seeds." if test["gain"]["interval"] else ". One seed gives no interval."
    return Table("The winner against the defaults", reading, rows)


def _trials(sweep: Summary) -> Table | None:
    rows = [
        {
            "trial": trial["trial"],
            "status": trial["status"],
            "mean score": with_interval(trial["score"], None, ".4f"),
            **{key: str(trial["config"][key]) for key in sweep["spec"]["space"]},
        }
        for trial in sweep["trials"][:SHOWN_TRIALS]
    ]
    reading = "The winner's score flatters it, since these days chose it."
    return Table("The best trials", reading, rows) if rows else None
