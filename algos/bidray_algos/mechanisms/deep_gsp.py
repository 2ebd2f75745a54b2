"""Deep GSP (Zhang et al., WSDM 2021): GSP on the rank score bid x net(bid, features).

A one-step actor-critic trains the net to raise a weighted mix of the platform's metrics. A winner pays the next score
over its own net output, which inverts the score exactly only if the net ignores the bid.

Departures: the reward of an action is the change that it alone makes to its auction; the smooth-transition penalty has
one multiplier per advertiser; and `sensitivity_weight` holds the net's response to the bid near zero, since revenue
alone drives it towards a first-price auction, which the monotonicity loss does not forbid.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from bidray_algos.mechanisms.base import FEATURES, AuctionData, MechanismModel, MechanismSettings, chunks
from bidray_algos.model import Batch, Losses
from bidray_algos.networks import mlp
from bidray_envs.errors import BidrayError
from bidray_envs.mechanisms import metrics
from bidray_envs.mechanisms.auction import Outcome, Requests, pick
from bidray_envs.mechanisms.ranked import Ranked, Ugsp, settle

MAX_ACTION = 3.0  # the net scales a bid per impression by at most e^3 either way
LEAST_BID = 1e-3  # of the usual bid: a bid of 0 has no logarithm
BID_STEP = 0.05  # in log bid, for the score's slope
BID_RANGE = 1.4  # slopes are checked this far, in log bid, around the logged bids
SLOPE_SHARE = 4  # and on one ad in this many
REWARD_SCALE = 20.0  # one action moves the objective by a few hundredths
MULTIPLIER_RATE = 0.01


class DeepGspSettings(MechanismSettings, metrics.Mix):
    updates: int = Field(1_200, ge=1, le=10**9)
    batch_size: int = Field(128, ge=1, le=1 << 14)
    """Auctions per update. Every candidate in each explores."""
    learning_rate: float = Field(3e-3, gt=0)
    validations: int = Field(4, ge=1, le=10_000)
    critic_rate: float = Field(5e-3, gt=0)
    """The critic's peak learning rate."""
    exploration: float = Field(0.1, gt=0)
    """Deviation of the noise on the logarithm of a rank score."""
    monotonicity_weight: float = Field(10.0, ge=0)
    """Weight of the loss on scores that fall as the bid rises."""
    sensitivity_weight: float = Field(10.0, ge=0)
    """Weight of the loss on any response of the net to the bid. 0 is the paper's Deep GSP."""
    tolerance: float = Field(0.3, ge=0, le=1)
    """Smooth transition: the share of its utility under GSP that an advertiser may lose. 1 for no constraint."""
    transition_weight: float = Field(1.0, ge=0)
    """The most that a shortfall of utility costs, against revenue of the same size at full weight."""


