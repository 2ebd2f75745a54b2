"""Folders as released versions wrote them must open, and bid as they did. Never rewrite them; add a new version."""

import json
from pathlib import Path

import numpy as np
import pytest

import bidray
from bidray.runs import load_model
from bidray_envs.dataset import Dataset
from bidray_envs.market import Market, simulate_days

STORED = Path(__file__).parent / "stored" / "v1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
EXPECTED_RESULTS = json.loads((STORED / "expected-results.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["replay"])
def test_a_stored_policy_bids_as_it_did(name):
    (row,) = bidray.evaluate(STORED / name, STORED / "dataset", split="all", budget=3)["results"]
    assert {key: row[key] for key in EXPECTED["replay"][name]} == pytest.approx(EXPECTED["replay"][name], rel=1e-4)


def test_a_stored_run_opens_without_its_checkpoints():
    assert bidray.inspect(STORED / "run")["updates"] == 10
    assert load_model(STORED / "run").settings.hidden == (8, 8)


def test_a_stored_datasets_seed_still_gives_its_days():
    data = Dataset.open(STORED / "dataset")
    again = simulate_days(Market.parse(data.manifest.settings), data.manifest.seed, data.days)
    assert data.fingerprint() == EXPECTED["fingerprint"]
    assert np.allclose(again.state, data.load(data.days).state, rtol=1e-4)


@pytest.mark.parametrize("name", EXPECTED_RESULTS["replay"])
def test_stored_sweep_and_leaderboard_policies_reproduce_their_scores(name):
    expected = EXPECTED_RESULTS["replay"][name]
    (row,) = bidray.evaluate(STORED / name, STORED / "dataset", split="all", budget=3)["results"]
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_stored_imported_dataset_reproduces_its_optimum():
    (row,) = bidray.evaluate("pid", STORED / "imported", split="all")["results"]
    assert {key: row[key] for key in EXPECTED_RESULTS["imported"]} == pytest.approx(
        EXPECTED_RESULTS["imported"], rel=1e-4
    )


def test_stored_sweep_opens_with_all_trials():
    summary = bidray.inspect(STORED / "sweep")
    assert len(summary["trials"]) == EXPECTED_RESULTS["sweep"]["trial_count"]
    assert summary["best"].items() >= EXPECTED_RESULTS["sweep"]["best"].items()


def test_stored_leaderboard_opens_with_all_rows():
    rows = bidray.inspect(STORED / "leaderboard")["rows"]
    shares = {row["name"]: [result["share_of_optimum"] for result in row["replay"]] for row in rows}
    assert shares == EXPECTED_RESULTS["leaderboard"]


def test_stored_pacing_log_and_gain_tuner_reproduce_their_estimates():
    assert bidray.inspect(STORED / "pacing-log").items() >= EXPECTED_RESULTS["pacing_log"].items()
    estimates = bidray.pacing.estimate(STORED / "pid-gains", STORED / "pacing-log")["estimates"]
    cpc_changes = [row["cpc"] for row in estimates if row["segment"] == "all"]
    assert cpc_changes == pytest.approx(EXPECTED_RESULTS["pacing_estimates"], rel=1e-4)


@pytest.mark.parametrize("name", EXPECTED_RESULTS["mechanisms"])
def test_stored_mechanism_reproduces_its_metrics(name):
    expected = EXPECTED_RESULTS["mechanisms"][name]
    (row,) = bidray.mechanism.evaluate([STORED / name], STORED / "dataset", regret_probes=0)["results"]
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_stored_frontier_opens_with_all_points():
    points = bidray.inspect(STORED / "frontier")["points"]
    assert [point["lead"] for point in points] == EXPECTED_RESULTS["frontier_lead"]
