"""Who wins each slot of a block of impressions, and at what price. Loops run across impressions, so they vectorise.

Bids are ranked by their integer bits, which order non-negative floats exactly. Ties go to the lower seat number.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, int32

from bidray_envs.jit import float_bits, float_from_bits, fma, inline, jit, pick32
from bidray_envs.market.rules import Rules
from bidray_envs.streams import BLOCK

GROUP = 4  # seats per pass over the running maxima; arrays of bids have a multiple of this many rows


class Ranking(NamedTuple):
    """Flat arrays with BLOCK entries per rank: fixed strides let the compiler keep the ranks in registers."""

    top: np.ndarray  # bits of the slots + 1 highest bids
    winner: np.ndarray
    price: np.ndarray  # 0 for an unsold slot


@inline
def padded(seats: int) -> int:
    return -(-seats // GROUP) * GROUP


@inline
def new_ranking(rules: Rules) -> Ranking:
    size = len(rules.shown) * BLOCK
    return Ranking(np.zeros(size + BLOCK, int32), np.zeros(size, int32), np.zeros(size, float32))


@inline
def least_winning_cost(rules: Rules, ranking: Ranking, i: int) -> float32:
    return max(float_from_bits(ranking.top[len(rules.shown) * BLOCK + i]), rules.reserve)


@inline
def _four(bids: np.ndarray, i: int) -> tuple[int32, int32, int32, int32]:
    first, second, third, fourth = bids[i], bids[BLOCK + i], bids[2 * BLOCK + i], bids[3 * BLOCK + i]
    return float_bits(first), float_bits(second), float_bits(third), float_bits(fourth)


@inline
def _price(rules: Rules, top: np.ndarray, slot: int, i: int) -> float32:
    price = float32(0)
    for rank in range(len(rules.shown) + 1):
        price = fma(rules.weights[slot, rank], float_from_bits(top[rank * BLOCK + i]), price)
    own = float_from_bits(top[slot * BLOCK + i])
    price = price if price < own else own  # rounding must not lift a weighted mean of bids above the winner's own
    return price if price > rules.reserve else float32(0)


@jit
def rank_block(rules: Rules, bids: np.ndarray, ranking: Ranking) -> None:
    """Rank a flat (seats x BLOCK) array of bids."""
    slots = len(rules.shown)
    top, winner, price = ranking
    groups = len(bids) // (GROUP * BLOCK)
    top[:] = 0
    for group in range(groups):
        rows = bids[group * GROUP * BLOCK :]
        for i in range(BLOCK):
            a, b, c, d = _four(rows, i)
            for rank in range(slots + 1):
                best = top[rank * BLOCK + i]
                best, a = max(best, a), min(best, a)
                best, b = max(best, b), min(best, b)
                best, c = max(best, c), min(best, c)
                best, d = max(best, d), min(best, d)
                top[rank * BLOCK + i] = best
    # A winning bid occurs once, ties aside, so a second pass finds its owner.
    for group in range(groups):
        rows, seat = bids[group * GROUP * BLOCK :], group * GROUP
        for i in range(BLOCK):
            four = _four(rows, i)
            for slot in range(slots):
                bid, found = top[slot * BLOCK + i], winner[slot * BLOCK + i]
                found = pick32(four[0] == bid, seat, pick32(four[1] == bid, seat + 1, found))
                winner[slot * BLOCK + i] = pick32(four[2] == bid, seat + 2, pick32(four[3] == bid, seat + 3, found))
    ties = 0
    for i in range(BLOCK):
        for slot in range(slots):
            price[slot * BLOCK + i] = _price(rules, top, slot, i)
    for i in range(slots * BLOCK):
        ties += top[i] == top[BLOCK + i]
    if ties:
        for i in range(slots * BLOCK):
            if top[i] == 0:
                winner[i] = 0
            elif top[i] == top[BLOCK + i]:
                rank_one(rules, bids, ranking, i % BLOCK)


@jit
def rank_one(rules: Rules, bids: np.ndarray, ranking: Ranking, i: int) -> None:
    """Rank impression `i` of the block alone: after a tie, or after a bidder has left."""
    slots = len(rules.shown)
    top, winner, price = ranking
    top[i::BLOCK] = 0
    winner[i::BLOCK] = 0
    for seat in range(len(bids) // BLOCK):
        bid, rank = float_bits(bids[seat * BLOCK + i]), slots + 1
        while rank > 0 and bid > top[(rank - 1) * BLOCK + i]:
            rank -= 1
            if rank < slots:
                top[(rank + 1) * BLOCK + i] = top[rank * BLOCK + i]
                if rank + 1 < slots:
                    winner[(rank + 1) * BLOCK + i] = winner[rank * BLOCK + i]
                winner[rank * BLOCK + i] = seat
            top[rank * BLOCK + i] = bid
    for slot in range(slots):
        price[slot * BLOCK + i] = _price(rules, top, slot, i)


@jit
def auction(rules: Rules, bids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For (impressions, seats) bids and no budgets: each bid's slot (0 for none), its price, the least winning cost."""
    count, seats = bids.shape
    slot_of, price_of, least = np.zeros(bids.shape, np.int8), np.zeros(bids.shape, float32), np.empty(count, float32)
    ranking, block = new_ranking(rules), np.zeros(padded(seats) * BLOCK, float32)
    for start in range(0, count, BLOCK):
        size = min(BLOCK, count - start)
        for i in range(size):
            for seat in range(seats):
                block[seat * BLOCK + i] = bids[start + i, seat]
        rank_block(rules, block, ranking)
        record(rules, ranking, size, slot_of[start:], price_of[start:], least[start:])
    return slot_of, price_of, least


@jit
def record(rules: Rules, ranking: Ranking, size: int, slot: np.ndarray, price: np.ndarray, least: np.ndarray) -> None:
    """Write the first `size` impressions of a block into (impressions, seats) arrays."""
    for i in range(size):
        least[i] = least_winning_cost(rules, ranking, i)
        for rank in range(len(rules.shown)):
            at = rank * BLOCK + i
            if ranking.price[at] > 0:
                slot[i, ranking.winner[at]], price[i, ranking.winner[at]] = rank + 1, ranking.price[at]
