"""Sweep files: what to search, and how."""

import math
from collections.abc import Mapping, Sequence
from importlib.resources import files
from os import PathLike, fspath, path
from typing import Any, Literal, Self, get_args

import numpy as np
from pydantic import Field, model_validator

from bidray_algos.registry import find_algorithm, get_algorithm_name
from bidray_envs.errors import BidrayError, unknown
from bidray_envs.plugins import absolute_plugin, is_plugin
from bidray_envs.settings import Settings, read_config
from bidray_envs.storage import Location

MAX_TRIALS = 1_000
MAX_SEEDS = 32
DEFAULT_TRIALS = 24


class Dimension(Settings):
    """The values that one setting may take: `choices`, for which a plain list also stands, or a range."""

    choices: list[Any] | None = Field(None, min_length=2, max_length=MAX_TRIALS)
    """The values to try."""
    low: float = 0
    """The start of a range."""
    high: float = 0
    """Its end."""
    log: bool = False
    """Search evenly in the logarithm."""
    points: int = Field(default=3, ge=2, le=MAX_TRIALS)
    """How many values of the range a grid takes."""
    integer: bool = False
    """Whole numbers only. Set by itself for a setting of that type."""

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        given = given.tolist() if isinstance(given, np.ndarray) else given
        given = {"choices": list(given)} if isinstance(given, list | tuple | range) else given
        if not isinstance(given, dict) or ("choices" in given) == ("low" in given and "high" in given):
            raise ValueError("give a list of values, or {low: ..., high: ...}")
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.choices and self.low >= self.high:
            raise ValueError("low must be below high")
        if self.log and self.low <= 0:
            raise ValueError("a log range must start above 0")
        return self

    def __contains__(self, value: Any) -> bool:
        return (
            value in self.choices if self.choices else isinstance(value, int | float) and self.low <= value <= self.high
        )

    def list_values(self) -> Sequence[Any] | None:
        """Every value that a search can draw; None for a continuous range."""
        return self.choices or (range(math.ceil(self.low), math.floor(self.high) + 1) if self.integer else None)

    def grid(self) -> list[Any]:
        if self.choices:
            return self.choices
        values = (np.geomspace if self.log else np.linspace)(self.low, self.high, self.points)
        return list(dict.fromkeys(round(value) if self.integer else float(f"{value:.12g}") for value in values))


class Asha(Settings):
    """Asynchronous successive halving: trials that lag are stopped early."""

    grace: float = Field(0.25, gt=0, lt=1)
    """Share of its updates that every trial gets."""
    reduction: float = Field(2, ge=1.1)
    """One in this many trials goes on at `grace`, again at `grace` times this, and so on."""


class Spec(Settings):
    """A sweep file."""

    algorithm: str
    """A registered name, or FILE.py:Class with the file relative to this one."""
    space: dict[str, Dimension] = Field(min_length=1)
    """For each setting to search, a list of values or a range."""
    search: Literal["optuna", "random", "grid"] = "optuna"
    """`optuna` is TPE, after 4 to 10 random trials."""
    trials: int | None = Field(None, ge=1, le=MAX_TRIALS)
    """How many settings to try: by default the whole grid, or 24. No setting is tried twice."""
    seeds: int = Field(2, ge=1, le=MAX_SEEDS)
    """Runs per trial. They stop together, and the trial's score is their mean."""
    seed: int = Field(0, ge=0, lt=1 << 31)
    """The first run's seed, and the search's."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Fixed settings."""
    trial_settings: dict[str, Any] = Field(default_factory=dict)
    """Fixed during the search only, to make trials cheaper. Retraining and `best.yaml` go without them."""
    start: dict[str, Any] = Field(default_factory=dict)
    """The first trial of a random or Optuna search, where it is not to be the algorithm's defaults."""
    asha: Asha | None = None
    """Stop lagging trials early. `{}` takes the defaults."""
    retrain: int = Field(3, ge=0, le=MAX_SEEDS)
    """Fresh seeds on which winner and defaults are trained again and compared on the test days; 0 skips that."""
    concurrency: int | None = Field(None, ge=1, le=MAX_TRIALS)
    """Trials at a time. By default, as many as the cluster now holds."""
    threads: int = Field(1, ge=1, le=1_024)
    """Torch threads, and CPUs, of each trial."""
    gpus: float = Field(0, ge=0, le=1)
    """Each trial's share of a GPU."""

    @property
    def count(self) -> int:
        """The number of trials."""
        if self.search != "grid":
            values = (dimension.list_values() for dimension in self.space.values())
            limit = self.trials or DEFAULT_TRIALS
            return min(limit, math.prod(limit if each is None else len(each[:limit]) for each in values))
        size = math.prod(len(dimension.grid()) for dimension in self.space.values())
        if min(size, self.trials or size) > MAX_TRIALS:
            raise BidrayError(f"the grid has {size:,} points and the limit is {MAX_TRIALS:,} trials; set --trials")
        return min(size, self.trials or size)


