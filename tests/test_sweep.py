"""Whole sweeps on embedded Ray."""

import gc
import json
import os
import signal
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from bidray import BidrayError, cluster, runs, simulate, sweep, train
from bidray.cli.sweep import show_sweep
from bidray.sweeps import sweep_summary
from bidray_algos.model import Source
from processes import running
from toy_model import TOY, make_data

GRID = {
    "algorithm": TOY,
    "search": "grid",
    "space": {"poison_at": [None, 20], "offset": [0.5, 0.1, 0.25, 2]},
    "settings": {"batch_size": 32, "updates": 80},
    "trial_settings": {"updates": 60},
    "trials": 5,
    "asha": {"grace": 0.5},
    "concurrency": 1,
    "retrain": 2,
}

SPY = '''
from bidray_algos.iql import Iql


class Spy(Iql):
    def diagnostics(self, data, rng):
        """The file that the features in memory are mapped from."""
        address = data.steps["features"].ctypes.data
        for span, _, _, _, inode, *_ in map(str.split, open("/proc/self/maps")):
            if int(span.split("-")[0], 16) <= address < int(span.split("-")[1], 16):
                return {"memory/inode": float(inode)}
'''


@pytest.fixture(scope="module", autouse=True)
def embedded_ray():
    with cluster.connect():
        yield


def by_number(result):
    return sorted(result["trials"], key=lambda trial: trial["trial"])


def outcomes(result):
    return [(trial["status"], trial["config"], trial["scores"]) for trial in by_number(result)]


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "sweep.yaml").write_text(yaml.safe_dump(GRID, sort_keys=False))
    return folder / "sweep.yaml", make_data(folder / "data"), folder / "out"


@pytest.fixture(scope="module")
def result(places):
    return sweep(*places)


def test_trials_are_ranked_by_their_seeds_mean_and_a_diverged_one_is_recorded(result):
    trials = by_number(result)
    assert [trial["status"] for trial in trials] == ["finished", "finished", "finished", "stopped", "diverged"]
    assert [trial["trial"] for trial in result["trials"]] == [1, 2, 0, 3, 4]
    assert "non-finite by update 30" in trials[4]["error"] and trials[4]["score"] is None
    for trial in trials[:4]:
        seeds = [runs.run_summary(f"{result['path']}/{trial['folder']}/seed-{seed}") for seed in (0, 1)]
        assert trial["score"] == fmean(run["best"]["score"] for run in seeds)
        assert {(run["status"], run["updates"]) for run in seeds} == {(trial["status"], trial["updates"])}
    assert trials[3]["updates"] == 30
    assert not list(Path(result["path"]).glob("**/checkpoints"))


def test_trials_reuse_one_process_and_keep_to_the_concurrency(result):
    trials = by_number(result)
    assert len({trial["worker"] for trial in trials}) == 1
    assert all(earlier["ended"] <= later["started"] for earlier, later in pairwise(trials))


def test_winner_and_defaults_are_retrained_in_full_on_fresh_seeds_and_tested(result, places, tmp_path):
    test = result["test"]
    assert yaml.safe_load(Path(result["best_config"]).read_text()) == {
        **GRID["settings"],
        **{"poison_at": None, "offset": 0.1},
    }
    assert test["seeds"] == [2, 3]
    for arm, config in ("winner", result["best_config"]), ("defaults", GRID["settings"]):
        run = train(TOY, places[1], tmp_path / arm, config=config, seed=3)
        model = runs.load_model(run["path"]).requires_grad_(False)
        on_test_days = model.validate(model.open_data(None, Source(places[1])), "test")
        assert test[arm]["scores"][1] == on_test_days["fit"] != run["best"]["score"]
    assert test["gain"]["mean"] == pytest.approx(test["winner"]["mean"] - test["defaults"]["mean"])
    low, high = test["winner"]["interval"]
    assert high - low == pytest.approx(12.706 * abs(test["winner"]["scores"][0] - test["winner"]["scores"][1]), 1e-4)


def test_the_policy_is_the_winners_best_on_the_validation_days(result):
    root = Path(result["path"])
    folders = [*root.glob("trials/001/seed-*"), *root.glob("retrained/trial-001/seed-*")]
    best = max(folders, key=lambda folder: runs.run_summary(folder)["best"]["score"])
    assert len(folders) == 4 and root / result["best"]["run"] == best
    assert (root / "policy/weights.safetensors").read_bytes() == (best / "policy/weights.safetensors").read_bytes()


def test_importance_is_taken_where_all_trials_were_measured_and_printed(result, capsys):
    importance = result["importance"]
    assert (importance["progress"], importance["trials"]) == (0.5, 4)
    assert importance["settings"]["offset"]["beyond_noise"] is True
    assert importance["settings"]["poison_at"]["importance"] is None  # its other value only ever diverged
    show_sweep(json.loads(json.dumps(result, allow_nan=False)))
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[-1] for line in lines if line[:1] == ["offset"]] == ["yes"]
    assert lines[2][:2] == ["1", "finished"]


def test_the_hparams_tab_gets_each_trials_settings_and_score(result):
    events = EventAccumulator(f"{result['path']}/trials/002/score").Reload()
    (content,) = events.PluginTagToContent("hparams").values()
    session = metadata.parse_session_start_info_plugin_data(content)
    assert (session.group_name, session.hparams["offset"].number_value) == ("002 out", 0.25)
    assert events.Tags()["scalars"] == ["validation/fit"]
    assert events.Scalars("validation/fit")[-1].value == pytest.approx(by_number(result)[2]["score"])


