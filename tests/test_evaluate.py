import numpy as np
import pytest
from scipy import stats

import bidray
from bidray.actors import here
from bidray_envs.errors import BidrayError
from bidray_envs.intervals import ratio_interval

TINY = {"updates": 20, "validations": 1, "hidden": [8]}


@pytest.fixture(scope="module")
def seeds(small_dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return [bidray.train("iql", small_dataset, folder / str(seed), seed=seed, **TINY)["path"] for seed in (0, 1)]


def test_one_seed_gives_the_t_interval_over_days():
    days = np.array([3.0, 5, 4, 8, 6])
    value, interval = ratio_interval(2 * days[None], np.full(5, 2))
    assert value == days.mean()
    assert interval == pytest.approx(stats.ttest_1samp(days, 0).confidence_interval())
    assert ratio_interval(np.array([[3.0]]), np.array([4.0])) == (0.75, None)


def test_intervals_over_days_and_seeds_cover_the_truth():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1_000):
        base = rng.uniform(50, 150, 12)
        totals = base * (0.8 + rng.normal(0, 0.05, 12) + rng.normal(0, 0.02, (3, 1)))
        low, high = ratio_interval(totals, base)[1]
        covered += low <= 0.8 <= high
    assert 925 <= covered <= 975


def test_the_command_reports_each_policy_at_each_budget(cli, small_dataset):
    answer = cli(
        "evaluate", "fixed:0", "pid", "--data", small_dataset, "--budget", "0.5,1", "--against", "fixed:0", "--json"
    )
    assert [(row["policy"], row["budget"]) for row in answer["results"]] == [
        ("fixed:0", 0.5),
        ("fixed:0", 1),
        ("pid", 0.5),
        ("pid", 1),
    ]
    idle, _, half, full = answer["results"]
    assert (answer["days"], idle["episodes"], idle["cost"], idle["share_of_optimum"]) == ([18, 19], 32, 0, 0)
    assert full["share_of_optimum"] == pytest.approx(full["expected_score"] / full["optimum"])
    assert full["interval"][0] < full["share_of_optimum"] < full["interval"][1]
    assert full["paired"]["difference"] == pytest.approx(full["share_of_optimum"])
    assert half["optimum"] < full["optimum"] and half["cost"] < full["cost"]
    assert any("approximate" in note for note in answer["notes"])


def test_a_mistake_is_one_line(cli, small_dataset):
    done = cli("evaluate", "pdi", "--data", small_dataset, status=2)
    assert done.stderr.count("\n") == 1 and "there is no policy 'pdi'" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "0,1"}, "positive multiples"),
        ({"days": "17-25"}, "no day 20"),
        ({"split": "tset"}, "did you mean 'test'"),
        ({"market": "dense"}, "--protocol market"),
        ({"protocol": "market", "seats": 99}, "16 advertisers"),
    ],
)
def test_bad_options_are_refused(small_dataset, options, message):
    with pytest.raises(BidrayError, match=message):
        bidray.evaluate("pid", small_dataset, **options)


def test_seeds_form_one_row(small_dataset, seeds):
    (row,) = bidray.evaluate(seeds, small_dataset)["results"]
    alone = [bidray.evaluate(run, small_dataset)["results"][0]["share_of_optimum"] for run in seeds]
    assert row["share_by_seed"] == pytest.approx(alone) and alone[0] != alone[1]
    assert row["share_of_optimum"] == pytest.approx(np.mean(alone))
    assert row["overlap"] == 0


def test_validation_is_evaluation_and_its_days_are_flagged(small_dataset, seeds):
    answer = bidray.evaluate(seeds[0], small_dataset, split="validation")
    assert answer["results"][0]["share_of_optimum"] == pytest.approx(bidray.inspect(seeds[0])["best"]["score"])
    assert answer["results"][0]["overlap"] == 2 and "chosen on 2 of these 2 days" in answer["notes"][-1]


def test_a_policy_is_judged_by_the_exponent_it_was_trained_for(small_dataset, seeds, tmp_path):
    bidray.train("iql", small_dataset, tmp_path, score_exponent=0, **TINY)
    answer = bidray.evaluate(tmp_path, small_dataset)
    assert answer["score_exponent"] == 0 and answer["results"][0]["score"] == answer["results"][0]["conversions"]
    with pytest.raises(BidrayError, match="--score-exponent"):
        bidray.evaluate([tmp_path, seeds[0]], small_dataset)


def test_held_out_days_of_eval_data_are_kept_out_of_training(make_dataset, small_dataset, tmp_path):
    longer = make_dataset(days=30, curves=False, volume=12_000, advertisers=16, ticks=12)  # the same seed
    run = bidray.train("iql", longer, tmp_path, eval_data=small_dataset, **TINY)
    assert run["facts"]["train_days"] == [*range(16), *range(20, 24)]
    assert bidray.evaluate(tmp_path, small_dataset)["results"][0]["overlap"] == 0


def test_without_curves_no_lift_is_claimed(make_dataset):
    data = make_dataset(curves=False, volume=2_000, advertisers=8, ticks=6)
    logged, low, high = bidray.evaluate(["fixed:1", "fixed:2"], data, split="all")["results"]
    assert logged["score"] == pytest.approx(bidray.inspect(data)["mean_score"])
    assert "score" not in high and high["median_ratio"] == pytest.approx(2 * low["median_ratio"])


def test_the_live_market_is_the_same_on_actors_and_harsher_than_replay(small_dataset, seeds):
    options = {"policies": [seeds[0], "fixed:1"], "data": small_dataset, "days": "10-19"}
    live = bidray.evaluate(**options, protocol="market", seats=16, spread=here)["results"]
    on_actors = bidray.evaluate(**options, protocol="market", seats=16, workers=2)["results"]
    assert [row["expected_score"] for row in on_actors] == pytest.approx([row["expected_score"] for row in live])
    replayed = bidray.evaluate(**options)["results"][1]
    assert live[1]["episodes"] == replayed["episodes"] == 160
    assert 0.4 < live[1]["expected_score"] / replayed["expected_score"] < 0.95


@pytest.mark.parametrize("source", ["small_log.csv.gz", "small_log_trajectories.csv.gz"])
def test_both_algorithms_train_on_auctionnets_files(auctionnet, source, tmp_path):
    bidray.import_logs(auctionnet / source, tmp_path / "data")
    for algo in ("iql", "gave"):
        run = bidray.train(algo, tmp_path / "data", tmp_path / algo, updates=40, validations=2)
        assert run["status"] == "finished" and run["history"][-1]["loss/action"] > 0
        row = bidray.evaluate(tmp_path / algo, tmp_path / "data")["results"][-1]
        assert row["expected_score"] > 0 if source == "small_log.csv.gz" else 0.3 < row["median_ratio"] < 3
