"""Campaigns that spend one budget over many days, paced by `bidders.Pid` on a dataset's response curves."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from bidray_envs.bidders import Pid
from bidray_envs.curves import respond
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError
from bidray_envs.features import COLUMN, FEATURES, Campaigns
from bidray_envs.forecast import Forecast
from bidray_envs.grid import SPEND
from bidray_envs.pacing.state import DEFAULT_ACTION, DEFAULT_STEP, Days, Past, gain_factors, join, take
from bidray_envs.replay import affordable
from bidray_envs.settings import Settings

FORECAST_DAYS = 20  # the last training days
MAX_CAMPAIGN_DAYS = 5_000_000  # in one simulation or log
_BATCH = 4_096  # campaigns paced at a time, so that a tick's arrays stay in the CPU's cache
_SPENT = 1e-9  # a share of the budget below which only rounding is left

Chooser = Callable[[Days, np.random.Generator], np.ndarray]  # an action for each campaign-day


class Controller(NamedTuple):
    """The default pacer. The first four are `Pid`'s."""

    kp: float = 0.4
    ki: float = 0.005
    haste: float = 0.65
    start: float = 1.0  # the day's first bid, over the campaign's level
    carry: float = 0.5  # how far the level moves each night towards the day's mean bid


class CampaignSettings(Settings):
    shortest: int = Field(3, ge=1, le=365)
    """The fewest days that a campaign runs."""
    longest: int = Field(28, ge=1, le=365)
    """The most days that a campaign runs."""
    budget_spread: float = Field(0.8, ge=0, le=2)
    """Deviation of the log of the factor on a day's budget, which is drawn from the dataset's."""
    reach_spread: float = Field(0.5, ge=0, le=2)
    """Deviation of the log of the audience's size, which scales traffic and budget alike."""
    clicks_per_conversion: float = Field(30.0, gt=0, le=1e6)
    """Clicks per expected conversion, in the median campaign."""
    click_spread: float = Field(0.8, ge=0, le=2)
    """Deviation of the log of that number."""
    opening_error: float = Field(0.2, ge=0, le=2)
    """Deviation of the log of the first bid, around the one that spends the budget on a usual day."""
    headroom: float = Field(4.0, ge=1, le=1e3)
    """A campaign's highest bid is from 1 to this many times that bid, evenly in the log."""
    step: float = Field(DEFAULT_STEP, gt=0, lt=1)
    """The share by which an action moves kp or ki."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.shortest > self.longest:
            raise ValueError("shortest must not exceed longest")
        return self

    def check_size(self, count: int) -> None:
        if count * (self.shortest + self.longest) > 2 * MAX_CAMPAIGN_DAYS:
            raise BidrayError(f"{count:,} campaigns pass the limit of {MAX_CAMPAIGN_DAYS:,} campaign-days; take fewer")


def default_gains(days: Days, rng: np.random.Generator) -> np.ndarray:
    return np.full(len(days["budget"]), DEFAULT_ACTION)


class Simulator:
    """The days of one split, as a ring: a campaign starts on any of them, and goes on from the last to the first.

    As in replay, prices do not react. So campaigns are independent, and all play their n-th day together.
    """

    def __init__(self, dataset: Dataset, split: str, settings: CampaignSettings) -> None:
        self.settings, self.days = settings, np.array(dataset.split(split))
        self.forecast = Forecast.of(dataset.scan(dataset.split("train")[-FORECAST_DAYS:], curves=True))
        self.episodes = dataset.mapped(self.days.tolist())
        self._first, self._seats = np.unique(self.episodes.day, return_index=True, return_counts=True)[1:]
        self._budgets = self.episodes.budget[self.episodes.budget > 0]
        if not len(self._budgets):
            raise BidrayError(f"no advertiser has a budget on the {split} days of {dataset.root}")

    def draw(self, count: int, rng: np.random.Generator, calendars: np.ndarray | None = None) -> Days:
        """`count` campaigns on the split's days, or on each row of `calendars`, which holds positions among them."""
        calendars = np.arange(len(self.days))[None] if calendars is None else calendars
        settings, total = self.settings, count * len(calendars)
        settings.check_size(total)

        def factor(spread: float) -> np.ndarray:
            return rng.lognormal(0, spread, total)

        assert self.forecast.rest is not None
        usual = self.forecast.rest[0, SPEND]
        daily = rng.choice(self._budgets, total) * factor(settings.budget_spread)
        fitting = np.interp(np.minimum(daily, 0.9 * usual[-1]), usual, self.forecast.grid)
        length = rng.integers(settings.shortest, settings.longest, total, endpoint=True)
        reach, rate = factor(settings.reach_spread), settings.clicks_per_conversion * factor(settings.click_spread)
        replica = np.arange(total) // count
        slots = (rng.integers(calendars.shape[1], size=(total, 1)) + np.arange(settings.longest)) % calendars.shape[1]
        return {
            "replica": replica,
            "slots": slots,  # (campaigns, longest): its days, as places in its calendar
            "positions": calendars[replica[:, None], slots],  # and among the split's days
            "seat": rng.integers(self._seats.max(), size=total),
            "length": length,
            "total_budget": daily * reach * length,
            "reach": reach,
            "rate": rate,  # clicks per expected conversion
            "bid": fitting * factor(settings.opening_error) / rate,  # per click
            "max_bid": fitting * settings.headroom ** rng.random(total) / rate,
        }

    def run(self, campaigns: Days, controller: Controller, choose: Chooser, rng: np.random.Generator) -> Days:
        """Play every campaign to its end. A day's budget is an even share of what is left."""
        past, bid, played = Past(len(campaigns["length"])), campaigns["bid"].copy(), []
        for age in range(campaigns["length"].max()):
            live = np.flatnonzero(campaigns["length"] > age)
            position = campaigns["positions"][live, age]
            day = past.recall(live) | {name: campaigns[name][live] for name in ("replica", "reach", "rate", "max_bid")}
            day |= {"campaign": live, "day": self.days[position], "slot": campaigns["slots"][live, age]}
            day["episode"] = self._first[position] + campaigns["seat"][live] % self._seats[position]
            day["days_left"], day["bid"] = campaigns["length"][live] - age, bid[live]
            day["budget"] = (campaigns["total_budget"][live] - day["past_spend"]) / day["days_left"]
            day["action"] = choose(day, rng)
            day["spend"], day["expected_clicks"], mean_bid = self.pace(day, controller, day["action"])
            day["clicks"] = rng.poisson(day["expected_clicks"]).astype(float)
            bid[live] *= (mean_bid / day["bid"]) ** controller.carry
            past.record(live, day)
            played.append(day)
        return join(played)

    def pace(self, days: Days, controller: Controller, action: np.ndarray | int) -> np.ndarray:
        """(3, rows): each day's spend, expected clicks and mean bid under an action."""
        needed = {name: days[name] for name in ("episode", "budget", "reach", "rate", "bid", "max_bid")}
        needed["action"] = np.broadcast_to(action, len(days["budget"]))
        order, result = np.argsort(days["episode"]), np.empty((3, len(days["budget"])))
        for start in range(0, len(order), _BATCH):
            rows = order[start : start + _BATCH]
            result[:, rows] = self._pace(take(needed, rows), controller)
        return result

    def _pace(self, days: Days, controller: Controller) -> tuple[np.ndarray, ...]:
        # This is `replay`, less the features that the controller does not read, which cost most of its time.
        assert self.episodes.curves
        budget, highest = days["budget"] / days["reach"], days["max_bid"] * days["rate"]
        kp, ki = gain_factors(days["action"], self.settings.step) * [[controller.kp], [controller.ki]]
        start = controller.start * days["bid"] / days["max_bid"]
        pid = Pid(self.forecast, kp, ki, start, ceiling=1.0, slack_gain=0.0, haste=controller.haste)
        pid.reset(Campaigns(budget, highest, np.zeros(len(budget)), self.episodes.ticks))
        observation = np.zeros((len(budget), len(FEATURES)), order="F")
        left, value, level = budget.copy(), np.zeros(len(budget)), np.zeros(len(budget))
        for tick, share in enumerate(self.forecast.traffic / self.forecast.traffic.sum()):
            observation[:, COLUMN["budget_left"]] = left / budget
            multiplier = pid.act(observation)
            cost, gain, _ = respond(self.episodes.curves, days["episode"], tick, multiplier * (left > _SPENT * budget))
            paid = affordable(cost, left)
            left, value, level = (left - paid * cost).clip(min=0), value + paid * gain, level + share * multiplier
        return (budget - left) * days["reach"], value * days["reach"] * days["rate"], level / days["rate"]