class DeepGsp(MechanismModel):
    kind = "deep-gsp"
    settings_type = DeepGspSettings

    def __init__(self, settings: DeepGspSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.actor = mlp(FEATURES + 1, [settings.width] * 2)
        self.boost = nn.Parameter(torch.zeros(facts["advertisers"]))
        self.critic = mlp(FEATURES + 3, [2 * settings.width] * 2)
        self.multipliers = nn.Parameter(torch.zeros(facts["advertisers"]))
        for parameter in self.actor[-1].parameters():
            nn.init.zeros_(parameter)  # training starts from GSP

    def act(self, features: Tensor, bid: Tensor, advertiser: Tensor) -> Tensor:
        """The logarithm of the factor on the bid per impression. `bid` is log(bid / usual bid)."""
        raw = self.actor(torch.cat([features, bid[..., None]], -1)).squeeze(-1) + self.boost[advertiser]
        return MAX_ACTION * torch.tanh(raw / MAX_ACTION)

    def state(self, requests: Requests) -> Batch:
        bid = self.tensor(np.log((requests.bid / requests.usual).clip(LEAST_BID)))
        return {"features": self.features(requests), "bid": bid, "advertiser": self.tensor(requests.advertiser)}

    def mechanism(self) -> RankScore:
        return RankScore(self)

    @torch.no_grad()
    def sample(self, data: AuctionData, rng: np.random.Generator) -> Batch:
        """Run each auction with noise on every action, and once more for each candidate without its own noise."""
        settings = self.settings
        requests = data.batch(settings.batch_size, rng)
        state, (count, ads) = self.state(requests), requests.bid.shape
        action = self.act(**state).cpu().numpy()
        noise = rng.normal(0, settings.exploration, action.shape)
        tried = action[:, None] + noise[:, None] * (1 - np.eye(ads + 1, ads, k=-1))  # (auctions, 1 + ads, ads)
        repeated = requests[np.arange(count).repeat(ads + 1)]
        slope = repeated.click * np.exp(tried.reshape(-1, ads))
        outcome = settle(repeated, repeated.bid * slope, slope)
        parts, gsp = metrics.tally(repeated, outcome), self.facts["gsp"]
        multipliers = self.multipliers.cpu().numpy()[pick(repeated.advertiser, outcome.page)]
        reward = settings.objective(parts, gsp) + multipliers * parts["utility"] / gsp["rpm"]
        reward = reward.sum(1).reshape(count, ads + 1)

        explored = Outcome(outcome.page[:: ads + 1], outcome.price[:: ads + 1])
        floor = (1 - settings.tolerance) * metrics.utilities(requests, Ugsp().run(requests))
        return state | {
            "action": self.tensor(action),
            "noise": self.tensor(noise),
            "reward": self.tensor(REWARD_SCALE * (reward[:, :1] - reward[:, 1:])),
            "shortfall": self.tensor((floor - metrics.utilities(requests, explored)) / gsp["rpm"]),
            "other_bid": state["bid"] + self.tensor(rng.uniform(-BID_RANGE, BID_RANGE, action.shape)),
        }

    def forward(self, batch: Batch) -> Losses:
        features, bid, advertiser = batch["features"], batch["bid"], batch["advertiser"]
        known = torch.cat([features, bid[..., None], self.multipliers.detach()[advertiser, None]], -1)

        score = bid + batch["action"] + features[..., 0] * self.spread[0]  # log(rank score / the request's level)
        # The critic is linear in a step from the actor's action, so it need only predict the slope dQ/da.
        slope = self.critic(torch.cat([known, 2 * score[..., None]], -1)).squeeze(-1)
        action = self.act(features, bid, advertiser)

        some = slice(None, None, SLOPE_SHARE)
        low, high = (
            self.act(features[some], batch["other_bid"][some] + step, advertiser[some]) for step in (0, BID_STEP)
        )
        sensitivity = (high - low) / BID_STEP  # the score's elasticity in the bid, less 1
        return {
            "critic": (slope * batch["noise"] - batch["reward"]).square().mean(),
            "actor": -(slope.detach() * action).mean(),
            "centring": action.mean().square(),  # only ratios of scores matter, so their level would drift
            "monotonicity": torch.relu(-1 - sensitivity).mean(),
            "sensitivity": sensitivity.square().mean(),
            "transition": -(self.multipliers * batch["shortfall"]).sum(),  # a multiplier rises while utility is short
        }

    def loss_weights(self) -> dict[str, float]:
        return {"monotonicity": self.settings.monotonicity_weight, "sensitivity": self.settings.sensitivity_weight}

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": [*self.actor.parameters(), self.boost]},
            {"params": list(self.critic.parameters()), "lr": self.settings.critic_rate},
            {"params": [self.multipliers], "lr": MULTIPLIER_RATE, "weight_decay": 0.0},
        ]

    def after_update(self) -> None:
        self.multipliers.clamp_(0, self.settings.transition_weight)

    def diagnostics(self, data: AuctionData, rng: np.random.Generator) -> dict[str, float | np.ndarray]:
        with torch.no_grad():
            actions = self.act(**self.state(data.batch(self.settings.batch_size, rng)))
        return {
            "mechanism/actions": actions.cpu().numpy().ravel(),
            "mechanism/multipliers": self.multipliers.detach().cpu().numpy().copy(),
        }

    def validate(self, data: AuctionData, split: str = "validation") -> dict[str, float]:
        """The objective is taken at exact prices, so that an error of the approximate inverse never wins."""
        requests, mechanism, settings = data.held_out(split), self.mechanism(), self.settings
        exact, gsp = mechanism.run_exactly(requests), metrics.baseline(requests)
        floor = (1 - settings.tolerance) * metrics.utilities(requests, Ugsp().run(requests))
        shortfall = float((floor - metrics.utilities(requests, exact)).clip(0).sum()) / gsp["rpm"]
        mix = float(settings.objective(metrics.means(requests, exact), gsp))
        probes = requests.thinned(1_000)
        return self.against_gsp(requests, metrics.means(requests, mechanism.run(requests))) | {
            "objective": mix - settings.transition_weight * shortfall,
            "shortfall": shortfall,
            "monotonicity": metrics.monotonicity(mechanism, probes),
            "payment_error": metrics.payment_error(mechanism, probes),
        }


@dataclass
class RankScore(Ranked):
    model: DeepGsp

    @torch.no_grad()
    def quote(self, requests: Requests) -> tuple[np.ndarray, np.ndarray]:
        known, found = self.model.facts["advertisers"], requests.layout.advertisers
        if found != known:
            raise BidrayError(
                f"this Deep GSP was trained for {known} advertisers, not {found}; train it on this market"
            )
        action = torch.cat([self.model.act(**self.model.state(chunk)) for chunk in chunks(requests)])
        slope = requests.click * np.exp(action.cpu().numpy().astype(float))
        return requests.bid * slope, slope
