"""What each campaign-day of a log says about its auction rules, after the disagreements with a known reason."""

import numpy as np

from bidray_envs.logs.auction_counts import Count
from bidray_envs.logs.day_totals import Cells, Prices

# Columns with one entry per campaign-day. All but `day` and `advertiser` may be summed over campaign-days.
Evidence = dict[str, np.ndarray]

_MAX_REPEATED_PRICE_SHARE = 0.05
_DISTINCT_PRICE_RATIO = 1.01
_COPIED_COUNTS = (
    Count.LOSSES_WITH_BID,
    Count.WINS_BELOW_PRICE,
    Count.NARROW_WINS,
    Count.PAYMENTS,
    Count.PAYMENT_BIDS,
    Count.PAYMENT_COSTS,
    Count.PAYMENT_PRICES,
    Count.PAID_ABOVE_BID,
    Count.PAID_BELOW_PRICE,
    Count.PAID_AT_ZERO_PRICE,
    Count.PAID_TIE,
    Count.PAID_BID,
    Count.PAID_BID_EXCESS,
    Count.PAID_BETWEEN,
)


def collect_evidence(cells: Cells, prices: Prices) -> Evidence:
    """One day's campaign-days."""
    counts, totals = cells.counts, cells.totals
    is_shared = _find_shared_auctions(cells, prices)
    by_cell = {count.name.lower(): counts[:, count] for count in _COPIED_COUNTS}
    by_cell |= _count_missed_wins(cells, prices, is_shared)
    by_cell |= {
        "rows": totals["count"],
        "bids": totals["value_with_positive_bid"] > 0,
        "wins": totals["won"],
        "losses": totals["count"] - totals["won"],
        "spend": totals["spend"],
        "unknown_prices": totals["count"] - prices.known_count,
        "constant_price_losses": _count_constant_price_losses(cells),
        "outlier_prices": prices.outlier_count,
        "zero_placeholders": counts[:, Count.ZERO_PRICE_LOSSES] * cells.zero_is_placeholder,
        # The highest losing bid is the least winning cost of an auction that several advertisers of the log share.
        "tied_losses": counts[:, Count.TIED_LOSSES] * ~is_shared,
        "shared_rows": totals["count"] * is_shared,
        "upper_slot_ticks": counts[:, Count.HIGHEST_SLOT] > 1,
        "replayed_spend": counts[:, Count.REPLAYED_WIN_PRICES] + by_cell["missed_win_prices"],
    }
    evidence = dict(zip(by_cell, cells.sum_by_campaign(np.stack(list(by_cell.values()), 1)).T, strict=True))
    has_budget = cells.budget > 0
    # One auction may pass a small budget by any factor, so a win of mean cost is left out.
    evidence["budgeted_spend"] = has_budget * evidence["spend"] * (1 - 1 / evidence["wins"].clip(min=1))
    evidence["budget"] = np.nan_to_num(cells.budget)
    evidence["replayed_wins"] = evidence["wins"] - evidence["wins_below_price"] + evidence["missed_wins"]
    is_over_budget = evidence["replayed_spend"] > evidence["budget"]
    affordable_share = np.divide(
        evidence["budget"], evidence["replayed_spend"], out=np.ones(len(has_budget)), where=is_over_budget
    )
    for name in ("replayed_wins", "replayed_spend"):
        evidence[name] = evidence[name] * affordable_share
    return evidence | {"day": np.full(len(has_budget), cells.day), "advertiser": cells.advertiser[cells.starts]}


def _find_shared_auctions(cells: Cells, prices: Prices) -> np.ndarray:
    """By cell: whether another advertiser logs the same prices in the tick under other bids.

    Those prices cannot have been derived from the advertiser's own bids or wins.
    """
    bid_sum = cells.totals["bid"]
    order = np.lexsort((bid_sum, prices.known_sum, cells.tick))
    is_group_start = np.append(True, (np.diff(cells.tick[order]) != 0) | (np.diff(prices.known_sum[order]) != 0))
    starts = np.flatnonzero(is_group_start)
    has_other_bids = np.maximum.reduceat(bid_sum[order], starts) > bid_sum[order][starts]
    is_shared = np.empty(len(order), bool)
    is_shared[order] = has_other_bids[np.cumsum(is_group_start) - 1]
    return is_shared & (prices.known_sum > 0)


