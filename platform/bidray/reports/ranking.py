"""The sections that compare policies: the leaderboard, paired differences, the live market and budgets."""

from collections.abc import Sequence
from typing import Any

from bidray.console import with_interval
from bidray.reports.figures import INK, Estimate, axis, figure, forest, line, rule, whiskers
from bidray.reports.judging import Judged
from bidray.reports.page import Chart, Panel, Section, Table
from bidray.reports.sources import Subject
from bidray.results import Row, paired

SHOWN_LINES = 8
TITLES = {"share_of_optimum": "share of optimum", "expected_score": "expected score"}


def _estimate(row: Row, metric: str) -> tuple[float, Sequence[float] | None]:
    return row[metric], row["interval" if metric == "share_of_optimum" else f"{metric}_interval"]


def _cell(row: Row | None, metric: str) -> str | None:
    if not row or metric not in row:
        return None
    return with_interval(*_estimate(row, metric), ".3f" if metric == "share_of_optimum" else ",.2f")


def _lead(row: Row, baseline: Row) -> tuple[float, Sequence[float] | None]:
    lead = paired(row, baseline)
    return lead["difference"], lead["interval"]


def _verdict(interval: Sequence[float] | None) -> str:
    if interval is None:
        return "one day cannot tell"
    return "ahead" if interval[0] > 0 else "behind" if interval[1] < 0 else "not confirmed"


def _means(row: Row) -> dict[str, Any]:
    shares = {"budget use": "budget_use", "over CPA": "over_cpa_share", "CPA excess": "cpa_excess"}
    scores = {"expected score": _cell(row, "expected_score"), "score": _cell(row, "score")}
    return scores | {title: f"{row[key]:.1%}" for title, key in shares.items()}


def headlines(judged: Judged) -> list[tuple[str, str, str]]:
    if not judged.has_intervals:
        remark = "It gives no interval, so any difference below may be chance. Use data with two or more test days."
        return [("Only one test day", "One day cannot rank policies", remark)]
    best, baseline, title = judged.ranked[0], judged.baseline, TITLES[judged.metric]
    found = [
        ("Highest in replay", best.name, f"of {len(judged.ranked)} compared"),
        (f"Its {title}", str(_cell(best.row, judged.metric)), f"with a score of {_cell(best.row, 'score')}"),
    ]
    if baseline and best is not baseline:
        value, interval = _lead(best.row, baseline.row)
        lead = str(with_interval(value, interval, "+.3f"))
        found.append((f"Its lead over {baseline.name}", lead, f"in {title}, day by day: {_verdict(interval)}"))
    return found


def _get_interval_caption(judged: Judged, caption: str) -> str:
    return caption if judged.has_intervals else "One test day gives no intervals."


def _comparison(rows: dict[Subject, Row], metric: str, judged: Judged, reading: str) -> list[Chart]:
    title, baseline = TITLES[metric], judged.baseline
    own = [Estimate(each.name, each.colour, *_estimate(row, metric)) for each, row in rows.items()]
    charts = [Chart(title.capitalize(), reading, forest(own, axis(title, hoverformat=".3f")))]
    if baseline in rows and len(rows) > 1:
        assert baseline
        leads = [
            Estimate(each.name, each.colour, *((0.0, None) if each is baseline else _lead(row, rows[baseline])))
            for each, row in rows.items()
        ]
        x = axis(f"difference in {title}", hoverformat="+.3f")
        reading = "Both meet the same days, so shared luck cancels. "
        reading += _get_interval_caption(judged, "A bar clear of the dashed line is beyond noise.")
        charts.append(
            Chart(f"Paired difference from {baseline.name}", reading, forest(leads, x, shapes=[rule(0, "x")]))
        )
    return charts


