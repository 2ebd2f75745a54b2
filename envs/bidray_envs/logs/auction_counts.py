"""Each logged auction compared with replay's rule, by which a bid above the least winning cost wins and pays that cost.

The comparison is summed per cell while the log is read, so it needs no second pass. `validation.py` interprets it.
"""

from enum import IntEnum, auto

import numpy as np

from bidray_envs.jit import inline, jit

_RELATIVE_TOLERANCE = 0.005  # three significant digits
_MAX_ROUNDING = 0.2  # of an amount: a larger difference is never put down to rounding
_MAX_DECIMALS = 8
_PRECISION_RATIO = 50  # one amount has at least two decimals more than another
_NARROW_WIN_RATIO = 0.8


class Count(IntEnum):
    """The columns of a cell's counts. A missed win is a lost auction whose bid exceeds its price."""

    LOSSES_WITH_BID = 0
    TIED_LOSSES = auto()  # the price is the bid
    ZERO_PRICE_LOSSES = auto()
    ZERO_PRICE_WINS = auto()
    MISSED_WINS = auto()  # at a positive price
    MISSED_WIN_PRICES = auto()  # their sum
    MISSED_WINS_AT_ZERO = auto()
    WINS_BELOW_PRICE = auto()  # won, although the bid is below the price
    NARROW_WINS = auto()  # the price is near the bid
    REPLAYED_WIN_PRICES = auto()  # summed over the shown wins that replay wins too

    # Payments are wins that were shown, and have a bid and a price.
    PAYMENTS = auto()
    PAYMENT_BIDS = auto()
    PAYMENT_COSTS = auto()
    PAYMENT_PRICES = auto()
    PAID_ABOVE_BID = auto()
    PAID_BELOW_PRICE = auto()
    PAID_AT_ZERO_PRICE = auto()
    PAID_TIE = auto()  # bid, cost and price are equal
    PAID_BID = auto()  # and more than the price
    PAID_BID_EXCESS = auto()  # their summed cost - price
    PAID_BETWEEN = auto()  # more than the price and less than the bid, as in the upper slots of a GSP auction

    # Extremes are positive, or 0 for none. The column after an extreme price counts the rows that have it.
    HIGHEST_BID = auto()
    HIGHEST_SLOT = auto()
    HIGHEST_SLOT_AT_ZERO_PRICE = auto()  # of wins that cost more than that
    HIGHEST_LOST_PRICE = auto()
    LOSSES_AT_HIGHEST = auto()
    HIGHEST_WON_PRICE = auto()
    WINS_AT_HIGHEST = auto()
    LOWEST_MISSED_PRICE = auto()
    MISSED_WINS_AT_LOWEST = auto()
    LOWEST_PAID_BETWEEN_PRICE = auto()
    PAID_BETWEEN_AT_LOWEST = auto()


@inline
def _compute_rounding_error(amount: float) -> float:
    """Half a unit of the last decimal of a float32 amount: 0.005 for 0.03."""
    scale = 1.0
    for _ in range(_MAX_DECIMALS):
        if abs(amount * scale - np.rint(amount * scale)) <= 2e-7 * amount * scale:
            return 0.5 / scale
        scale *= 10
    return 0.0


@inline
def _exceeds(high: float, low: float) -> bool:
    """Whether `high` is above `low` by more than rounding explains. False if either is NaN."""
    gap = high - low
    if not gap > _RELATIVE_TOLERANCE * high:
        return False
    if gap > _MAX_ROUNDING * low:
        return True
    high_error, low_error = _compute_rounding_error(high), _compute_rounding_error(low)
    coarse_error, fine_error = max(high_error, low_error), min(high_error, low_error)
    # Two amounts that were rounded alike keep their order.
    return gap > coarse_error or coarse_error < _PRECISION_RATIO * fine_error


@inline
def _track_maximum(counts: np.ndarray, cell: int, column: int, amount: float) -> None:
    if amount > counts[cell, column]:  # never for NaN
        counts[cell, column] = amount


