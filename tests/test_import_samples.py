"""Import and export against AuctionNet's own output."""

import ast

import numpy as np
import pandas as pd
import pytest

from bidray.exporting import export
from bidray.importing import import_logs
from bidray_envs import grid
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError


def load(files, out, **options):
    import_logs(files, out, **options)
    dataset = Dataset.open(out)
    return dataset.load(dataset.days, dataset.manifest.has_curves)


def states(column):
    return np.array([ast.literal_eval(cell.replace("np.float64", "")) for cell in column])


@pytest.fixture(scope="module")
def log(auctionnet):
    return pd.read_csv(auctionnet / "small_log.csv.gz")


@pytest.fixture(scope="module")
def converted(auctionnet):
    return pd.read_csv(auctionnet / "small_log_trajectories.csv.gz")


@pytest.fixture(scope="module")
def imported(auctionnet, tmp_path_factory):
    out = tmp_path_factory.mktemp("import") / "small"
    return out, load(auctionnet / "small_log.csv.gz", out, impressions=True)


def test_log_gives_what_auctionnets_converter_gives(imported, converted):
    _, episodes = imported
    np.testing.assert_allclose(episodes.state.reshape(-1, 16), states(converted.state), rtol=1e-5, atol=1e-12)
    pairs = {"action": "action", "conversions": "reward", "expected": "reward_continuous", "terminated": "done"}
    for ours, theirs in pairs.items():
        np.testing.assert_allclose(getattr(episodes, ours).ravel(), converted[theirs], rtol=1e-5)
    np.testing.assert_allclose(episodes.spend.sum(1), converted.realAllCost[::48], rtol=1e-5)
    np.testing.assert_allclose(episodes.budget, converted.budget[::48], rtol=1e-12)
    assert not episodes.truncated.any()


def test_curves_match_replay_on_the_impressions(imported, log):
    _, episodes = imported
    for (advertiser, tick), rows in list(log.groupby(["advertiserNumber", "timeStepIndex"]))[::37]:
        cell = int(advertiser), int(tick)
        multipliers = np.append(grid.GRID * 2.0 ** episodes.curves.centre[cell], 1e30)
        wins = multipliers[:, None] * rows.pValue.to_numpy() >= rows.leastWinningCost.to_numpy()
        plain = [wins @ rows.leastWinningCost, wins @ rows.pValue, wins.sum(1)]
        np.testing.assert_allclose(episodes.curves.table[cell], plain, rtol=1e-3)


def test_trajectory_file_gives_the_logs_spend_and_prices(auctionnet, imported, tmp_path):
    _, expected = imported
    episodes = load(auctionnet / "small_log_trajectories.csv.gz", tmp_path / "out")
    assert episodes.curves is None
    np.testing.assert_allclose(episodes.observations(), expected.observations(), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(episodes.spend, expected.spend, atol=1e-5)
    known = np.isfinite(episodes.price)
    assert known[:, :-1].all() and not known[:, -1].any()
    np.testing.assert_allclose(episodes.price[known], expected.price[known], rtol=1e-5)


def test_slices_of_a_trajectory_file_keep_their_spend_and_prices(imported, converted, tmp_path):
    _, whole = imported
    ticks, advertiser = converted.timeStepIndex, converted.advertiserNumber
    kept = (ticks >= advertiser % 5) & (ticks < 48 - advertiser % 3 * 9) & ((ticks != 20) | (advertiser % 2 == 0))
    converted[kept].sample(frac=1, random_state=0).to_csv(tmp_path / "slice.csv", index=False)
    episodes = load(tmp_path / "slice.csv", tmp_path / "out")
    assert (episodes.present.ravel() == kept).all()
    np.testing.assert_allclose(episodes.spend, whole.spend * episodes.present, atol=1e-5)
    known = np.isfinite(episodes.price) & episodes.present
    assert known.sum() > 0.95 * kept.sum()
    np.testing.assert_allclose(episodes.price[known], whole.price[known], rtol=1e-5)
    ends = 47 - np.arange(48) % 3 * 9
    assert (episodes.truncated[np.arange(48), ends] == ~whole.terminated[np.arange(48), ends]).all()
    assert episodes.truncated.sum(1).max() == 1


def test_a_slice_without_next_state_is_not_charged_the_rest_of_the_day(converted, tmp_path):
    converted[converted.timeStepIndex < 5].drop(columns="next_state").to_csv(tmp_path / "slice.csv")
    report = import_logs(tmp_path / "slice.csv", tmp_path / "out")
    episodes = Dataset.open(tmp_path / "out").load([0])
    assert report["repairs"]["last ticks of unknown spend, read as 0"] == episodes.truncated.sum() > 0
    assert not episodes.spend[episodes.truncated].any()


@pytest.mark.parametrize("name", ["small_log.csv.gz", "official_dense_log_rows.csv"])
def test_replay_reproduces_auctionnets_wins(name, auctionnet, tmp_path):
    report = import_logs(auctionnet / name, tmp_path / "out")
    assert report["has_curves"] and report["agreement"]["findings"] == []
    assert report["agreement"]["replayed_wins"] == pd.read_csv(auctionnet / name).xi.sum()


def test_official_files(auctionnet, tmp_path):
    episodes = load(auctionnet / "official_dense_trajectory.csv", tmp_path / "trajectory")
    assert (episodes.day, episodes.budget, episodes.target) == (14, 750, 8)
    assert episodes.spend.sum() == pytest.approx(749.9960546)
    assert episodes.conversions.sum() == 155
    assert episodes.price[0, 0] == pytest.approx(0.1226347886)
    scattered = load(auctionnet / "official_dense_log_rows.csv", tmp_path / "rows")
    assert scattered.impressions.sum() == 24
    assert scattered.state[0, 47, 1] == pytest.approx(0.002493 / 750)
    assert scattered.terminated[:, 47][scattered.present[:, 47]].all()


def test_export_is_what_auctionnets_training_code_reads(imported, converted, tmp_path):
    export(imported[0], "auctionnet", tmp_path / "out.csv")
    ours = pd.read_csv(tmp_path / "out.csv")
    assert list(ours) == list(converted)
    numbers = [name for name in ours if "state" not in name]
    np.testing.assert_allclose(ours[numbers], converted[numbers], rtol=1e-5)
    assert (ours.next_state.isna() == converted.next_state.isna()).all()
    for name in ("state", "next_state"):
        parsed = ours[name].dropna().map(ast.literal_eval).tolist()
        np.testing.assert_allclose(parsed, states(converted[name].dropna()), rtol=1e-5, atol=1e-12)
    with pytest.raises(BidrayError, match="already exists"):
        export(imported[0], "auctionnet", tmp_path / "out.csv")


def test_exported_log_is_the_original(imported, log, tmp_path):
    export(imported[0], "auctionnet", tmp_path / "out")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out" / "period-0.csv"), log, check_dtype=False, rtol=1e-6)
