"""How the best policies bid through the day: pacing, multipliers and CPA, beside the optimum."""

from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from bidray.console import counted
from bidray.evaluation import fit_forecast, load_last_episodes
from bidray.policies import find_policy
from bidray.reports.figures import GREY, INK, Trace, axis, box, by_name, dots, figure, line, rule
from bidray.reports.judging import Judged
from bidray.reports.page import Chart, Panel, Section
from bidray_envs.episodes import Episodes
from bidray_envs.features import Campaigns
from bidray_envs.hindsight import optimum
from bidray_envs.replay import replay

TOP = 4  # policies that are followed, besides the baseline
MAX_EPISODES = 600


class Play(NamedTuple):
    """Arrays are (episodes, ticks). The multiplier is 0 once the budget is spent."""

    name: str
    colour: str
    multiplier: np.ndarray
    spend: np.ndarray
    expected: np.ndarray
    dash: str = "solid"


@dataclass
class _Held:
    multipliers: np.ndarray

    def reset(self, campaigns: Campaigns) -> None:
        pass

    def act(self, observation: np.ndarray) -> np.ndarray:
        return self.multipliers


def sections(judged: Judged) -> list[Section | None]:
    dataset, curves = judged.dataset, judged.dataset.manifest.has_curves
    episodes = load_last_episodes(dataset, judged.days, MAX_EPISODES, curves)
    sample = (
        f"on {counted(len(episodes), 'advertiser-day')} from the last {counted(len(set(episodes.day)), 'test day')}"
    )
    if not curves:
        log = Play("logged", GREY, episodes.action, episodes.spend, episodes.expected)
        return [_cpa([log], episodes, f"The log's own bidding, {sample}.")]
    plays = _plays(judged, episodes)
    if not plays:
        return []
    best = optimum(episodes, 1.0, judged.exponent)
    held = replay(_Held(best.multiplier), episodes)
    plays.append(Play("optimum", INK, held.multiplier, held.spend, held.expected, "dash"))
    lead = f"The best multiplier policies and the baseline, one seed each, at full budget {sample}."
    charts = [_pacing(plays, episodes), *_multipliers(plays, episodes, best.multiplier, best.score)]
    return [Section("Through the day", lead, [Panel(charts)]), _cpa(plays, episodes, "The same policies and days.")]


def _plays(judged: Judged, episodes: Episodes) -> list[Play]:
    forecast = cache(partial(fit_forecast, judged.dataset, judged.days))
    plays, others = [], 0
    for subject in judged.ranked:
        wanted = subject.policies and (others < TOP or subject is judged.baseline)
        if wanted and (build := find_policy(subject.policies[0]).build):
            day = replay(build(forecast, judged.exponent), episodes)
            plays.append(Play(subject.name, subject.colour, day.multiplier, day.spend, day.expected))
            others += subject is not judged.baseline
    return plays


def _by_tick(play: Play, values: np.ndarray) -> Trace:
    return line(play.name, play.colour, range(len(values)), values, play.dash)


def spent_share(spend: np.ndarray, budget: np.ndarray) -> np.ndarray:
    """(ticks + 1,): the mean share of the budget that is gone before each tick, and at the end."""
    return np.append(0, (spend.cumsum(1) / np.where(budget > 0, budget, 1)[:, None]).mean(0))


def against_optimum(multiplier: np.ndarray, best: np.ndarray) -> np.ndarray:
    """(episodes, ticks) ratios, masked where either does not bid."""
    return np.ma.masked_equal(multiplier, 0) / np.ma.masked_equal(best, 0)[:, None]


def _median(ratios: np.ndarray) -> np.ndarray:
    return np.ma.filled(np.ma.median(ratios, axis=0), np.nan)


def _pacing(plays: list[Play], episodes: Episodes) -> Chart:
    data = [_by_tick(play, spent_share(play.spend, episodes.budget)) for play in plays]
    return Chart(
        "Pacing",
        "Above the dashed line a policy spends earlier than the optimum. The optimum itself leaves money unspent where "
        "the CPA target binds first.",
        figure(data, axis("tick"), axis("mean share of budget spent", ".0%")),
    )


def _multipliers(plays: list[Play], episodes: Episodes, best: np.ndarray, score: np.ndarray) -> list[Chart]:
    ratios = [against_optimum(play.multiplier, best) for play in plays]
    levels = [_by_tick(play, _median(ratio)) for play, ratio in zip(plays, ratios, strict=True)]
    misses = [_by_tick(play, _median(abs(ratio - 1))) for play, ratio in zip(plays[:-1], ratios, strict=False)]
    row = np.argsort(score)[len(score) // 2]
    one = [_by_tick(play, np.where(play.multiplier[row] > 0, play.multiplier[row], np.nan)) for play in plays]
    target = f", target {episodes.target[row]:.4g}" if episodes.target[row] else ""
    return [
        Chart(
            "Multiplier against the optimum's",
            "Above 1 a policy bids more than the optimum would. It is the median over campaigns that still have "
            "money, so a line also sinks as those that overbid run out.",
            figure(levels, axis("tick"), axis("multiplier / optimum's", hoverformat=".2f")),
        ),
        Chart(
            "Distance from the optimum's multiplier",
            "The median miss, too high or too low. Lower is better: it shows how soon a policy finds the day's level.",
            figure(misses, axis("tick"), axis("median distance", ".0%", rangemode="tozero")),
        ),
        Chart(
            "One campaign's day",
            f"The campaign with the median optimum: advertiser {episodes.advertiser[row]} on day {episodes.day[row]}, "
            f"budget {episodes.budget[row]:,.6g}{target}. A line ends when its budget does.",
            figure(one, axis("tick"), axis("multiplier", rangemode="tozero")),
        ),
    ]


def _cpa(plays: list[Play], episodes: Episodes, lead: str) -> Section | None:
    found = []
    for play in plays:
        spend, expected = play.spend.sum(1), play.expected.sum(1)
        if (rows := (episodes.target > 0) & (expected > 0)).any():
            found.append((play, episodes.target[rows], spend[rows] / expected[rows]))
    if not found:
        return None
    boxes = [box(play.name, play.colour, place, cpa / target) for place, (play, target, cpa) in enumerate(found)]
    names = [play.name for play, *_ in found]
    spread = by_name(boxes, names, axis("CPA / target", hoverformat=".2f"), shapes=[rule(1, "x")])
    clouds = [
        dots(play.name, target, cpa, {"color": play.colour, "size": 5, "opacity": 0.5})
        | {"visible": place == 0 or play.colour == GREY or "legendonly"}
        for place, (play, target, cpa) in enumerate(found)
    ]
    ends = [0.95 * found[0][1].min(), 1.05 * found[0][1].max()]
    clouds.append(line("on target", INK, ends, ends, "dash", mode="lines"))
    cloud = figure(clouds, axis("target CPA"), axis("CPA"))
    spread["layout"]["height"] = cloud["layout"]["height"]
    charts = [
        Chart(
            "CPA as a share of the target",
            "Boxes hold the middle half of the days, and whiskers 90%. Right of the dashed line the score is "
            "marked down.",
            spread,
        ),
        Chart(
            "CPA against target",
            "One dot per advertiser-day; above the dashed line it is over target. Click a name to show its dots.",
            cloud,
        ),
    ]
    lead += " CPA here is spend per expected conversion, which leaves out the luck of the draw."
    return Section("CPA", lead, [Panel(charts)])
