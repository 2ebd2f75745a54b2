"""One meaning of "seen": the same traffic, whatever the advertisers, bidders, day numbers or file format."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bidray
from bidray.actors import here
from bidray.evaluation import select_forecast_days
from bidray_envs import dataset, seen
from bidray_envs.dataset import Dataset
from bidray_envs.market import load_market, simulate_days
from bidray_envs.storage import Location

STORED = Path(__file__).parent / "stored" / "v1"
MARKET = {"volume": 3_000, "advertisers": 6, "ticks": 12}
TINY = {"updates": 10, "validations": 1, "hidden": [8]}


def simulate_episodes(seed=0, **settings):
    return simulate_days(load_market("sparse", MARKET, settings), seed, range(4))


def match_episodes(first, second):
    return seen.match_days(seen.compute_episode_signatures(first), seen.compute_episode_signatures(second))


def write_dataset(directory, episodes):
    root = Location.of(directory)
    manifest = dataset.Manifest(origin="imported", settings={}, ticks=episodes.ticks, has_curves=bool(episodes.curves))
    dataset.finish(root, manifest, [dataset.write_part(root, "000000", episodes)])
    return directory


@pytest.fixture(scope="module")
def data(make_dataset):
    return make_dataset(days=10, **MARKET)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return bidray.train("bc", data, tmp_path_factory.mktemp("run"), **TINY)["path"]


@pytest.mark.parametrize("ticks", [4, 12, 48])
def test_day_is_recognised_in_one_advertiser_and_with_other_bidders(ticks):
    episodes = simulate_episodes(ticks=ticks)
    other_bidders = simulate_episodes(ticks=ticks, population=(1, 0, 0, 0), budget_scale=0.01)
    one_advertiser = other_bidders[other_bidders.advertiser == 3]
    assert match_episodes(episodes, one_advertiser) == match_episodes(one_advertiser, episodes) == [True] * 4
    assert match_episodes(episodes[episodes.day == 2], one_advertiser) == [False, False, True, False]


def test_day_is_recognised_in_disjoint_advertisers_of_the_same_auctions():
    episodes = simulate_episodes()
    assert match_episodes(episodes[episodes.advertiser < 3], episodes[episodes.advertiser >= 3]) == [True] * 4


def test_day_is_recognised_after_renumbering_and_truncation():
    episodes = simulate_episodes(ticks=48)
    state = episodes.state * (np.arange(48) < 30)[:, None]
    changed = replace(episodes, day=episodes.day + 20240101, advertiser=episodes.advertiser + 100, state=state)
    assert match_episodes(episodes, changed) == [True] * 4


@pytest.mark.parametrize("ticks", [4, 48])
def test_unrelated_days_with_equal_numbers_and_impression_counts_differ(ticks):
    settings = {"ticks": ticks, "traffic_spread": 0, "category_spread": 0, "advertiser_spread": 0}
    first, second = (simulate_episodes(seed, **settings) for seed in (0, 1))
    assert (first.impressions == second.impressions).all()
    assert match_episodes(first, second) == [False] * 4


def test_eval_data_with_fewer_advertisers_keeps_its_holdout_days_out_of_training(make_dataset, tmp_path):
    source = make_dataset(days=6, impressions=True, **MARKET)
    bidray.export(source, "auctionnet", tmp_path / "files")
    bidray.import_logs(sorted((tmp_path / "files").glob("period-*.csv")), tmp_path / "imported", days="0-3", ticks=12)
    episodes = Dataset.open(tmp_path / "imported").load(range(4), curves=True)
    subset = write_dataset(tmp_path / "subset", episodes[episodes.advertiser < 5])
    summary = bidray.train("bc", source, tmp_path / "run", eval_data=subset, **TINY)
    assert summary["facts"]["train_days"] == [0, 1]
    assert bidray.evaluate(summary["path"], subset, split="all")["results"][0]["overlap"] == 3


def test_explicit_training_days_that_include_holdout_days_are_flagged(data, tmp_path):
    notes = bidray.train("bc", data, tmp_path, train_days="0-9", **TINY)["notes"]
    assert [note.rpartition(" its ")[2] for note in notes] == ["validation score", "test score"]


def test_init_run_inherits_seen_days_and_is_no_seed_of_other_runs(data, run, make_dataset, tmp_path):
    other_data = make_dataset(days=10, seed=1, **MARKET)
    fresh = bidray.train("bc", other_data, tmp_path / "fresh", **TINY)["path"]
    continued = bidray.train("bc", other_data, tmp_path / "continued", init=run, seed=1, **TINY)["path"]
    rows = bidray.evaluate([fresh, continued], data, split="train")["results"]
    assert [(row["runs"], row["overlap"]) for row in rows] == [([fresh], 0), ([continued], 8)]
    assert bidray.train("bc", other_data, continued, init=run, seed=1, resume=True, **TINY)["status"] == "finished"


def test_live_days_of_a_named_market_are_compared_by_their_own_traffic(data, run, make_dataset):
    options = {"days": "0-1", "protocol": "market", "market": load_market("sparse", MARKET), "seats": 1, "spread": here}
    same_seed = make_dataset(days=2, volume=500, advertisers=2, ticks=12)
    assert bidray.evaluate(run, same_seed, **options)["results"][0]["overlap"] == 2
    options["market"] = load_market("dense", MARKET)
    assert bidray.evaluate(run, data, **options)["results"][0]["overlap"] == 0


def test_forecasts_use_only_earlier_days_or_are_flagged(data, tmp_path):
    whole = Dataset.open(data)
    assert select_forecast_days(whole, [9]) == list(range(8))
    assert select_forecast_days(whole, [3, 9]) == [0, 1, 2]
    episodes = whole.load(range(4), curves=True)
    without_later_days = write_dataset(tmp_path, episodes)
    for days, expected_overlaps in (("2-3", [0, 0, 0]), ("0-3", [4, 4, 0])):
        answer = bidray.evaluate(["pid", "online-lp", "fixed:1"], data, days=days)
        assert [row["overlap"] for row in answer["results"]] == expected_overlaps
    assert sum("forecast fitted on 4 of these 4 days" in note for note in answer["notes"]) == 2
    scores = [bidray.evaluate("online-lp", each, days="2-3")["results"][0] for each in (data, without_later_days)]
    assert scores[0]["expected_score"] == pytest.approx(scores[1]["expected_score"])


def test_version_1_models_are_matched_by_label_or_digest():
    assert bidray.evaluate(STORED / "gave", STORED / "dataset", split="all")["results"][0]["overlap"] == 3
    answer = bidray.mechanism.evaluate([STORED / "ugsp"], STORED / "dataset", split="all", regret_probes=0)
    assert "was trained or chosen on 3 of these 4 days" in answer["notes"][0]
    notes = bidray.pacing.estimate(STORED / "pid-gains", STORED / "pacing-log", split="train")["notes"]
    assert "was trained or chosen on 2 of these 2 days" in notes[-1]


@pytest.mark.parametrize(("name", "data_name"), [("run", "dataset"), ("cga", "dataset"), ("pid-gains", "pacing-log")])
def test_version_1_runs_resume_on_their_data(name, data_name, tmp_path):
    directory = shutil.copytree(STORED / name, tmp_path / name)
    record = json.loads((directory / "run.json").read_text())
    summary = bidray.train(record["algorithm"], STORED / data_name, directory, resume=True, config=record["settings"])
    assert summary["fingerprint"] == record["fingerprint"]


def test_mechanism_recognises_its_days_with_other_bidders(data, make_dataset, tmp_path):
    shutil.copytree(STORED / "ugsp", tmp_path / "unrelated")
    settings = {"requests": 30, "candidates": 4}
    bidray.mechanism.tune(data, tmp_path / "tuned", **settings)
    other_bidders = make_dataset(days=3, population=(1, 0, 0, 0), **MARKET)
    names = [tmp_path / "tuned", tmp_path / "unrelated"]
    notes = bidray.mechanism.evaluate(names, other_bidders, split="all", regret_probes=0, probes=10)["notes"]
    assert notes == [f"{tmp_path / 'tuned'} was trained or chosen on 3 of these 3 days, which flatters it"]


def test_imported_pacing_days_are_recognised_by_their_rows():
    from bidray_envs.pacing.log import Log
    from bidray_envs.pacing.state import take

    stored = Log.open(STORED / "pacing-log")
    log = replace(stored, manifest=stored.manifest.model_copy(update={"simulation": None}))
    subset = replace(log, days=take(log.days, log.days["campaign"] % 2 == 0))
    unrelated = replace(log, days=log.days | {"spend": log.days["spend"] * 1.1})
    seen_days = log.compute_signatures([0, 1])
    assert seen.match_days(seen_days, subset.compute_signatures([0, 1, 2])) == [True, True, False]
    assert seen.match_days(seen_days, unrelated.compute_signatures([0, 1, 2])) == [False] * 3
