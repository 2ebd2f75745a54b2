"""The one place where Ray is started or joined, and the checks that a cluster can do the work asked of it."""

import os
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from bidray import console, ray_internals
from bidray.watchdog import start_watchdog
from bidray_envs.errors import BidrayError, brief
from bidray_envs.storage import LOCK, Location, is_transient

PACKAGES = ("bidray", "bidray_algos", "bidray_envs")
JOB_MARK = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # Ray sets it for the entrypoint of a submitted job
TOKEN_FIX = "put the cluster's token in RAY_AUTH_TOKEN, or its file in RAY_AUTH_TOKEN_PATH"
CONNECT_SECONDS = 5

Bundle = dict[str, float]


@dataclass
class _Connection:
    """This process's one connection to Ray, shared by the `connect` blocks of all threads."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    cleanup: ExitStack = field(default_factory=ExitStack)  # empty if the caller ran `ray.init`
    reference_count: int = 0
    is_embedded: bool = False
    user_headers: dict[str, str] | None = None  # the user's token, while embedded Ray's token replaces it


_connection = _Connection()


def shipped_code() -> dict[str, Any]:
    """The runtime environment that runs this installation's bidray on a cluster.

    numba's cache goes along: it is keyed by source, version and CPU, and saves like nodes the compilation.
    """
    specs = filter(None, map(find_spec, PACKAGES))
    return {"py_modules": [os.path.dirname(spec.origin or "") for spec in specs], "excludes": ["*.pyc"]}


@contextmanager
def connect(address: str | None = None) -> Iterator[None]:
    """Have Ray for the length of the block: the cluster at `address`, or one embedded in this process.

    Where Ray is already connected, and in a submitted job, the surrounding cluster is used, and an `address` of another
    cluster is an error. A connection made here closes when the last block of any thread ends.
    """
    if address is not None:
        _check_address(address)
    with _connection.lock:
        is_new_connection = not ray.is_initialized()
        if is_new_connection:
            _open_connection(address)
        _connection.reference_count += 1
    try:
        if address is not None and (not is_new_connection or JOB_MARK in os.environ):
            _require_same_cluster(address)
        yield
    finally:
        with _connection.lock:
            _connection.reference_count -= 1
            if not _connection.reference_count:
                _connection.cleanup.close()


def _open_connection(address: str | None) -> None:
    with ExitStack() as stack:
        if JOB_MARK in os.environ:
            _join("auto", None, stack)
        elif address is not None:
            _join(address, shipped_code(), stack)
        else:
            _embed(stack)
        _connection.cleanup.push(stack.pop_all())


def _require_same_cluster(address: str) -> None:
    current_address = ray.get_runtime_context().gcs_address
    if address == "auto":
        is_same = not _connection.is_embedded
    else:
        is_same = bool(ray_internals.resolve_gcs_address(address) & ray_internals.resolve_gcs_address(current_address))
    if not is_same:
        current = "embedded Ray" if _connection.is_embedded else f"the cluster at {current_address}"
        raise BidrayError(
            f"address={address!r} cannot be used while this process is connected to {current}; omit address, or close"
            " that connection first"
        )


def get_authorization_headers() -> dict[str, str]:
    """Return the headers that carry the user's token, never the token of embedded Ray."""
    with _connection.lock:
        if not _connection.is_embedded:
            return ray_internals.get_authorization_headers()
        if _connection.user_headers is None:
            raise AuthenticationError("no token is configured")
        return _connection.user_headers


def count_usable_cpus() -> int:
    """Return the CPUs that the affinity mask and the cgroup quota allow. A quota below one CPU counts as 1."""
    affinity_count = os.process_cpu_count() or 1
    return max(1, int(min(affinity_count, ray_internals.get_cpu_quota() or affinity_count)))


def _embed(stack: ExitStack) -> None:
    """Start Ray on loopback with a token of its own, and have `stack` end it."""
    _connection.user_headers = None
    with suppress(AuthenticationError):
        _connection.user_headers = ray_internals.get_authorization_headers()
    stack.enter_context(ray_internals.configure_private_loopback())
    stack.callback(setattr, _connection, "is_embedded", False)
    _connection.is_embedded = True
    directory = None
    if "RAY_TMPDIR" not in os.environ:  # not under TMPDIR, which can be too long for Ray's socket paths
        scratch = tempfile.TemporaryDirectory(prefix="bidray-", dir="/tmp", ignore_cleanup_errors=True)
        directory = stack.enter_context(scratch)
    watch_process = stack.enter_context(start_watchdog(directory))
    shutdown_done = threading.Event()
    stack.callback(shutdown_done.set)
    stack.callback(ray.shutdown, wait_for_processes=True)
    try:
        start_ray = partial(ray_internals.init_embedded_driver, count_usable_cpus(), directory)
        _call_in_long_lived_thread(start_ray, shutdown_done)
    except Exception as error:  # a start that times out raises nothing narrower
        cause = str(error).partition(". ")[0]
        raise BidrayError(
            f"Ray did not start ({cause}); retry when the machine is less busy, or set RAY_TMPDIR to keep its logs"
        ) from error
    for process in ray_internals.list_agent_processes():  # they outlive a killed raylet by 60 s
        watch_process(process)


def _call_in_long_lived_thread(function: Callable[[], None], may_exit: threading.Event) -> None:
    """Call `function` in a thread that lives until `may_exit` is set.

    Linux kills Ray's processes when the thread that started them exits, even if other threads still use them.
    """
    if threading.current_thread() is threading.main_thread():
        function()
        return
    future = Future[None]()

    def call_and_wait() -> None:
        try:
            function()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)
        may_exit.wait()

    threading.Thread(target=call_and_wait, name="bidray-ray-owner", daemon=True).start()
    future.result()


