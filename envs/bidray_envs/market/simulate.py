"""Whole market days, logged as episodes and written as dataset parts."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache

import numpy as np
import pyarrow as pa

from bidray_envs import dataset
from bidray_envs.bidders import Bidder, checked
from bidray_envs.episodes import IMPRESSIONS, Episodes
from bidray_envs.errors import BidrayError
from bidray_envs.features import STATE_SIZE
from bidray_envs.forecast import Forecast
from bidray_envs.market.config import Market
from bidray_envs.market.draws import tick_sigmas, tick_values
from bidray_envs.market.live import VALUE_BYTES, LiveDays
from bidray_envs.market.population import Population
from bidray_envs.replay import stack_ticks
from bidray_envs.storage import Location
from bidray_envs.streams import Purpose, Stream

_PART_DAYS, _PART_STEPS = 10, 50_000
_PILOT_SEED, _PILOT_DAYS, _PILOT_VOLUME = 1 << 62, 5, 20_000

# A guest is a bidder, and the rows of `LiveDays` that it takes from the population.
Guest = tuple[Bidder, np.ndarray]


def days_per_batch(market: Market) -> int:
    """Days in step share the bidders' cost per call, as long as their values fit in memory together."""
    busiest = market.volume * market.traffic_shares.max() * (1 + market.traffic_spread)
    return max(min(int(VALUE_BYTES / (4 * market.advertisers * busiest)), _most_days(market, _PART_DAYS)), 1)


