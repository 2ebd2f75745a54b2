import errno
import gc
import json
import math
import os
import platform
import shutil
import signal
import weakref
from unittest.mock import patch

import pytest
import ray
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bidray import BidrayError, runs, train
from bidray_algos.rllib import OfflineAlgorithm, algorithm_class
from bidray_envs.storage import Location, claim
from toy_model import TOY, Toy, make_data

STOPS = [15, 30, 45, 60]


@pytest.fixture
def data(tmp_path):
    return make_data(tmp_path / "data")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a run"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    return train(TOY, make_data(folder / "data"), folder / "run")


def curves(run):
    return EventAccumulator(f"{run['path']}/tensorboard", {"histograms": 0}).Reload()


def assert_same_run(run, other):
    assert (run["status"], run["fingerprint"], run["best"]) == ("finished", other["fingerprint"], other["best"])
    assert [entry["loss/error"] for entry in run["history"]] == [entry["loss/error"] for entry in other["history"]]
    assert [point.step for point in curves(run).Scalars("loss/error")] == STOPS


def interrupt(data, out, **options):
    """Leave a run at update 30."""
    (data / "at-40").write_text("exit 1")
    with pytest.raises(Exception, match="exit status 1"):
        train(TOY, data, out, **options)


def test_a_run_learns_and_keeps_the_best_policy_rather_than_the_last(undisturbed):
    scores = {entry["updates"]: entry["validation/fit"] for entry in undisturbed["history"]}
    best = undisturbed["best"]
    assert list(scores) == STOPS and undisturbed["updates"] == 60
    assert best["score"] == scores[best["updates"]] == max(scores.values()) > 0.99
    assert best["updates"] < 60 and best["fingerprint"] != undisturbed["fingerprint"]
    exported = load_file(f"{undisturbed['policy']}/weights.safetensors")
    assert exported["count"] == best["updates"]
    torch.testing.assert_close(runs.load_model(undisturbed["path"]).state_dict(), exported)
    assert os.listdir(f"{undisturbed['path']}/checkpoints") == ["60"]


def test_tensorboard_has_the_named_series_and_no_others(undisturbed):
    events = curves(undisturbed)
    named = {"loss/error", "loss/size", "validation/fit", "speed/updates_per_second", "toy/count"}
    assert set(events.Tags()["scalars"]) == named
    assert [(point.step, point.value) for point in events.Scalars("toy/count")] == [(stop, stop) for stop in STOPS]
    assert [sum(point.histogram_value.bucket) for point in events.Histograms("toy/weights")] == [3] * 4


def test_one_learner_starts_no_ray_and_leaves_the_process_as_it_was(data, out, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *args, **kwargs: pytest.fail("Ray was started"))
    torch.set_num_threads(2)
    before = torch.get_rng_state()
    train(TOY, data, out, updates=2)
    assert torch.get_num_threads() == 2 and not torch.are_deterministic_algorithms_enabled()
    assert torch.equal(torch.get_rng_state(), before)
    torch.set_num_threads(1)


@pytest.mark.parametrize("has_cycle", [False, True])
def test_finished_run_releases_its_models_without_automatic_garbage_collection(data, out, has_cycle):
    models = weakref.WeakSet()

    class Tracked(Toy):
        def __init__(self, settings, facts):
            super().__init__(settings, facts)
            self.callback = self.after_update if has_cycle else None
            models.add(self)

    gc.disable()
    try:
        train(Tracked, data, out, updates=2)
        assert len(models) == 0
    finally:
        gc.enable()


def test_the_saved_config_repeats_the_run_and_the_seed_changes_it(data, tmp_path, undisturbed):
    first = train(TOY, data, tmp_path / "1", config={"offset": 1, "updates": 5}, updates=8)
    assert (first["settings"]["offset"], first["updates"]) == (1, 8)
    again, other = (train(TOY, data, tmp_path / f"s{n}", config=tmp_path / "1/config.yaml", seed=n) for n in (0, 1))
    assert first["fingerprint"] == again["fingerprint"] != other["fingerprint"]


