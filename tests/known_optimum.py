"""A bidding problem that can be solved by hand, logged by bidders who bid about 30% too low.

Each tick offers 10 conversions whose price is spread evenly from 0 to 4 x `level`. So a multiplier m wins
10 m / (4 level) of them at a mean price of m / 2. The best m is twice the target, or the one that spends the budget.
"""

from typing import NamedTuple

import numpy as np

from bidray_envs import dataset
from bidray_envs.episodes import Episodes
from bidray_envs.features import STATE_SIZE, Campaigns, History, Tick
from bidray_envs.grid import GRID, Curves
from bidray_envs.outcomes import Outcomes
from bidray_envs.storage import Location

TICKS, DAYS, SEATS, IMPRESSIONS, OFFERED = 6, 20, 48, 1_000.0, 10.0
OUTLIER = 8_178.0


def respond(multiplier, level):
    """The spend, value and wins of one tick."""
    share = np.minimum(multiplier / (4 * level), 1)
    return OFFERED * share**2 * 2 * level, OFFERED * share, IMPRESSIONS * share


class Problem(NamedTuple):
    path: str
    episodes: Episodes
    level: np.ndarray
    best: np.ndarray  # multiplier

    def shares(self, policy):
        """The share of the optimum for each kind of campaign, on the last days."""
        rows = np.flatnonzero(self.episodes.day >= DAYS - 4)
        episodes, level = self.episodes[rows], self.level[rows]
        reached = Outcomes.replayed(policy, episodes).expected_score(2)
        optimum = TICKS * respond(self.best[rows], level)[1]
        kinds = np.where(episodes.target == 0, "no target", np.where(level == level.min(), "near 8", "near 100"))
        return {str(kind): reached[kinds == kind].sum() / optimum[kinds == kind].sum() for kind in set(kinds)}

    def decisions(self, policy):
        """(episodes, ticks): the policy's multipliers in the logged states of the last day."""
        episodes = self.episodes[-SEATS:]
        policy.reset(episodes.campaigns)
        return np.stack([policy.act(observation) for observation in episodes.observations().swapaxes(0, 1)], 1)


def make_problem(folder, money=1.0, targets=True):
    rng, count = np.random.default_rng(0), DAYS * SEATS
    day, seat = np.divmod(np.arange(count), SEATS)
    level = money * np.where((seat % 4 == 0) & targets, 6.0, 80.0)
    target = level * rng.uniform(0.7, 1.1, count) * (seat % 4 != 1) * targets
    affordable = level * rng.uniform(1.2, 2.2, count)
    budget = TICKS * respond(affordable, level)[0]
    best = np.where(target > 0, np.minimum(2 * target, affordable), affordable)
    actions = best * np.exp(rng.normal(-0.35, 0.2, count) + rng.normal(0, 0.25, (TICKS, count)))
    actions[2, 7] = OUTLIER * money

    campaigns = Campaigns(budget, target, np.zeros(count, int), TICKS)
    history, rows = History(campaigns), []
    value, impressions, price = np.full(count, OFFERED / IMPRESSIONS), np.full(count, IMPRESSIONS), level / 50
    for action in actions:
        state, action = (
            history.observe(value, impressions)[:, :STATE_SIZE],
            action * (history.remaining > 1e-9 * budget),
        )
        wanted = np.array(respond(action, level))
        spend, won, wins = wanted * np.minimum(history.remaining / wanted[0].clip(min=1e-9), 1)
        history.record(Tick(impressions, value, action, action * value, price, wins, spend, won, won))
        rows.append((state, action, spend, won, won, price, history.remaining <= 1e-9 * budget))
    *logged, terminated = (np.stack(column, 1) for column in zip(*rows, strict=True))
    terminated[:, -1] = True

    centre = np.log2(2 * level).round()
    table = np.stack(respond(np.append(GRID, np.inf) * 2 ** centre[:, None], level[:, None]), 1)
    curves = Curves(*(np.repeat(each[:, None], TICKS, 1) for each in (centre.astype(np.int16), table.astype("f"))))
    present, logged = np.ones_like(terminated), [column.astype("f") for column in logged]
    episodes = Episodes(day, seat, campaigns.category, budget, target, present, *logged, terminated, ~present, curves)
    root, manifest = Location.of(folder), dataset.Manifest(origin="imported", settings={}, ticks=TICKS, has_curves=True)
    dataset.finish(root, manifest, [dataset.write_part(root, "all", episodes)])
    return Problem(str(folder), episodes, level, best)
