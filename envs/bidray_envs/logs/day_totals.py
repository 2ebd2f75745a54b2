"""One day of an impression log, summed while it is read. A cell is an advertiser's tick."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import IO

import numpy as np

from bidray_envs import curves, grid
from bidray_envs.jit import float_bits, jit
from bidray_envs.limits import MAX_TICKS
from bidray_envs.logs.auction_counts import Count, count_auctions
from bidray_envs.logs.response_curves import BIN_COUNT, RatioBins
from bidray_envs.logs.steps import CAMPAIGN, check_size
from bidray_envs.logs.tally import Tally, add, first_repeat, sums
from bidray_envs.logs.values import DuplicateRowError

SUMMED = (
    "count",
    "value",
    "bid",
    "won",
    "spend",
    "conversions",
    "expected",
    "value_with_bid",  # of rows whose bid is not empty
    "value_with_positive_bid",
)
BOUNDED = (*CAMPAIGN, "remaining", "ended")
_BOUNDS_START = 2 * len(SUMMED)
_COUNTS_START = _BOUNDS_START + 2 * len(BOUNDED)

_MANTISSA_BITS, _EXPONENT_COUNT = 23, 256  # of float32
_PRICE_COUNT = 2  # the column after a price sum's two
_OUTLIER_GAP = 4  # in exponents, so at least a factor of 8 in which no price lies
_ZERO_PRICE_LOSS_BIN = BIN_COUNT - 1  # above every ratio's bin
_MAX_ZERO_LOSSES_PER_ZERO_WIN = 20
_PLACEHOLDER_SHARE = 0.9


@dataclass(frozen=True)
class Cells:
    """A day's cells, sorted by advertiser and tick. Each array has one entry per cell."""

    day: int
    advertiser: np.ndarray
    tick: np.ndarray
    totals: Mapping[str, np.ndarray]  # of `SUMMED`
    low: Mapping[str, np.ndarray]  # of `BOUNDED`
    high: Mapping[str, np.ndarray]
    counts: np.ndarray  # (cells, Count)
    index_of_row: np.ndarray  # the index here of each row of `DayTotals.cells`

    @cached_property
    def starts(self) -> np.ndarray:
        """The index of each campaign's first cell."""
        return np.flatnonzero(np.diff(self.advertiser, prepend=-1))

    @cached_property
    def campaign(self) -> np.ndarray:
        """The index of each cell's campaign."""
        return np.searchsorted(self.advertiser[self.starts], self.advertiser)

    def sum_by_campaign(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts)

    @cached_property
    def budget(self) -> np.ndarray:
        """By campaign."""
        return np.fmax.reduceat(self.high["budget"], self.starts)

    @cached_property
    def remaining_budget(self) -> np.ndarray:
        """After each tick: from the log's remainingBudget, or else from its spend."""
        spend = self.totals["spend"]
        earlier_spend = np.cumsum(spend) - spend
        earlier_spend -= earlier_spend[self.starts][self.campaign]
        logged = self.high["remaining"]
        return np.where(np.isnan(logged), self.budget[self.campaign] - earlier_spend, logged) - spend

    @cached_property
    def has_stopped(self) -> np.ndarray:
        """Whether the campaign may have left the auction by the end of the tick: isEnd, or 95% of the budget spent."""
        return (self.high["ended"] == 1) | (self.remaining_budget < 0.05 * self.budget[self.campaign])

    @cached_property
    def zero_is_placeholder(self) -> bool:
        """Whether a price of 0 on a lost auction means "unknown".

        Free auctions would be among the wins too, unless they came after the campaigns had stopped. Even then they
        would be only some of the auctions without a bid.
        """
        zero_losses = self.counts[:, Count.ZERO_PRICE_LOSSES]
        if zero_losses.sum() <= _MAX_ZERO_LOSSES_PER_ZERO_WIN * self.counts[:, Count.ZERO_PRICE_WINS].sum():
            return False
        losses, is_late = self.totals["count"] - self.totals["won"], self.has_stopped
        early_share, late_share = (zero_losses[at].sum() / max(losses[at].sum(), 1) for at in (~is_late, is_late))
        idle_losses = losses - self.counts[:, Count.LOSSES_WITH_BID]
        idle_zero_losses = zero_losses - self.counts[:, Count.MISSED_WINS_AT_ZERO]
        is_zero_without_bid = self.sum_by_campaign(idle_zero_losses) > _PLACEHOLDER_SHARE * self.sum_by_campaign(
            idle_losses
        )
        return bool(early_share >= late_share / 4 or is_zero_without_bid.any())


