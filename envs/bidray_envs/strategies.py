"""AuctionNet's strategy classes, run unchanged: in replay, impression by impression, or in the live market."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bidray_envs.bidders import checked
from bidray_envs.dataset import Dataset
from bidray_envs.episodes import Episodes
from bidray_envs.errors import BidrayError
from bidray_envs.features import Campaigns
from bidray_envs.logs.steps import least_budget
from bidray_envs.market import LiveDays, Market
from bidray_envs.market.draws import tick_sigmas, tick_values
from bidray_envs.market.simulate import population
from bidray_envs.market.trial import trial_seats
from bidray_envs.outcomes import Outcomes
from bidray_envs.plugins.factory import PolicyFactory
from bidray_envs.replay import affordable, check_replayable, conversion_keys, draw_conversions
from bidray_envs.streams import check_seed

_MAKE_WITH = "make the dataset again with --impressions"


class Traffic(NamedTuple):
    """The impressions that one advertiser is offered in one tick."""

    values: np.ndarray
    sigmas: np.ndarray
    prices: np.ndarray  # least winning costs


# A day's traffic, by the position of an episode within the day and by tick.
DayTraffic = Callable[[int, int], Traffic]


class _EmptyTickArray(np.ndarray):
    """A history entry of a tick without impressions. Its mean is 0, not NaN, since strategies average every entry."""

    __array_priority__ = 1.0  # so that `np.concatenate` of empty entries keeps this class

    def mean(self, *arguments: Any, **options: Any) -> Any:
        array = np.asarray(self)  # slices and concatenations inherit this class, and may have elements
        return array.mean(*arguments, **options) if array.size else array.sum(*arguments, **options)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if array.ndim == 0 else array.view(_EmptyTickArray)


class _StrategyRunner:
    """One campaign's own strategy object, and the five histories that its `bidding` is given."""

    def __init__(self, factory: PolicyFactory, campaigns: Campaigns, row: int) -> None:
        budget, cpa, category = float(campaigns.budget[row]), float(campaigns.target[row]), int(campaigns.category[row])
        self._factory, self._strategy = factory, factory.create(budget=budget, cpa=cpa, category=category)
        self._histories: list[list[np.ndarray]] = [[] for _ in range(5)]
        self._error_hint = ""
        with factory.running("failed in reset()"):
            strategy = self._strategy
            strategy.budget, strategy.remaining_budget, strategy.cpa, strategy.category = budget, budget, cpa, category
            if hasattr(strategy, "reset"):
                strategy.reset()

    def bid(self, tick: int, remaining: float, values: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
        with self._factory.running(f"failed in bidding() at tick {tick}{self._error_hint}"):
            self._strategy.remaining_budget = remaining
            bids = self._strategy.bidding(tick, values.astype(float), sigmas.astype(float), *map(list, self._histories))
            return checked(np.ravel(np.asarray(bids, float)).clip(min=0), len(values), "bids")

    def record_empty_tick(self, tick: int) -> None:
        """Keeps the histories indexed by tick."""
        for history, shape in zip(self._histories, [(0, 2), (0,), (0, 3), (0, 2), (0,)], strict=True):
            history.append(np.zeros(shape).view(_EmptyTickArray))
        self._error_hint = f" (tick {tick} had no impressions, so its history entries are empty)"

    def record_tick(
        self, traffic: Traffic, bids: np.ndarray, slot: np.ndarray, cost: np.ndarray, *exposure: np.ndarray
    ) -> None:
        """`exposure` is whether each impression was shown, and its conversions."""
        groups = (traffic.values, traffic.sigmas), (slot > 0, slot, cost), exposure
        offered, auction, impression = (np.stack(columns, dtype=float).T for columns in groups)
        entries = offered, bids.astype(float), auction, impression, traffic.prices.astype(float)
        for history, entry in zip(self._histories, entries, strict=True):
            history.append(entry)


def _to_factory(strategy: Any) -> PolicyFactory:
    return strategy if isinstance(strategy, PolicyFactory) else PolicyFactory(strategy)


def replay_strategy(
    strategy: Any, dataset: Dataset, days: Sequence[int], budget_scale: float = 1.0, seed: int = 0
) -> Outcomes:
    """`Replay`'s rules and draws, on the impressions themselves. They are stored, or made again from the seed.

    `strategy` is a `PolicyFactory`, or the source of one.
    """
    check_replayable(dataset)
    factory, manifest, groups = _to_factory(strategy), dataset.manifest, []
    if not manifest.has_impressions and (manifest.origin != "simulated" or manifest.seats):
        raise BidrayError(f"{factory.name} bids on impressions, and {dataset.root} holds none; {_MAKE_WITH}")
    for part in dataset.scan(days):
        for day in np.unique(part.day):
            episodes = part[part.day == day]
            traffic = (_stored if manifest.has_impressions else _regenerated)(dataset, episodes)
            campaigns = Campaigns(episodes.budget * budget_scale, episodes.target, episodes.category, episodes.ticks)
            keys = conversion_keys(check_seed(seed), episodes.day, episodes.advertiser)
            totals = [_replay_one(factory, campaigns, row, traffic, keys[row]) for row in range(len(episodes))]
            groups.append(Outcomes(episodes.day, campaigns.budget, campaigns.target, *np.array(totals).T))
    return Outcomes.concatenate(groups)


def _replay_one(factory: PolicyFactory, campaigns: Campaigns, row: int, day: DayTraffic, key: np.int64) -> np.ndarray:
    """The spend, conversions and expected conversions of one episode."""
    runner = _StrategyRunner(factory, campaigns, row)
    budget, totals, rng = float(campaigns.budget[row]), np.zeros(3), np.random.default_rng(abs(int(key)))
    for tick in range(campaigns.ticks):
        left, traffic = budget - totals[0], day(row, tick)
        if left <= least_budget(budget):
            break
        if not len(traffic.values):
            runner.record_empty_tick(tick)
            continue
        bids = runner.bid(tick, left, traffic.values, traffic.sigmas)
        won = (bids >= traffic.prices) & (bids > 0)
        cost, gains = traffic.prices * won, np.cumsum(traffic.values * won, dtype=float)
        wanted = cost.sum(dtype=float)
        share = affordable(wanted, left)  # below 1 the day ends here, so the histories never show a part of a win
        conversions = draw_conversions(np.array([key]), tick, gains[-1:] * share)[0]
        totals += wanted * share, conversions, gains[-1] * share
        # The tick's conversions fall on the impressions won, in proportion to their values.
        converted = np.searchsorted(gains, rng.uniform(0, gains[-1], int(conversions)), "right")
        runner.record_tick(traffic, bids, won, cost, won, np.bincount(converted, minlength=len(won)))
    return totals


def _stored(dataset: Dataset, episodes: Episodes) -> DayTraffic:
    names, ticks = ["pValue", "pValueSigma", "leastWinningCost"], episodes.ticks
    pieces: list[list[np.ndarray]] = [[] for _ in range(len(episodes) * ticks)]
    for batch in dataset.scan_impressions([episodes.day[0]], ["advertiserNumber", "timeStepIndex", *names]):
        batch = batch.filter(batch["leastWinningCost"].is_valid())  # An auction of unknown price cannot be won.
        advertiser, tick = batch["advertiserNumber"].to_numpy(), batch["timeStepIndex"].to_numpy()
        step = np.searchsorted(episodes.advertiser, advertiser) * ticks + tick
        order = np.argsort(step, kind="stable")
        columns = np.nan_to_num(np.stack([batch[name].to_numpy(zero_copy_only=False)[order] for name in names]))
        steps, starts = np.unique(step[order], return_index=True)
        for index, piece in zip(steps, np.split(columns, starts[1:], axis=1), strict=False):
            pieces[index].append(piece)
    return lambda row, tick: Traffic(*np.concatenate(pieces[row * ticks + tick] or [np.zeros((3, 0))], axis=1))


def _regenerated(dataset: Dataset, episodes: Episodes) -> DayTraffic:
    assert dataset.manifest.seed is not None
    live = LiveDays(Market.parse(dataset.manifest.settings), dataset.manifest.seed, [int(episodes.day[0])])
    prices = []
    for multipliers in _logging_bids(live, dataset.manifest.seed):
        live.step(multipliers, log=True)
        prices.append(live.logs[0].least)
    if not np.allclose([tick.mean(dtype=float) for tick in prices], episodes.price[0], rtol=1e-2):
        raise BidrayError(f"the seed of {dataset.root} does not give its day {live.days[0]} again; {_MAKE_WITH}")
    draws = live.draws[0]
    return lambda seat, tick: Traffic(tick_values(draws, tick, seat), tick_sigmas(draws, tick, seat), prices[tick])


def _logging_bids(live: LiveDays, seed: int) -> Iterator[np.ndarray]:
    """The logging population's multipliers, tick by tick. The caller steps `live` after each."""
    rivals = population(live.market, seed, live.days)
    rivals.reset(live.campaigns)
    return (rivals.act(live.observe()) for _ in range(live.market.ticks))


def live_strategy(
    strategy: Any, market: Market, seed: int, days: Sequence[int], seats: int, budget_scale: float = 1.0
) -> Outcomes:
    """The days and seats of `live_outcomes`, with the strategy's own bid on every impression."""
    factory, rows = _to_factory(strategy), []
    for day, seat in trial_seats(market, seed, days, seats):
        scales = np.where(np.arange(market.advertisers) == seat, budget_scale, 1.0)
        live = LiveDays(market, seed, [day], budget_scale=scales)
        runner = _StrategyRunner(factory, live.campaigns, seat)
        for tick, multipliers in enumerate(_logging_bids(live, seed)):
            if live.remaining[seat] < market.min_budget:
                break
            values, sigmas = tick_values(live.draws[0], tick, seat), tick_sigmas(live.draws[0], tick, seat)
            live.step(multipliers, {seat: runner.bid(tick, float(live.remaining[seat]), values, sigmas)}, log=True)
            *results, least = live.logs[0]
            runner.record_tick(Traffic(values, sigmas, least), *(column[:, seat] for column in results))
        campaigns, history = live.campaigns, live.history
        columns = campaigns.budget, campaigns.target, history.spend, history.conversions, history.expected
        rows.append((day, *(column[seat] for column in columns)))
    return Outcomes(*map(np.array, zip(*rows, strict=True)))
