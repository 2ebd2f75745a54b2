import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import ray
import torch
from ray._private import ray_constants
from ray._private.worker import _maybe_modify_runtime_env

import bidray
from bidray import actors, cluster, ray_internals
from bidray_algos.rllib import algorithm_class, learner
from bidray_algos.update import Updater
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError
from processes import PART, SMALL, undisturbed
from ray_cluster import ray_cluster, use_token
from toy_model import TOY, make_data

TINY = {"days": 3, "volume": 2000, "advertisers": 8, "ticks": 12}


def test_embedded_ray_overrides_the_surroundings_and_restores_them(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    before, tokens = dict(os.environ), set()
    for _ in range(2):
        with patch.object(ray, "init") as init, cluster.connect():
            assert init.call_args.kwargs["address"] == "local"
            assert not ray_constants.ENABLE_RAY_CLUSTER
            assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
            tokens.add(os.environ["RAY_AUTH_TOKEN"])
    assert len(tokens) == 2
    assert dict(os.environ) == before


@pytest.fixture
def stub_ray(monkeypatch):
    """Replace Ray's start and shutdown, and record the options of each `ray.init`."""
    stub = SimpleNamespace(init_calls=[], is_initialized=False)

    def init(**options):
        stub.init_calls.append(options)
        assert options, "Ray was started with its defaults"
        stub.is_initialized = True

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", lambda **_: setattr(stub, "is_initialized", False))
    monkeypatch.setattr(ray, "is_initialized", lambda: stub.is_initialized)
    return stub


def test_local_gpu_training_does_not_start_ray(stub_ray, tmp_path, monkeypatch):
    devices = []

    def create_cpu_updater(model, seed, rank, device, **options):
        devices.append(device)
        return Updater(model, seed, rank, "cpu", **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: not devices)
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, *_: module)
    monkeypatch.setattr(learner, "Updater", create_cpu_updater)
    run = bidray.train(TOY, make_data(tmp_path / "data"), tmp_path / "run", gpus=1)
    assert (run["status"], devices, stub_ray.init_calls) == ("finished", [torch.device("cuda:0")], [])


@pytest.mark.parametrize("config", [{"num_learners": 1}, {"num_env_runners": 1}, {"input_": "/data"}])
def test_an_algorithm_that_needs_ray_does_not_start_it(stub_ray, tmp_path, config):
    with pytest.raises(BidrayError, match=r"inside `with bidray\.cluster\.connect"):
        algorithm_class(TOY)({"data": str(make_data(tmp_path))} | config)
    assert stub_ray.init_calls == []


def test_threads_share_one_ray_until_the_last_block_ends(stub_ray):
    barrier = threading.Barrier(4, timeout=60)

    def use_ray(index):
        barrier.wait()
        with cluster.connect():
            barrier.wait()
            if index == 0:
                barrier.wait()  # the other threads have left their blocks
                return ray.is_initialized()
        barrier.wait()

    with ThreadPoolExecutor(4) as executor:
        assert next(executor.map(use_ray, range(4))) is True
    assert (len(stub_ray.init_calls), stub_ray.is_initialized) == (1, False)


def test_ray_outlives_the_thread_that_started_it():
    connection = cluster.connect()
    starter = threading.Thread(target=connection.__enter__)
    starter.start()
    starter.join()
    with cluster.connect():
        connection.__exit__(None, None, None)
        assert list(actors.spread(abs, [-3])) == [(-3, 3)]
    assert not ray.is_initialized()


def test_an_address_must_name_the_cluster_of_the_callers_own_ray_init(stub_ray, monkeypatch):
    stub_ray.is_initialized = True
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(gcs_address="127.0.0.1:6379"))
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
    monkeypatch.setattr(cluster, "_check_address", lambda address: None)
    for address in None, "auto", "127.0.0.1:6379", "localhost:6379":
        with cluster.connect(address):
            pass
    message = "address='127.0.0.1:6380' cannot be used while this process is connected to the cluster at 127.0.0.1:6379"
    with pytest.raises(BidrayError, match=message), cluster.connect("127.0.0.1:6380"):
        pass
    assert stub_ray.is_initialized and stub_ray.init_calls == []


@pytest.mark.parametrize(
    ("affinity_count", "quota", "expected"), [(1, None, 1), (8, 0.5, 1), (8, 2.5, 2), (2, 6, 2), (8, None, 8)]
)
def test_embedded_ray_gets_the_allowed_cpus(stub_ray, monkeypatch, affinity_count, quota, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: affinity_count)
    monkeypatch.setattr(ray_internals, "get_cpu_quota", lambda: quota)
    with cluster.connect():
        assert stub_ray.init_calls[0]["num_cpus"] == expected


