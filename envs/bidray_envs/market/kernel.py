"""One tick of the market, compiled. `reference.py` states the same rules in plain Python."""

import numpy as np
from numpy import float32, int32

from bidray_envs import curves, grid
from bidray_envs.jit import add32, add_quad, inline, jit, pick32, prefetch
from bidray_envs.market.draws import Draws, stream_key, value
from bidray_envs.market.ranking import least_winning_cost, new_ranking, rank_block, record
from bidray_envs.market.rules import Rules
from bidray_envs.market.settling import BIDS, LEAST, SPEND, Log, new_room, settle
from bidray_envs.streams import BLOCK, block_normals, block_uniforms, block_words

# The histogram's window is placed by the first block's prices, with a doubling to spare on each side of the grid.
_BELOW, _BINS = 9 * grid.BINS_PER_DOUBLING, 17 * grid.BINS_PER_DOUBLING + 2
_FLUSH_BLOCKS = 256  # float32 sums stay accurate for this many blocks
_CACHE_LINE = 16  # in float32


@jit
def survey(draws: Draws, tick: int, first: int, values: np.ndarray) -> np.ndarray:
    """Fill (blocks, seats x BLOCK) `values` with a tick's blocks from `first` on, and return each seat's sum."""
    count, seats = draws.volume[tick], len(draws.budget)
    lanes, words, noise = np.zeros((seats, BLOCK), float32), np.empty(BLOCK, int32), np.empty(BLOCK, float32)
    keys = [stream_key(draws.value_key, tick, seat) for seat in range(seats)]
    for block in range(min(len(values), -(-count // BLOCK) - first)):
        start = (first + block) * BLOCK
        for seat in range(seats):
            mean, deviation = draws.mean[tick, seat], draws.deviation[tick, seat]
            row, lane = values[block, seat * BLOCK :], lanes[seat]
            for i in range(0, BLOCK, _CACHE_LINE):
                prefetch(row, i)
            block_words(keys[seat], start, words)
            block_normals(words, noise)
            for i in range(count - start, BLOCK):
                noise[i] = -np.inf  # no value beyond the last impression
            for i in range(BLOCK):
                drawn = value(noise[i], mean, deviation)
                row[i] = drawn
                lane[i] += drawn
    return np.array([np.float64(_total(lanes[seat])) for seat in range(seats)])


@inline
def _total(lanes: np.ndarray) -> float:
    """Sum a block in a fixed order that vectorises. Overwrites it."""
    width = BLOCK
    while width > 1:
        width //= 2
        upper = lanes[width:]
        for i in range(width):
            lanes[i] += upper[i]
    return lanes[0]


@jit
def run_tick(
    rules: Rules,
    draws: Draws,
    tick: int,
    values: np.ndarray,
    value_sums: np.ndarray,
    multipliers: np.ndarray,
    own_seat: int,
    own_bids: np.ndarray,
    remaining: np.ndarray,
    totals: np.ndarray,
    response: grid.Curves,
    log: Log,
) -> None:
    """Auction a tick, charging `remaining` and filling (seats, 6) `totals`, and `response` and `log` unless empty.

    `values` and `value_sums` come from `survey`; a tick too large for `values` is made again piece by piece. Seats bid
    multiplier x value, except that `own_seat` (-1 for none) bids `own_bids`.
    """
    count, seats, slots = draws.volume[tick], len(multipliers), len(rules.shown)
    blocks = -(-count // BLOCK)
    ranking, bids = new_ranking(rules), np.zeros(values.shape[1], float32)
    room, lanes = new_room(rules, seats), np.empty(BLOCK, float32)
    keys = np.empty(slots + 1, np.int64)
    for slot in range(slots):
        keys[slot] = stream_key(draws.conversion_key, tick, slot)
    keys[slots] = stream_key(draws.exposure_key, tick, 0)
    histogram = np.zeros((seats * (len(response.table) > 0), _BINS + 1, 4), float32)
    flushed = np.zeros((len(histogram) * (blocks > _FLUSH_BLOCKS), _BINS + 1, 4))
    guess, quads, rows = np.zeros(seats, np.int64), np.zeros((BLOCK, 4), float32), np.empty(BLOCK, int32)
    totals[:] = 0
    # Bids are summed as if all were placed, and those that are not are taken off again.
    rates = np.zeros(seats, float32)
    for seat in range(seats):
        if remaining[seat] >= rules.min_budget and seat != own_seat:
            rates[seat] = multipliers[seat]
            totals[seat, BIDS] = rates[seat] * value_sums[seat]
        totals[seat, SPEND] = remaining[seat]
    least_sum = 0.0

    for block in range(blocks):
        start, size = block * BLOCK, min(BLOCK, count - block * BLOCK)
        if blocks > len(values) and block % len(values) == 0:
            survey(draws, tick, block, values)
        worth = values[block % len(values)]
        for seat in range(seats):
            row, source = bids[seat * BLOCK :], worth[seat * BLOCK :]
            rate = rates[seat]
            for i in range(BLOCK):
                row[i] = rate * source[i]
            if remaining[seat] < rules.min_budget:
                if rate > 0:
                    totals[seat, BIDS] -= _total(row)
                    row[:BLOCK] = 0
            elif seat == own_seat:
                for i in range(size):
                    row[i] = own_bids[start + i]
                    totals[seat, BIDS] += row[i]
        for stream in range(slots + 1):
            block_words(keys[stream], start, rows)
            block_uniforms(rows, room.chance[stream * BLOCK :])
        rank_block(rules, bids, ranking)
        settle(rules, draws, tick, start, size, worth, bids, ranking, room, remaining, totals, log)

        for i in range(BLOCK):
            lanes[i] = least_winning_cost(rules, ranking, i)
        lanes[size:] = 0
        if len(histogram):
            if block == 0:
                for seat in range(seats):
                    guess[seat] = curves.centre_of(lanes.sum() / size, value_sums[seat] / count)
            _count(lanes, worth, guess, histogram, quads, rows)
            if (block + 1) % _FLUSH_BLOCKS == 0 and len(flushed):
                _move(histogram.ravel(), flushed.ravel())
        least_sum += _total(lanes)
        if len(log.least):
            record(rules, ranking, size, log.slot[start:], log.price[start:], log.least[start:])
            for i in range(size):
                for seat in range(seats):
                    log.bid[start + i, seat] = bids[seat * BLOCK + i]

    for seat in range(seats):
        totals[seat, BIDS] = max(totals[seat, BIDS], 0.0)
        totals[seat, SPEND] -= remaining[seat]
        totals[seat, LEAST] = least_sum
    _move(flushed.ravel(), histogram.ravel())
    for seat in range(len(histogram)):
        centre = min(max(curves.centre_of(least_sum, value_sums[seat]), guess[seat] - 1), guess[seat] + 1)
        response.centre[seat, tick] = centre
        first_bin = curves.centre_bin(guess[seat]) - _BELOW
        curves.accumulate(histogram[seat, :_BINS], first_bin, centre, response.table[seat, tick])


@jit
def _count(
    least: np.ndarray, worth: np.ndarray, guess: np.ndarray, histogram: np.ndarray, quads: np.ndarray, rows: np.ndarray
) -> None:
    """Add a block to each seat's histogram of price / value. The extra last row takes impressions without value."""
    for i in range(BLOCK):
        quads[i, grid.SPEND], quads[i, grid.WINS] = least[i], 1
    for seat in range(len(histogram)):
        source, counts = worth[seat * BLOCK :], histogram[seat]
        shift = _BELOW - curves.centre_bin(guess[seat])
        for i in range(BLOCK):
            row = min(max(add32(curves.ratio_bin(least[i], source[i]), shift), int32(0)), int32(_BINS - 1))
            rows[i] = pick32(source[i] > 0, row, _BINS)
        for eight in range(0, BLOCK, 8):
            for step in range(8):
                at = np.uint64(eight + step)  # unsigned, so that numba does not check for a negative index
                add_quad(counts, rows[at], quads, at, source[at])


@jit
def _move(source: np.ndarray, destination: np.ndarray) -> None:
    for i in range(len(source)):
        destination[i] += source[i]
        source[i] = 0
