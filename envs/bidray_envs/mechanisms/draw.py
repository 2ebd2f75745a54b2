"""Requests drawn from a simulated dataset: its impressions and logged bids, with clicks, carts and orders added."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import Field

from bidray_envs import limits
from bidray_envs.cache import Arrays, cached
from bidray_envs.dataset import Dataset
from bidray_envs.episodes import Episodes
from bidray_envs.errors import BidrayError
from bidray_envs.market import Market
from bidray_envs.market.draws import Draws, draw_day, tick_values
from bidray_envs.mechanisms.auction import Layout, Requests
from bidray_envs.settings import Settings
from bidray_envs.streams import Stream

VERSION = 1  # of what a seed and settings mean
MAX_DRAWS = 20_000_000  # requests x advertisers in a day, and requests x candidates in a split
MAX_TRAINING_DAYS = 200  # the latest are used
ADVERTISER_STREAM, REQUEST_STREAM, AD_STREAM = 101, 102, 103  # beside the market's `Purpose` numbers
LEAST_VALUE = 1e-3  # of the mean: the market clips values at 0, which has no logarithm


class AuctionSettings(Settings):
    """How requests are drawn from a dataset."""

    requests: int = Field(2_000, ge=1, le=1_000_000)
    """Requests drawn from each day."""
    candidates: int = Field(10, ge=2, le=64)
    """Ads retrieved for a request: those still bidding with the highest target x value."""
    slots: int | None = Field(None, ge=1, le=limits.MAX_SLOTS)
    """Ads on a page. Default: the market's."""
    click_rate: float = Field(0.02, gt=0, le=1)
    """The click rate of a typical ad of mean value."""
    cart_rate: float = Field(0.1, gt=0, le=1)
    """The typical share of clicks that fill a cart without an order."""
    order_value: float = Field(4.0, gt=0)
    """A typical order's value, in multiples of the advertiser's target."""
    rate_spread: float = Field(0.3, ge=0, le=2)
    """Deviation of the logarithm of each of those three, over advertisers and again over requests."""
    distraction: float = Field(0.2, ge=0, lt=1)
    """The largest share of an ad's clicks that any neighbour on the page takes."""
    substitution: float = Field(0.5, ge=0, lt=1)
    """The largest further share that a neighbour of the same category takes."""

    def auction(self) -> dict[str, Any]:
        """These settings alone, without those that a subclass adds."""
        return self.model_dump(include=set(AuctionSettings.model_fields))


def market_of(dataset: Dataset) -> Market:
    if dataset.manifest.origin != "simulated":
        raise BidrayError(
            f"{dataset.root} was imported, and auctions need every rival's bid; use a dataset from `bidray simulate`"
        )
    return Market.parse(dataset.manifest.settings)


def draw_requests(dataset: Dataset, days: Sequence[int], settings: AuctionSettings) -> Requests:
    """The requests of `days`, in order of day. A day's requests follow from the dataset and the settings alone."""
    market = market_of(dataset)
    if settings.slots:
        market = market.model_copy(update={"slots": settings.slots})
    candidates = min(settings.candidates, market.advertisers)
    if candidates <= market.slots:
        raise BidrayError(f"{market.slots} slots need more than {candidates} candidates; lower slots or add candidates")
    if settings.requests * max(market.advertisers, candidates * max(len(days), candidates)) > MAX_DRAWS:
        raise BidrayError(f"that draws more than the limit of {MAX_DRAWS:,} ads at once; lower requests")
    layout = Layout(
        tuple(market.shown.tolist()),
        market.reserve,
        settings.distraction,
        settings.substitution,
        market.advertisers,
    )

    def groups() -> Iterator[Arrays]:
        first = dataset.load(dataset.days[:1]).action
        typical = float(np.median(first[first > 0])) if first.any() else 1.0
        for part in dataset.scan(days):
            for day in np.unique(part.day):
                yield _day(market, dataset.manifest.seed or 0, part[part.day == day], settings, typical)

    drawn_by = settings.auction() | dict.fromkeys(["slots", "distraction", "substitution"])
    key = ["requests", VERSION, dataset.fingerprint(dataset.days[:1]), dataset.fingerprint(days), drawn_by]
    return Requests(layout, **cached(key, len(days) * settings.requests, groups))


def training_days(dataset: Dataset) -> list[int]:
    return dataset.split("train")[-MAX_TRAINING_DAYS:]


def _day(market: Market, seed: int, logged: Episodes, settings: AuctionSettings, typical: float) -> Arrays:
    day, count = int(logged.day[0]), settings.requests
    draws = draw_day(market, seed, day)
    ends = np.cumsum(draws.volume)
    position = Stream(seed, day, REQUEST_STREAM).uniform(0, ends[-1], count).astype(np.int64)
    tick = np.searchsorted(ends, position, side="right")
    values = _values(draws, tick, position - (ends - draws.volume)[tick]).clip(LEAST_VALUE * market.mean_value)
    multipliers, target = logged.action.T[tick], np.where(logged.target > 0, logged.target, typical)

    # Retrieval does not look at how high a bid is, so no bid can buy a place among the candidates.
    ads = np.argsort(-values * target * (multipliers > 0), kind="stable")[:, : settings.candidates]
    worth, multiplier = np.take_along_axis(values, ads, 1), np.take_along_axis(multipliers, ads, 1)
    # An advertiser keeps its traits on every day of every dataset.
    traits = Stream(0, 0, ADVERTISER_STREAM).normal(0, settings.rate_spread, market.advertisers, 3)
    factors = np.exp(traits[ads] + Stream(seed, day, AD_STREAM).normal(0, settings.rate_spread, *ads.shape, 3))
    click = (settings.click_rate * np.sqrt(worth / market.mean_value) * factors[..., 0]).clip(worth, 1)
    conversion = worth / click
    category = logged.category[ads]
    alike = category[:, :, None] == category[:, None]
    rates = {
        "bid": multiplier * conversion,
        "usual": target[ads] * conversion,
        "click": click,
        "cart": conversion + (1 - conversion) * (settings.cart_rate * factors[..., 1]).clip(max=1),
        "conversion": conversion,
        "order": settings.order_value * target[ads] * factors[..., 2],
        "kin": alike.sum(2) - 1,
        "ahead": (alike & (worth[:, None] > worth[:, :, None])).sum(2),
        "time": tick / market.ticks,
        "level": (target[ads] * worth).mean(1),
    }
    names = {"advertiser": ads, "category": category, "day": np.full(count, day)}
    return {name: array.astype(np.float32) for name, array in rates.items()} | {
        name: array.astype(np.int32) for name, array in names.items()
    }


def _values(draws: Draws, ticks: np.ndarray, impressions: np.ndarray) -> np.ndarray:
    """(requests, advertisers): the market's values of the given impressions."""
    result = np.empty((len(ticks), len(draws.budget)))
    for tick in np.unique(ticks).tolist():
        rows = np.flatnonzero(ticks == tick)
        for seat in range(result.shape[1]):
            result[rows, seat] = tick_values(draws, tick, seat)[impressions[rows]]
    return result
