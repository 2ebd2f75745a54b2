import pytest

import bidray
from bidray_envs.errors import BidrayError


def test_a_leaderboard_ranks_resumes_and_grows(cli, small_dataset, tmp_path):
    common = "--data", small_dataset, "--out", tmp_path, "updates=20", "validations=1", "--seats", 1, "--json"
    first = cli("leaderboard", "iql hidden=[8]", "--seeds", 1, *common)
    finished = (tmp_path / "runs" / "iql_hidden=_8_" / "0" / "scores.json").stat().st_mtime_ns
    board = cli("leaderboard", "iql hidden=[8]", "iql learning_rate=1e30", "--seeds", 2, "--resume", *common)
    assert (tmp_path / "runs" / "iql_hidden=_8_" / "0" / "scores.json").stat().st_mtime_ns == finished
    assert [row["learns_from"] for row in first["rows"]] == ["nothing"] * 3 + ["trajectories"]

    rows = {row["name"]: row for row in board["rows"]}
    trained, direct = rows["iql hidden=[8]"], bidray.evaluate(rows["iql hidden=[8]"]["market"]["runs"], small_dataset)
    assert trained["seeds"] == 2 and [row["budget"] for row in trained["replay"]] == [0.5, 1, 1.5]
    assert trained["replay"][1]["interval"] == pytest.approx(direct["results"][0]["interval"])
    best = max(row["replay"][1]["share_of_optimum"] for row in board["rows"] if row["replay"])
    assert trained["behind_leader"]["difference"] == pytest.approx(best - trained["replay"][1]["share_of_optimum"])
    assert "non-finite" in rows["iql learning_rate=1e30"]["errors"][0]
    assert bidray.inspect(tmp_path)["rows"] == board["rows"]
    with pytest.raises(BidrayError, match="was started with updates=20"):
        bidray.leaderboard("iql hidden=[8]", small_dataset, tmp_path, seats=1, resume=True, updates=30)


def test_mistakes_are_found_before_any_training(small_dataset, tmp_path):
    for algos, message in ((["iql", "gvae"], "did you mean 'gave'"), (["iql", "iql"], "twice"), (["iql tau=1"], "tau")):
        with pytest.raises(BidrayError, match=message):
            bidray.leaderboard(algos, small_dataset, tmp_path / "out")
    assert not (tmp_path / "out").exists()
