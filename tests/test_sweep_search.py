"""Sweep files, the choice of trials and the importance of settings, all without Ray."""

import itertools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import toy_model
from bidray import BidrayError, sweep, train
from bidray.sweeps.effects import effects, seed_noise
from bidray.sweeps.search import suggest
from bidray.sweeps.spec import Asha, Dimension, Spec, load_spec, shipped_sweeps
from bidray.sweeps.tuning import MAX_RESTARTS, _RestartLimit, asha_scheduler
from bidray_algos.registry import find_algorithm
from toy_model import TOY, make_data

UNIT = {"low": 0, "high": 1}
SIX = ["alpha_1", "alpha_2", "alpha_3", "alpha_4", "alpha_r", "tau_e"]


@pytest.fixture
def load(tmp_path):
    def load(pins=None, **content):
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump({"algorithm": TOY} | content, sort_keys=False))
        return load_spec(tmp_path / "sweep.yaml", {}, pins or {})

    return load


def search(spec, score=lambda config: 0.0):
    trials = []
    for _ in range(spec.count):
        config = suggest(spec, trials)
        trials.append({"config": config, "status": "finished", "score": score(config), "curve": []})
    return trials


@pytest.mark.parametrize("name", ["gave-value-loss", "gave-printed-value-loss", "iql", "vcql"])
def test_a_shipped_sweep_loads_by_name_and_starts_at_the_defaults(name):
    assert name in shipped_sweeps()
    spec = load_spec(name, {}, {})
    assert list(spec.start) == list(spec.space)
    assert "gave" not in name or (list(spec.space), spec.count) == (SIX, 24)


def test_a_pin_leaves_the_space_and_wins_over_the_file():
    spec = load_spec("gave-value-loss", {"trials": 3}, {"alpha_r": 7, "updates": 9})
    assert (spec.settings["alpha_r"], spec.settings["updates"], spec.count) == (7, 9, 3)
    assert not {"alpha_r", "updates"} & {*spec.space, *spec.start, *spec.trial_settings}


def test_an_algorithm_file_is_found_beside_the_sweep_file(load, tmp_path):
    shutil.copy(toy_model.__file__, tmp_path / "mine.py")
    assert load(algorithm="mine.py:Toy", space={"idle": UNIT}).algorithm == f"{tmp_path}/mine.py:Toy"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"space": {"ofset": UNIT}}, "did you mean 'offset'"),
        ({"space": {"idle": UNIT}, "trails": 3}, "did you mean 'trials'"),
        ({"space": {"idle": 3}}, "give a list of values"),
        ({"space": {"idle": {"low": 2, "high": 1}}}, "low must be below high"),
        ({"space": {"idle": UNIT | {"log": True}}}, "must start above 0"),
        ({"space": {"idle": [1, "much"]}}, "idle='much'"),
        ({"space": {"weight_decay": {"low": -1, "high": 1}}}, "weight_decay=-1"),
        ({"space": {"idle": UNIT}, "settings": {"idle": 1}}, "both searched and fixed"),
        ({"space": {"idle": UNIT}, "start": {"idle": 2}}, "outside the space"),
        ({"space": {"idle": UNIT}, "pins": {"idle": 1}}, "is pinned"),
        ({"space": {"idle": UNIT}, "trials": 10**6}, "less than or equal to 1000"),
        ({"space": {key: UNIT | {"points": 99} for key in ("idle", "offset")}, "search": "grid"}, "9,801 points"),
    ],
)
def test_a_bad_sweep_file_is_refused(load, content, message):
    with pytest.raises(BidrayError, match=message):
        assert load(**content).count


