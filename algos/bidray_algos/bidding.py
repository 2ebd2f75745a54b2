"""What every bidding algorithm shares: its data, its scaler, validation by replay and the exported policy."""

import copy
from typing import Any, ClassVar

import numpy as np
import torch

from bidray_algos.data import BiddingData, BiddingSettings
from bidray_algos.model import Batch, Model, Source
from bidray_algos.policy import Actor, Policy
from bidray_algos.policy_checks import check_constant_output
from bidray_algos.scaler import Scaler
from bidray_envs.storage import Location


class BiddingModel(Model):
    """Subclasses set `self.actor` and write `forward`. By default a batch is `BiddingData.transitions`."""

    settings_type: ClassVar[type[BiddingSettings]] = BiddingSettings
    needs_curves: ClassVar[bool] = False
    actor: Actor

    @classmethod
    def open_data(cls, settings: Any, source: Source) -> BiddingData:
        data = BiddingData(settings, source)
        if cls.needs_curves:
            data.dataset.require_curves("this algorithm")
        return data

    @classmethod
    def describe(cls, data: BiddingData) -> dict[str, Any]:
        return data.facts()

    @classmethod
    def compute_holdout_signatures(cls, data: BiddingData, split: str) -> list[str]:
        return data.compute_holdout_signatures(split)

    def __init__(self, settings: Any, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.scaler = Scaler(facts["ticks"], settings.conversions == "observed")
        self.scaler.load_state_dict({name: torch.tensor(value) for name, value in facts["scaler"].items()})

    @property
    def learns_from(self) -> str:
        """`trajectories`, `curves` or `market`: what a leaderboard groups by."""
        return "curves" if self.needs_curves else "trajectories"

    def sample(self, data: BiddingData, rng: np.random.Generator) -> Batch:
        return data.transitions(self.settings.batch_size, rng)

    def policy(self, run: dict[str, Any] | None = None) -> Policy:
        """A copy of the current policy, on the CPU."""
        about = {"settings": self.settings.model_dump(mode="json"), "learns_from": self.learns_from}
        about |= {"seen": self.facts["seen"], "data": self.facts["fingerprint"], **(run or {})}
        return Policy(copy.deepcopy(self.scaler), copy.deepcopy(self.actor), about).cpu().eval().requires_grad_(False)

    def find_warnings(self, data: BiddingData) -> list[str]:
        return check_constant_output(self.policy(), data.probe_episodes)

    def validate(self, data: BiddingData, split: str = "validation") -> dict[str, float]:
        return data.judge_bidder(self.policy(), split)

    def export(self, folder: Location, run: dict[str, Any]) -> None:
        self.policy(run).save(folder)
