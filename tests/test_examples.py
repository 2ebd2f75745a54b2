from pathlib import Path

import pytest

import bidray
from bidray import cluster

EXAMPLES = Path(__file__).parents[1] / "examples"
ALGORITHM = f"{EXAMPLES}/algorithm.py:WeightedCloning"


@pytest.fixture(scope="module")
def one_ray():
    with cluster.connect():
        yield


def shares(policies, data, **options):
    return [row["share_of_optimum"] for row in bidray.evaluate(policies, data, split="all", **options)["results"]]


def test_the_example_policies_beat_bidding_the_target_on_a_tight_budget(make_dataset):
    data = make_dataset(days=1, volume=48_000, advertisers=16)
    names = [f"{EXAMPLES}/strategy.py:EvenSpender", f"{EXAMPLES}/multiplier.py:KeepPace", "fixed:1"]
    strategy, multiplier, fixed = shares(names, data, budget=0.2)
    assert fixed < strategy < 1.02 and fixed < multiplier < 1.02


def test_the_example_algorithm_trains_and_serves(small_dataset, tmp_path):
    run = bidray.train(ALGORITHM, small_dataset, tmp_path / "run", updates=150, validations=3)
    assert run["history"][-1]["loss/baseline"] < run["history"][0]["loss/baseline"]
    assert shares([tmp_path / "run"], small_dataset)[0] > 0.6
    assert not bidray.load_policy(tmp_path / "run").start(100, 80).decide(5e-4, 1000).fallback


def test_the_example_algorithm_sweeps(one_ray, small_dataset, tmp_path):
    options = {"seeds": 1, "retrain": 0, "concurrency": 1, "updates": 20, "validations": 1}
    trials = bidray.sweep(EXAMPLES / "sweep.yaml", small_dataset, tmp_path / "sweep", **options)["trials"]
    assert sorted(trial["config"]["temperature"] for trial in trials) == [0.05, 0.2]
    assert len({trial["score"] for trial in trials}) == 2 and all(trial["score"] > 0 for trial in trials)


def test_the_example_algorithm_joins_a_leaderboard(one_ray, small_dataset, tmp_path):
    board = bidray.leaderboard(ALGORITHM, small_dataset, tmp_path, seeds=1, seats=0, workers=1, updates=150)
    row = board["rows"][-1]
    assert (row["name"], row["learns_from"]) == ("algorithm.py:WeightedCloning", "trajectories")
    assert row["replay"][1]["share_of_optimum"] > 0.6
