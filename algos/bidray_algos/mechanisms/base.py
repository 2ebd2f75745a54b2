"""What the learned auctions share: their data, their features and the exported folder."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from bidray_algos.model import Model, Source, TrainSettings
from bidray_algos.weights import save_weights
from bidray_envs import seen
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError
from bidray_envs.mechanisms import metrics, stored
from bidray_envs.mechanisms.auction import Mechanism, Requests
from bidray_envs.mechanisms.draw import AuctionSettings, draw_requests, training_days
from bidray_envs.mechanisms.ranked import Ugsp
from bidray_envs.storage import Location

FEATURES = 10
FACT_REQUESTS = 20_000
VALIDATION_REQUESTS = 10_000
CHUNK = 1_024  # requests per forward pass outside training


class MechanismSettings(TrainSettings, AuctionSettings):
    width: int = Field(32, ge=4, le=1_024, multiple_of=2)
    """Units in each hidden layer."""


class AuctionData:
    def __init__(self, settings: AuctionSettings, source: Source) -> None:
        self.settings, self.dataset = settings, Dataset.open(source.data)
        self.judged = Dataset.open(source.eval_data) if source.eval_data else self.dataset
        holdout = map(self.compute_holdout_signatures, ("validation", "test"))
        self.train_days = seen.select_training_days(self.dataset, training_days(self.dataset), *holdout)
        self.train = draw_requests(self.dataset, self.train_days, settings)
        if self.validation.layout != self.train.layout:
            raise BidrayError(f"{self.judged.root} has other advertisers or slots than {self.dataset.root}")

    def compute_holdout_signatures(self, split: str) -> list[str]:
        return seen.compute_signatures(self.judged, self.judged.split(split))

    @cached_property
    def validation(self) -> Requests:
        return self._held_out("validation")

    def held_out(self, split: str) -> Requests:
        return self.validation if split == "validation" else self._held_out(split)

    def _held_out(self, split: str) -> Requests:
        return draw_requests(self.judged, self.judged.split(split), self.settings).thinned(VALIDATION_REQUESTS)

    def batch(self, size: int, rng: np.random.Generator) -> Requests:
        return self.train[rng.integers(len(self.train), size=size)]


def raw_features(requests: Requests) -> np.ndarray:
    """(requests, ads, FEATURES): what the platform knows of an ad and its request. No bid enters."""
    level, value = requests.level[:, None], requests.click * requests.conversion
    target, standing = requests.usual / requests.conversion, requests.usual * requests.click / level
    positive: tuple[np.ndarray, ...] = standing, target, requests.click, requests.cart, value, requests.order, level
    positive += 1 + requests.kin, 1 + requests.ahead
    return np.stack(np.broadcast_arrays(*map(np.log, positive), requests.time[:, None]), -1)


class MechanismModel(Model):
    kind: str  # its name in an exported folder
    centre: Tensor
    spread: Tensor

    @classmethod
    def open_data(cls, settings: Any, source: Source) -> AuctionData:
        return AuctionData(settings, source)

    @classmethod
    def describe(cls, data: AuctionData) -> dict[str, Any]:
        requests = data.train.thinned(FACT_REQUESTS)
        features = raw_features(requests).reshape(-1, FEATURES).astype(float)
        validation, test = map(data.compute_holdout_signatures, ("validation", "test"))
        train = seen.compute_signatures(data.dataset, data.train_days)
        return {
            "objective": "objective",
            "notes": [*filter(None, [data.judged.split_note]), *seen.describe_holdout_overlap(train, validation, test)],
            "fingerprint": data.dataset.fingerprint(),
            "seen": [*train, *validation],
            "advertisers": requests.layout.advertisers,
            "slots": requests.layout.slots,
            "centre": features.mean(0).tolist(),
            "spread": features.std(0).clip(0.01).tolist(),
            "gsp": metrics.baseline(requests),
        }

    @classmethod
    def compute_holdout_signatures(cls, data: AuctionData, split: str) -> list[str]:
        return data.compute_holdout_signatures(split)

    def __init__(self, settings: Any, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.register_buffer("centre", torch.tensor(facts["centre"]))
        self.register_buffer("spread", torch.tensor(facts["spread"]))

    @abstractmethod
    def mechanism(self) -> Mechanism:
        """The auction that the current weights run."""

    def tensor(self, array: np.ndarray) -> Tensor:
        kind = {"f": torch.float32, "i": torch.int64, "b": torch.bool}[array.dtype.kind]
        return torch.tensor(array, dtype=kind, device=self.centre.device)

    def features(self, requests: Requests) -> Tensor:
        return (self.tensor(raw_features(requests)) - self.centre) / self.spread

    def against_gsp(self, requests: Requests, found: dict[str, float]) -> dict[str, float]:
        """The metrics, and each over GSP's on the same requests."""
        gsp = metrics.means(requests, Ugsp().run(requests))
        return found | {f"{name}_over_gsp": found[name] / gsp[name] for name in gsp if gsp[name]}

    def export(self, folder: Location, run: dict[str, Any]) -> None:
        save_weights(self, folder / stored.WEIGHTS)
        stored.write(folder, self.kind, self.settings, self.facts, run)


def chunks(requests: Requests) -> list[Requests]:
    return [requests[start : start + CHUNK] for start in range(0, len(requests), CHUNK)]
