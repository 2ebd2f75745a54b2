"""The next settings to try. They follow from the sweep's record alone, so resuming needs no searcher state."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from bidray.sweeps.spec import Dimension, Spec

DIGITS = 4
MAX_REDRAWS = 20
STATES = {"finished": TrialState.COMPLETE, "unfinished": TrialState.RUNNING}  # the others rank last, as pruned


def suggest(spec: Spec, trials: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The searched settings of the trial that comes after `trials`."""
    if spec.search == "grid":
        values, rest = {}, len(trials)
        for key, dimension in reversed(spec.space.items()):
            rest, index = divmod(rest, len(grid := dimension.grid()))
            values[key] = grid[index]
        return dict(reversed(values.items()))
    tried = [{key: trial["config"][key] for key in spec.space} for trial in trials]
    values = next(candidate for candidate in _generate_candidates(spec, trials) if candidate not in tried)
    return values if trials else values | spec.start


def _generate_candidates(spec: Spec, trials: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """The sampler's choice, then random draws, then the whole space, which `Spec.count` keeps from running out."""
    rng = np.random.default_rng((spec.seed, len(trials)))
    for attempt in range(1 + MAX_REDRAWS):
        drawn = _draw(spec, trials, int(rng.integers(1 << 32)), is_random=attempt > 0 or spec.search == "random")
        yield {key: _value(dimension, drawn[key]) for key, dimension in spec.space.items()}
    limit = len(trials) + 1
    axes = [
        (each.list_values() or np.linspace(each.low, each.high, limit).tolist())[:limit] for each in spec.space.values()
    ]
    yield from (dict(zip(spec.space, values, strict=True)) for values in product(*axes))


def _draw(spec: Spec, trials: Sequence[Mapping[str, Any]], seed: int, is_random: bool) -> dict[str, Any]:
    distributions = {key: _distribution(dimension) for key, dimension in spec.space.items()}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            sampler = optuna.samplers.RandomSampler(seed) if is_random else _create_tpe_sampler(spec, seed)
            study = optuna.create_study(direction="maximize", sampler=sampler)
            if not is_random:
                study.add_trials(_told(spec, trial, distributions) for trial in trials)
            return study.ask(distributions).params
    finally:
        optuna.logging.set_verbosity(verbosity)


def _create_tpe_sampler(spec: Spec, seed: int) -> optuna.samplers.BaseSampler:
    exploring = int(np.clip(spec.count // 3, 4, 10))
    return optuna.samplers.TPESampler(seed=seed, n_startup_trials=exploring, multivariate=True, constant_liar=True)


def _distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.choices:  # by position, since Optuna takes no lists as choices
        return CategoricalDistribution(range(len(dimension.choices)))
    if dimension.integer:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _value(dimension: Dimension, drawn: Any) -> Any:
    if dimension.choices:
        return dimension.choices[drawn]
    short = float(f"{drawn:.{DIGITS}g}")
    narrow = dimension.high - dimension.low < abs(dimension.high) / 10  # rounding would leave few distinct values
    return drawn if dimension.integer or narrow or short not in dimension else short


def _told(spec: Spec, trial: Mapping[str, Any], distributions: dict[str, BaseDistribution]) -> optuna.trial.FrozenTrial:
    config, state = trial["config"], STATES.get(trial["status"], TrialState.PRUNED)
    params = {key: d.choices.index(config[key]) if d.choices else config[key] for key, d in spec.space.items()}
    return create_trial(
        state=state,
        value=trial["score"] if state == TrialState.COMPLETE else None,
        intermediate_values={len(trial["curve"]): trial["score"]} if trial["status"] == "stopped" else {},
        params=params,
        distributions=distributions,
    )
