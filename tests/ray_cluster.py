"""A real Ray cluster on loopback, with token auth, in a process of its own."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from ray._raylet import AuthenticationTokenLoader

from processes import free_ports, psutil

HEAD = "ray.head.default"  # the type that the local node provider gives its head


@contextmanager
def use_token(token):
    """Make `token` the Ray token of this process and of its children."""
    reset_token_cache = AuthenticationTokenLoader.instance().reset_cache
    try:
        with patch.dict(os.environ, RAY_AUTH_TOKEN=token):
            reset_token_cache()
            yield
    finally:
        reset_token_cache()


@contextmanager
def ray_cluster(autoscaling=False):
    """Two nodes of one CPU; or a head with none, whose autoscaler may start one node of two."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks the cloud who hosts it
        token = secrets.token_hex(16)
        server = {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_worker_niceness": "0",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        command = [sys.executable, __file__, folder, *(["autoscaling"] if autoscaling else [])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            use_token(token),
            patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
            subprocess.Popen(command, env=os.environ | server, **pipes) as owner,
        ):
            try:
                found = json.loads(next(line for line in owner.stdout if line.startswith("{")))
                yield SimpleNamespace(**found, token=token, folder=Path(folder))
            finally:
                for process in [*psutil.Process(owner.pid).children(recursive=True), owner]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def _serve(folder, autoscaling=None):
    from ray.cluster_utils import Cluster

    gcs, dashboard, agent = free_ports(3)
    head = {"gcs_server_port": gcs, "dashboard_agent_listen_port": agent}
    head["_system_config"] = {"health_check_timeout_ms": 120_000}  # a busy machine is not a dead node
    if autoscaling:
        from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

        os.environ.update(
            RAY_enable_autoscaler_v2="1",
            RAY_CLOUD_INSTANCE_ID=FAKE_HEAD_NODE_ID,
            RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD_NODE_ID,
            RAY_NODE_TYPE_NAME=HEAD,
            RAY_FAKE_CLUSTER="1",
        )
        worker = {"CPU": 2, "object_store_memory": 80 << 20}
        config = {
            "cluster_name": "test",
            "max_workers": 1,
            "cluster_synced_files": [],
            "file_mounts": {},
            "auth": {},
            **{f"{kind}_commands": [] for kind in ("initialization", "setup", "head_setup", "worker_setup")},
            **{f"{kind}_start_ray_commands": [] for kind in ("head", "worker")},
            "provider": {
                "type": "external",  # this provider starts real nodes as local processes
                "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
                "gcs_address": f"127.0.0.1:{gcs}",
                "head_node_id": FAKE_HEAD_NODE_ID,
                "launch_multiple": True,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "head_node_type": HEAD,
            "available_node_types": {
                HEAD: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "worker": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": 1},
            },
        }
        Path(folder, "autoscaler.json").write_text(json.dumps(config))
        head |= {"num_cpus": 0, "include_dashboard": False, "autoscaling_config": f"{folder}/autoscaler.json"}
    else:
        head |= {"include_dashboard": True, "dashboard_port": dashboard, "dashboard_host": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    nodes = [cluster.head_node, *([] if autoscaling else [cluster.add_node()])]
    raylets = [node.all_processes["raylet"][0].process.pid for node in nodes]
    found = {"address": cluster.address, "url": f"http://127.0.0.1:{dashboard}", "raylets": raylets}
    print(json.dumps(found), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