def test_resume_after_kill_9_gives_the_undisturbed_run(cli, data, out, undisturbed):
    (data / "at-40").write_text("kill -9 $PPID")
    cli("train", TOY, "--data", data, "--out", out, status=-signal.SIGKILL)
    killed = runs.run_summary(out)
    assert (killed["status"], killed["updates"]) == ("unfinished", 30)
    (data / "at-29").write_text("exit 1")  # nothing before the checkpoint may be done again
    assert_same_run(train(TOY, data, out, resume=True), undisturbed)


def test_a_full_disk_is_named_and_resume_completes(data, out, undisturbed):
    save_to_path = OfflineAlgorithm.save_to_path

    def save_until_full(algorithm, path):
        save_to_path(algorithm, path)
        if algorithm.updates == 45:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        patch.object(OfflineAlgorithm, "save_to_path", save_until_full),
        pytest.raises(BidrayError, match=r"the disk is full.*--resume"),
    ):
        train(TOY, data, out)
    assert os.listdir(out / "checkpoints") == ["30"]
    assert_same_run(train(TOY, data, out, resume=True), undisturbed)


def test_a_non_finite_loss_stops_with_one_line_and_keeps_the_policy(cli, data, out):
    done = cli("train", TOY, "--data", data, "--out", out, "poison_at=35", "--json", status=2)
    (line,) = [line for line in done.stderr.splitlines() if " updates: " not in line]
    assert line.startswith("error: the error loss turned non-finite by update 45; lower learning_rate")
    run = runs.run_summary(out)
    assert (done.stdout, run["status"], run["updates"]) == ("", "diverged", 30)
    assert all(tensor.isfinite().all() for tensor in load_file(out / "policy/weights.safetensors").values())


def test_resuming_a_finished_run_does_nothing_even_if_its_data_has_moved(data, undisturbed):
    (data / "at-0").write_text("exit 1")
    assert train(TOY, data, undisturbed["path"], resume=True) == undisturbed


def test_resume_refuses_other_work(data, out, tmp_path):
    interrupt(data, out)
    before = (out / "run.json").read_bytes()
    for changes, message in [
        ({"updates": 61}, "updates=60, not 61"),
        ({"seed": 1}, "seed=0, not 1"),
        ({"data": make_data(tmp_path / "other", seed=1)}, "other data"),
        ({"resume": False}, "add --resume"),
    ]:
        with pytest.raises(BidrayError, match=message):
            train(**{"algo": TOY, "data": data, "out": out, "resume": True} | changes)
    with claim(Location.of(out), resume=True), pytest.raises(BidrayError, match="another command is writing"):
        train(TOY, data, out, resume=True)
    with pytest.raises(BidrayError, match=r"has no run\.json"):
        train(TOY, data, tmp_path / "other", resume=True)
    assert (out / "run.json").read_bytes() == before


