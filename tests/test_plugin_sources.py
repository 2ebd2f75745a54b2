"""A result keeps the source of a user's algorithm, and is never resumed with other source, data or policies."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

import bidray
from bidray import BidrayError, actors, cluster, runs
from bidray.plugin_sources import SourceChangedError, read_source
from bidray_algos.bc import Bc
from bidray_algos.rllib import algorithm_class

ALGORITHM_SOURCE = """
from bidray_algos.bc import Bc

from losses import WEIGHT


class Weighted(Bc):
    weight = WEIGHT
"""
POLICY_SOURCE = """
class Constant:
    def act(self, observation):
        return observation[:, 0] * 0 + {multiplier}
"""
MARKET = {"volume": 1_000, "advertisers": 4, "ticks": 4}
TINY = {"updates": 2, "validations": 1, "hidden": [4]}


@pytest.fixture(scope="module")
def data(make_dataset):
    return make_dataset(days=4, **MARKET)


@pytest.fixture
def project(tmp_path):
    directory = tmp_path / "project"
    directory.mkdir()
    (directory / "algorithm.py").write_text(ALGORITHM_SOURCE)
    (directory / "losses.py").write_text("WEIGHT = 1")
    return directory


@pytest.fixture
def without_ray(monkeypatch):
    monkeypatch.setattr(cluster, "connect", lambda address: nullcontext())
    monkeypatch.setattr(cluster, "require_visible", lambda location: None)
    monkeypatch.setattr(actors, "spread", lambda function, tasks, workers: actors.here(function, tasks))


def test_run_resumes_with_a_moved_file_but_not_with_an_edited_import(project, data, tmp_path):
    out = tmp_path / "run"
    bidray.train(f"{project}/algorithm.py:Weighted", data, out, **TINY)
    copy = shutil.copytree(project, tmp_path / "copy")
    assert bidray.train(f"{copy}/algorithm.py:Weighted", data, out, resume=True, **TINY)["status"] == "finished"
    (copy / "losses.py").write_text("WEIGHT = 2")
    with pytest.raises(BidrayError, match=r"another version of algorithm\.py:Weighted"):
        bidray.train(f"{copy}/algorithm.py:Weighted", data, out, resume=True, **TINY)


def test_stored_copy_replaces_an_edited_or_deleted_file(project, data, tmp_path):
    out = tmp_path / "run"
    original = bidray.train(f"{project}/algorithm.py:Weighted", data, out, **TINY)
    (project / "losses.py").write_text("WEIGHT = 2")
    assert runs.load_model(out).weight == 1
    shutil.rmtree(project)
    retrained = bidray.train(bidray.inspect(out)["algorithm"], data, tmp_path / "again", config=out / "config.yaml")
    assert (retrained["fingerprint"], retrained["plugin"]) == (original["fingerprint"], original["plugin"])

    (out / "source/losses.py").write_text("raise SystemExit")
    assert bidray.load_policy(out).ticks == 4
    with pytest.raises(BidrayError, match="hash differs"):
        runs.load_model(out)


def test_job_records_the_stored_copy_as_its_algorithm(project, data, tmp_path):
    uploaded = shutil.copytree(project, tmp_path / "ray/session_1/runtime_resources/py_modules_files")
    run = bidray.train(f"{uploaded}/algorithm.py:Weighted", data, tmp_path / "run", **TINY)
    stored_name = json.loads((tmp_path / "run/run.json").read_text())["algorithm"]
    assert stored_name == f"{tmp_path}/run/source/algorithm.py:Weighted"
    assert read_source(stored_name).hash == run["plugin"]["hash"]


def test_edit_during_a_command_is_detected(project):
    source = read_source(f"{project}/algorithm.py:Weighted")
    source.require_unchanged()
    (project / "losses.py").write_text("WEIGHT = 2")
    with pytest.raises(SourceChangedError, match=r"losses\.py was edited"):
        source.require_unchanged()


def test_sweep_refuses_to_resume_with_an_edited_copy(project, data, tmp_path):
    out = shutil.copytree(Path(__file__).parent / "stored/v1/sweep", tmp_path / "sweep")
    name = f"{project}/algorithm.py:Weighted"
    run = bidray.train(name, data, tmp_path / "run", **TINY)
    record = json.loads((out / "sweep.json").read_text())
    record |= {key: run[key] for key in ("algorithm", "plugin", "settings", "facts")}
    (out / "sweep.json").write_text(json.dumps(record))
    (project / "losses.py").write_text("WEIGHT = 2")
    with pytest.raises(BidrayError, match="another version"):
        bidray.sweep({"algorithm": name, "space": {"batch_size": [8, 16]}}, data, out, resume=True, **TINY)


def test_train_takes_a_class(data, tmp_path):
    class Local(Bc):
        pass

    expected = bidray.train("bc", data, tmp_path / "named", **TINY)
    for index, (algorithm, name) in enumerate([(Bc, "bc"), (algorithm_class("bc"), "bc"), (Local, "Local")]):
        run = bidray.train(algorithm, data, tmp_path / str(index), **TINY)
        assert (run["algorithm"], run["fingerprint"]) == (name, expected["fingerprint"])
    assert isinstance(runs.load_model(run["path"]), Local)
    assert "class Local(Bc)" in Path(run["path"], "source/class.txt").read_text()
    with pytest.raises(BidrayError, match="is not an algorithm"):
        bidray.train(dict, data, tmp_path / "invalid")


def test_leaderboard_refuses_to_resume_with_other_source_or_training_data(
    project, data, make_dataset, tmp_path, without_ray
):
    train_data = shutil.copytree(make_dataset(days=4, seed=1, **MARKET), tmp_path / "train")
    arguments = f"{project}/algorithm.py:Weighted", train_data, tmp_path / "board"
    options = {"eval_data": data, "seats": 0, "budget": "1", "resume": True, **TINY}
    board = bidray.leaderboard(*arguments, seeds=1, **options)
    assert board["rows"][-1]["source_hash"] == read_source(arguments[0]).hash

    (project / "losses.py").write_text("WEIGHT = 2")
    with pytest.raises(BidrayError, match="another version"):
        bidray.leaderboard(*arguments, seeds=2, **options)
    (project / "losses.py").write_text("WEIGHT = 1")
    assert bidray.leaderboard(*arguments, seeds=2, **options)["rows"][-1]["seeds"] == 2

    shutil.rmtree(train_data)
    shutil.copytree(make_dataset(days=4, seed=2, **MARKET), train_data)
    with pytest.raises(BidrayError, match="started on other data"):
        bidray.leaderboard(*arguments, seeds=3, **options)


def test_one_day_leaderboard_flags_seen_days(make_dataset, tmp_path, without_ray):
    board = bidray.leaderboard(Bc, make_dataset(days=1, **MARKET), tmp_path, seeds=1, seats=0, budget="1", **TINY)
    notes = "\n".join(board["notes"])
    assert "one day cannot rank" in notes
    assert "bc was trained on 1 of these 1 days" in notes
    assert "pid has its forecast fitted on 1 of these 1 days" in notes


def test_simulate_refuses_to_resume_after_a_seat_policy_changed(data, tmp_path):
    (tmp_path / "constant.py").write_text(POLICY_SOURCE.format(multiplier=50))
    bidray.train("bc", data, tmp_path / "run", **TINY)
    seats = [f"{tmp_path}/constant.py:Constant", tmp_path / "run"]
    options = {"days": 1, "out": tmp_path / "out", "seats": seats, "resume": True, **MARKET}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(actors, "spreading", lambda *arguments: nullcontext(actors.here))
        expected = bidray.simulate(**options)
    assert bidray.simulate(**options) == expected

    (tmp_path / "constant.py").write_text(POLICY_SOURCE.format(multiplier=60))
    with pytest.raises(BidrayError, match=r"another version of the --seat policy constant\.py"):
        bidray.simulate(**options)
    (tmp_path / "constant.py").write_text(POLICY_SOURCE.format(multiplier=50))
    shutil.rmtree(tmp_path / "run")
    bidray.train("bc", data, tmp_path / "run", seed=1, **TINY)
    with pytest.raises(BidrayError, match=r"another version of the --seat policy .*run"):
        bidray.simulate(**options)
