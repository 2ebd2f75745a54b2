"""The test results of a report's policies: a leaderboard's where they apply, and otherwise `evaluate`'s."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle

from bidray.console import counted
from bidray.evaluation import evaluate
from bidray.policies import find_policy
from bidray.reports.figures import GREY, PALETTE
from bidray.reports.sources import Subject
from bidray.results import ONE_DAY_NOTE, Row, describe_warnings
from bidray_envs.dataset import Dataset
from bidray_envs.plugins import is_plugin


@dataclass
class Judged:
    dataset: Dataset
    days: list[int]
    exponent: float
    budgets: list[float]
    ranked: list[Subject]  # best first
    baseline: Subject | None  # None when it could not be replayed
    logged: Row | None  # for a dataset without curves, like `strays`
    strays: list[tuple[Subject, Row]]

    @property
    def metric(self) -> str:
        return "share_of_optimum" if self.dataset.manifest.has_curves else "expected_score"

    @property
    def has_intervals(self) -> bool:
        return len(self.days) > 1


def judge(
    subjects: list[Subject],
    baseline: Subject,
    dataset: Dataset,
    budgets: list[float],
    exponent: float | None,
    notes: list[str],
) -> Judged:
    """Fill in each subject's `rows`. Subjects that differ only in seed become one, and the others leave the list."""
    if exponent is None:
        exponent = next((each.board["terms"]["score_exponent"] for each in subjects if each.board), None)
    _drop_stale(subjects, dataset, budgets, exponent, notes)
    if not dataset.manifest.has_curves:
        _drop_unreplayable(subjects, dataset, notes)
    owners = {policy: each for each in subjects if not each.rows for policy in each.policies}
    run = partial(evaluate, data=str(dataset.root), score_exponent=exponent)
    answers, logged, strays = [], None, []
    if not dataset.manifest.has_curves and (unplayable := [policy for policy in owners if not _is_strategy(policy)]):
        answers.append(run(unplayable))
        logged, *rest = answers[0]["results"]
        strays = [(owners.pop(row["policy"]), row) for row in rest]
    batches = defaultdict(list)  # a leaderboard's rows keep their own seeds
    for policy, owner in owners.items():
        batches[owner.board and owner.board["path"]].append(policy)
    for policies in batches.values():
        answers.append(run(policies, budget=budgets))
        for row in answers[-1]["results"]:
            first, *same = dict.fromkeys(owners[policy] for policy in row["runs"])
            first.rows[row["budget"]] = row
            if same:
                _absorb(first, same, subjects)
                owners |= dict.fromkeys(first.policies, first)
                baseline = first if baseline in same else baseline
    # With every row stored, the cheapest policy still brings `evaluate`'s notes on these days.
    answer = answers[0] if answers else run("fixed:1")
    notes += [note for each in (answer, *answers) for note in each["notes"] if note != ONE_DAY_NOTE]  # see `headlines`
    ranked = sorted((each for each in subjects if each.rows), key=lambda each: -each.row["expected_score"])
    against = baseline if baseline.rows else None
    return Judged(dataset, answer["days"], answer["score_exponent"], budgets, ranked, against, logged, strays)


def _is_strategy(policy: str) -> bool:
    return is_plugin(policy) and find_policy(policy).strategy is not None


def _drop_unreplayable(subjects: Sequence[Subject], dataset: Dataset, notes: list[str]) -> None:
    """Without curves, `online-lp` has no forecast. Strategies need none, unless replay would misprice the dataset."""
    manifest = dataset.manifest
    for subject in subjects:
        is_mispriced = manifest.get_replay_refusal() and any(map(_is_strategy, subject.policies))
        if is_mispriced or subject.policies == ["online-lp"]:
            subject.policies = []
            notes.append(f"{subject.name} is left out, since it needs replay: {manifest.explain_missing_curves()}")


def _drop_stale(
    subjects: Sequence[Subject], dataset: Dataset, budgets: list[float], exponent: float | None, notes: list[str]
) -> None:
    """Stored results stand only beside those of the same days and score, and live ones only in the same seats."""
    fingerprint, first_seats = dataset.fingerprint(), None
    for subject in subjects:
        if not subject.board:
            continue
        terms, where = subject.board["terms"], f"the leaderboard {subject.board['path']}"
        comparable = (terms["fingerprint"], terms["score_exponent"]) == (fingerprint, exponent)
        comparable = comparable and dataset.manifest.has_curves
        if not comparable or not set(budgets) <= set(terms["budgets"]):
            subject.rows = {}
            cause = "at other budgets" if comparable else "on other data or by another score"
            notes.append(f"{where} was judged {cause}, so its runs were judged again")
            if not subject.policies:
                notes.append(f"{subject.name} is left out, since {where} holds no policy for it")
        else:
            notes += describe_warnings(subject.name, [subject.rows[scale] for scale in budgets if subject.rows])
        seats = terms["market"], terms.get("market_settings"), terms["seats"]
        if not comparable:
            subject.live = None
        elif subject.live and (first_seats := first_seats or seats) != seats:
            subject.live = None
            notes.append(f"{where} ran in another market or other seats, so its live scores are left out")


def _absorb(first: Subject, same: Sequence[Subject], subjects: list[Subject]) -> None:
    for other in same:
        first.policies += other.policies
        first.runs += other.runs
        other.policies, other.runs = [], []
        if not other.sweep:
            subjects.remove(other)
    first.name += f" (+{counted(len(same), 'seed')})"


def paint(subjects: Sequence[Subject], judged: Judged | None) -> None:
    """The most distinct colours go to the best policies. The baseline is grey."""
    colours = cycle(PALETTE)
    for subject in dict.fromkeys([*(judged.ranked if judged else ()), *subjects]):
        subject.colour = GREY if judged and subject is judged.baseline else next(colours)
