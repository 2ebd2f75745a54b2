"""What a mechanism earns, and how well it rewards honest bids. Logged bids are taken as true values per click."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from pydantic import NonNegativeFloat, model_validator
from scipy.stats import rankdata

from bidray_envs.errors import BidrayError
from bidray_envs.mechanisms.auction import EMPTY, Mechanism, Outcome, Requests, pick
from bidray_envs.mechanisms.ranked import Ranked, Ugsp, per_click
from bidray_envs.settings import Settings

METRICS = ("rpm", "ctr", "acr", "cvr", "gpm")
NUDGE = 0.02  # i-SIC's relative change of a bid
LOWER_BIDS = 20  # misreports below the true value, evenly spaced
HIGHER_BIDS = (1.03, 1.1, 1.25, 1.5, 2.0)
LADDER = np.geomspace(0.25, 4, 12)  # the multiples of a bid over which its rank score should rise
ROUNDING = 1e-6


class Mix(Settings):
    """The platform's objective: a weighted mean of its metrics, each relative to GSP's."""

    rpm_weight: NonNegativeFloat = 0.5
    """Weight of revenue."""
    ctr_weight: NonNegativeFloat = 0.5
    """Weight of clicks."""
    acr_weight: NonNegativeFloat = 0.0
    """Weight of carts."""
    cvr_weight: NonNegativeFloat = 0.0
    """Weight of conversions."""
    gpm_weight: NonNegativeFloat = 0.0
    """Weight of GMV."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if not any(getattr(self, f"{name}_weight") for name in METRICS):
            raise ValueError("at least one metric needs a positive weight")
        return self

    def objective(self, metrics: Mapping[str, Any], gsp: Mapping[str, float]) -> Any:
        weights = {name: getattr(self, f"{name}_weight") for name in METRICS}
        return sum(weight * metrics[name] / gsp[name] for name, weight in weights.items()) / sum(weights.values())


def tally(requests: Requests, outcome: Outcome) -> dict[str, np.ndarray]:
    """(requests, slots): each slot's expected part of the five metrics, and its advertiser's utility per mille."""
    clicks, shown = requests.clicks(outcome.page), requests.on(outcome.page)
    return {
        "rpm": 1_000 * clicks * outcome.price,
        "ctr": clicks,
        "acr": clicks * shown.cart,
        "cvr": clicks * shown.conversion,
        "gpm": 1_000 * clicks * per_click(shown, "gmv"),
        "utility": 1_000 * clicks * (shown.bid - outcome.price),
    }


def means(requests: Requests, outcome: Outcome) -> dict[str, float]:
    """The metrics and the advertisers' utility, per request."""
    return {name: float(parts.sum()) / len(requests) for name, parts in tally(requests, outcome).items()}


def baseline(requests: Requests) -> dict[str, float]:
    """GSP's `means`, which objectives are relative to."""
    gsp = means(requests, Ugsp().run(requests))
    if not gsp["rpm"]:
        raise BidrayError("GSP sells nothing on these days, so there is no baseline; use a market with more bidders")
    return gsp


def utilities(requests: Requests, outcome: Outcome) -> np.ndarray:
    """(advertisers,): utility per thousand requests."""
    advertiser, utility = pick(requests.advertiser, outcome.page), tally(requests, outcome)["utility"]
    return np.bincount(advertiser.ravel(), utility.ravel(), requests.layout.advertisers) / len(requests)


def above_bid(requests: Requests, outcome: Outcome) -> int:
    """How many winners pay more than they bid."""
    return int((outcome.price > pick(requests.bid, outcome.page) * (1 + ROUNDING)).sum())


def response(mechanism: Mechanism, requests: Requests, factor: float | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(requests, ads): each ad's clicks and payment when it alone multiplies its bid by `factor`."""
    clicks, paid = np.zeros((2, *requests.bid.shape))
    for ad, (page, price) in enumerate(mechanism.run_alone(requests, requests.bid * factor)):
        rows = np.flatnonzero((page == ad).any(1))
        own = requests[rows].clicks(page[rows]) * (page[rows] == ad)
        clicks[rows, ad], paid[rows, ad] = own.sum(1), (own * price[rows]).sum(1)
    return clicks, paid


def isic(mechanism: Mechanism, requests: Requests) -> tuple[np.ndarray, np.ndarray]:
    """Individual stage incentive compatibility (Deng et al., 2020), as a numerator and denominator for each request.

    The ratio of their sums is 0 for first price and 1 for a truthful auction.
    """
    surplus = []
    for factor in (1 + NUDGE, 1 - NUDGE):
        clicks, paid = response(mechanism, requests, factor)
        surplus.append((factor * requests.bid * clicks - paid).sum(1))
    page = mechanism.run(requests).page
    return surplus[0] - surplus[1], 2 * NUDGE * (pick(requests.bid, page) * requests.clicks(page)).sum(1)


def incentives(mechanism: Mechanism, requests: Requests) -> dict[str, np.ndarray]:
    """For each request, per mille: `regret` is what its ads would gain from their best misreports, each alone.

    `overcharge` is what they pay above the prices that make the same pages truthful: value x clicks, less the integral
    of clicks over lower bids. The lower bids start at a random offset, so that their mean is unbiased for it.
    """
    clicks, paid = response(mechanism, requests, 1.0)
    honest = requests.bid * clicks - paid
    best, integral = honest, np.zeros_like(honest)
    offset = np.random.default_rng(0).random(honest.shape)
    for step, factor in enumerate([*((step + offset) / LOWER_BIDS for step in range(LOWER_BIDS)), *HIGHER_BIDS]):
        clicks, paid = response(mechanism, requests, factor)
        best = np.maximum(best, requests.bid * clicks - paid)
        if step < LOWER_BIDS:
            integral += requests.bid * clicks / LOWER_BIDS
    return {"regret": 1_000 * (best - honest).sum(1), "overcharge": 1_000 * (integral - honest).sum(1)}


def monotonicity(mechanism: Ranked, requests: Requests) -> float:
    """The mean over ads of Spearman's correlation between a ladder of bids and their rank scores."""
    scores = np.stack([mechanism.quote(requests.bidding(requests.bid * step))[0] for step in LADDER], -1)
    count = len(LADDER)
    shifts = rankdata(scores[requests.bid > 0], axis=-1) - np.arange(1, count + 1)
    return 1 - _ratio(6 * np.square(shifts).sum(), len(shifts) * count * (count**2 - 1))


def payment_error(mechanism: Ranked, requests: Requests) -> float:
    """The mean over winners of abs(price / the price found by bisection - 1)."""
    (page, price), exact = mechanism.run(requests), mechanism.run_exactly(requests).price
    sold = page != EMPTY
    return _ratio(np.abs(price[sold] / exact[sold] - 1).sum(), sold.sum())


def _ratio(top: float, bottom: float) -> float:
    return float(top / bottom) if bottom else 0.0
