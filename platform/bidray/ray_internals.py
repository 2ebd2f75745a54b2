"""Every use of Ray's private API by the cluster, actor and job modules. Review this module when upgrading Ray."""

import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants, services, utils
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.autoscaler._private.util import format_readonly_node_type
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.experimental.internal_kv import internal_kv_get_gcs_client

WORKER_SETUP_HOOK_VARIABLE = ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR


def init_driver(**options: Any) -> None:
    """Call `ray.init(**options)` without its `uv run` hook and its SIGTERM handlers."""
    with (
        # Under `uv run`, Ray would upload the working directory and install it again for each worker.
        patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # Ray's native handler prints a stack trace on SIGTERM, and its Python handler exits with status 15.
        patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        patch.object(utils, "set_sigterm_handler"),
    ):
        ray.init(logging_level=logging.ERROR, **options)


def init_embedded_driver(cpu_count: int, temporary_directory: str | None) -> None:
    """Start a single-node cluster without the processes that serve HTTP or contact other hosts."""
    with (
        # Even without a dashboard, the API server queries the cloud metadata addresses.
        patch.object(Node, "start_api_server"),
        patch.object(Node, "start_monitor"),  # the autoscaler
        # Ray's per-node agent then runs without its HTTP, job and metrics servers.
        patch.object(utils, "get_dashboard_dependency_error", return_value=ImportError()),
    ):
        init_driver(address="local", include_dashboard=False, num_cpus=cpu_count, _temp_dir=temporary_directory)


@contextmanager
def configure_private_loopback() -> Iterator[None]:
    """Make Ray bind to loopback, send no usage statistics and require a new random token."""
    variables = {
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this binds to loopback on Linux too
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # by default, workers yield to every other process on the machine
    }
    reset_token_cache = AuthenticationTokenLoader.instance().reset_cache
    with ExitStack() as stack:
        stack.callback(reset_token_cache)
        # `patch.dict` would clear and refill all of `os.environ` while other threads read it.
        for name, value in variables.items():
            stack.callback(_set_environment_variable, name, os.environ.get(name))
            os.environ[name] = value
        reset_token_cache()
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        yield


def _set_environment_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def get_cpu_quota() -> float | None:
    """Return the container's cgroup CPU limit, or None if it has none."""
    return utils._get_docker_cpus()


def get_session_directory() -> str:
    return ray._private.worker.global_worker.node.get_session_dir_path()


def list_agent_processes() -> list[Any]:
    """Return the `psutil.Process` of each child of the embedded raylet: its agents and its idle workers."""
    import psutil  # Ray puts its own copy on sys.path

    node = ray._private.worker.global_worker.node
    raylets = node.all_processes[ray_constants.PROCESS_TYPE_RAYLET] if node else []
    return [child for raylet in raylets for child in psutil.Process(raylet.process.pid).children()]


def resolve_gcs_address(address: str) -> set[tuple[Any, ...]]:
    """Return the socket addresses of HOST:PORT, where a loopback host means this node, as it does in `ray.init`."""
    host, _, port = str(services.canonicalize_bootstrap_address(address)).rpartition(":")
    return {info[4] for info in socket.getaddrinfo(host.strip("[]"), port)}


def is_placement_group_infeasible(group_id: str) -> bool:
    """Return whether the cluster's size is fixed, or its autoscaler has marked the placement group infeasible."""
    gcs = internal_kv_get_gcs_client()
    # With no autoscaler, Ray's monitor reports each node as a type of its own.
    report = gcs.internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS.encode(), namespace=None) or b""
    if format_readonly_node_type(ray.get_runtime_context().get_node_id()).encode() in report:
        return True
    state = GetClusterStatusReply.FromString(gcs.get_cluster_status()).autoscaling_state
    return any(group_id in request.details for request in state.infeasible_gang_resource_requests)


def get_authorization_headers() -> dict[str, str]:
    """Return the headers that carry the configured token. Raise `AuthenticationError` if there is none."""
    return get_auth_headers_if_auth_enabled({})


def create_job_client(address: str, headers: Mapping[str, str], send_request: Callable[..., Any]) -> Any:
    """Return a `JobSubmissionClient` whose HTTP requests go through `send_request(request)`.

    `request(**options)` makes one attempt, and passes `options` to `requests.request`.
    """
    from ray.dashboard.modules.dashboard_sdk import SubmissionClient
    from ray.job_submission import JobSubmissionClient

    class JobClient(JobSubmissionClient):
        def __init__(self) -> None:
            # JobSubmissionClient.__init__ would let RAY_ADDRESS and RAY_API_SERVER_ADDRESS override `address`.
            SubmissionClient.__init__(self, address, headers=dict(headers))
            self._check_connection_and_version("2.0")

        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            return send_request(partial(super()._do_request, method, endpoint, **options))

    return JobClient()