def test_only_resume_depends_on_the_checkpoint(data, out):
    interrupt(data, out)
    record, state = json.loads((out / "run.json").read_text()), out / "checkpoints/30/algorithm_state.pkl"
    state.write_bytes(state.read_bytes()[:100])
    with pytest.raises(BidrayError, match="missing or damaged"):
        train(TOY, data, out, resume=True)
    (out / "run.json").write_text(json.dumps(record | {"ray": "1.0"}))
    with pytest.raises(BidrayError, match=r"written by Ray 1\.0"):
        train(TOY, data, out, resume=True)
    shutil.rmtree(out / "checkpoints")
    assert runs.load_model(out).count == runs.run_summary(out)["best"]["updates"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"update": 5}, "did you mean 'updates'"),
        ({"config": {"seed": 5}}, "unknown setting 'seed'"),
        ({"learners": 0}, "learners=0"),
        ({"seed": -1}, "seed=-1"),
        ({"init": "nowhere"}, "no training run"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(data, out, options, message):
    with pytest.raises(BidrayError, match=message):
        train(TOY, data, out, **options)
    assert not out.exists()


def test_without_validation_the_last_policy_is_kept_and_said_so(tmp_path, out, capsys):
    run = train(TOY, make_data(tmp_path / "one", rows=1), out)
    assert (run["best"]["updates"], run["best"]["score"], run["objective"]) == (60, None, None)
    assert capsys.readouterr().err.count("nothing to validate on") == 1


def test_init_takes_an_earlier_runs_parameters_but_not_its_buffers(data, out, tmp_path, undisturbed):
    run = train(TOY, data, out, init=undisturbed["path"], seed=5, updates=1, learning_rate=1e-9)
    assert run["history"][0]["validation/fit"] == pytest.approx(undisturbed["best"]["score"])
    assert run["history"][0]["toy/count"] == 1
    with pytest.raises(BidrayError, match=r"no unused.weight of shape \[3, 2\]"):
        train(TOY, data, tmp_path / "wider", init=out, spare=3)


def test_init_keeps_its_start_if_training_scores_lower(data, out, undisturbed, capsys):
    run = train(TOY, data, out, init=undisturbed["path"], offset=1)
    assert max(entry["validation/fit"] for entry in run["history"]) < 0.9
    assert run["best"]["updates"] == 0
    assert run["best"]["score"] == undisturbed["best"]["score"]
    assert run["best"]["fingerprint"] == undisturbed["best"]["fingerprint"]
    assert "the policy is that of --init" in capsys.readouterr().err


def test_init_replaces_its_start_if_training_scores_higher(data, tmp_path):
    start = train(TOY, data, tmp_path / "start", offset=1)
    run = train(TOY, data, tmp_path / "continued", init=start["path"])
    assert run["best"]["updates"] > 0 and run["best"]["score"] > 0.99 and run["notes"] == []


def test_run_checkpoints_between_distant_validations(data, out, tmp_path, monkeypatch):
    settings = {"updates": 200, "validations": 1}
    expected = train(TOY, data, tmp_path / "uninterrupted", **settings)
    monkeypatch.setattr("bidray.trainer.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("bidray.trainer.MAX_CHECKPOINT_OVERHEAD", math.inf)
    (data / "at-120").write_text("exit 1")
    with pytest.raises(Exception, match="exit status 1"):
        train(TOY, data, out, **settings)
    assert os.listdir(out / "checkpoints") == ["100"]

    (data / "at-99").write_text("exit 1")  # fails if an update before the checkpoint is repeated
    run = train(TOY, data, out, resume=True, **settings)
    assert run["fingerprint"] == expected["fingerprint"]
    assert [entry["updates"] for entry in run["history"]] == [200]
    assert os.listdir(out / "checkpoints") == ["200"]


def test_run_from_another_python_resumes_or_names_versions_and_restart_command(data, out, tmp_path, undisturbed):
    interrupt(data, out)
    record = json.loads((out / "run.json").read_text())
    assert record["python"] == platform.python_version()
    older_record = {key: value for key, value in record.items() if key not in ("python", "plugin", "checkpoint")}
    (out / "run.json").write_text(json.dumps(older_record))
    assert_same_run(train(TOY, data, shutil.copytree(out, tmp_path / "copy"), resume=True), undisturbed)

    (out / "run.json").write_text(json.dumps(record | {"python": "3.11.9"}))
    (out / "checkpoints/30/SHA256SUMS").unlink()
    (out / "checkpoints/30/algorithm_state.pkl").write_bytes(b"cremoved_module\nRemovedClass\n.")
    with pytest.raises(BidrayError, match=rf"Python 3\.11\.9, and this is .* Python {record['python']}") as raised:
        train(TOY, data, out, resume=True)
    assert f"--config '{out}/config.yaml' --init '{out}' --out" in str(raised.value)


def test_rllib_rebuilds_the_algorithm_from_a_runs_checkpoint(data, out, undisturbed):
    interrupt(data, out)
    algorithm = OfflineAlgorithm.from_checkpoint(str(out / "checkpoints/30"))
    results = [algorithm.train() for _ in range(2)]
    assert [(result["timesteps_total"], result["done"]) for result in results] == [(45, False), (60, True)]
    assert results[-1]["loss/error"] == undisturbed["history"][-1]["loss/error"]


@pytest.mark.parametrize(("key", "message"), [("dataa", "did you mean 'data'"), ("offset", "belongs in .*settings")])
def test_the_rllib_config_refuses_stray_keys(data, key, message):
    with pytest.raises(BidrayError, match=message):
        algorithm_class(TOY)({"data": str(data), key: 1})
