from dataclasses import replace

import minari
import numpy as np
import pytest

import bidray
from bidray import BidrayError
from bidray_envs.dataset import Dataset
from bidray_envs.features import COLUMN
from bidray_envs.gym.to_minari import _buffers
from bidray_envs.outcomes import Outcomes


@pytest.fixture(scope="module")
def data(make_dataset):
    return make_dataset(days=2, volume=12_000, advertisers=16, ticks=12, budget_scale=0.01)


def test_minari_loads_the_logged_episodes(data, tmp_path, monkeypatch):
    result = bidray.export(data, "minari", tmp_path / "bids-v0")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    loaded, logged = minari.load_dataset(result["dataset_id"]), Dataset.open(data).load([0, 1])
    lengths = logged.terminated.argmax(1) + 1
    assert (loaded.total_episodes, loaded.total_steps) == (32, lengths.sum()) and lengths.min() < lengths.max() == 12
    observations, scores = logged.observations(), Outcomes.logged(logged).expected_score(2)
    for row, episode in enumerate(loaded.iterate_episodes()):
        np.testing.assert_array_equal(episode.observations[:-1], observations[row, : lengths[row]])
        np.testing.assert_array_equal(episode.actions[:, 0], logged.action[row, : lengths[row]])
        assert episode.observations[-1, COLUMN["spend"]] == pytest.approx(logged.spend[row].sum(), rel=1e-5)
        assert episode.rewards.sum() == pytest.approx(scores[row])
        assert episode.terminations.nonzero()[0].tolist() == [len(episode) - 1] and not episode.truncations.any()
    env = loaded.recover_environment()
    assert (env.observation_space, env.action_space) == (loaded.observation_space, loaded.action_space)
    assert env.spec.max_episode_steps == 13
    with pytest.raises(BidrayError, match="already exists"):
        bidray.export(data, "minari", tmp_path / "bids-v0")


def test_an_export_within_minaris_root_is_listed(data, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert bidray.export(data, "minari", tmp_path / "ads" / "eu" / "bids-v3")["dataset_id"] == "ads/eu/bids-v3"
    for name in ("bids", "my ads/bids-v0"):
        with pytest.raises(BidrayError, match="Minari cannot list"):
            bidray.export(data, "minari", tmp_path / name)
    assert list(minari.list_local_datasets()) == ["ads/eu/bids-v3"]
    assert minari.namespace.list_local_namespaces() == ["ads", "ads/eu"]


def test_a_log_that_stops_early_is_truncated(data):
    whole = Dataset.open(data).load([0])[:2]
    present = np.zeros_like(whole.present)
    present[0, 2:6] = present[1, 3] = True
    part = replace(whole, present=present, terminated=np.zeros_like(present))
    (episode,) = _buffers(part)
    np.testing.assert_array_equal(episode.observations, part.observations()[0, 2:6])
    assert episode.truncations.tolist() == [False, False, True] and not episode.terminations.any()


def test_the_command(data, tmp_path, cli):
    result = cli("export", data, "--format", "minari", "--out", tmp_path / "my bids", "--json")
    assert result["dataset_id"] == "my_bids-v0"
    assert minari.MinariDataset(result["files"][0]["path"]).total_steps == result["steps"] > 0