def _check_address(address: str) -> None:
    """Refuse at once an address that Ray would retry for minutes."""
    if address == "auto":
        return
    if "://" in address:
        raise BidrayError("--address takes HOST:PORT or auto; for a URL use `bidray submit --address URL -- COMMAND`")
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("expected HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise BidrayError(f"no Ray cluster answers at {address} ({error}); check --address") from None


def _join(address: str, runtime_env: dict[str, Any] | None, stack: ExitStack) -> None:
    stack.callback(ray.shutdown)
    try:
        ray_internals.init_driver(address=address, runtime_env=runtime_env)
    except AuthenticationError:
        raise BidrayError(f"the cluster at {address} refused the token; {TOKEN_FIX}") from None
    except (ConnectionError, RuntimeError) as error:
        if str(error).startswith("Version mismatch"):
            cause, fix = brief(error), "install the same Ray and Python versions on both"
        else:
            cause, fix = str(error).partition("\n")[0], "run this on one of its nodes, or use `bidray submit`"
        raise BidrayError(f"cannot join the cluster at {address} ({cause}); {fix}") from None


def nodes() -> dict[str, Bundle]:
    """The total resources of each live node, by its id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _fits(bundles: Sequence[Bundle], totals: Sequence[Bundle]) -> bool:
    """Whether placing each bundle, largest first, on the first node with room places them all."""
    free = [dict(total) for total in totals]
    for bundle in sorted(bundles, key=lambda bundle: (bundle.get("GPU", 0), bundle.get("CPU", 0)), reverse=True):
        node = next((node for node in free if all(node.get(key, 0) + 1e-6 >= bundle[key] for key in bundle)), None)
        if node is None:
            return False
        node.update({key: node.get(key, 0) - amount for key, amount in bundle.items()})
    return True


def _amounts(bundles: Sequence[Bundle], keys: Sequence[str]) -> str:
    return " and ".join(f"{sum(bundle.get(key, 0) for bundle in bundles):g} {key}" for key in keys)


def require(bundles: Sequence[Bundle], what: str) -> None:
    """Return once the cluster is large enough to hold all `bundles` at the same time, each on one node.

    If it is not, its autoscaler is asked: this waits for nodes that can come, and fails if none can.
    """
    bundles = [kept for bundle in bundles if (kept := {key: size for key, size in bundle.items() if size > 0})]
    totals = list(nodes().values())
    if _fits(bundles, totals):
        return
    keys = sorted({key for bundle in bundles for key in bundle})
    need = f"{what} needs {_amounts(bundles, keys)}"
    if _connection.is_embedded:
        have = f"this machine has {_amounts(totals, keys)}"
        raise BidrayError(f"{need} and {have}; ask for less, or run on a cluster with --address or `bidray submit`")
    have, announced = f"the cluster has {_amounts(totals, keys)}", False
    group = ray.util.placement_group(bundles)
    try:
        while not _fits(bundles, list(nodes().values())) and not group.wait(0.5):
            if ray_internals.is_placement_group_infeasible(group.id.hex()):
                largest = {key: max(total.get(key, 0) for total in totals) for key in keys}
                raise BidrayError(
                    f"{need}, and {have} (at most {_amounts([largest], keys)} a node) and cannot grow to hold that;"
                    " ask for less, or add nodes or raise the autoscaler's limits"
                )
            if not announced:
                announced = True
                console.note(f"{need} and {have}; waiting for its autoscaler to add nodes")
    finally:
        ray.util.remove_placement_group(group)


def _entries(uri: str) -> set[str] | str:
    """The names in a folder, or a file's own name, as this node sees them; or the reason why it sees none."""
    try:
        location = Location.of(uri)
        if not location.exists():
            return "it is not there"
        if location.is_file():
            return {location.name}
        return {name for name in location.listing() if name == LOCK or not is_transient(name)}
    except (BidrayError, OSError) as error:
        return str(error).splitlines()[0]


def on_workers[Answer](function: Callable[[Any], Answer], argument: Any) -> dict[str, Answer]:
    """`function(argument)` from each other node that can take work, by the node's name. Waits for one such node."""
    if _connection.is_embedded:
        return {}
    require([{"CPU": 1}], "the work")
    here, remote = ray.get_runtime_context().get_node_id(), ray.remote(num_cpus=0, max_retries=0)(function)
    asked = {
        f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})": remote.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(argument)
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU") and node["NodeID"] != here
    }
    answers = {}
    for node, answer in asked.items():
        try:
            answers[node] = ray.get(answer)
        except RayTaskError as error:
            raise BidrayError(f"node {node} cannot run bidray ({error.cause!r:.200}); install it there") from None
        except RayError:
            continue  # a node that has just died takes no work
    return answers


def require_visible(location: Location, called: Location | None = None) -> None:
    """Fail unless every node that can take work sees what this process sees at `location`.

    Call it for an output inside `claim`, which makes the folder and leaves a file in it.
    """
    if _connection.is_embedded or not ray.is_initialized() or isinstance(expected := _entries(str(location)), str):
        return
    with connect():  # the connection may be another thread's, which could close it meanwhile
        entries_by_node = on_workers(_entries, str(location))
    for node, seen in entries_by_node.items():
        if isinstance(seen, str) or not expected <= seen:
            cause = seen if isinstance(seen, str) else "it has other files there"
            raise BidrayError(
                f"node {node} cannot see {called or location} ({cause}); use a mount that every node has at the same"
                " path, or an object store URI with credentials on every node"
            )