def leaderboard(judged: Judged) -> Section:
    baseline = judged.baseline

    def cells(subject: Subject) -> dict[str, Any]:
        row = subject.row
        value, interval = _lead(row, baseline.row) if baseline and subject is not baseline else (None, None)
        return {
            "policy": subject.name,
            "learns from": row["learns_from"],
            "seeds": len(row["runs"]) if row["learns_from"] else None,
            "share of optimum": _cell(row, "share_of_optimum"),
            "paired lead": with_interval(value, interval, "+.3f"),
            "verdict": "baseline" if subject is baseline else None if value is None else _verdict(interval),
            **_means(row),
        }

    reading = "Further right is better. "
    reading += _get_interval_caption(judged, "Bars are 95% intervals over days, and over seeds if there are several.")
    charts = _comparison({each: each.row for each in judged.ranked}, judged.metric, judged, reading)
    table = Table(
        "Results at full budget",
        "Means per advertiser-day. Score counts drawn conversions, and expected score their probabilities. Over CPA is "
        "the share of days that end above target, and CPA excess the share of spend above target x expected "
        "conversions. A policy that learns from curves or the market had more to go on than one from trajectories.",
        [cells(each) for each in judged.ranked],
        [each.colour for each in judged.ranked],
    )
    lead = "Each policy bids against the logged prices of the test days."
    if judged.dataset.manifest.has_curves:
        lead += " The optimum is the best single multiplier for each day, chosen in hindsight."
    return Section("Leaderboard", lead, [Panel(charts, [table])])


def live(judged: Judged) -> Section | None:
    rows = {each: each.live for each in judged.ranked if each.live}
    if not rows:
        return None
    reading = "In the leaderboard's order, so a break in the slope marks a policy that replay flatters or underrates."
    cells = [{"policy": each.name, "advertiser-days": row["episodes"], **_means(row)} for each, row in rows.items()]
    caption = "Means per advertiser-day. " + _get_interval_caption(judged, "Intervals are at 95%.")
    table = Table("Live results", caption, cells, [e.colour for e in rows])
    return Section(
        "Live market",
        "The test days run again with the policy in one seat and rivals who react. Replay is kinder: it charges the "
        "lowest price and shows every win.",
        [Panel(_comparison(rows, "expected_score", judged, reading), [table])],
    )


def budgets(judged: Judged) -> Section | None:
    scales = judged.budgets
    if len(scales) < 2:
        return None
    readings = {
        "expected_score": "What more money buys. A line that flattens is held back by the CPA target or underspends.",
        "share_of_optimum": "A flat line copes with budgets that it was not trained on. "
        + _get_interval_caption(judged, "Bars are 95% intervals."),
    }
    x = axis("budget, as a share of each campaign's own", ".0%", tickvals=scales)
    charts = []
    for metric in dict.fromkeys(["expected_score", judged.metric]):
        data = []
        for place, each in enumerate(judged.ranked):
            values, intervals = zip(*(_estimate(each.rows[scale], metric) for scale in scales), strict=True)
            data.append(line(each.name, each.colour, scales, values))
            data[-1]["visible"] = place < SHOWN_LINES or each is judged.baseline or "legendonly"
            if metric == "share_of_optimum":
                data[-1]["error_y"] = whiskers(values, intervals, each.colour)
        if metric != judged.metric:
            data.append(line("optimum", INK, scales, [judged.ranked[0].rows[s]["optimum"] for s in scales], "dash"))
        title = f"{TITLES[metric].capitalize()} against budget"
        charts.append(Chart(title, readings[metric], figure(data, x, axis(TITLES[metric]))))
    lead = "The same days, replayed with every budget scaled. Click a name in a legend to show or hide its line."
    return Section("Budgets", lead, [Panel(charts)])


def logged(judged: Judged) -> Section | None:
    if not judged.logged:
        return None
    own = Table("The log's own result", "Means per advertiser-day.", [{"policy": "logged", **_means(judged.logged)}])
    cells = [
        {
            "policy": each.name + (f" #{each.policies.index(row['policy']) + 1}" if len(each.policies) > 1 else ""),
            "multiplier / logged": with_interval(row.get("median_ratio"), None, ".3f"),
            "distance": with_interval(row.get("stray"), None, ".1%"),
        }
        for each, row in judged.strays
    ]
    strays = Table(
        "How far each policy strays from the log",
        "Medians over the logged states. The further a policy strays, the less the log says about how it would do.",
        cells,
        [each.colour for each, _ in judged.strays],
    )
    cause = judged.dataset.manifest.explain_missing_curves()
    lead = f"Multiplier policies cannot be replayed on this dataset ({cause}), so bidray cannot estimate the lift."
    return Section("Against the log", lead, [Panel(tables=[own, strays])])