def test_a_sweep_that_cannot_start_writes_nothing(load, tmp_path):
    with pytest.raises(BidrayError, match="did you mean 'gave-value-loss'"):
        sweep("gave-value", tmp_path, tmp_path / "out")
    load(space={"idle": UNIT})
    with pytest.raises(BidrayError, match="nothing to score trials on"):
        sweep(tmp_path / "sweep.yaml", make_data(tmp_path / "data", rows=1), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("method", ["random", "optuna"])
@pytest.mark.parametrize("trials", [6, 24])
def test_search_of_a_finite_space_tries_each_setting_once(load, method, trials):
    space = {"idle": [0, 1, 1.0], "spare": {"low": 1, "high": 3}}
    spec = load(search=method, space=space, trials=trials)
    points = [tuple(trial["config"].values()) for trial in search(spec, lambda config: config["idle"])]
    assert sorted(points) == list(itertools.product([0, 1], [1, 2, 3]))


def test_search_enumerates_the_space_when_random_draws_repeat(load, monkeypatch):
    monkeypatch.setattr("bidray.sweeps.search.MAX_REDRAWS", 0)
    spec = load(search="random", space={"spare": {"low": 1, "high": 12}})
    assert sorted(trial["config"]["spare"] for trial in search(spec)) == list(range(1, 13))


def test_sweep_mapping_takes_a_class_and_tuples():
    spec = load_spec({"algorithm": toy_model.Toy, "space": {"idle": (0, 1), "spare": range(1, 4)}}, {}, {})
    assert find_algorithm(spec.algorithm) is toy_model.Toy
    assert (spec.space["idle"].choices, spec.space["spare"].choices, spec.count) == ([0, 1], [1, 2, 3], 6)
    with pytest.raises(BidrayError, match="algorithm"):
        load_spec({"space": {"idle": [0, 1]}}, {}, {})


def test_restart_limit_counts_only_losses_without_a_new_checkpoint(tmp_path):
    run = train(TOY, make_data(tmp_path / "data"), tmp_path / "run", updates=1)
    record = json.loads((tmp_path / "run/run.json").read_text())
    limit = _RestartLimit()
    trial = SimpleNamespace(trial_id="0", config={"runs": [(0, run["path"])]}, max_failures=-1)
    for updates in range(10, 70, 10):
        (tmp_path / "run/run.json").write_text(json.dumps(record | {"updates": updates}))
        limit.on_trial_recover(0, [], trial)
        assert trial.max_failures == -1
    for _ in range(MAX_RESTARTS - 1):
        limit.on_trial_recover(0, [], trial)
    assert trial.max_failures == 0


def test_a_grid_visits_every_point_once(load):
    space = {"idle": {"low": "1e-2", "high": 1, "log": True}, "spare": {"low": 1, "high": 2}, "offset": ["1e-3", 5]}
    points = [tuple(trial["config"].values()) for trial in search(load(search="grid", space=space, trials=99))]
    assert points == list(itertools.product([0.01, 0.1, 1], [1, 2], [0.001, 5]))


@given(st.integers(0, 1000), st.sampled_from(["random", "optuna"]))
def test_suggestions_stay_in_the_space_whatever_became_of_earlier_trials(seed, method):
    space = {"a": {"low": 0.00123456, "high": 7.65432, "log": True}, "b": [[8], [8, 8]], "c": UNIT | {"integer": True}}
    spec, trials = Spec.parse({"algorithm": "", "space": space, "search": method, "seed": seed, "trials": 7}), []
    for status in "finished", "stopped", "diverged", "failed", "unfinished", "finished", "finished":
        config = suggest(spec, trials)
        assert all(config[key] in dimension for key, dimension in spec.space.items()) and type(config["c"]) is int
        score = config["a"] if status in ("finished", "stopped") else None
        trials.append({"config": config, "status": status, "score": score, "curve": [{}]})
    assert suggest(spec, trials[:-1]) == config


def test_optuna_leaves_a_bad_start_and_beats_random_search(load):
    def late_distance(method, seed):
        spec = load(search=method, seed=seed, space={"offset": {"low": -3, "high": 3}}, start={"offset": 3})
        trials = search(spec, lambda config: -abs(config["offset"] - 1))
        assert trials[0]["config"] == {"offset": 3}
        return -np.median([trial["score"] for trial in trials[12:]])

    optuna, random = (np.mean([late_distance(method, seed) for seed in range(3)]) for method in ("optuna", "random"))
    assert optuna < random / 2


def test_asha_remembers_the_trials_before_a_resume():
    earlier = [{"folder": str(s), "curve": [{"progress": 0.25, "scores": [s - 0.1, s + 0.1]}]} for s in (0.4, 0.6)]
    for score, verdict in (0.45, "STOP"), (0.55, "CONTINUE"):
        scheduler, trial = asha_scheduler(Asha(), earlier), SimpleNamespace(trial_id="new")
        scheduler.on_trial_add(None, trial)
        assert scheduler.on_trial_result(None, trial, {"progress": 0.25, "score": score}) == verdict


def test_seed_noise_is_the_pooled_deviation():
    assert seed_noise([[1, 3], [10, 14]]) == (pytest.approx(5**0.5), 2)
    assert seed_noise([[1], [2]]) == (None, 0)


def test_one_setting_on_a_grid_is_a_one_way_analysis_of_variance():
    scores = [[0.50, 0.52, 0.49], [0.56, 0.55, 0.58], [0.51, 0.53, 0.50]]
    found = effects({"a": Dimension(choices=[1, 2, 3])}, [{"a": a} for a in (1, 2, 3)], scores, seed_noise(scores))
    expected = {"importance": 1, "effect": 0.06, "p_value": stats.f_oneway(*scores).pvalue, "beyond_noise": True}
    assert found["a"] == pytest.approx(expected)


def study(seed, truth, trials=24, seeds=2):
    rng = np.random.default_rng(seed)
    configs = [dict(zip(SIX, rng.random(6), strict=True)) for _ in range(trials)]
    scores = [truth(config) + rng.normal(0, 0.005, seeds) for config in configs]
    return effects(dict.fromkeys(SIX, Dimension(**UNIT)), configs, scores, seed_noise(scores))


def test_a_slope_and_a_peak_are_found_with_their_sizes():
    found = study(0, lambda config: 0.1 * config["alpha_1"] - 0.2 * (config["tau_e"] - 0.5) ** 2)
    assert [key for key in SIX if found[key]["beyond_noise"]] == ["alpha_1", "tau_e"]
    assert [found[key]["effect"] for key in ("alpha_1", "tau_e")] == pytest.approx([0.1, 0.05], abs=0.012)
    assert found["alpha_1"]["importance"] > found["tau_e"]["importance"] > found["alpha_2"]["importance"]


def test_idle_settings_are_rarely_said_to_move_the_score():
    alarms = [any(row["beyond_noise"] for row in study(seed, lambda config: 0.8).values()) for seed in range(200)]
    assert np.mean(alarms) <= 0.05


def test_too_few_trials_or_seeds_give_no_verdict():
    assert {row["importance"] for row in study(0, lambda config: config["tau_e"], trials=9).values()} == {None}
    one_seed = study(0, lambda config: config["tau_e"], seeds=1)["tau_e"]
    assert one_seed["importance"] > 0.3 and one_seed["beyond_noise"] is None
