import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import requests
import yaml

import bidray
from bidray import jobs, runs
from bidray.jobs import shipping
from bidray_envs.errors import BidrayError
from bidray_envs.storage import Location
from processes import PART, SMALL, Gate, all_ended, on_private_disk, psutil, running, shell, undisturbed, wait_for
from ray_cluster import ray_cluster
from s3 import ENVIRONMENT, WEED, s3_server

EXAMPLE = Path(__file__).parents[1] / "examples" / "algorithm.py:WeightedCloning"
QUICK = "updates=20", "validations=1"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """S3 where its server is installed, and otherwise a shared folder."""
    folder = tmp_path_factory.mktemp("store")
    with s3_server(folder) if WEED else nullcontext(lambda: folder) as new_folder:
        yield Location.of(new_folder())


@pytest.fixture(scope="module")
def two_nodes(store):
    with ray_cluster() as found:
        yield found


def test_simulate_train_and_sweep_run_as_jobs(two_nodes, store, tmp_path, cli):
    gate, data, url = Gate(tmp_path / "gate"), store / "data", two_nodes.url
    days = 6 * PART
    (tmp_path / "my market.yaml").write_text("\n".join(SMALL).replace("=", ": "))
    words = "simulate", "--market", "my market.yaml", "--seat", "gate/gated.py:Gated", "--days", days, "--out", data
    with running("submit", "--address", url, "--json", "--", *words, "--json", cwd=tmp_path) as command:
        actors = gate.held(2, command)
        assert {actor.ppid() for actor in actors} == set(two_nodes.raylets)
        gate.open()
        printed, log = command.communicate()
    assert json.loads(printed)["result"]["fingerprint"] == undisturbed(tmp_path / "plain", days, [gate.policy])
    assert f"simulating days: {days} of {days}" in log

    words = "train", EXAMPLE, "--data", data, "--out", store / "run", *QUICK, "--json"
    trained = bidray.submit(words, address=url)
    assert trained["status"] == "SUCCEEDED", trained["message"]
    assert trained["result"]["updates"] == 20 and "bidray_job/files/" in trained["result"]["algorithm"]
    assert runs.run_summary(store / "run")["fingerprint"] == trained["result"]["fingerprint"]

    sweep = {"algorithm": "iql", "search": "grid", "seeds": 1, "retrain": 0, "space": {"expectile": [0.6, 0.8]}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(sweep))
    words = "sweep", tmp_path / "mine.yaml", "--data", data, "--out", store / "sweep", *QUICK, "--json"
    swept = bidray.submit(words, address=url)["result"]
    assert sorted(trial["config"]["expectile"] for trial in swept["trials"] if trial["score"] > 0) == [0.6, 0.8]

    listed = cli("jobs", "list", "--address", url, "--json")["jobs"]
    assert [(job["command"].split()[0], job["exit_code"]) for job in listed[-3:]] == [
        (name, 0) for name in ("simulate", "train", "sweep")
    ]
    records = requests.get(f"{url}/api/jobs/", headers={"Authorization": f"Bearer {two_nodes.token}"}).text
    public = records + "".join(jobs.logs(job["id"], address=url)["logs"] for job in listed)
    assert "bidray-sweep" in records
    assert two_nodes.token not in public and ENVIRONMENT["AWS_SECRET_ACCESS_KEY"] not in public


def test_a_wrong_token_is_refused(two_nodes, tmp_path, cli):
    env = {**os.environ, "RAY_AUTH_TOKEN": "not-the-token"}
    words = "submit", "--address", two_nodes.url, "--", "simulate", "--days", 1, "--out", tmp_path
    (line,) = cli(*words, status=2, env=env).stderr.splitlines()
    assert "refused the token" in line and "RAY_AUTH_TOKEN" in line and "not-the-token" not in line