@dataclass(frozen=True)
class Prices:
    """By cell. A row's price is known unless it is missing, a placeholder or an outlier."""

    known_sum: np.ndarray
    known_count: np.ndarray
    outlier_count: np.ndarray


class DayTotals:
    def __init__(self, day: int) -> None:
        self.day = day
        self.row_count = self.spill_count = 0
        self.first_tick, self.last_tick = MAX_TICKS, 0
        self.ends_openly = False  # in the last tick so far, some row does not have isEnd set
        self.stored: list[tuple[int, int]] = []  # where its impressions lie in the scratch file
        self.advertisers = Tally(0)
        self.cells = Tally(_COUNTS_START + len(Count))
        self.prices = Tally(_PRICE_COUNT + 1)  # by cell and float32 exponent
        self.bins = Tally(2 * 3)  # by cell and ratio: spend, value and wins
        self.seen = Tally(1, np.int64)
        self._outlier_exponents: np.ndarray | None = None  # by campaign, once the day has been read

    @property
    def tallies(self) -> tuple[Tally, ...]:
        return self.cells, self.prices, self.bins, self.seen

    def add(self, columns: dict[str, np.ndarray]) -> None:
        tick = columns["tick"]
        keys = self.advertisers.find(columns["advertiser"]) * MAX_TICKS + tick
        if tick.max() > self.last_tick:
            self.last_tick, self.ends_openly = int(tick.max()), False
        self.first_tick = min(self.first_tick, int(tick.min()))
        self.ends_openly |= bool(((tick == self.last_tick) & (columns["ended"] != 1)).any())
        check_size(self.day, self.advertisers.count, self.last_tick + 1)
        if "impression" in columns and (row := first_repeat(self.seen, keys, columns["impression"])) is not None:
            key = {name: columns[name][row] for name in ("day", "advertiser", "tick", "impression")}
            raise DuplicateRowError("give each impression once", **key)
        self.row_count += len(tick)
        known_cell_count = self.cells.count
        cells = self.cells.find(keys)
        self.cells.rows[known_cell_count:, _BOUNDS_START:_COUNTS_START] = np.nan
        _add_cells(self.cells.rows, cells, columns["summed"], columns["bounded"])
        auctions = (columns[name] for name in ("bid", "price", "cost", "won", "shown", "slot"))
        count_auctions(self.cells.rows[:, _COUNTS_START:], cells, *auctions)
        price, value = columns["price"], columns["value"]
        price_keys, bin_keys = _compute_keys(cells, price, value, columns["won"])
        price_rows, bin_rows = self.prices.find(price_keys), self.bins.find(bin_keys)
        _add_prices(self.prices.rows, price_rows, price)
        _add_bins(self.bins.rows, bin_rows, price, value)

    def release(self) -> None:
        """Free the memory of a day that has been written."""
        self.cells = self.prices = self.bins = self.seen = Tally(0)

    def read_cells(self, scratch: IO[bytes]) -> Cells:
        keys, rows = self.cells.read(scratch)
        advertiser, tick = self.advertisers.keys[keys // MAX_TICKS], keys % MAX_TICKS
        order = np.lexsort((tick, advertiser))
        summed, bounds, counts = np.split(rows[order], [_BOUNDS_START, _COUNTS_START], axis=1)
        low, high = (dict(zip(BOUNDED, bounds[:, side::2].T, strict=True)) for side in (0, 1))
        totals = dict(zip(SUMMED, sums(summed).T, strict=True))
        return Cells(self.day, advertiser[order], tick[order], totals, low, high, counts, np.argsort(order))

    def read_prices(self, scratch: IO[bytes], cells: Cells) -> Prices:
        keys, rows = self.prices.read(scratch)
        cell, exponent = cells.index_of_row[keys // _EXPONENT_COUNT], keys % _EXPONENT_COUNT
        if self._outlier_exponents is None:
            self._outlier_exponents = _find_outlier_exponents(cells, cell, exponent)
        is_outlier = exponent >= self._outlier_exponents[cells.campaign[cell]]

        def sum_by_cell(column: int, is_included: np.ndarray) -> np.ndarray:
            return np.bincount(cell, rows[:, column] * is_included, len(cells.tick))

        known_sum = sum_by_cell(0, ~is_outlier) + sum_by_cell(1, ~is_outlier)  # each part's sum is exact
        placeholder_count = cells.counts[:, Count.ZERO_PRICE_LOSSES] * cells.zero_is_placeholder
        known_count = sum_by_cell(_PRICE_COUNT, ~is_outlier) - placeholder_count
        return Prices(known_sum, known_count, sum_by_cell(_PRICE_COUNT, is_outlier))

    def read_bins(self, scratch: IO[bytes], cells: Cells) -> RatioBins:
        keys, rows = self.bins.read(scratch)
        cell, ratio_bin = cells.index_of_row[keys // BIN_COUNT], keys % BIN_COUNT
        is_used = rows[:, 2 * grid.WINS] > 0
        if cells.zero_is_placeholder:
            is_used &= ratio_bin != _ZERO_PRICE_LOSS_BIN
        ratio_bin[ratio_bin == _ZERO_PRICE_LOSS_BIN] = 0
        order = np.argsort(cell * BIN_COUNT + ratio_bin)
        order = order[is_used[order]]
        return RatioBins(cells.campaign[cell[order]], cells.tick[cell[order]], ratio_bin[order], sums(rows)[order])


def _find_outlier_exponents(cells: Cells, cell: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """By campaign: the float32 exponent from which prices are outliers, such as a placeholder of 999999.

    Outliers lie above a wide gap in the campaign's prices, and as far above its bids and the day's mean cost. A heavy
    tail has no such gap.
    """
    is_occupied = np.zeros((len(cells.starts), _EXPONENT_COUNT), bool)
    is_occupied[cells.campaign[cell], exponent] = True
    is_occupied[:, 0] = False  # a price of 0 has no scale
    exponents = np.arange(_EXPONENT_COUNT)
    next_lower = np.zeros(is_occupied.shape, np.int64)
    np.maximum.accumulate((is_occupied * exponents)[:, :-1], axis=1, out=next_lower[:, 1:])
    mean_cost = cells.totals["spend"].sum() / max(cells.totals["won"].sum(), 1)
    reference = np.maximum.reduceat(cells.counts[:, Count.HIGHEST_BID], cells.starts).clip(min=mean_cost)
    reference_exponent = reference.astype(np.float32).view(np.int32) >> _MANTISSA_BITS
    if not reference.any():  # traffic without bids
        reference_exponent += int(np.median(exponent))
    gap = exponents - np.maximum(next_lower, reference_exponent[:, None])
    is_first_outlier = is_occupied & (next_lower > 0) & (gap >= _OUTLIER_GAP)
    return np.where(is_first_outlier.any(1), is_first_outlier.argmax(1), _EXPONENT_COUNT)


@jit
def _add_cells(rows: np.ndarray, cells: np.ndarray, summed: np.ndarray, bounded: np.ndarray) -> None:
    for row, cell in enumerate(cells):
        for column in range(len(summed)):
            add(rows, cell, column, summed[column, row])
        for column in range(len(bounded)):
            amount, low = bounded[column, row], _BOUNDS_START + 2 * column
            if amount != rows[cell, low] and not np.isnan(amount):
                rows[cell, low] = np.fmin(rows[cell, low], amount)
                rows[cell, low + 1] = np.fmax(rows[cell, low + 1], amount)


@jit
def _compute_keys(
    cells: np.ndarray, price: np.ndarray, value: np.ndarray, won: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's key in `DayTotals.prices` and in `DayTotals.bins`."""
    price_keys, bin_keys = cells * _EXPONENT_COUNT, cells * BIN_COUNT
    for row in range(len(cells)):
        if price[row] > 0:
            price_keys[row] += float_bits(price[row]) >> _MANTISSA_BITS
            if value[row] > 0:
                bin_keys[row] += curves.ratio_bin(price[row], value[row])
        elif not won[row]:
            bin_keys[row] += _ZERO_PRICE_LOSS_BIN
    return price_keys, bin_keys


@jit
def _add_prices(rows: np.ndarray, row_indices: np.ndarray, price: np.ndarray) -> None:
    for row, index in enumerate(row_indices):
        if price[row] >= 0:
            add(rows, index, 0, price[row])
            rows[index, _PRICE_COUNT] += 1


@jit
def _add_bins(rows: np.ndarray, row_indices: np.ndarray, price: np.ndarray, value: np.ndarray) -> None:
    for row, index in enumerate(row_indices):
        if value[row] > 0 and price[row] >= 0:
            add(rows, index, grid.SPEND, price[row])
            add(rows, index, grid.VALUE, value[row])
            rows[index, 2 * grid.WINS] += 1
