"""Training on embedded Ray: several learners, and Tune's own Tuner."""

import hashlib
import os
from ipaddress import ip_address

import numpy as np
import pytest
import torch
from ray import tune
from safetensors.torch import save

from bidray import BidrayError, cluster, train
from bidray_algos.bidding import BiddingModel
from bidray_algos.registry import ALGORITHMS, find_algorithm
from bidray_algos.rllib import OfflineAlgorithm, algorithm_class
from bidray_algos.rllib.learner import OfflineLearner
from processes import psutil
from toy_model import TOY, make_data

FIXED_DATA = [name for name in ALGORITHMS if name != "sorl"]
SMALL = {"batch_size": 4, "layers": 1, "width": 16, "heads": 2, "inner": 16}

pytestmark = pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two CPUs")


@pytest.fixture(scope="module", autouse=True)
def embedded_ray():
    with cluster.connect():
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("data"))


def assert_identical(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not np.array_equal(first[name], second[name])] == []


@pytest.fixture(scope="module")
def pair(data, small_dataset):
    """What two learners did on the toy, and then on a few updates of each bidding algorithm."""
    dataset = str(small_dataset)
    algorithm = algorithm_class(TOY)({"data": str(data), "num_learners": 2})
    on_each = algorithm._on_learners
    try:
        seen = {"results": [algorithm.train() for _ in range(4)]}
        seen["fingerprint"] = hashlib.sha256(save(algorithm.model.state_dict())).hexdigest()
        seen["weights"] = on_each(lambda learner: learner.module.get_state()["default_policy"])
        seen["next losses"] = on_each(lambda learner: learner.update(count=1)["losses"]["error"])
        processes = map(psutil.Process, on_each(lambda learner: os.getpid()))
        seen["listening"] = [[c.laddr.ip for c in p.net_connections() if c.status == "LISTEN"] for p in processes]

        def try_bidding(host, name):
            model_type = find_algorithm(name)
            config = OfflineAlgorithm.get_default_config()
            small = {key: size for key, size in SMALL.items() if key in model_type.settings_type.model_fields}
            config.update_from_dict({"algorithm": name, "data": dataset, "settings": small})
            config.facts, config.num_learners = model_type.describe(config.open_data()), 2
            learner = OfflineLearner(config=config, module_spec=config.get_default_rl_module_spec())
            learner._learner_index = torch.distributed.get_rank()
            learner.build()
            return learner.update(count=3)["losses"], learner.module.get_state()["default_policy"]

        bidding = [name for name in FIXED_DATA if issubclass(find_algorithm(name), BiddingModel)]
        seen["bidding"] = {name: on_each(lambda host, n=name: try_bidding(host, n)) for name in bidding}
    finally:
        algorithm.stop()
    return seen


def test_two_learners_on_different_batches_end_with_identical_weights(pair):
    assert_identical(*pair["weights"])
    assert len(set(pair["next losses"])) == 2


def test_two_learners_reach_one_learners_score(pair, data, tmp_path):
    alone = train(TOY, data, tmp_path / "run")["best"]["score"]
    assert max(result["validation/fit"] for result in pair["results"]) > alone - 0.005


def test_learners_listen_on_loopback_only(pair):
    for addresses in pair["listening"]:
        assert len(addresses) >= 2  # Ray's port and gloo's
        assert all(ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses


def test_every_bidding_algorithm_trains_in_parallel(pair):
    assert {"gave", "iql"} <= set(pair["bidding"])
    for name, ((first_losses, first), (second_losses, second)) in pair["bidding"].items():
        assert first_losses != second_losses, name
        assert_identical(first, second)


def test_a_killed_learner_is_replaced_and_the_weights_are_those_of_an_undisturbed_run(pair, data, tmp_path, capsys):
    (data / "at-40").write_text("kill -9 $PPID")
    run = train(TOY, data, tmp_path / "run", learners=2)
    assert "going on from update 30" in capsys.readouterr().err
    assert run["fingerprint"] == pair["fingerprint"]


def test_more_learners_than_cpus_are_refused_at_once(data, tmp_path):
    with pytest.raises(BidrayError, match="needs 1000 CPU"):
        train(TOY, data, tmp_path / "run", learners=1000)
    assert train(TOY, data, tmp_path / "run", updates=1)["status"] == "finished"  # the folder is still free


def test_tuner_takes_the_algorithm_and_reuses_its_actor(data, tmp_path):
    results = tune.Tuner(
        algorithm_class(TOY),
        param_space={"data": str(data), "seed": 3, "settings": {"offset": tune.grid_search([1.0, 0.0, -1.0])}},
        tune_config=tune.TuneConfig(metric="validation/fit", mode="max", reuse_actors=True, max_concurrent_trials=1),
        run_config=tune.RunConfig(storage_path=str(tmp_path / "tune"), verbose=0),
    ).fit()
    best = results.get_best_result()
    assert (results.num_errors, best.config["settings"]["offset"], best.metrics["timesteps_total"]) == (0, 0, 60)
    assert len({result.metrics["pid"] for result in results}) == 1
    assert best.metrics["loss/error"] == train(TOY, data, tmp_path / "run", seed=3)["history"][-1]["loss/error"]
    assert OfflineAlgorithm.from_checkpoint(best.checkpoint).evaluate() == {"fit": best.metrics["validation/fit"]}