def test_a_job_names_what_the_cluster_lacks_and_its_status_comes_back(two_nodes, tmp_path, cli, monkeypatch, capsys):
    words = "train", "iql", "--data", tmp_path / "nowhere; echo $HOME", "--out", tmp_path / "run"
    failed = cli("submit", "--address", two_nodes.url, "--", *words, status=2)
    assert f"error: the cluster has nothing at {tmp_path}/nowhere; echo $HOME;" in failed.stdout

    monkeypatch.setattr(shipping, "needs", lambda: {"python": ["python>=4"], "packages": ["ray<2", "absent-thing>1"]})
    assert bidray.submit(words, address=two_nodes.url)["exit_code"] == 2
    python = ".".join(map(str, sys.version_info[:3]))
    log = capsys.readouterr().out
    assert f"lacks python>=4 (has {python}), ray<2 (has 2." in log and "absent-thing>1 (not installed)" in log


def test_a_folder_that_workers_cannot_see_fails_at_once(two_nodes, tmp_path):
    command = shell("simulate", "--days", 1, "--address", two_nodes.address, "--out", tmp_path / "disk" / "out")
    done = on_private_disk(tmp_path / "disk", "1m", command)
    assert done.returncode == 2
    assert f"cannot see {tmp_path}/disk/out (it is not there); use a mount" in done.stderr


def test_a_cluster_of_fixed_size_refuses_what_it_cannot_hold(two_nodes, tmp_path, cli):
    words = "simulate", "--days", 99, "--workers", 3, "--address", two_nodes.address, "--out", tmp_path
    assert "needs 3 CPU, and the cluster has 2 CPU" in cli(*words, status=2, timeout=60).stderr


def test_a_stopped_job_resumes_and_outlives_a_node(two_nodes, tmp_path, cli):
    """The last to use the cluster, since it leaves one node."""
    gate, url = Gate(tmp_path / "gate"), two_nodes.url
    words = ["simulate", "--days", 8 * PART, "--seat", gate.policy, "--out", tmp_path / "out", *SMALL]
    job = cli("submit", "--address", url, "--no-wait", "--", *words).stdout.strip()
    first = gate.held(2)
    assert jobs.status(job, address=url)["status"] == "RUNNING"
    assert cli("jobs", "stop", job, "--address", url, "--json")["status"] == "STOPPED"
    with pytest.raises(BidrayError, match="no job 'what/ever'"):
        jobs.status("what/ever", address=url)
    wait_for(lambda: all_ended(first))

    job = bidray.submit([*words, "--resume"], address=url, wait=False)["id"]
    gate.held(4)
    raylet = psutil.Process(two_nodes.raylets[1])
    for process in [raylet, *raylet.children(recursive=True)]:
        process.kill()
    gate.open()
    log = cli("jobs", "logs", job, "--follow", "--address", url).stdout
    assert "another takes over its work" in log
    assert undisturbed(tmp_path / "plain", 8 * PART, [gate.policy]) in log


@pytest.mark.parametrize(
    ("command", "address", "message"),
    [
        ("", "http://127.0.0.1:9", "no command"),
        ("simulat", "http://127.0.0.1:9", "did you mean 'simulate'"),
        ("simulate --days many --out x", "http://127.0.0.1:9", "Invalid value for '--days'"),
        ("simulate --days 1 --days 2 --out x", "http://127.0.0.1:9", "--days was given 2 times"),
        ("simulate --days 1", "http://127.0.0.1:9", "Missing option '--out'"),
        ("simulate --days 1 --out x --address=auto", "http://127.0.0.1:9", "takes no --address"),
        ("simulate --days 1 --out s3://key:secret@bucket/x", "http://127.0.0.1:9", "holds credentials"),
        ("simulate --days 1 --out x", "http://user:secret@127.0.0.1:9", "holds credentials"),
        ("simulate --days 1 --out x", "127.0.0.1:9", "must be the URL"),
        ("simulate --days 1 --out x", "http://127.0.0.1:9", "does not answer"),
    ],
)
def test_mistakes_are_refused_before_anything_is_sent(command, address, message):
    with pytest.raises(BidrayError, match=message) as caught:
        bidray.submit(command, address=address)
    assert "secret" not in str(caught.value)