@inline
def _track_extreme(counts: np.ndarray, cell: int, column: int, price: float, sign: int) -> None:
    """Keep the highest (`sign` 1) or lowest (-1) positive price in `column`, and its row count in the next."""
    if price > 0 and (counts[cell, column] == 0 or sign * price >= sign * counts[cell, column]):
        counts[cell, column + 1] = counts[cell, column + 1] * (price == counts[cell, column]) + 1
        counts[cell, column] = price


@inline
def _count_loss(counts: np.ndarray, cell: int, bid: float, price: float) -> None:
    counts[cell, Count.ZERO_PRICE_LOSSES.value] += price == 0
    _track_extreme(counts, cell, Count.HIGHEST_LOST_PRICE.value, price, 1)
    if not bid > 0:
        return
    counts[cell, Count.LOSSES_WITH_BID.value] += 1
    if price == 0:
        counts[cell, Count.MISSED_WINS_AT_ZERO.value] += 1
    elif _exceeds(bid, price):
        counts[cell, Count.MISSED_WINS.value] += 1
        counts[cell, Count.MISSED_WIN_PRICES.value] += price
        _track_extreme(counts, cell, Count.LOWEST_MISSED_PRICE.value, price, -1)
    elif price >= 0 and not _exceeds(price, bid):
        counts[cell, Count.TIED_LOSSES.value] += 1


@inline
def _count_payment(counts: np.ndarray, cell: int, bid: float, price: float, cost: float) -> None:
    counts[cell, Count.PAYMENTS.value] += 1
    counts[cell, Count.PAYMENT_BIDS.value] += bid
    counts[cell, Count.PAYMENT_COSTS.value] += cost
    counts[cell, Count.PAYMENT_PRICES.value] += price
    counts[cell, Count.PAID_AT_ZERO_PRICE.value] += price == 0 and cost > 0
    is_bid_paid = not _exceeds(bid, cost)
    if _exceeds(cost, bid):
        counts[cell, Count.PAID_ABOVE_BID.value] += 1
    elif _exceeds(price, cost):
        counts[cell, Count.PAID_BELOW_PRICE.value] += 1
    elif not _exceeds(cost, price):
        counts[cell, Count.PAID_TIE.value] += is_bid_paid
    elif is_bid_paid:
        counts[cell, Count.PAID_BID.value] += 1
        counts[cell, Count.PAID_BID_EXCESS.value] += cost - price
    else:
        counts[cell, Count.PAID_BETWEEN.value] += 1
        _track_extreme(counts, cell, Count.LOWEST_PAID_BETWEEN_PRICE.value, price, -1)


@jit
def count_auctions(
    counts: np.ndarray,
    cells: np.ndarray,
    bids: np.ndarray,
    prices: np.ndarray,
    costs: np.ndarray,
    won: np.ndarray,
    shown: np.ndarray,
    slots: np.ndarray,
) -> None:
    """Add each row to `counts[cells[row]]`. Where a bid or a price is unknown (NaN), replay follows the log."""
    for row, cell in enumerate(cells):
        bid, price = np.float64(bids[row]), np.float64(prices[row])
        _track_maximum(counts, cell, Count.HIGHEST_BID.value, bid)
        if not won[row]:
            _count_loss(counts, cell, bid, price)
            continue
        _track_maximum(counts, cell, Count.HIGHEST_SLOT.value, slots[row])
        _track_maximum(counts, cell, Count.HIGHEST_SLOT_AT_ZERO_PRICE.value, slots[row] * (price == 0 < costs[row]))
        _track_extreme(counts, cell, Count.HIGHEST_WON_PRICE.value, price, 1)
        counts[cell, Count.ZERO_PRICE_WINS.value] += price == 0
        counts[cell, Count.NARROW_WINS.value] += bid > 0 and price >= _NARROW_WIN_RATIO * bid
        if bid > 0 and _exceeds(price, bid):
            counts[cell, Count.WINS_BELOW_PRICE.value] += 1
        elif shown[row] and price > 0:
            counts[cell, Count.REPLAYED_WIN_PRICES.value] += price
        if shown[row] and bid > 0 and price >= 0:
            _count_payment(counts, cell, bid, price, np.float64(costs[row]))
