"""A tiny algorithm for the tests of training and sweeps: it fits y = x @ SLOPES, with dropout and a target net."""

import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

from bidray_algos.model import Model, TrainSettings

SLOPES = np.array([1.0, -2.0, 0.5], np.float32)
TOY = f"{__file__}:Toy"


def make_data(folder, rows=256, seed=0):
    folder.mkdir(exist_ok=True)
    np.save(folder / "x.npy", np.random.default_rng(seed).normal(size=(rows, 3)).astype(np.float32))
    return folder


class ToySettings(TrainSettings):
    updates: int = 60
    batch_size: int = 16
    learning_rate: float = 0.1
    validations: int = 4
    offset: float = 0.0
    """Added to the labels in training only, so 0 is best."""
    idle: float = 0.0
    """Changes nothing."""
    poison_at: int | None = None
    """The loss is NaN from this update on."""
    spare: int = 2
    """The size of a layer that no loss uses."""


class Toy(Model):
    """`data` is a folder with x.npy. A shell script `at-N` in it is run once, by the process that reaches update N."""

    settings_type = ToySettings

    @classmethod
    def open_data(cls, settings, source):
        return Path(source.data), np.load(Path(source.data) / "x.npy", mmap_mode="r")

    @classmethod
    def describe(cls, data):
        x = data[1]
        return {"rows": len(x), "sum": float(x.sum()), "notes": [], "objective": "fit" if len(x) > 1 else None}

    def __init__(self, settings, facts):
        super().__init__(settings, facts)
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.01), torch.nn.Linear(3, 1))
        self.unused = torch.nn.Linear(2, settings.spare)
        self.register_buffer("average", torch.zeros(1, 3))
        self.register_buffer("count", torch.tensor(0))

    def sample(self, data, rng):
        folder, x = data
        with suppress(FileNotFoundError):  # of several processes, the first takes the script
            script = (folder / f"at-{int(self.count)}").rename(folder / f"ran-{int(self.count)}")
            subprocess.run(["sh", script], check=True)
        rows = x[rng.integers(len(x), size=self.settings.batch_size)]
        return {"x": torch.from_numpy(rows), "y": torch.from_numpy(rows @ SLOPES + self.settings.offset)}

    def forward(self, batch):
        error = (self.net(batch["x"])[:, 0] - batch["y"]).square().mean()
        if self.settings.poison_at is not None:
            error = error * torch.where(self.count >= self.settings.poison_at, torch.nan, 1.0)
        return {"error": error, "size": self.net[1].weight.square().sum()}

    def loss_weights(self):
        return {"size": 1e-3}

    def after_update(self):
        self.average.lerp_(self.net[1].weight, 0.1)
        self.count += 1

    def diagnostics(self, data, rng):
        return {"toy/weights": self.net[1].weight.cpu().numpy().ravel(), "toy/count": float(self.count)}

    def validate(self, data, split="validation"):
        x = np.array(data[1][: 32 if split == "validation" else 64])
        fitted = self.net(torch.from_numpy(x).to(self.count.device))[:, 0].cpu().numpy()
        return {"fit": float(1 / (1 + np.square(fitted - x @ SLOPES).mean()))}

    def export(self, folder, run):
        (folder / "weights.safetensors").write_bytes(save(self.state_dict()))
        (folder / "policy.json").write_json(run)