def _most_days(market: Market, limit: int) -> int:
    return min(max(_PART_STEPS // (market.advertisers * market.ticks), 1), limit)


def day_seconds(market: Market) -> float:
    """Roughly the CPU time of a day: the cost of its bids and of its logged ticks."""
    return 0.005 + market.advertisers * (2.5e-9 * market.volume + 1e-5 * market.ticks)


def plan_parts(market: Market, days: int) -> list[range]:
    size = days_per_batch(market)
    return [range(start, min(start + size, days)) for start in range(0, days, size)]


@lru_cache(maxsize=8)
def market_forecast(market: Market) -> Forecast:
    """What the population knows of its market: the mean curves of a few small pilot days, scaled up."""
    scale = market.volume / min(market.volume, _PILOT_VOLUME)
    small = {"budget_scale": market.budget_scale / scale, "min_budget": market.min_budget / scale}
    pilot = market.model_copy(update={"volume": min(market.volume, _PILOT_VOLUME), **small})
    typical = float(np.median([target for target in market.targets if target > 0] or [0.05 / market.mean_value]))
    prior = Forecast(pilot.traffic_shares * pilot.volume, typical, np.zeros(0), None)
    days = range(_most_days(market, _PILOT_DAYS))
    found = Forecast.of([_play(LiveDays(pilot, _PILOT_SEED, days, True), Population(pilot, _PILOT_SEED, days, prior))])
    assert found.rest is not None
    return Forecast(market.traffic_shares * market.volume, typical, found.grid, found.rest * scale)


def population(market: Market, seed: int, days: Sequence[int]) -> Population:
    """The logging bidders of these days."""
    return Population(market, seed, days, market_forecast(market))


def guest_seats(market: Market, seed: int, day: int) -> np.ndarray:
    """The order in which a day's seats are given to guests."""
    return Stream(seed, day, Purpose.GUESTS).permutation(market.advertisers)


def simulate_days(
    market: Market,
    seed: int,
    days: Sequence[int],
    curves: bool = False,
    guests: Sequence[Guest] = (),
    budget_scale: float | np.ndarray = 1.0,
    on_impressions: Callable[[pa.Table], None] | None = None,
) -> Episodes:
    """Run the days in step. A day may be listed more than once, to meet it with guests in different seats."""
    live = LiveDays(market, seed, days, curves, budget_scale)
    return _play(live, population(market, seed, days), guests, on_impressions)


def _play(
    live: LiveDays,
    rivals: Bidder,
    guests: Sequence[Guest] = (),
    on_impressions: Callable[[pa.Table], None] | None = None,
) -> Episodes:
    market, campaigns = live.market, live.campaigns
    rivals.reset(campaigns)
    for bidder, rows in guests:
        bidder.reset(campaigns[rows])
    state = np.empty((len(campaigns), market.ticks, STATE_SIZE), np.float32)
    terminated = np.ones((len(campaigns), market.ticks), bool)
    ticks = []
    for tick in range(market.ticks):
        observation, before = live.observe(), live.remaining.copy()
        state[:, tick] = observation[:, :STATE_SIZE]
        multipliers = rivals.act(observation)
        for bidder, rows in guests:
            multipliers[rows] = checked(bidder.act(observation[rows]), len(rows), "multipliers")
        ticks.append(live.step(multipliers, log=on_impressions is not None))
        if tick < market.ticks - 1:
            terminated[:, tick] = live.remaining < market.min_budget
        if on_impressions:
            for index in range(len(live.days)):
                on_impressions(_impressions(live, index, tick, before))
    day = stack_ticks(ticks)
    logged = day.multiplier, day.spend, day.conversions, day.expected, day.mean_price
    action, spend, conversions, expected, price = (column.astype(np.float32) for column in logged)
    return Episodes(
        day=np.repeat(live.days, market.advertisers),
        advertiser=np.tile(np.arange(market.advertisers), len(live.days)),
        category=campaigns.category,
        budget=campaigns.budget,
        target=campaigns.target,
        present=np.ones_like(terminated),
        state=state,
        action=action,
        spend=spend,
        conversions=conversions,
        expected=expected,
        price=price,
        terminated=terminated,
        truncated=np.zeros_like(terminated),
        curves=live.curves if len(live.curves.table) else None,
    )


def _impressions(live: LiveDays, index: int, tick: int, before: np.ndarray) -> pa.Table:
    """The tick just run, in AuctionNet's columns."""
    draws, log, seats = live.draws[index], live.logs[index], range(live.market.advertisers)
    rows = slice(index * len(seats), (index + 1) * len(seats))
    campaigns = live.campaigns[rows]
    columns = [
        *(live.days[index], seats, campaigns.category, campaigns.budget, campaigns.target, tick, before[rows]),
        np.arange(len(log.least))[:, None],
        np.stack([tick_values(draws, tick, seat) for seat in seats], axis=1),
        np.stack([tick_sigmas(draws, tick, seat) for seat in seats], axis=1),
        *(log.bid, log.slot > 0, log.slot, log.price, log.shown, log.converted, log.least[:, None]),
        live.remaining[rows] < live.market.min_budget,
    ]
    arrays = [
        np.broadcast_to(np.asarray(column, field.type.to_pandas_dtype()), log.bid.shape).ravel()
        for column, field in zip(columns, IMPRESSIONS, strict=True)
    ]
    return pa.Table.from_arrays(arrays, schema=IMPRESSIONS)


def simulate_part(
    market: Market,
    seed: int,
    days: range,
    root: Location,
    *,
    curves: bool,
    impressions: bool,
    guests: Sequence[Bidder] = (),
) -> dataset.Part:
    """Simulate `days` and write them as one part. Each guest takes one seat a day."""
    if len(guests) > market.advertisers:
        raise BidrayError(f"{len(guests)} policies cannot sit in a market of {market.advertisers} advertisers")
    seats = np.array([index * market.advertisers + guest_seats(market, seed, day) for index, day in enumerate(days)])
    seated, name = list(zip(guests, seats.T, strict=False)), f"{days.start:06d}"
    with ExitStack() as stack:
        write = stack.enter_context(dataset.impressions_writer(root, name)).write_table if impressions else None
        episodes = simulate_days(market, seed, days, curves, seated, on_impressions=write)
    return dataset.write_part(root, name, episodes)