def test_resuming_a_finished_sweep_does_nothing_and_another_sweep_is_refused(result, places):
    assert sweep(*places, resume=True) == result
    for changes, message in ({"seeds": 3}, "seeds=2, not 3"), ({"idle": 1}, "idle=0.0, not 1.0"):
        with pytest.raises(BidrayError, match=message):
            sweep(*places, resume=True, **changes)
    assert sweep_summary(places[2]) == result


def test_a_sweep_survives_a_killed_driver_a_storage_error_and_a_killed_worker(result, places, tmp_path):
    file, data, out = places[0], make_data(tmp_path / "data"), tmp_path / "out"
    with running("sweep", file, "--data", data, "--out", out, "--retrain", 0) as command:
        # Both seeds of trial 0 are past update 35 by then, so it is trial 1 that runs the second script.
        (data / "at-50").write_text(f"echo 'kill -9 {command.pid} $PPID' > {data}/at-35")
        assert command.wait() == -signal.SIGKILL, command.stderr.read()
    killed = by_number(sweep_summary(out))
    assert [trial["status"] for trial in killed] == ["finished", "unfinished"]
    first_run = (out / "trials/000/seed-0/run.json").stat().st_mtime_ns

    blocking_file = out / "trials/002/seed-0/checkpoints"
    blocking_file.parent.mkdir(parents=True)
    blocking_file.touch()
    with pytest.raises(BidrayError, match=r"cannot .*checkpoints.*--resume"):
        sweep(file, data, out, resume=True, retrain=0)
    assert [trial["status"] for trial in by_number(sweep_summary(out))] == ["finished", "finished", "unfinished"]

    blocking_file.unlink()
    (data / "at-55").write_text("kill -9 $PPID")
    resumed = sweep(file, data, out, resume=True, retrain=0)
    assert (data / "ran-55").exists() and resumed["test"] is None
    assert outcomes(resumed) == outcomes(result)
    assert by_number(resumed)[0] == killed[0] and (out / "trials/000/seed-0/run.json").stat().st_mtime_ns == first_run
    for run in Path(result["path"]).glob("trials/00[0-3]/seed-*"):
        twin = out / run.relative_to(result["path"])
        assert runs.run_summary(twin)["fingerprint"] == runs.run_summary(run)["fingerprint"]


@pytest.mark.skipif(not os.path.exists("/proc/self/maps") or (os.cpu_count() or 1) < 2, reason="needs Linux, two CPUs")
def test_concurrent_trials_map_one_copy_of_the_data_and_a_failed_one_is_recorded(small_dataset, tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    space = {"train_days": ["0", "0-0", "99"]}
    spec = {"algorithm": "spy.py:Spy", "search": "grid", "space": space, "seeds": 1, "retrain": 0, "concurrency": 2}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(spec))
    *good, bad = sweep(tmp_path / "sweep.yaml", small_dataset, tmp_path / "out", updates=2)["trials"]
    histories = [runs.run_summary(tmp_path / "out" / trial["folder"] / "seed-0")["history"] for trial in good]
    (inode,) = {history[0]["memory/inode"] for history in histories}
    assert inode in {file.stat().st_ino for file in Path(os.environ["BIDRAY_CACHE"]).glob("**/*")}
    assert bad["status"] == "failed" and "99" in bad["error"]


def test_sweep_of_a_local_class_resolves_relative_paths_releases_models_and_retries_failures(tmp_path, monkeypatch):
    from bidray_algos.iql import Iql

    class Tracked(Iql):
        def diagnostics(self, data, rng):
            return {"memory/models": float(sum(type(each) is type(self) for each in gc.get_objects()))}

        def validate(self, data, split="validation"):
            if not Path(f"batch-{self.settings.batch_size}").exists():
                raise MemoryError("transient")
            return super().validate(data, split)

    monkeypatch.chdir(tmp_path)
    simulate(days=1, out="data", volume=1_000, advertisers=4, ticks=4)
    spec = {"algorithm": Tracked, "search": "grid", "space": {"batch_size": [8, 9, 10]}, "concurrency": 1}
    options = {"seeds": 1, "updates": 2, "validations": 1, "hidden": [4]}
    for batch_size in (8, 9):
        Path(f"batch-{batch_size}").touch()
    first = by_number(sweep(spec, "data", "out", retrain=0, **options))
    assert [trial["status"] for trial in first] == ["finished", "finished", "failed"]
    histories = [runs.run_summary(f"out/{trial['folder']}/seed-0")["history"] for trial in first[:2]]
    assert histories[0][0]["memory/models"] == histories[1][0]["memory/models"]

    for batch_size in (10, 256):
        Path(f"batch-{batch_size}").touch()
    resumed = sweep(spec, "data", "out", retrain=0, resume=True, **options)
    assert [trial["status"] for trial in resumed["trials"]] == ["finished"] * 3
    assert isinstance(runs.load_model("out/trials/000/seed-0"), Tracked)

    tested = sweep(spec, "data", "out", retrain=1, resume=True, **options)
    assert "on the test days, a retrained run was trained on 1 of these 1 days, which flatters it" in tested["notes"]
