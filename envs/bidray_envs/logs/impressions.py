"""Impression logs: repaired chunk by chunk, added up by day, advertiser and tick, and turned into episodes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np
import pyarrow as pa

from bidray_envs.episodes import IMPRESSIONS, Episodes
from bidray_envs.features import COLUMN, STATE_SIZE, Campaigns, History, Tick
from bidray_envs.limits import MAX_AMOUNT, MAX_SLOTS
from bidray_envs.logs.auction_counts import Count
from bidray_envs.logs.columns import COLUMNS, OUTCOMES
from bidray_envs.logs.day_totals import BOUNDED, SUMMED, Cells, DayTotals, Prices
from bidray_envs.logs.evidence import collect_evidence
from bidray_envs.logs.options import ImportSettings
from bidray_envs.logs.reader import days_of
from bidray_envs.logs.response_curves import RatioBins, build_curves
from bidray_envs.logs.steps import CAMPAIGN, DEFAULT_TICKS, Steps
from bidray_envs.logs.ticks import infer_tick_count
from bidray_envs.logs.validation import Diagnosis, diagnose
from bidray_envs.logs.values import Rows, count_true, refuse

RESIDENT_BYTES = 200 << 20  # beyond this, days that are not being read wait on disk
MAX_PARKINGS = 3  # a day that keeps coming back stays in memory

_AMOUNTS = ("remaining", "value", "sigma", "bid", "cost", "conversions", "price")


class ImpressionLog:
    def __init__(self, settings: ImportSettings, scratch: IO[bytes]) -> None:
        self.names = COLUMNS["impressions"].keys() - (set() if settings.impressions else {"sigma"})
        self._settings, self._scratch = settings, scratch
        self._days: dict[int, DayTotals] = {}
        self._resident: dict[int, int] = {}  # bytes by day, the least recently read first

    def clean(self, rows: Rows, states: dict[str, pa.Array]) -> None:
        rows.require("value")
        if not OUTCOMES.isdisjoint(rows.columns):
            rows.repairs["empty bid cells, left out of the multiplier"] += count_true(np.isnan(rows["bid"]))
        is_placeholder = (rows["price"] < 0) | (rows["price"] > MAX_AMOUNT)
        if is_placeholder.any():
            rows.columns["price"] = np.where(is_placeholder, np.nan, rows["price"])
        for name in _AMOUNTS:
            rows.check(name, -MAX_AMOUNT if name == "remaining" else 0)
        for name in ("won", "shown", "ended"):
            rows.check(name, 0, 1, whole=True)
        rows.check("slot", 0, MAX_SLOTS, whole=True)
        if not self._settings.revenue:
            cause = "pValue is {}, which no probability can be; if values are revenue, add --revenue"
            refuse(rows["value"] > 1, cause, rows["value"])
        cause = "remainingBudget is {}, more than the budget"
        refuse(rows["remaining"] > rows["budget"] * 1.0001, cause, rows["remaining"])
        rows.fill("conversions", 0, "0")
        rows.fill("won", (rows["slot"] > 0) | (rows["shown"] > 0) | (rows["cost"] > 0), "adSlot, isExposed or cost say")
        rows.fill("shown", rows["won"], "xi says")
        won, shown = rows["won"], rows["shown"]
        refuse(shown > won, "isExposed is 1 although xi says that the auction was lost")
        refuse((shown > 0) & np.isnan(rows["cost"]), "cost is empty on an impression that was shown; fill it in")
        refuse((shown == 0) & (rows["conversions"] > 0), "conversionAction is set on an impression that was not shown")
        rows.fill("cost", 0, "0")
        columns = rows.columns
        lacks_price = np.isnan(rows["price"]) & (shown > 0)
        if "price" in columns and lacks_price.any():
            rows.repairs["empty leastWinningCost cells of won auctions, read as cost"] += count_true(lacks_price)
            columns["price"] = np.where(lacks_price, rows["cost"], rows["price"])
        # Amounts are kept as float32, so a log gives the same dataset from text, Parquet or our own export.
        columns |= {name: rows[name].astype(np.float32) + np.float32(0) for name in _AMOUNTS}
        columns |= {name: rows[name] for name in ("ended", "slot")}
        bid, value = columns["bid"], columns["value"]
        derived = {
            "count": np.ones(len(rows), np.float32),
            "spend": shown * columns["cost"],
            "expected": shown * value,
            "bid": np.fmax(bid, 0),
            "value_with_bid": value * (bid >= 0),
            "value_with_positive_bid": value * (bid > 0),
        }
        columns["summed"] = np.stack([(columns | derived)[name] for name in SUMMED], dtype=np.float32)
        columns["bounded"] = np.stack([rows[name] for name in BOUNDED])

    def add(self, rows: Rows) -> None:
        numbers = days_of(rows)
        if len(numbers) == 1:
            self._add(numbers[0], rows.columns)
        else:
            order = np.argsort(rows["day"], kind="stable")
            groups = np.split(order, np.searchsorted(rows["day"][order], numbers[1:]))
            for number, group in zip(numbers, groups, strict=True):
                self._add(number, {name: column.take(group, axis=-1) for name, column in rows.columns.items()})
        excess = sum(self._resident.values()) - RESIDENT_BYTES
        for number in list(self._resident)[: -len(numbers)]:
            if excess <= 0:
                break
            if (day := self._days[number]).spill_count < MAX_PARKINGS:
                excess -= self._resident.pop(number)
                day.spill_count += 1
                for tally in day.tallies:
                    tally.park(self._scratch)

    def _add(self, number: int, columns: dict[str, np.ndarray]) -> None:
        if number not in self._days:
            self._days[number] = DayTotals(number)
        day = self._days[number]
        for tally in day.tallies:
            tally.restore(self._scratch)
        if self._settings.impressions:
            self._store(day, Rows(columns))
        day.add(columns)
        self._resident.pop(number, None)
        self._resident[number] = sum(tally.nbytes for tally in day.tallies)

    def _store(self, day: DayTotals, rows: Rows) -> None:
        """Set rows aside until the day's totals can fill their gaps."""
        columns = {name: rows[name] for name in self.names - set(CAMPAIGN)}
        if "impression" not in rows.columns:
            columns["impression"] = day.row_count + np.arange(len(rows))
        batch, sink = pa.record_batch(columns), pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
            writer.write(batch)
        day.stored.append((self._scratch.seek(0, 2), self._scratch.write(sink.getvalue())))

    def ticks(self) -> tuple[int, str | None]:
        """The ticks in a day, and a note unless that is the usual number and the log's last tick confirms it."""
        tick_count = infer_tick_count(self._days.values(), self._settings.first_tick)
        last_tick = max(day.last_tick for day in self._days.values())
        if last_tick + 1 == DEFAULT_TICKS:
            return tick_count, None
        return (
            tick_count,
            f"the last tick is {last_tick}, so a day is taken to have {tick_count} ticks; --ticks sets that",
        )

    def diagnose(self, advertiser_names: Mapping[int, str]) -> Diagnosis:
        evidence = []
        for _, day in sorted(self._days.items()):
            cells = day.read_cells(self._scratch)
            evidence.append(collect_evidence(cells, day.read_prices(self._scratch, cells)))
        return diagnose(evidence, advertiser_names)

    def episodes(self, ticks: int, diagnosis: Diagnosis, repairs: Counter[str]) -> Iterator[Episodes]:
        """One day at a time, in order."""
        for _, day in sorted(self._days.items()):
            cells = day.read_cells(self._scratch)
            prices = day.read_prices(self._scratch, cells) if diagnosis.has_prices else None
            bins = None if diagnosis.replay_refusal else day.read_bins(self._scratch, cells)
            yield _build_episodes(cells, prices, bins, ticks, repairs)
            day.release()

    def impressions(self, episodes: Episodes) -> Iterator[pa.RecordBatch]:
        """The rows of the day that `episodes` holds, repaired and in the form of `IMPRESSIONS`."""
        day = self._days[int(episodes.day[0])]
        zero_is_placeholder = day.read_cells(self._scratch).zero_is_placeholder
        for start, size in day.stored:
            self._scratch.seek(start)
            batch = pa.ipc.open_stream(self._scratch.read(size)).read_next_batch()
            columns = {name: batch[name].to_numpy() for name in batch.schema.names}
            episode, tick = np.searchsorted(episodes.advertiser, columns["advertiser"]), columns["tick"]
            columns |= {name: getattr(episodes, name)[episode] for name in CAMPAIGN}
            defaults = {
                "remaining": episodes.state[episode, tick, COLUMN["budget_left"]] * columns["budget"],
                "ended": episodes.terminated[episode, tick],
                "slot": columns["won"],
                "sigma": 0,
            }
            columns |= {name: np.where(np.isnan(columns[name]), fill, columns[name]) for name, fill in defaults.items()}
            if zero_is_placeholder:
                columns["price"] = np.where((columns["price"] == 0) & (columns["won"] == 0), np.nan, columns["price"])
            arrays = [pa.array(columns[name], from_pandas=True) for name in COLUMNS["impressions"]]
            yield pa.record_batch(arrays, names=IMPRESSIONS.names).cast(IMPRESSIONS)


