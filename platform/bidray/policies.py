"""What a POLICY argument names: a baseline, a trained policy's folder, or a user's class or object."""

import json
import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import numpy as np

from bidray_envs.bidders import Bidder, Fixed, OnlineLp, Pid
from bidray_envs.errors import BidrayError
from bidray_envs.features import Campaigns
from bidray_envs.forecast import Forecast
from bidray_envs.market import Market
from bidray_envs.market.simulate import market_forecast
from bidray_envs.plugins import is_plugin
from bidray_envs.plugins.factory import PolicyFactory, has_policy_method
from bidray_envs.score import DEFAULT_EXPONENT
from bidray_envs.storage import Location

BASELINES = ("fixed:1", "pid", "online-lp")


@dataclass
class Contender:
    """`build(forecast, exponent)` gives its bidder; `forecast(True)` is asked for only if it plans on curves."""

    name: str
    build: Callable[[Callable[[bool], Forecast], float], Bidder] | None = None
    strategy: Any = None  # in place of `build`, for AuctionNet's `bidding`: what `replay_strategy` takes
    strategy_policy: Bidder | None = None  # the trained policy behind an `auctionnet_strategy`
    about: dict[str, Any] = field(default_factory=dict)  # what a trained policy records
    is_in_memory: bool = False  # passed as a Python object, which another process may be unable to unpickle

    @property
    def recipe(self) -> str:
        """Equal for runs that differ only in their seed."""
        if self.is_in_memory:
            return f"{self.name} {id(self)}"
        if not self.about:
            return self.name
        return json.dumps([self.about.get(key) for key in ("algorithm", "settings", "data")], sort_keys=True)


def find_policy(policy: Any) -> Contender:
    """`policy` is a name, a path, or any source of a `PolicyFactory`."""
    if not isinstance(policy, str | PathLike):
        return _find_user_policy(PolicyFactory(policy))
    name = str(policy)
    if name == "pid":
        return Contender(name, lambda forecast, _: Pid(forecast(False)))
    if name == "online-lp":
        return Contender(name, lambda forecast, exponent: OnlineLp(forecast(True), exponent))
    if name.startswith("fixed:"):
        multiple = _multiple(name)
        return Contender(name, lambda forecast, _: Fixed(forecast(False), multiple))
    if is_plugin(name):
        return _find_user_policy(PolicyFactory(name))
    if not Location.of(name).exists():
        raise BidrayError(
            f"there is no policy {name!r}; name a run, sweep or policy folder, pid, online-lp, fixed:K or FILE.py:Class"
        )
    from bidray_algos.policy import Policy

    trained = Policy.load(name)
    return Contender(name, lambda *_: trained, about=trained.about)


def _find_user_policy(factory: PolicyFactory) -> Contender:
    sample = factory.probe()
    if not has_policy_method(sample):
        raise BidrayError(f"{factory.name} is not a policy; give it `act(observation)` or AuctionNet's `bidding(...)`")
    contender = Contender(factory.name, is_in_memory=factory.plugin_name is None)
    is_builtin = contender.is_in_memory and type(sample).__module__.startswith(("bidray_algos.", "bidray_envs."))
    if is_builtin:
        contender.about = getattr(sample, "about", {})
    if hasattr(sample, "bidding"):
        contender.strategy = factory.plugin_name or factory
        contender.strategy_policy = sample.policy if is_builtin else None
    else:
        contender.build = lambda *_: sample if is_builtin else _UserBidder(factory)
    return contender


def _multiple(name: str) -> float:
    try:
        multiple = float(name.removeprefix("fixed:"))
    except ValueError:
        multiple = math.nan
    if not 0 <= multiple < math.inf:
        raise BidrayError(f"cannot read {name!r}; give a multiple of the target, as in fixed:1.2")
    return multiple


def guest(name: str, market: Market) -> Bidder:
    """A policy for one seat of a simulated market."""
    contender = find_policy(name)
    if contender.build is None:
        raise BidrayError(f"{name} bids per impression, and a --seat takes a policy that picks multipliers")
    return contender.build(lambda _: market_forecast(market), DEFAULT_EXPONENT)


@dataclass
class _UserBidder:
    """Builds the user's policy again for each batch of campaigns, unless it is an instance that has `reset`."""

    factory: PolicyFactory

    def reset(self, campaigns: Campaigns) -> None:
        is_reusable = self.factory.is_instance and hasattr(self.factory.value, "reset")
        self._bidder = self.factory.value if is_reusable else self.factory.create()
        with self.factory.running("failed in reset()"):
            if hasattr(self._bidder, "reset"):
                self._bidder.reset(deepcopy(campaigns))

    def act(self, observation: np.ndarray) -> np.ndarray:
        with self.factory.running("failed in act()"):
            return np.asarray(self._bidder.act(observation.copy()), float)

    def __getstate__(self) -> dict[str, PolicyFactory]:
        return {"factory": self.factory}
