"""Whether replay can price an impression log: its agreement with the log's own results, and the cause of any gap.

Each check runs on every campaign-day, and on their sums by campaign, by day and over the whole log.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

import numpy as np

from bidray_envs.logs.evidence import Evidence

TOLERANCE = 0.05  # the share of auctions, or of spend, that may disagree or lack a price
_MIN_COUNT = 5  # of such auctions, before a part of the log is judged on its own
_MIN_SAMPLE = 20  # of auctions, before it counts that all of them have a property
_UNIT_RATIO = 10  # amounts this far apart are in different units
_OVERSPEND_RATIO = 2.5  # ad platforms may spend twice a daily budget
_MIN_REPLAYED_SPEND_SHARE = 0.05
_ROUNDING = 1e-3
_GSP_TIE_SHARE = 0.15
_CHANCE = 1e-6


class Cause(StrEnum):
    """Why replay would misprice a log. Earlier causes explain later ones."""

    PRICE_UNIT = "price_unit"  # bid, cost and price are not in one unit
    BUDGET_UNIT = "budget_unit"  # they are not in the budget's unit
    FIRST_PRICE = "first_price"
    MISSING_PRICES = "missing_prices"  # empty, or a placeholder such as 0, -1 or 999999
    BID_AS_PRICE = "bid_as_price"
    WINS_ONLY = "wins_only"
    WIN_MISMATCH = "win_mismatch"
    COST_MISMATCH = "cost_mismatch"
    OVERSPEND = "overspend"

    @property
    def is_unit_error(self) -> bool:
        """The states and actions would be wrong too, so the log cannot be imported."""
        return self in (Cause.PRICE_UNIT, Cause.BUDGET_UNIT)

    @property
    def invalidates_prices(self) -> bool:
        """The logged prices are not those of the whole market, so they are no use as features either."""
        return self in (Cause.MISSING_PRICES, Cause.BID_AS_PRICE, Cause.WINS_ONLY, Cause.WIN_MISMATCH)


@dataclass(frozen=True)
class Finding:
    cause: Cause
    message: str  # what was observed, and where
    days: np.ndarray  # with `advertisers`: the affected campaign-days
    advertisers: np.ndarray


@dataclass(frozen=True)
class Agreement:
    """The logged bids under replay, against the log's own results. Replay keeps the log's exposures and ties."""

    logged_wins: int
    replayed_wins: int
    logged_spend: float
    replayed_spend: float


@dataclass(frozen=True)
class Diagnosis:
    agreement: Agreement | None  # None for traffic without bids
    findings: Sequence[Finding]  # in the order of `Cause`; empty if replay can price the log
    unknown_price_count: int

    @property
    def has_prices(self) -> bool:
        return not any(finding.cause.invalidates_prices for finding in self.findings)

    @property
    def replay_refusal(self) -> str | None:
        return self.findings[0].message if self.findings else None

    def to_json(self) -> dict[str, Any] | None:
        """The value of `Manifest.agreement`."""
        if self.agreement is None:
            return None
        findings = [
            {
                "cause": finding.cause.value,
                "message": finding.message,
                "days": np.unique(finding.days).tolist(),
                "advertisers": np.unique(finding.advertisers).tolist(),
            }
            for finding in self.findings
        ]
        return asdict(self.agreement) | {"findings": findings}


class _Groups:
    """The evidence summed over groups of campaign-days."""

    def __init__(self, evidence: Evidence, keys: np.ndarray) -> None:
        self._evidence = evidence
        distinct_keys, self.group_index = np.unique(keys, return_inverse=True)
        self.is_whole_log = len(distinct_keys) == 1
        self.min_count = 1 if self.is_whole_log else _MIN_COUNT

    def __getitem__(self, name: str) -> np.ndarray:
        return np.bincount(self.group_index, self._evidence[name])

    def exceeds(self, count: np.ndarray, total: np.ndarray, share: float = TOLERANCE) -> np.ndarray:
        """Whether `count` is more than `share` of `total`, by over three binomial standard deviations."""
        threshold = share * total + 3 * np.sqrt(share * (1 - share) * total)
        return (count >= self.min_count) & ((count > threshold) | (count >= total))

    @property
    def has_upper_slots(self) -> np.ndarray:
        """Whether costs above the least winning cost can come from a GSP auction of several slots."""
        return (self["shared_rows"] > 0) | self._evidence["upper_slot_ticks"].any()


def _has_price_unit_error(groups: _Groups) -> np.ndarray:
    amounts = np.stack([groups[name] for name in ("payment_bids", "payment_costs", "payment_prices")])
    is_far_apart = (amounts.min(0) > 0) & (amounts.max(0) >= _UNIT_RATIO * amounts.min(0))
    impossible_payments = groups["paid_above_bid"] + groups["paid_below_price"]
    missed_wins = groups["missed_wins"] - groups["missed_wins_at_one_price"]
    is_price_the_bid = np.isclose(groups["payment_prices"], groups["payment_bids"], rtol=_ROUNDING) & (
        groups["tied_losses"] > 0
    )
    return (
        is_far_apart
        & ~is_price_the_bid
        & (
            groups.exceeds(impossible_payments, groups["payments"], 0.8)
            | (groups.exceeds(missed_wins, groups["losses_with_bid"], 0.6) & (missed_wins >= _MIN_COUNT))
        )
    )


def _has_budget_unit_error(groups: _Groups) -> np.ndarray:
    """Spend counts at the lower of cost and price, so that first prices are not mistaken for another unit."""
    costs, prices = groups["payment_costs"], groups["payment_prices"]
    price_share = np.divide(prices, costs, out=np.ones(len(costs)), where=(prices > 0) & (prices < costs))
    return groups["budgeted_spend"] * price_share > _UNIT_RATIO * groups["budget"]


def _is_first_price(groups: _Groups) -> np.ndarray:
    payments, paid_bid, paid_tie = groups["payments"], groups["paid_bid"], groups["paid_tie"]
    # In the upper slots of a GSP auction, a near tie or rounding makes some winners pay their bid.
    is_gsp = groups["paid_between"] > paid_bid / 4
    excess, costs = groups["paid_bid_excess"], groups["payment_costs"]
    has_excess = np.where(
        is_gsp,
        (excess > _GSP_TIE_SHARE * costs) & groups.exceeds(paid_bid, payments, _GSP_TIE_SHARE),
        excess > TOLERANCE / 2 * costs,
    )
    always_pays_bid = (paid_bid + paid_tie >= (1 - TOLERANCE) * payments) & (payments >= _MIN_SAMPLE)
    return (has_excess & (paid_bid >= groups.min_count)) | always_pays_bid


def _has_missing_prices(groups: _Groups) -> np.ndarray:
    has_unknown_prices = groups.exceeds(groups["unknown_prices"], groups["losses"])
    constant_losses = groups["constant_price_losses"]
    has_constant_price = groups.exceeds(constant_losses, groups["losses"], 0.25) & (constant_losses >= _MIN_SAMPLE)
    return (
        has_unknown_prices | has_constant_price | groups.exceeds(groups["paid_at_zero_price"], groups["payments"], 0.5)
    )


def _has_bid_as_price(groups: _Groups) -> np.ndarray:
    tied_losses, losses, payments = groups["tied_losses"], groups["losses_with_bid"], groups["payments"]
    max_tied_share = np.where(groups["paid_between"] > TOLERANCE * payments, 1 - TOLERANCE, 0.5)
    on_losses = (tied_losses > max_tied_share * losses) & (tied_losses >= _MIN_SAMPLE)
    on_wins = (groups["paid_tie"] >= (1 - TOLERANCE) * payments) & (payments >= _MIN_SAMPLE)
    return on_losses | on_wins


def _is_wins_only(groups: _Groups) -> np.ndarray:
    rows, losses = groups["rows"], groups["losses"]
    # Where many auctions were won narrowly, some must have been lost narrowly.
    lacks_losses = (100 * losses <= groups["narrow_wins"]) & (groups["shared_rows"] < rows / 2)
    if lacks_losses.all():
        return lacks_losses
    other_win_rate = groups["wins"][~lacks_losses].sum() / rows[~lacks_losses].sum()
    return lacks_losses & (rows >= _MIN_SAMPLE) & (other_win_rate**rows < _CHANCE)


def _has_win_mismatch(groups: _Groups) -> np.ndarray:
    missed_wins = groups["missed_wins"]
    return groups.exceeds(missed_wins + groups["wins_below_price"], groups["wins"] + missed_wins)


def _has_cost_mismatch(groups: _Groups) -> np.ndarray:
    payments, costs, prices = groups["payments"], groups["payment_costs"], groups["payment_prices"]
    has_impossible_costs = groups.exceeds(groups["paid_above_bid"] + groups["paid_below_price"], payments)
    has_markup = groups.exceeds(groups["paid_between"], payments, 0.9) & (payments >= _MIN_SAMPLE)
    has_markup &= ~groups.has_upper_slots & (prices < (1 - TOLERANCE) * costs)
    has_nominal_prices = (prices < _MIN_REPLAYED_SPEND_SHARE * costs) & groups.is_whole_log
    return has_impossible_costs | has_markup | has_nominal_prices


def _has_overspend(groups: _Groups) -> np.ndarray:
    """Over a campaign's days together, as a single day's budget may have been lowered."""
    return groups["budgeted_spend"] > _OVERSPEND_RATIO * groups["budget"]


_CHECKS: Mapping[Cause, Callable[[_Groups], np.ndarray]] = {
    Cause.PRICE_UNIT: _has_price_unit_error,
    Cause.BUDGET_UNIT: _has_budget_unit_error,
    Cause.FIRST_PRICE: _is_first_price,
    Cause.MISSING_PRICES: _has_missing_prices,
    Cause.BID_AS_PRICE: _has_bid_as_price,
    Cause.WINS_ONLY: _is_wins_only,
    Cause.WIN_MISMATCH: _has_win_mismatch,
    Cause.COST_MISMATCH: _has_cost_mismatch,
    Cause.OVERSPEND: _has_overspend,
}


def diagnose(days: Sequence[Evidence], advertiser_names: Mapping[int, str]) -> Diagnosis:
    evidence = {name: np.concatenate([day[name] for day in days]) for name in days[0]}
    day, advertiser = evidence["day"], evidence["advertiser"]
    scopes = [_Groups(evidence, keys) for keys in (np.arange(len(day)), advertiser, day, np.zeros_like(day))]
    by_campaign = scopes[1]
    findings = []
    for cause, check in _CHECKS.items():
        cause_scopes = [by_campaign] if cause is Cause.OVERSPEND else scopes
        masks = (check(groups)[groups.group_index] for groups in cause_scopes)
        is_affected = next((mask for mask in masks if mask.any()), None)
        if is_affected is not None:
            totals = {name: float(column[is_affected].sum()) for name, column in evidence.items()}
            scope = _describe_scope(day, advertiser, is_affected, advertiser_names)
            findings.append(Finding(cause, scope + _describe(cause, totals), day[is_affected], advertiser[is_affected]))
    agreement = None
    if evidence["bids"].any():
        logged_wins, replayed_wins = (round(evidence[name].sum()) for name in ("wins", "replayed_wins"))
        logged_spend, replayed_spend = (float(f"{evidence[name].sum():.6g}") for name in ("spend", "replayed_spend"))
        agreement = Agreement(logged_wins, replayed_wins, logged_spend, replayed_spend)
    return Diagnosis(agreement, findings, round(evidence["unknown_prices"].sum()))


def _describe_scope(day: np.ndarray, advertiser: np.ndarray, is_affected: np.ndarray, names: Mapping[int, str]) -> str:
    if is_affected.all():
        return ""
    days, advertisers = np.unique(day[is_affected]).tolist(), np.unique(advertiser[is_affected]).tolist()
    labels = [repr(names[number]) if number in names else str(number) for number in advertisers]
    if np.array_equal(np.isin(day, days), is_affected):
        return f"on {_list_items('day', list(map(str, days)))}, "
    if np.array_equal(np.isin(advertiser, advertisers), is_affected):
        return f"for {_list_items('advertiser', labels)}, "
    first = int(is_affected.argmax())
    label = labels[advertisers.index(advertiser[first])]
    return f"in {is_affected.sum():,} of {len(day):,} campaign-days (first: advertiser {label} on day {day[first]}), "


def _list_items(noun: str, items: list[str], limit: int = 10) -> str:
    remainder = f" and {len(items) - limit:,} more" if items[limit:] else ""
    return f"{noun}{'s' if items[1:] else ''} {','.join(items[:limit])}{remainder}"


def _name_unit(ratio: float) -> str:
    """The likely unit of amounts that are about `ratio` times too large."""
    if ratio > 30_000:
        return "in micros (divide by 1,000,000)"
    per_thousand = "per thousand impressions (CPM; divide by 1,000)"
    return per_thousand if ratio > 250 else f"in cents (divide by 100) or {per_thousand}"


def _describe_missing_prices(totals: Mapping[str, float]) -> str:
    constant_count = totals["constant_price_losses"] * (totals["constant_price_losses"] >= _MIN_SAMPLE)
    counts = {
        "empty or negative": totals["unknown_prices"] - totals["zero_placeholders"] - totals["outlier_prices"],
        "0": totals["zero_placeholders"] + totals["paid_at_zero_price"],
        "a high placeholder": max(totals["outlier_prices"], constant_count),
    }
    return " and ".join(f"{form} on {count:,.0f}" for form, count in counts.items() if count)


def _describe(cause: Cause, totals: Mapping[str, float]) -> str:
    """`totals` is the evidence summed over the affected campaign-days."""
    payments, auctions = max(totals["payments"], 1), f"{totals['rows']:,.0f} auctions"
    bid, cost, price = (totals[name] / payments for name in ("payment_bids", "payment_costs", "payment_prices"))
    means = f"won auctions have a mean bid of {bid:.3g}, cost of {cost:.3g} and leastWinningCost of {price:.3g}"
    unit_advice = "convert them to the budget's unit, per impression"
    match cause:
        case Cause.PRICE_UNIT:
            unit = _name_unit(max(bid, cost, price) / min(bid, cost, price))
            return f"{means}, so they are in different units, the larger perhaps {unit}; {unit_advice}"
        case Cause.BUDGET_UNIT | Cause.OVERSPEND:
            ratio = totals["spend"] / totals["budget"]
            unit = _name_unit(ratio) if cause.is_unit_error else "in another currency"
            return (
                f"spend is {round(ratio, 1):,.9g} times the budget, so bid, cost and leastWinningCost are in another "
                f"unit than the budget, perhaps {unit}; {unit_advice}"
            )
        case Cause.FIRST_PRICE:
            return (
                f"{totals['paid_bid'] + totals['paid_tie']:,.0f} of {payments:,.0f} winners paid their own bid, as in "
                "a first-price auction, and replay charges second prices"
            )
        case Cause.MISSING_PRICES:
            return (
                f"prices are censored: leastWinningCost is {_describe_missing_prices(totals)} of {auctions}, and "
                f"{totals['losses']:,.0f} of those auctions were lost"
            )
        case Cause.BID_AS_PRICE:
            tie_count = totals["tied_losses"] + totals["paid_tie"]
            return f"prices are censored: leastWinningCost repeats the bid on {tie_count:,.0f} of {auctions}"
        case Cause.WINS_ONLY:
            return f"prices are censored: {totals['wins']:,.0f} of {auctions} were won, so the log omits the lost ones"
        case Cause.WIN_MISMATCH:
            is_one_price = totals["missed_wins_at_one_price"] > totals["missed_wins"] / 2
            verdict = (
                "is a placeholder or a floor, so prices are censored" if is_one_price else "does not decide who wins"
            )
            return (
                f"leastWinningCost {verdict}: {totals['missed_wins']:,.0f} bids above it lost and "
                f"{totals['wins_below_price']:,.0f} below it won, against {totals['wins']:,.0f} wins"
            )
        case Cause.COST_MISMATCH:
            return f"winners do not pay leastWinningCost, which replay charges: {means}"