def _compute_multipliers(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """By cell: bid / value over the rows that have a bid, and the sum of all rows' bids at that multiplier.

    Where no lost auction of a campaign's day has a bid, a bid of 0 is as good as empty until the campaign stops.
    """
    totals = cells.totals
    has_lost_bids = cells.sum_by_campaign(cells.counts[:, Count.LOSSES_WITH_BID])[cells.campaign] > 0
    bid_value = np.where(has_lost_bids | cells.has_stopped, totals["value_with_bid"], totals["value_with_positive_bid"])
    has_bids = bid_value > 0
    multiplier = np.divide(totals["bid"], bid_value, out=np.zeros(len(bid_value)), where=has_bids).clip(max=MAX_AMOUNT)
    # A tick without any logged bid gets no action to learn from, but its mean bid assumes the last known multiplier.
    last_known = np.maximum.accumulate(np.arange(len(has_bids)) * has_bids)
    is_assumed = (last_known >= cells.starts[cells.campaign]) & (has_bids | ~cells.has_stopped)
    return multiplier, totals["bid"] + (totals["value"] - bid_value) * multiplier[last_known] * is_assumed


def _estimate_price_sums(cells: Cells, prices: Prices) -> np.ndarray:
    """By cell. An unknown price counts as the mean known one of its tick or, failing that, of its campaign's day."""
    day_mean = cells.sum_by_campaign(prices.known_sum) / cells.sum_by_campaign(prices.known_count).clip(min=1)
    count = cells.totals["count"]
    scaled_sum = prices.known_sum * (count / prices.known_count.clip(min=1))
    return np.where(prices.known_count > 0, scaled_sum, count * day_mean[cells.campaign])


def _build_episodes(
    cells: Cells, prices: Prices | None, bins: RatioBins | None, ticks: int, repairs: Counter[str]
) -> Episodes:
    low, high = cells.low, cells.high
    steps = Steps((np.full(len(cells.tick), cells.day), cells.advertiser, cells.tick), ticks, low, high, repairs)
    names = ("count", "value", "won", "spend", "conversions", "expected")
    count, value, wins, spend, conversions, expected = (steps.spread(cells.totals[name]) for name in names)
    action, bid = map(steps.spread, _compute_multipliers(cells))
    price = steps.spread(_estimate_price_sums(cells, prices)) if prices else np.zeros_like(value)
    each = 1 / count.clip(min=1)
    totals = Tick(count, value * each, action, bid * each, price * each, wins, spend, conversions, expected)
    history = History(Campaigns(steps.budget, steps.target, steps.category, ticks))
    state = np.empty((len(count), ticks, STATE_SIZE))
    for t, tick in enumerate(map(Tick, *(quantity.T for quantity in totals), strict=True)):
        state[:, t] = history.observe(tick.mean_value, tick.impressions)[:, :STATE_SIZE]
        history.record(tick)
    # The log's own figure for the budget left also covers ticks that a slice lacks.
    state, budget = state[steps.episode, steps.tick], steps.budget[steps.episode]
    left = state[:, COLUMN["budget_left"]]
    np.divide(high["remaining"].clip(0, budget), budget, out=left, where=~np.isnan(high["remaining"]) & (budget > 0))
    repairs["campaigns that spent more than their budget"] += count_true(history.spend > steps.budget * 1.001)
    response = None
    if bins:
        typical_spend = np.where(history.spend > 0, history.spend, steps.budget)
        tie_count = cells.sum_by_campaign(cells.counts[:, Count.TIED_LOSSES])
        response = build_curves(bins, price, value, typical_spend, tie_count)
    frame = steps.frame(low["ended"], left * budget)
    return Episodes(
        **frame,
        state=steps.spread(state.astype(np.float32)),
        action=action,
        spend=spend,
        conversions=conversions,
        expected=expected,
        price=np.where(frame["present"] & (prices is None), np.nan, totals.mean_price),
        curves=response,
    )
