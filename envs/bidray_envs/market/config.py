"""Every figure of the market, as a setting. The defaults are AuctionNet's sparse market."""

from collections.abc import Mapping
from os import PathLike
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from bidray_envs import limits
from bidray_envs.errors import BidrayError, unknown
from bidray_envs.market import presets
from bidray_envs.settings import Settings, read_config
from bidray_envs.storage import Location

Share = Annotated[float, Field(ge=0, le=1)]
Spread = Annotated[float, Field(ge=0, lt=1)]
Amount = Annotated[float, Field(ge=0, le=limits.MAX_AMOUNT)]
Positive = Annotated[float, Field(gt=0, le=limits.MAX_AMOUNT)]


class Market(Settings):
    advertisers: int = Field(48, ge=1, le=limits.MAX_ADVERTISERS)
    """Bidders in every auction."""
    category_size: int = Field(8, ge=1, le=limits.MAX_ADVERTISERS)
    """Advertisers per category."""
    ticks: int = Field(48, ge=1, le=limits.MAX_TICKS)
    """Decisions a day."""
    volume: int = Field(500_000, ge=1, le=limits.MAX_IMPRESSIONS)
    """Impressions a day."""
    budgets: tuple[Positive, ...] = Field(presets.SPARSE_BUDGETS, min_length=1)
    """Daily budgets, repeated to fill the seats and dealt anew each day."""
    targets: tuple[Amount, ...] = Field(presets.SPARSE_TARGETS, min_length=1)
    """The target CPA that goes with each budget; 0 for none."""
    budget_scale: Positive = 1.0
    """Multiplies every budget. Unless budgets are given, it follows the shown impressions per advertiser."""

    traffic: tuple[Positive, ...] = Field(presets.TRAFFIC, min_length=1)
    """The shape of a day's traffic, stretched to the number of ticks."""
    traffic_spread: Spread = 0.4
    """Traffic is multiplied by U(1 - spread, 1 + spread) per block."""
    traffic_block: int = Field(4, ge=1, le=limits.MAX_TICKS)
    """Ticks per traffic block."""

    mean_value: float = Field(0.0005, gt=0, le=1)
    """Mean predicted conversion rate."""
    category_spread: Spread = 0.7
    """Mean value is multiplied by U(1 - spread, 1 + spread) per category and value block."""
    advertiser_spread: Spread = 0.5
    """Likewise per advertiser and value block, except for a category's first."""
    value_block: int = Field(8, ge=1, le=limits.MAX_TICKS)
    """Ticks per value block."""
    deviation: Amount = 0.5
    """Mean over advertisers of a value's deviation / mean, which is at most 1."""
    deviation_spread: Amount = 0.1
    """The deviation of `deviation` over advertisers."""
    deviation_noise: Amount = 0.2
    """Its relative deviation over ticks."""
    uncertainty: Amount = 0.15
    """Mean over advertisers of sigma / value, where sigma is the deviation of the true rate. 0 for none."""
    uncertainty_spread: Amount = 0.06
    """The deviation of `uncertainty` over advertisers."""
    max_uncertainty: float = Field(0.3, ge=0, le=0.5)
    """The largest sigma / value."""

    slots: int = Field(3, ge=1, le=limits.MAX_SLOTS)
    """Ads per impression."""
    exposure: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field((1.0, 0.8, 0.6), min_length=1)
    """The chance that each slot is shown, given that the one above was. The last serves all further slots."""
    pricing: Literal["gsp", "first-price", "vcg"] = "gsp"
    """What a shown ad pays."""
    reserve: Positive = 0.0001
    """A slot whose price would be at or below this stays unsold."""
    min_budget: Amount = 0.1
    """An advertiser with less than this left stops bidding."""

    population: tuple[Amount, Amount, Amount, Amount] = (0.3, 0.25, 0.25, 0.2)
    """Logging bidders' odds of being a fixed multiple, a PID pacer, a traffic-aware pacer and an online LP."""
    exploration: Share = 0.3
    """The largest deviation of a logging bidder's noise on the log of its multiplier."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.budgets) != len(self.targets) and len(self.targets) != 1:
            raise ValueError(f"there are {len(self.budgets)} budgets and {len(self.targets)} targets; give one each")
        if self.volume < self.ticks:
            raise ValueError(f"volume must be at least the number of ticks, {self.ticks}")
        if self.advertisers * self.ticks > limits.MAX_DAY_STEPS:
            raise ValueError(f"advertisers x ticks is above the limit of {limits.MAX_DAY_STEPS:,}")
        if not sum(self.population):
            raise ValueError("population needs a positive entry")
        return self

    @property
    def shown(self) -> np.ndarray:
        """The chance that each slot is shown."""
        return np.cumprod([self.exposure[min(slot, len(self.exposure) - 1)] for slot in range(self.slots)])

    @property
    def traffic_shares(self) -> np.ndarray:
        """The usual share of a day's impressions in each tick."""
        edges = np.linspace(0, len(self.traffic), self.ticks + 1)
        shares = np.diff(np.interp(edges, np.arange(len(self.traffic) + 1), np.cumsum([0, *self.traffic])))
        return shares / shares.sum()

    @property
    def supply(self) -> float:
        """Shown ads per advertiser and day."""
        return self.volume * self.shown[: self.advertisers].sum() / self.advertisers


def load_market(name: str | PathLike[str] | Market, *layers: Mapping[str, Any]) -> Market:
    """A preset or a YAML file, then `layers`. A file starts from `sparse`, or from the preset that its `base` names."""
    if isinstance(name, Market):
        return Market.parse(name.model_dump(), *layers)
    if name in presets.PRESETS:
        given = {"base": name}
    elif Location.of(name).exists():
        given = read_config(name)
    else:
        raise BidrayError(f"{name} is neither a market file nor a preset ({', '.join(presets.PRESETS)})")
    given |= {key: value for layer in layers for key, value in layer.items()}
    base = str(given.pop("base", "sparse"))
    if base not in presets.PRESETS:
        raise unknown("market", base, presets.PRESETS)
    market = Market.parse(presets.PRESETS[base], given)
    if "budgets" in given or "budget_scale" in given:
        return market
    return market.model_copy(update={"budget_scale": float(market.supply / Market.parse().supply)})
