"""Scores that must be withheld or qualified: mispriced logs, constant policies, unfamiliar data, one test day."""

import json
import shutil
from pathlib import Path

import pytest

import bidray
from bidray import BidrayError
from bidray.reports.searches import _importance
from bidray_algos.data import BiddingSettings
from bidray_envs.settings import parse_overrides

MARKET = {"volume": 3_000, "advertisers": 6, "ticks": 12}
TINY = {"updates": 10, "validations": 1, "hidden": [8]}
CAUSE = "winners pay their own bids"
STRATEGY = f"{Path(__file__).parents[1]}/examples/strategy.py:EvenSpender"


@pytest.fixture(scope="module")
def data(make_dataset):
    return make_dataset(days=10, impressions=True, **MARKET)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return bidray.train("bc", data, tmp_path_factory.mktemp("run"), **TINY)["path"]


@pytest.fixture(scope="module")
def mispriced(data, tmp_path_factory):
    """A dataset that has curves and impressions, and a manifest that refuses their replay."""
    directory = shutil.copytree(data, tmp_path_factory.mktemp("mispriced") / "data")
    manifest = json.loads((directory / "manifest.json").read_text())
    manifest |= {"origin": "imported", "replay_refusal": CAUSE, "agreement": {"spend_ratio": 0.25}}
    (directory / "manifest.json").write_text(json.dumps(manifest))
    return directory


def test_mispriced_dataset_gives_only_the_logged_score(mispriced, run):
    answer = bidray.evaluate([run, "pid"], mispriced)
    assert [row["policy"] for row in answer["results"] if "score" in row] == ["logged"]
    assert CAUSE in answer["notes"][0] and "cannot estimate the lift" in answer["notes"][0]


def test_commands_that_need_replay_name_the_cause(mispriced, data, tmp_path):
    for command in (
        lambda: bidray.evaluate(STRATEGY, mispriced),
        lambda: bidray.evaluate("online-lp", mispriced),
        lambda: bidray.evaluate("pid", mispriced, budget=0.5),
        lambda: bidray.leaderboard("bc", mispriced, tmp_path / "out"),
        lambda: bidray.sweep("iql", mispriced, tmp_path / "out"),
        lambda: bidray.train("replay-gradient", mispriced, tmp_path / "out"),
        lambda: bidray.train("bc", data, tmp_path / "out", eval_data=mispriced),
    ):
        with pytest.raises(BidrayError, match=CAUSE):
            command()
    assert not (tmp_path / "out").exists()


def test_first_price_market_gives_strategies_no_replayed_score(make_dataset):
    with pytest.raises(BidrayError, match="pricing=first-price"):
        bidray.evaluate(STRATEGY, make_dataset(days=1, curves=False, pricing="first-price", **MARKET))


def test_training_on_a_mispriced_dataset_neither_validates_nor_uses_curves(mispriced, tmp_path):
    summary = bidray.train("bc", mispriced, tmp_path, **TINY)
    assert (summary["best"]["score"], summary["facts"]["has_curves"]) == (None, False)
    assert CAUSE in summary["notes"][0]


def test_report_on_a_mispriced_dataset_ranks_nothing(mispriced, run, tmp_path):
    answer = bidray.report([run, STRATEGY, "online-lp"], mispriced, tmp_path / "report.html")
    assert answer["results"] == [] and "Leaderboard" not in answer["sections"]
    assert sum(CAUSE in note for note in answer["notes"]) == 3


def test_inspect_shows_agreement_and_refusal(mispriced, cli):
    output = cli("inspect", mispriced).stdout
    assert CAUSE in output and "spend_ratio" in output


def test_constant_policy_is_flagged_in_training_and_evaluation(data, run, tmp_path):
    summary = bidray.train("bc", data, tmp_path, updates=200, validations=1, learning_rate=1.0, hidden=[4, 4])
    assert "the policy is constant" in summary["notes"][-1]
    rows = bidray.evaluate([tmp_path, run], data)["results"]
    assert [any("is constant" in warning for warning in row["warnings"]) for row in rows] == [True, False]


def test_evaluation_outside_the_training_range_is_flagged(data, run, make_dataset):
    rows = bidray.evaluate(run, data, budget="0.5,1,1.5,100")["results"]
    assert [len(row["warnings"]) for row in rows] == [0, 0, 0, 1]
    assert "at 10000% budget in 6 of 6 advertiser-days" in rows[-1]["warnings"][0]
    notes = bidray.evaluate(run, make_dataset(days=3, mean_value=0.05, **MARKET))["notes"]
    assert "far outside its training range" in notes[-1] and "mean value is" in notes[-1]


def test_loaded_policy_object_gets_the_same_warnings_as_its_directory(data, run):
    from_path, from_object = bidray.evaluate([run, bidray.load_policy(run)], data, split="all")["results"]
    assert from_object["warnings"] == from_path["warnings"] and from_object["overlap"] == 9


@pytest.mark.parametrize("protocol", ["replay", "market"])
def test_strategy_object_is_evaluated_in_process(data, run, protocol):
    (row,) = bidray.evaluate(bidray.auctionnet_strategy(run), data, protocol=protocol, seats=1)["results"]
    assert row["expected_score"] > 0


def test_evaluation_records_its_seed(data):
    assert bidray.evaluate("pid", data, seed=7)["seed"] == 7


def test_report_on_one_test_day_names_no_winner_and_promises_no_intervals(data, run, tmp_path):
    bidray.report(run, data, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "One day cannot rank" in page.partition("</header>")[0]
    assert "Highest in replay" not in page and "95% interval" not in page


@pytest.mark.parametrize("name", ["report.pdf", "report.PNG"])
def test_report_refuses_a_suffix_of_another_format(data, tmp_path, name):
    with pytest.raises(BidrayError, match="a report is HTML"):
        bidray.report("pid", data, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_unconfirmed_sweep_effect_is_shown_with_the_seed_noise():
    setting = {"importance": 0.6, "effect": 0.077, "beyond_noise": False}
    caption = _importance({"importance": {"seed_noise": 0.01, "settings": {"expectile": setting}}}, "expectile")
    assert "by 0.077" in caption and "differ by 0.01" in caption and "not confirmed" in caption


def test_day_settings_take_yaml_dates():
    settings = BiddingSettings.parse(parse_overrides(["validation_days=2024-02-01", "train_days=[2024-01-31, 7]"]))
    assert (settings.validation_days, settings.train_days) == ("2024-02-01", "2024-01-31,7")
