"""Requests for a page of ads, the click model, and what a mechanism is. Bids and prices are per click."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bidray_envs.jit import jit

EMPTY = -1
PER_AD = ("advertiser", "category", "bid", "usual", "click", "cart", "conversion", "order", "kin", "ahead")
PER_REQUEST = ("day", "time", "level")


@dataclass(frozen=True)
class Layout:
    """What all the requests of a market share."""

    exposure: tuple[float, ...]  # the chance that each slot is seen
    reserve: float  # per impression
    distraction: float
    substitution: float
    advertisers: int

    @property
    def slots(self) -> int:
        return len(self.exposure)


@dataclass(frozen=True)
class Requests:
    """Page views and their candidate ads, as (requests, ads) arrays. Only `bid` is the advertiser's to choose."""

    layout: Layout
    advertiser: np.ndarray
    category: np.ndarray
    bid: np.ndarray  # 0 for an advertiser who has left the market
    usual: np.ndarray  # the bid that the advertiser's target cost per conversion implies
    click: np.ndarray  # the chance of a click when the ad is alone in the top slot
    cart: np.ndarray  # per click
    conversion: np.ndarray  # per click
    order: np.ndarray  # the value of an order
    kin: np.ndarray  # how many other candidates share the ad's category
    ahead: np.ndarray  # how many of those have a higher value
    day: np.ndarray  # (requests,), like the two that follow
    time: np.ndarray  # share of the day gone
    level: np.ndarray  # the candidates' mean usual bid per impression

    def __len__(self) -> int:
        return len(self.bid)

    def __getitem__(self, rows: Any) -> Requests:
        return replace(self, **{name: getattr(self, name)[rows] for name in PER_AD + PER_REQUEST})

    @property
    def ads(self) -> int:
        return self.bid.shape[1]

    @staticmethod
    def concatenate(groups: Sequence[Requests]) -> Requests:
        arrays = {name: np.concatenate([getattr(group, name) for group in groups]) for name in PER_AD + PER_REQUEST}
        return Requests(groups[0].layout, **arrays)

    def thinned(self, count: int) -> Requests:
        """At most `count` requests, evenly spread."""
        return self[np.linspace(0, len(self), min(count, len(self)), endpoint=False).astype(np.int64)]

    def bidding(self, bid: np.ndarray) -> Requests:
        return replace(self, bid=bid)

    def on(self, page: np.ndarray) -> Requests:
        """The ads of `page` alone, slot by slot. An empty slot holds a stand-in, to be masked by the caller."""
        cells = _cells(page, self.ads)
        return replace(self, **{name: getattr(self, name).take(cells) for name in PER_AD})

    def retention(self) -> np.ndarray:
        """(requests, i, j): the share of its clicks that ad i keeps when ad j is on the same page.

        Any neighbour distracts, the more the likelier it is to be clicked. One of the same category also takes
        shoppers away, the more the cheaper it is.
        """
        return _retention(self.click, self.order, self.category, self.layout.distraction, self.layout.substitution)

    def clicks(self, page: np.ndarray) -> np.ndarray:
        """(requests, slots): the chance that each ad of `page` is seen and clicked."""
        shown = self.on(page)
        kept, rates = shown.retention(), shown.click * (page != EMPTY) * self.layout.exposure
        for slot in range(page.shape[1]):
            rates *= np.where(page[:, slot, None] == EMPTY, 1, kept[..., slot])
        return rates


@jit
def _retention(
    click: np.ndarray, order: np.ndarray, category: np.ndarray, distraction: float, substitution: float
) -> np.ndarray:
    count, ads = click.shape
    kept = np.ones((count, ads, ads))
    for r in range(count):
        for i in range(ads):
            for j in range(ads):
                if i != j:
                    kept[r, i, j] = 1 - distraction * click[r, j] / (click[r, i] + click[r, j])
                    if category[r, i] == category[r, j]:
                        kept[r, i, j] *= 1 - substitution * order[r, i] / (order[r, i] + order[r, j])
    return kept


def pick(values: np.ndarray, page: np.ndarray) -> np.ndarray:
    """(requests, slots): the entries of (requests, ads) `values` that `page` names."""
    return values.take(_cells(page, values.shape[1]))


def _cells(page: np.ndarray, ads: int) -> np.ndarray:
    return np.maximum(page, 0) + ads * np.arange(len(page))[:, None]


class Outcome(NamedTuple):
    page: np.ndarray  # (requests, slots): the index of each slot's ad, or EMPTY
    price: np.ndarray  # per click; 0 in an empty slot


class Mechanism(ABC):
    @abstractmethod
    def run(self, requests: Requests) -> Outcome:
        """Fill and price each request's page."""

    def run_alone(self, requests: Requests, bid: np.ndarray) -> list[Outcome]:
        """For each ad in turn, the outcome when it alone changes its bid to its entry of `bid`."""
        ads = np.arange(requests.ads)
        return [self.run(requests.bidding(np.where(ads == ad, bid, requests.bid))) for ad in ads]
