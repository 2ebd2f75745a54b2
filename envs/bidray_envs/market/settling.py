"""What the winners of a ranked block of impressions are shown, pay and convert, within their budgets."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from bidray_envs.jit import add_wide_quad, inline, jit
from bidray_envs.market.draws import Draws, relative_rate
from bidray_envs.market.ranking import Ranking, rank_block, rank_one
from bidray_envs.market.rules import Rules
from bidray_envs.streams import BLOCK

BIDS, WINS, SPEND, CONVERSIONS, EXPECTED, LEAST = range(6)  # the columns of a tick's totals
_PAID, _GAIN, _WON, _OWED = range(4)  # the columns of a block's sums; all that was won is owed, shown or not
_RUN = 32  # slots searched at once for a conversion


class Log(NamedTuple):
    """Every auction of a tick, as (impressions, seats). A bid is 0 where its owner left the auction."""

    bid: np.ndarray
    slot: np.ndarray
    price: np.ndarray
    shown: np.ndarray
    converted: np.ndarray
    least: np.ndarray  # (impressions,)

    @staticmethod
    def empty(impressions: int, seats: int) -> Log:
        kinds = float32, np.int8, float32, np.int8, np.int8
        bid, slot, price, shown, converted = (np.zeros((impressions, seats), kind) for kind in kinds)
        return Log(bid, slot, price, shown, converted, np.zeros(impressions, float32))


class Room(NamedTuple):
    """Working memory for one block. The first three have BLOCK entries per slot."""

    chance: np.ndarray  # the draw for a conversion; a further BLOCK entries decide which slots are shown
    paid: np.ndarray
    gain: np.ndarray
    sums: np.ndarray  # (seats, 4)


@inline
def new_room(rules: Rules, seats: int) -> Room:
    size = len(rules.shown) * BLOCK
    return Room(np.empty(size + BLOCK, float32), np.empty(size, float32), np.empty(size, float32), np.empty((seats, 4)))


@jit
def _tally(rules: Rules, worth: np.ndarray, ranking: Ranking, room: Room) -> None:
    """What each slot of a ranked block brings its winner, and each seat's sums of that."""
    slots, winner, price = len(rules.shown), ranking.winner, ranking.price
    chance, paid, gain, sums = room
    for slot in range(slots):
        for i in range(BLOCK):
            shown = chance[slots * BLOCK + i] < rules.shown[slot]
            paid[slot * BLOCK + i] = price[slot * BLOCK + i] if shown else float32(0)
    sums[:] = 0
    for i in range(BLOCK):
        for slot in range(slots):
            at = np.uint64(slot * BLOCK + i)  # unsigned, so that numba does not check for a negative index
            seat = np.uint64(np.uint32(winner[at]))
            gain[at] = float32(paid[at] > 0) * worth[seat * np.uint64(BLOCK) + np.uint64(i)]
            add_wide_quad(sums, seat, paid[at], gain[at], float32(price[at] > 0), price[at])


@jit
def _enforce_budgets(
    rules: Rules, size: int, bids: np.ndarray, ranking: Ranking, room: Room, left: np.ndarray, totals: np.ndarray
) -> None:
    """Take a ranked block's impressions in order, and rank again without those who cannot pay or have stopped."""
    slots, winner, price = len(rules.shown), ranking.winner, ranking.price
    i = 0
    while i < size:
        short = -1
        for slot in range(slots - 1, -1, -1):
            if price[slot * BLOCK + i] > left[np.uint32(winner[slot * BLOCK + i])]:
                short = winner[slot * BLOCK + i]
        if short >= 0:
            totals[short, BIDS] -= bids[short * BLOCK + i]
            bids[short * BLOCK + i] = 0
            rank_one(rules, bids, ranking, i)
            continue
        stopped = False
        for slot in range(slots):
            seat, cost = winner[slot * BLOCK + i], price[slot * BLOCK + i]
            left[seat] -= cost * (room.chance[slots * BLOCK + i] < rules.shown[slot])
            if cost > 0 and left[seat] < rules.min_budget:
                stopped = True
                for later in range(seat * BLOCK + i + 1, (seat + 1) * BLOCK):
                    totals[seat, BIDS] -= bids[later]
                    bids[later] = 0
        i += 1
        if stopped:
            rank_block(rules, bids, ranking)


@jit
def settle(
    rules: Rules,
    draws: Draws,
    tick: int,
    start: int,
    size: int,
    worth: np.ndarray,
    bids: np.ndarray,
    ranking: Ranking,
    room: Room,
    remaining: np.ndarray,
    totals: np.ndarray,
    log: Log,
) -> None:
    """Show, charge and convert the winners of a ranked block. Order matters only where a budget may run out."""
    slots, winner = len(rules.shown), ranking.winner
    chance, paid, gain, sums = room
    _tally(rules, worth, ranking, room)
    tight = False
    for seat in range(len(remaining)):
        tight |= (sums[seat, _OWED] > 0) & (remaining[seat] - sums[seat, _OWED] < rules.min_budget)
    if tight:
        _enforce_budgets(rules, size, bids, ranking, room, remaining.copy(), totals)
        _tally(rules, worth, ranking, room)
    for seat in range(len(remaining)):
        remaining[seat] = max(remaining[seat] - sums[seat, _PAID], 0.0)
        totals[seat, EXPECTED] += sums[seat, _GAIN]
        totals[seat, WINS] += sums[seat, _WON]
    # The true rate is costly, and matters only where the draw is below its upper bound.
    most = float32(1.001 + 2 * draws.max_uncertainty)
    for first in range(0, slots * BLOCK, _RUN):
        draw, bound, hopeful = chance[first:], gain[first:], False
        for at in range(_RUN):
            hopeful |= draw[at] < bound[at] * most
        for at in range(first, first + _RUN * hopeful):
            i, seat = start + at % BLOCK, winner[at]
            if chance[at] < gain[at] * most and chance[at] < gain[at] * relative_rate(draws, tick, seat, i):
                totals[seat, CONVERSIONS] += 1
                if len(log.least):
                    log.converted[i, seat] = 1
    for at in range(slots * BLOCK * (len(log.least) > 0)):
        if paid[at] > 0:
            log.shown[start + at % BLOCK, winner[at]] = 1
