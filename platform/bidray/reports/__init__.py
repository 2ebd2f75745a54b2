"""`bidray report`: one HTML file that needs no network."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import PurePosixPath
from typing import Any

from bidray import console
from bidray.console import counted
from bidray.evaluation import parse_budgets
from bidray.reports import conduct, learning, ranking
from bidray.reports.judging import Judged, judge, paint
from bidray.reports.page import Page, Section
from bidray.reports.searches import search
from bidray.reports.sources import Subject, identity, is_baseline, read_sources
from bidray.results import paired
from bidray.runs import Where
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError
from bidray_envs.output import new_file
from bidray_envs.storage import Location

BUDGETS = 0.5, 1.0, 1.5
MAX_PATHS = 200
HTML_SUFFIXES = ("", ".html", ".htm")


def report(
    paths: Where | Sequence[Where],
    data: Where,
    out: Where,
    *,
    baseline: Where = "pid",
    budget: str | float | Iterable[float] | None = None,
    score_exponent: float | None = None,
) -> dict[str, Any]:
    """Write a report on runs, sweeps, leaderboards and policies to the new file `out`.

    Policies are judged on the test days of `data` and compared with `baseline`, a policy or a name in the report.
    Returns `results`, which are `evaluate`'s rows at full budget, best first, under the report's names.
    """
    named = [str(path) for path in ([paths] if isinstance(paths, str | PathLike | Location) else paths)]
    if not 1 <= len(named) <= MAX_PATHS:
        raise BidrayError(f"name between 1 and {MAX_PATHS} runs, sweeps, leaderboards or policies, not {len(named)}")
    file = new_file(Location.of(out))
    if (suffix := PurePosixPath(file.name).suffix).lower() not in HTML_SUFFIXES:
        raise BidrayError(
            f"a report is HTML, but --out ends in {suffix}; name a .html file, and print it from a browser for a PDF"
        )
    page, judged = Page("Training records."), None
    subjects = read_sources(named, page.notes)
    if any(subject.policies or subject.rows for subject in subjects):
        if not (against := _find(subjects, str(baseline))):
            subjects = read_sources([*named, str(baseline)], page.notes)
            against = _find(subjects, str(baseline))
        if not against or not (against.policies or against.rows):
            raise BidrayError(f"{baseline} is not a bidding policy; choose another --baseline")
        stored = (subject.board["terms"]["budgets"] for subject in subjects if subject.board)
        budgets = sorted({1.0, *(next(stored, BUDGETS) if budget is None else parse_budgets(budget))})
        dataset = Dataset.open(data)
        console.note(f"judging on the test days of {dataset.root}")
        judged = judge(subjects, against, dataset, budgets, score_exponent, page.notes)
    paint(subjects, judged)
    sections = _policy_sections(page, judged) if judged else []
    ordered = list(dict.fromkeys([*(judged.ranked if judged else ()), *subjects]))
    sections += [learning.own_metrics(ordered), learning.training(ordered), learning.exploration(ordered)]
    page.sections = [section for section in (*sections, *map(search, ordered)) if section]
    page.notes = list(dict.fromkeys(page.notes))
    content = page.html()
    new_file(file).write_bytes(content)
    return {
        "kind": "report",
        "path": str(file),
        "bytes": len(content),
        "sections": [section.title for section in page.sections],
        "charts": len(page.charts),
        "results": _results(judged) if judged else [],
        "notes": page.notes,
    }


def _find(subjects: Sequence[Subject], baseline: str) -> Subject | None:
    by_path = (subject for subject in subjects if identity(baseline) in subject.policies)
    by_name = (subject for subject in subjects if subject.name == baseline and not is_baseline(baseline))
    return next(by_path, None) or next(by_name, None)


def _policy_sections(page: Page, judged: Judged) -> list[Section | None]:
    dataset, days = judged.dataset, judged.days
    page.about = (
        f"{counted(len(days), 'test day')} and {counted(dataset.count(days), 'advertiser-day')} of {dataset.root} "
        f"({dataset.manifest.origin}). Score = conversions x min(1, (target / CPA)^{judged.exponent:g})."
    )
    sections: list[Section | None] = []
    if judged.ranked:
        page.headlines = ranking.headlines(judged)
        sections = [ranking.leaderboard(judged), ranking.live(judged), ranking.budgets(judged)]
    return [*sections, ranking.logged(judged), *conduct.sections(judged)]


def _results(judged: Judged) -> list[dict[str, Any]]:
    results, baseline = [], judged.baseline
    for subject in judged.ranked:
        row = {key: value for key, value in subject.row.items() if key != "daily"} | {"policy": subject.name}
        if baseline and subject is not baseline:
            row["paired"] = paired(subject.row, baseline.row | {"policy": baseline.name})
        results.append(row)
    return results