def _count_at_highest(cells: Cells, column: Count) -> np.ndarray:
    """By cell: the rows whose price is the highest of the campaign's day, among those that `column` tracks."""
    highest_price = cells.counts[:, column]
    is_highest = highest_price == np.maximum.reduceat(highest_price, cells.starts)[cells.campaign]
    return cells.counts[:, column + 1] * is_highest


def _count_constant_price_losses(cells: Cells) -> np.ndarray:
    """By cell: the losses at the day's highest price, for campaigns whose wins show that real prices seldom repeat."""
    wins_at_highest = cells.sum_by_campaign(_count_at_highest(cells, Count.HIGHEST_WON_PRICE))
    has_varied_prices = wins_at_highest < _MAX_REPEATED_PRICE_SHARE * cells.sum_by_campaign(cells.totals["won"])
    return _count_at_highest(cells, Count.HIGHEST_LOST_PRICE) * has_varied_prices[cells.campaign]


def _count_missed_wins(cells: Cells, prices: Prices, is_shared: np.ndarray) -> dict[str, np.ndarray]:
    """By cell: the lost auctions that replay wins, except where the budget or a reserve price explains the loss."""
    counts = cells.counts
    lowest_price, lowest_count = counts[:, Count.LOWEST_MISSED_PRICE], counts[:, Count.MISSED_WINS_AT_LOWEST]
    mean_price = counts[:, Count.MISSED_WIN_PRICES] / counts[:, Count.MISSED_WINS].clip(min=1)
    is_bidding = ~cells.has_stopped & (cells.remaining_budget >= mean_price)
    unsold_count = lowest_count * (lowest_price == _find_reserve_price(cells, prices, is_shared))
    # A reserve that was rounded to 0 is the price only of auctions whose last slot stayed unsold.
    zero_is_reserve = 0 < counts[:, Count.HIGHEST_SLOT_AT_ZERO_PRICE].max() < counts[:, Count.HIGHEST_SLOT].max()
    zero_count = counts[:, Count.MISSED_WINS_AT_ZERO] * (not cells.zero_is_placeholder and not zero_is_reserve)
    is_repeated_price = lowest_count > 1
    return {
        "missed_wins": is_bidding * (counts[:, Count.MISSED_WINS] - unsold_count + zero_count),
        "missed_wins_at_one_price": is_bidding * ((lowest_count - unsold_count) * is_repeated_price + zero_count),
        "missed_win_prices": is_bidding * (counts[:, Count.MISSED_WIN_PRICES] - unsold_count * lowest_price),
    }


def _find_reserve_price(cells: Cells, prices: Prices, is_shared: np.ndarray) -> float:
    """The day's lowest missed price if it is a reserve, at which AuctionNet leaves a slot unsold; otherwise NaN.

    Unlike a placeholder, a reserve is not the day's only price, and it is also logged by the auction's other
    advertisers or by winners of upper slots.
    """
    counts = cells.counts
    missed_prices = counts[:, Count.LOWEST_MISSED_PRICE]
    if not missed_prices.any():
        return np.nan
    price = missed_prices[missed_prices > 0].min()
    has_higher_prices = prices.known_sum > _DISTINCT_PRICE_RATIO * price * prices.known_count
    # A tick in which every auction was lost looks the same to all advertisers under a placeholder too.
    has_price = missed_prices == price
    mixed_ticks = is_shared[has_price & has_higher_prices]
    is_logged_by_others = mixed_ticks.mean() > 0.5 if len(mixed_ticks) else is_shared[has_price].all()
    is_logged_by_winners = (
        counts[:, Count.HIGHEST_SLOT].max() > 1 and price in counts[:, Count.LOWEST_PAID_BETWEEN_PRICE]
    )
    return float(price) if has_higher_prices.any() and (is_logged_by_others or is_logged_by_winners) else np.nan
