"""`bidray evaluate`: policies on a dataset's days, by replay or in the live market."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from os import PathLike
from typing import Any

import numpy as np

from bidray.evaluation_warnings import EvaluatedDays
from bidray.policies import Contender, find_policy
from bidray.results import ONE_DAY_NOTE, Row, describe_warnings, get_lineage, merge_seeds, paired, result_row
from bidray_envs import seen
from bidray_envs.bidders import Bidder, checked
from bidray_envs.dataset import Dataset
from bidray_envs.episodes import Episodes
from bidray_envs.errors import BidrayError, unknown
from bidray_envs.forecast import Forecast
from bidray_envs.hindsight import best_scores
from bidray_envs.market import Market, load_market
from bidray_envs.market.simulate import day_seconds, days_per_batch, market_forecast, simulate_days
from bidray_envs.market.trial import DEFAULT_SEATS, live_outcomes, trial_seats
from bidray_envs.outcomes import Outcomes
from bidray_envs.plugins.factory import PolicyFactory
from bidray_envs.score import DEFAULT_EXPONENT
from bidray_envs.streams import check_seed
from bidray_envs.threads import Spread

Named = str | PathLike[str] | object  # see `find_policy`

PROTOCOLS = ("replay", "market")
FORECAST_DAYS = 100  # planning baselines learn from at most this many of the last training days
SMALL_LOG = 100_000  # impressions per advertiser-day below which curves are coarse
_GROUP_EPISODES = 600
_CHECKED_EPISODES = 600


def evaluate(
    policies: Named | Sequence[Named],
    data: str | PathLike[str],
    *,
    split: str = "test",
    days: str | Iterable[int] | None = None,
    budget: str | float | Iterable[float] = 1.0,
    protocol: str = "replay",
    market: str | PathLike[str] | Market | None = None,
    seed: int = 0,
    seats: int = DEFAULT_SEATS,
    score_exponent: float | None = None,
    against: str | None = None,
    workers: int | None = None,
    address: str | None = None,
    spread: Spread | None = None,
) -> dict[str, Any]:
    """Judge `policies` on the days of `data`, and return `results`: one row per policy and budget.

    `budget` multiplies each campaign's own. `against` names a policy that every row is also compared with, day by
    day. Live days run on simulator actors unless they are few, or through `spread`.
    """
    if protocol not in PROTOCOLS:
        raise unknown("protocol", protocol, PROTOCOLS)
    for option, value in (("--market", market), ("--address", address)):
        if value is not None and protocol != "market":
            raise BidrayError(f"{option} is for live days; add --protocol market")
    named = list(policies) if isinstance(policies, Sequence) and not isinstance(policies, str) else [policies]
    contenders = [find_policy(policy) for policy in named]
    if not contenders:
        raise BidrayError("name at least one policy")
    if against is not None and against not in [contender.name for contender in contenders]:
        contenders.append(find_policy(against))
    dataset = Dataset.open(data)
    chosen = dataset.split(split) if days is None else dataset.select_days(days)
    job = _Job(
        dataset, chosen, contenders, parse_budgets(budget), _exponent(contenders, score_exponent), check_seed(seed)
    )
    notes = [note for note in [dataset.split_note] if note and days is None]
    answer: dict[str, Any] = {"protocol": protocol, "data": str(dataset.root), "days": chosen}
    answer |= {"score_exponent": job.exponent, "seed": job.seed}
    is_replayable = dataset.manifest.has_curves or all(contender.strategy for contender in contenders)
    if protocol == "market":
        rows = job.live(market, seats, spread, workers, address)
        answer |= {"seats": seats, "market_seed": job.market_seed}
    elif is_replayable and not dataset.manifest.get_replay_refusal():
        rows = job.replay(notes)
    else:
        logged_row, *policy_rows = job.strays()
        notes.append(
            f"nothing can be replayed ({dataset.manifest.explain_missing_curves()}): "
            "the scores are the log's own, and bidray cannot estimate the lift"
        )
        notes += [note for row in policy_rows for note in describe_warnings(row["policy"], [row])]
        return answer | {"protocol": "logged", "results": [logged_row, *policy_rows], "notes": notes}
    if len(chosen) == 1 and len(contenders) > 1:
        notes.append(ONE_DAY_NOTE)
    for contender, its_rows in zip(contenders, rows, strict=True):
        notes += describe_warnings(contender.name, its_rows)
        for row in its_rows:
            row["learns_from"] = contender.about.get("learns_from")
    results = _merged(contenders, rows)
    if against is not None:
        baselines = {row["budget"]: row for row in results if against in row["runs"]}
        for row in results:
            row["paired"] = paired(row, baselines[row["budget"]])
    return answer | {"results": results, "notes": notes}


def parse_budgets(budget: str | float | Iterable[float]) -> list[float]:
    words = budget.split(",") if isinstance(budget, str) else budget if isinstance(budget, Iterable) else [budget]
    try:
        scales = list(dict.fromkeys(float(word) for word in words))
    except ValueError:
        scales = []
    if not scales or not all(0 < scale < math.inf for scale in scales):
        raise BidrayError(f"cannot read the budgets {budget!r}; give positive multiples such as 0.5,1,1.5")
    return scales


def _exponent(contenders: Sequence[Contender], given: float | None) -> float:
    """Policies are judged by the score that they were trained for, unless told otherwise."""
    if given is not None:
        if not 0 <= given < math.inf:
            raise BidrayError(f"--score-exponent must be 0 or more, not {given}")
        return float(given)
    trained = {each.about["settings"]["score_exponent"] for each in contenders if "settings" in each.about}
    if len(trained) > 1:
        raise BidrayError(
            f"the policies were trained for score exponents {sorted(trained)}; pick one with --score-exponent"
        )
    return float(trained.pop()) if trained else DEFAULT_EXPONENT


def _get_group_key(contender: Contender) -> str:
    """Equal for runs that differ only in their seed."""
    return json.dumps([contender.recipe, get_lineage(contender.about, seen.get_seen_days(contender.about))])


def _merged(contenders: Sequence[Contender], rows: Sequence[list[Row]]) -> list[Row]:
    """Runs that differ only in their seed share a row."""
    groups: dict[tuple[str, int], list[list[Row]]] = defaultdict(list)
    repeats: dict[tuple[str, Any], int] = defaultdict(int)
    for contender, its_rows in zip(contenders, rows, strict=True):
        group_key = _get_group_key(contender)
        repeats[key := (group_key, contender.about.get("seed"))] += 1
        groups[group_key, repeats[key]].append(its_rows)
    return [merge_seeds(seeds) for group in groups.values() for seeds in zip(*group, strict=True)]


def _spread_live(
    workers: int | None, address: str | None, seconds: float, function: Any, tasks: Sequence[Any]
) -> Iterator[tuple[Any, Any]]:
    from bidray import actors, console

    with (
        actors.spreading(len(tasks), seconds, workers, address) as spread,
        console.progress("live batches", len(tasks)) as advance,
    ):
        for result in spread(function, tasks):
            yield result
            advance(1)


def select_forecast_days(dataset: Dataset, evaluated_days: Sequence[int]) -> list[int]:
    """The last training days before all of `evaluated_days`. If none is earlier, the last training days."""
    train_days, first_day = dataset.split("train"), min(evaluated_days)
    return ([day for day in train_days if day < first_day] or train_days)[-FORECAST_DAYS:]


def fit_forecast(dataset: Dataset, evaluated_days: Sequence[int], curves: bool) -> Forecast:
    if curves:
        dataset.require_curves("online-lp")
    return Forecast.of(dataset.scan(select_forecast_days(dataset, evaluated_days), curves))


def load_last_episodes(dataset: Dataset, days: Sequence[int], max_count: int, curves: bool = False) -> Episodes:
    day_count = max(1, max_count * len(days) // dataset.count(days))
    return dataset.load(days[-day_count:], curves)[-max_count:]


@dataclass
class _Job:
    dataset: Dataset
    days: list[int]
    contenders: list[Contender]
    budgets: list[float]
    exponent: float
    seed: int

    @property
    def market_seed(self) -> int:
        return self.seed if self.dataset.manifest.seed is None else self.dataset.manifest.seed

    def _get_dataset_days(self) -> EvaluatedDays:
        return EvaluatedDays(
            self.days,
            select_forecast_days(self.dataset, self.days),
            partial(seen.compute_signatures, self.dataset, self.days),
            partial(load_last_episodes, self.dataset, self.days, _CHECKED_EPISODES),
        )

    def _bidders(self, forecast: Callable[[bool], Forecast] | None = None) -> list[Bidder | None]:
        forecast = forecast or cache(partial(fit_forecast, self.dataset, self.days))
        return [contender.build(forecast, self.exponent) if contender.build else None for contender in self.contenders]

    def _groups(self, curves: bool) -> Iterator[Episodes]:
        """The days in batches large enough to be quick, and small enough for any number of days."""
        waiting: list[Episodes] = []
        for episodes in self.dataset.scan(self.days, curves):
            if waiting and sum(map(len, waiting)) + len(episodes) > _GROUP_EPISODES:
                yield Episodes.concatenate(waiting)
                waiting = []
            waiting.append(episodes)
        yield Episodes.concatenate(waiting)

    def _rows(
        self, outcomes: dict[tuple[int, float], list[Outcomes]], optima: dict[float, list[np.ndarray]]
    ) -> list[list[Row]]:
        best = {scale: np.concatenate(groups) for scale, groups in optima.items()}
        return [
            [
                result_row(
                    each.name, scale, Outcomes.concatenate(outcomes[index, scale]), self.exponent, best.get(scale)
                )
                for scale in self.budgets
            ]
            for index, each in enumerate(self.contenders)
        ]

    def replay(self, notes: list[str]) -> list[list[Row]]:
        bidders, outcomes, optima = self._bidders(), defaultdict(list), defaultdict(list)
        for index, contender in enumerate(self.contenders):
            for scale in self.budgets if contender.strategy else ():
                from bidray_envs.strategies import replay_strategy

                outcome = replay_strategy(contender.strategy, self.dataset, self.days, scale, self.seed)
                outcomes[index, scale].append(outcome)
        partial_days = 0
        for episodes in self._groups(curves=True) if self.dataset.manifest.has_curves else ():
            partial_days += int((episodes.truncated.any(1) | (episodes.opening_budget < 0.999 * episodes.budget)).sum())
            for scale in self.budgets:
                optima[scale].append(best_scores(self.dataset, episodes, scale, self.exponent))
                for index, bidder in enumerate(bidders):
                    if bidder is not None:
                        outcomes[index, scale].append(Outcomes.replayed(bidder, episodes, scale, self.seed))
        volume = sum(self.dataset.records[day].impressions for day in self.days) / self.dataset.count(self.days)
        if partial_days:
            notes.append(f"{partial_days:,} logs cover part of a day; they are replayed with the whole day's budget")
        if volume < SMALL_LOG:
            notes.append(
                f"with {volume:,.0f} impressions a day, replay on curves and the optimum are approximate, "
                "and a policy can exceed the optimum"
            )
        return self._add_warnings(self._rows(outcomes, optima), bidders, self._get_dataset_days())

    def live(
        self,
        named: str | PathLike[str] | Market | None,
        seats: int,
        spread: Spread | None,
        workers: int | None,
        address: str | None,
    ) -> list[list[Row]]:
        manifest = self.dataset.manifest
        if named is None and manifest.origin != "simulated":
            raise BidrayError("imported days cannot be run live; name a market to run in with --market")
        market = Market.parse(manifest.settings) if named is None else load_market(named)
        seed = self.market_seed
        trial_seats(market, seed, [], seats)
        own = named is None and manifest.has_curves
        bidders = self._bidders(None if own else lambda _: market_forecast(market))
        players = [each.strategy or bidder for each, bidder in zip(self.contenders, bidders, strict=True)]
        size = days_per_batch(market)
        batches = [tuple(self.days[start : start + size]) for start in range(0, len(self.days), size)]
        tasks = [(index, scale, days) for index in range(len(players)) for scale in self.budgets for days in batches]
        # The days of a named market are not the dataset's, so their signatures need a simulation of their own.
        needs_signatures = named is not None and any(contender.about for contender in self.contenders)
        signature_tasks = [(None, 1.0, days) for days in batches if needs_signatures]
        per_day = math.inf if any(each.strategy for each in self.contenders) else seats * day_seconds(market)
        if any(contender.is_in_memory for contender in self.contenders):
            per_day = 0  # Stay in this process unless `workers` or `address` asks for actors.
        spread = spread or partial(_spread_live, workers, address, per_day * sum(len(task[2]) for task in tasks))
        done = dict(spread(partial(_play_live, market, seed, seats, players), [*tasks, *signature_tasks]))
        outcomes = defaultdict(list)
        for task in tasks:
            outcomes[task[:2]].append(done[task])
        evaluated_days = self._get_dataset_days()
        if not own:
            evaluated_days.forecast_days = []
        if named is not None:
            evaluated_days.compute_signatures = lambda: [each for task in signature_tasks for each in done[task]]
            evaluated_days.load_sample = partial(simulate_days, market, seed, self.days[-1:])
        return self._add_warnings(self._rows(outcomes, {}), bidders, evaluated_days)

    def strays(self) -> list[Row]:
        """The log's own result, and how far each policy's multipliers lie from the logged ones in the logged states."""
        if self.budgets != [1.0] or any(contender.strategy for contender in self.contenders):
            raise BidrayError(
                f"{self.dataset.root} cannot be replayed ({self.dataset.manifest.explain_missing_curves()}), "
                "so it takes only multiplier policies at --budget 1"
            )
        bidders, logged, ratios = self._bidders(), [], defaultdict(list)
        for episodes in self._groups(curves=False):
            logged.append(Outcomes.logged(episodes))
            observations, acted = episodes.observations(), episodes.present & (episodes.action > 0)
            for index, bidder in enumerate(bidders):
                assert bidder is not None
                bidder.reset(episodes.campaigns)
                chosen = [
                    checked(bidder.act(tick), len(episodes), "multipliers") for tick in observations.swapaxes(0, 1)
                ]
                ratios[index].append(np.stack(chosen, 1)[acted] / episodes.action[acted])
        rows = [result_row("logged", 1.0, Outcomes.concatenate(logged), self.exponent, None)]
        for index, contender in enumerate(self.contenders):
            ratio = np.concatenate(ratios[index])
            stray = {"median_ratio": np.median(ratio), "stray": np.median(np.abs(ratio - 1))} if len(ratio) else {}
            rows.append({"policy": contender.name, "budget": 1.0, "episodes": rows[0]["episodes"]})
            rows[-1] |= {key: float(value) for key, value in stray.items()}
        self._add_warnings([[row] for row in rows[1:]], bidders, self._get_dataset_days())
        return rows

    def _add_warnings(
        self, rows: list[list[Row]], bidders: Sequence[Bidder | None], days: EvaluatedDays
    ) -> list[list[Row]]:
        for policy_rows, bidder, contender in zip(rows, bidders, self.contenders, strict=True):
            days.add_warnings(policy_rows, bidder or contender.strategy_policy)
        return rows


def _play_live(
    market: Market, seed: int, seats: int, players: list[Any], task: tuple[int | None, float, Any]
) -> Outcomes | list[str]:
    """The outcomes of the player at the task's index or, if that is None, the signatures of the task's days."""
    index, scale, days = task
    if index is None:
        return seen.compute_episode_signatures(simulate_days(market, seed, days))
    if isinstance(players[index], str | PolicyFactory):
        from bidray_envs.strategies import live_strategy

        return live_strategy(players[index], market, seed, days, seats, scale)
    return live_outcomes(market, seed, days, players[index], seats, scale)
