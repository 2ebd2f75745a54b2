"""`make k8s-check`: strict dry runs of k8s/ on a real kube-apiserver with KubeRay's CRDs. No pod is run."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path

import pytest
import yaml

from processes import free_ports, tool, wait_for

ROOT = Path(__file__).parents[1]
CRDS = Path(os.environ.get("KUBERAY_CRDS") or ROOT.parent / "shared" / "data" / "kuberay-crds")
KINDS = ("RayCluster", "RayJob")
TARGETS = ["base", *sorted(str(path.relative_to(ROOT / "k8s")) for path in ROOT.glob("k8s/[oj]*/*"))]


def program(name):
    return tool(name) or pytest.fail(f"{name} is not installed; run `make tools`")


def build(target):
    built = subprocess.run([program("kustomize"), "build", ROOT / "k8s" / target], capture_output=True, text=True)
    assert (built.returncode, built.stderr) == (0, "")
    return list(yaml.safe_load_all(built.stdout))


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    """A function from objects to the server's complaints."""
    crds = [CRDS / f"ray.io_{name}.yaml" for name in ("rayclusters", "rayjobs")]
    assert all(map(Path.is_file, crds)), "set KUBERAY_CRDS to ray-operator/config/crd/bases of KubeRay 1.7"
    folder, token, (etcd, peer, port) = tmp_path_factory.mktemp("k8s"), secrets.token_hex(16), free_ports(3)
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "certs/apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))

    def kubectl(*words, objects=()):
        command = [program("kubectl"), f"--kubeconfig={folder / 'config'}", f"--cache-dir={folder / 'cache'}", *words]
        return subprocess.run(command, input=yaml.safe_dump_all(objects), capture_output=True, text=True)

    with ExitStack() as stack:

        def start(name, **options):
            flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            stack.callback(stack.enter_context(subprocess.Popen([program(name), *flags], stdout=log, stderr=log)).kill)

        store = f"http://127.0.0.1:{etcd}"
        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=f"http://127.0.0.1:{peer}",
        )
        start(
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            cert_dir=folder / "certs",
            endpoint_reconciler_type="none",
            service_cluster_ip_range="10.96.0.0/24",
            service_account_issuer="https://localhost",
            service_account_key_file=folder / "key",
            service_account_signing_key_file=folder / "key",
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
        )
        wait_for(lambda: kubectl("get", "--raw=/readyz").returncode == 0)
        kubectl("apply", "--server-side", *(f"--filename={crd}" for crd in crds)).check_returncode()
        wait_for(lambda: all(f'"{kind}"' in kubectl("get", "--raw=/apis/ray.io/v1").stdout for kind in KINDS))
        kubectl("apply", f"--filename={ROOT / 'k8s/base/namespace.yaml'}").check_returncode()
        kubectl("create", "serviceaccount", "default", "--namespace=bidray").check_returncode()

        def complaints(objects):
            strict = "--dry-run=server", "--validate=strict", "--warnings-as-errors"
            done = kubectl("apply", *strict, "--filename=-", objects=objects)
            assert done.returncode or done.stdout.count("(server dry run)") == len(objects)
            return done.stderr if done.returncode else None

        yield complaints


def pods(objects):
    """The pods that the templates become, since Pod Security does not look inside custom resources."""
    templates = []
    for item in deepcopy(objects):
        spec = item.get("spec")
        if item["kind"] == "RayCluster":
            head = spec["headGroupSpec"]["template"]
            security = spec["autoscalerOptions"].get("securityContext")
            image = head["spec"]["containers"][0]["image"]
            head["spec"]["containers"].append({"name": "autoscaler", "image": image, "securityContext": security})
            templates.append(head)
            for group in spec["workerGroupSpecs"]:
                ray = group["template"]["spec"]["containers"][0]
                waiter = {key: ray[key] for key in ("image", "securityContext", "volumeMounts") if key in ray}
                group["template"]["spec"]["initContainers"] = [{"name": "wait-gcs-ready", **waiter}]
                templates.append(group["template"])
        elif item["kind"] == "RayJob":
            templates.append(spec["submitterPodTemplate"])
        elif item["kind"] == "Deployment":
            templates.append(spec["template"])
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {**template.get("metadata", {}), "name": f"derived-{index}", "namespace": "bidray"},
            "spec": template["spec"],
        }
        for index, template in enumerate(templates)
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_the_server_takes_every_object_and_pod(dry_run, target):
    objects = build(target)
    assert pods(objects)
    assert dry_run(objects + pods(objects)) is None


@pytest.mark.parametrize("target", TARGETS)
def test_rules_that_the_server_does_not_know(target):
    objects = build(target)
    made = {(item["kind"], item["metadata"]["name"]) for item in objects}
    for item in objects:
        spec = item.get("spec")
        if item["kind"] == "RayJob":
            assert len(item["metadata"]["name"]) <= 47
            assert spec["clusterSelector"] == {"ray.io/cluster": "bidray"}
            assert not spec.keys() & {"backoffLimit", "suspend", "ttlSecondsAfterFinished"}
        elif item["kind"] == "RayCluster":
            groups = spec["workerGroupSpecs"]
            assert [group["groupName"] for group in groups] == (["cpu", "gpu"] if "gpu" in target else ["cpu"])
            assert all(group["minReplicas"] <= group["replicas"] <= group["maxReplicas"] for group in groups)
    for pod in pods(objects):
        assert all(container["image"] != "bidray" for container in pod["spec"]["containers"])  # the component set it
        assert ({"secretRef": {"name": "bidray-s3"}} in pod["spec"]["containers"][0]["envFrom"]) == ("s3" in target)
        for volume in pod["spec"].get("volumes", []):
            if claim := volume.get("persistentVolumeClaim"):
                assert ("PersistentVolumeClaim", claim["claimName"]) in made


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda spec: spec.update(rayVersoin="2"), "unknown field"),
        (lambda spec: spec["authOptions"].update(mode="password"), "Unsupported value"),
        (lambda spec: spec["autoscalerOptions"].pop("securityContext"), "PodSecurity"),
        (lambda spec: spec["workerGroupSpecs"][0]["template"]["spec"].pop("volumes"), "Not found"),
    ],
)
def test_planted_faults_are_caught(dry_run, fault, complaint):
    (cluster,) = (item for item in build("base") if item["kind"] == "RayCluster")
    fault(cluster["spec"])
    assert complaint in dry_run([cluster, *pods([cluster])])