def shipped_sweeps() -> dict[str, str]:
    """The sweep files that run by name."""
    folder = files("bidray") / "tune_configs"
    return {file.name.removesuffix(".yaml"): str(file) for file in folder.iterdir() if file.name.endswith(".yaml")}


def _read_spec(name: str | PathLike[str] | Mapping[str, Any], options: Mapping[str, Any]) -> tuple[Spec, str]:
    """The sweep as written, and its algorithm's name with an absolute path."""
    if isinstance(name, Mapping):
        algorithm = get_algorithm_name(name["algorithm"]) if "algorithm" in name else None
        spec = Spec.parse(name, {"algorithm": str(algorithm)} if algorithm else {}, options)
        return spec, absolute_plugin(algorithm or spec.algorithm)
    name, shipped = fspath(name), shipped_sweeps()
    if name not in shipped and not path.splitext(name)[1] and not Location.of(name).is_file():
        raise unknown("sweep", name, shipped)
    file = Location.of(shipped.get(name, name))
    spec = Spec.parse(read_config(str(file)), options)
    if is_plugin(spec.algorithm) and file.is_local:
        return spec, path.join(file.parent.path, path.expanduser(spec.algorithm))
    return spec, spec.algorithm


def load_spec(
    name: str | PathLike[str] | Mapping[str, Any], options: Mapping[str, Any], pins: Mapping[str, Any]
) -> Spec:
    """The sweep of that name, file or mapping, checked against its algorithm. A pinned setting leaves the space."""
    spec, algorithm = _read_spec(name, options)
    name = "the sweep" if isinstance(name, Mapping) else fspath(name)
    settings_type = find_algorithm(algorithm).settings_type

    def unpinned(values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in pins}

    def checked(values: Mapping[str, Any]) -> dict[str, Any]:
        return settings_type.parse(spec.settings, pins, values).model_dump(mode="json", include=set(values))

    settings, start, space = checked({**spec.settings, **pins}), checked(unpinned(spec.start)), {}
    for key, dimension in unpinned(spec.space).items():
        if key in spec.settings or key in spec.trial_settings:
            raise BidrayError(f"{key} is both searched and fixed in {name}; remove it from one place")
        if dimension.choices:
            choices = [checked({key: value})[key] for value in dimension.choices]
            choices = [value for index, value in enumerate(choices) if value not in choices[:index]]
            if len(choices) < 2:
                raise BidrayError(f"{name} lists only one value for {key}; add another, or move it to `settings`")
            space[key] = Dimension(choices=choices)
        else:
            for end in dimension.low, dimension.high:
                checked({key: end})
            kind = settings_type.model_fields[key].annotation
            space[key] = dimension.model_copy(update={"integer": dimension.integer or int in (kind, *get_args(kind))})
    if not space:
        raise BidrayError(f"every setting that {name} searches is pinned; use `bidray train`, or pin fewer")
    for key, value in start.items():
        if key not in space or value not in space[key]:
            raise BidrayError(f"the start {key}={value} is outside the space of {name}; move one to meet the other")
    defaults = settings_type.parse(settings).model_dump(mode="json")
    start = {key: defaults[key] for key in space if defaults[key] in space[key]} | start
    changes = {"algorithm": algorithm, "settings": settings, "space": space, "start": start}
    return spec.model_copy(update=changes | {"trial_settings": checked(unpinned(spec.trial_settings))})