def test_a_version_mismatch_names_both_versions(monkeypatch):
    def init(**_):
        ray._private.utils.check_version_info({"ray_version": "2.50.1", "python_version": "3.12.4"}, "node")

    monkeypatch.setattr(ray, "init", init)
    with pytest.raises(BidrayError, match="install the same Ray and Python") as caught, cluster.connect("auto"):
        pass
    (line,) = str(caught.value).splitlines()
    assert all(version in line for version in ("2.50.1", "3.12.4", ray.__version__, sys.version.split()[0]))


def test_ray_uploads_no_working_directory_under_uv_run(monkeypatch):
    monkeypatch.setattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    monkeypatch.setattr("ray._private.runtime_env.uv_runtime_env_hook._get_uv_run_cmdline", lambda: ["uv", "run", "x"])
    runtime_envs = []
    monkeypatch.setattr(ray, "init", lambda **_: runtime_envs.append(_maybe_modify_runtime_env({}, False)))
    with cluster.connect():
        assert runtime_envs == [{}]


def test_embedded_rays_token_is_not_sent_to_another_cluster(stub_ray):
    with use_token("users-token"), cluster.connect():
        assert os.environ["RAY_AUTH_TOKEN"] != "users-token"
        assert list(cluster.get_authorization_headers().values()) == ["Bearer users-token"]


class TestEmbedded:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def embedded():
        with cluster.connect():
            yield
        assert not ray.is_initialized()

    def test_a_pool_keeps_its_actors_and_hands_back_errors(self):
        def fail(error):
            raise error

        with actors.Pool(1) as pool:
            rounds = [dict(pool.spread(lambda x, k=k: (x * k, os.getpid()), range(20))) for k in (2, 3)]
            assert [found[7][0] for found in rounds] == [14, 21]
            assert [sorted(found) for found in rounds] == [list(range(20))] * 2
            assert len({pid for found in rounds for _, pid in found.values()}) == 1
            for error in BidrayError("mine"), FileNotFoundError(2, "gone"):
                with pytest.raises(type(error)) as caught:
                    list(pool.spread(fail, [error]))
                assert (type(caught.value), caught.value.args) == (type(error), error.args)

    def test_work_that_kills_every_actor_is_given_up(self, monkeypatch):
        monkeypatch.setattr(actors, "MAX_ATTEMPTS", 2)
        with pytest.raises(BidrayError, match="died 2 times"):
            list(actors.spread(lambda _: os._exit(1), [0]))

    def test_an_address_is_not_dropped(self, tmp_path):
        with pytest.raises(BidrayError, match="address='auto' cannot be used while this process is connected to emb"):
            bidray.simulate(**TINY, address="auto", out=tmp_path)

    def test_requests_beyond_the_machine_fail_at_once(self, tmp_path):
        cluster.require([{"CPU": 1, "GPU": 0}], "little")
        with pytest.raises(BidrayError, match=r"a trial needs 1 CPU and 64 GPU and this machine has .*ask for less"):
            cluster.require([{"CPU": 1, "GPU": 64}], "a trial")
        with pytest.raises(BidrayError, match=r"--workers\) needs 2000 CPU"):
            bidray.simulate(days=100_000, workers=2000, out=tmp_path)

    def test_a_refused_simulation_frees_its_folder_and_other_pricing_gets_no_curves(self, tmp_path):
        with pytest.raises(BidrayError, match="cannot sit"):
            bidray.simulate(**TINY, seats=["fixed:1"] * 9, out=tmp_path)
        assert not bidray.simulate(**TINY, pricing="first-price", impressions=True, out=tmp_path)["has_curves"]
        assert sum(map(len, Dataset.open(tmp_path).scan_impressions([0, 1, 2]))) == 3 * 2000 * 8


def test_an_autoscaler_is_waited_for_only_if_it_can_deliver(tmp_path, cli):
    words = "simulate", "--days", 3 * PART, "--out", tmp_path / "out", *SMALL
    with ray_cluster(autoscaling=True) as found:
        refused = cli(*words, "--address", found.address, "--workers", 3, status=2, timeout=90)
        assert "needs 3 CPU, and the cluster has 0 CPU" in refused.stderr
        done = cli(*words, "--address", found.address, "--workers", 2, timeout=90)
    assert "waiting for its autoscaler" in done.stderr
    assert undisturbed(tmp_path / "plain", 3 * PART) in done.stdout
