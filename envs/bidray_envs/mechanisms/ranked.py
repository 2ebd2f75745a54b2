"""Auctions that sort ads by a rank score and apply the market's price rule to the scores."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
from pydantic import FiniteFloat

from bidray_envs.market.rules import price_weights
from bidray_envs.mechanisms.auction import EMPTY, Mechanism, Outcome, Requests, pick

BISECTIONS = 20
Pricing = Literal["gsp", "first-price", "vcg"]
Bonus = Literal["click", "cart", "conversion", "gmv"]
BONUSES: tuple[Bonus, ...] = get_args(Bonus)


class Ranked(Mechanism):
    pricing: Pricing = "gsp"

    @abstractmethod
    def quote(self, requests: Requests) -> tuple[np.ndarray, np.ndarray]:
        """Each ad's rank score, which no rival's bid affects, and the slope by which scores turn back into bids."""

    def run(self, requests: Requests) -> Outcome:
        return settle(requests, *self.quote(requests), self.pricing)

    def run_alone(self, requests: Requests, bid: np.ndarray) -> list[Outcome]:
        before, after = (requests.bid, *self.quote(requests)), (bid, *self.quote(requests.bidding(bid)))
        outcomes = []
        for changed in np.eye(requests.ads, dtype=bool):
            bids, score, slope = (np.where(changed, new, old) for new, old in zip(after, before, strict=True))
            outcomes.append(settle(requests.bidding(bids), score, slope, self.pricing))
        return outcomes

    def run_exactly(self, requests: Requests) -> Outcome:
        """The same pages, each ad paying the bid at which its score meets the one it is charged, found by bisection."""
        page, charged = rank(requests, self.quote(requests)[0], self.pricing)
        shown = requests.on(page)
        low, high = np.minimum(requests.layout.reserve / shown.click, shown.bid), shown.bid
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            enough = self.quote(shown.bidding(middle))[0] >= charged
            low, high = np.where(enough, low, middle), np.where(enough, middle, high)
        return Outcome(page, high * (page != EMPTY))


def rank(requests: Requests, score: np.ndarray, pricing: str) -> tuple[np.ndarray, np.ndarray]:
    """The pages, and the score that each slot is charged. As in the market, none is sold at or below the reserve."""
    layout = requests.layout
    score = np.where(requests.bid * requests.click > layout.reserve, score.clip(0), 0)
    order = np.argsort(-score, kind="stable")[:, : layout.slots + 1]
    charged = pick(score, order) @ price_weights(pricing, np.array(layout.exposure)).T
    return np.where(charged > layout.reserve, order[:, :-1], EMPTY), charged


def settle(requests: Requests, score: np.ndarray, slope: np.ndarray, pricing: str = "gsp") -> Outcome:
    page, charged = rank(requests, score, pricing)
    bid, floor = pick(requests.bid, page), requests.layout.reserve / pick(requests.click, page)
    price = (bid - (pick(score, page) - charged) / pick(slope, page)).clip(floor, bid)
    return Outcome(page, price * (page != EMPTY))


@dataclass
class Ugsp(Ranked):
    """Utility-based GSP: score = bid x click rate^`squash` + a weighted sum of the ad's other rates + `offset`.

    With the defaults this is the market's own auction, by bid per impression.
    """

    bonus: dict[Bonus, FiniteFloat] = field(default_factory=dict)  # money per click, cart, conversion and unit of GMV
    squash: FiniteFloat = 1.0
    offset: FiniteFloat = 0.0  # below 0, a reserve on the score
    pricing: Pricing = "gsp"

    def quote(self, requests: Requests) -> tuple[np.ndarray, np.ndarray]:
        slope = requests.click**self.squash
        bonus = sum(weight * per_click(requests, name) for name, weight in self.bonus.items())
        return requests.bid * slope + requests.click * bonus + self.offset, slope


def per_click(requests: Requests, name: Bonus) -> np.ndarray | float:
    """What one click yields."""
    if name == "gmv":
        return requests.conversion * requests.order
    return 1.0 if name == "click" else getattr(requests, name)
