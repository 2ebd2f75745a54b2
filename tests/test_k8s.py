"""What can be checked of k8s/ with no Kubernetes programs. `make k8s-check` does the rest."""

import shlex
from pathlib import Path

import pytest
import yaml

from bidray.jobs.entry import option_values
from bidray.jobs.shipping import check_command
from bidray_algos.registry import find_algorithm

ROOT = Path(__file__).parents[1]


def documents(kind):
    found = (item for file in sorted(ROOT.glob("k8s/**/*.yaml")) for item in yaml.safe_load_all(file.read_text()))
    return [item for item in found if item["kind"] == kind]


@pytest.mark.parametrize("store", [item["data"]["BIDRAY_STORE"] for item in documents("ConfigMap")])
def test_the_real_cli_takes_each_entrypoint_and_the_jobs_chain(store):
    lines = [shlex.split(job["spec"]["entrypoint"].replace("$BIDRAY_STORE", store)) for job in documents("RayJob")]
    assert [line[0] for line in lines] == ["bidray"] * 3
    words = {line[1]: check_command(line) for line in lines}
    find_algorithm(words["train"][1])
    assert (ROOT / "tune_configs" / f"{words['sweep'][1]}.yaml").is_file()
    for name in ("train", "sweep"):
        assert option_values(words[name], ("--data",)) == option_values(words["simulate"], ("--out",))
        assert option_values(words[name], ("--out",))[0].startswith(f"{store}/runs/")  # where TensorBoard looks


def test_the_cluster_names_the_ray_that_the_image_installs():
    (cluster,) = documents("RayCluster")
    assert f"ray=={cluster['spec']['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
