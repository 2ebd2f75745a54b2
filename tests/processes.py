"""Commands that run in the background, and a way to stop a simulation at a known point."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import ray  # noqa: F401  (puts its copy of psutil on the path)

import psutil  # isort: skip
from bidray.policies import guest
from bidray_envs import dataset
from bidray_envs.market import load_market, plan_parts, simulate_part
from bidray_envs.settings import parse_overrides
from bidray_envs.storage import Location

BIDRAY = [sys.executable, "-m", "bidray"]
SMALL = ["volume=2000", "advertisers=8", "ticks=12"]
MARKET = load_market("sparse", parse_overrides(SMALL))
PART = len(plan_parts(MARKET, 1_000)[0])  # days

GATED = """
import os
import time
from pathlib import Path

import numpy as np

HERE = Path({folder!r})


class Gated:
    \"\"\"Bids its target. While the gate is shut, each process stops on its second part and leaves its id.\"\"\"

    parts = 0

    def reset(self, campaigns):
        self.target, Gated.parts = campaigns.target, Gated.parts + 1
        while self.parts > 1 and (HERE / "shut").exists():
            (HERE / f"{{os.getpid()}}.pid").touch()
            time.sleep(0.05)

    def act(self, observation):
        return np.array(self.target, float)
"""


def tool(name):
    """A program from `make tools` or the PATH, or None."""
    return shutil.which(name, path=Path(__file__).parents[1] / ".tools" / "bin") or shutil.which(name)


def list_commands(group, *names):
    """Yield (names, command) for each command below a typer group."""
    for name, command in group.commands.items():
        yield from list_commands(command, *names, name) if hasattr(command, "commands") else [((*names, name), command)]


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return value


class Gate:
    """A policy for `--seat` that holds the simulator actors in mid-run until it is opened."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "gated.py").write_text(GATED.format(folder=str(folder)))
        (folder / "shut").touch()
        self.policy = f"{folder / 'gated.py'}:Gated"

    def held(self, count, command=None):
        """Wait until `count` processes have arrived, and return those that still live."""

        def arrived():
            assert command is None or command.poll() is None, command.stderr.read()
            return len(list(self.folder.glob("*.pid"))) >= count

        wait_for(arrived)
        return [psutil.Process(pid) for file in self.folder.glob("*.pid") if psutil.pid_exists(pid := int(file.stem))]

    def open(self):
        (self.folder / "shut").unlink()


@contextmanager
def running(*words, before=(), **options):
    """The real command in a process group of its own, as a terminal starts it."""
    command = subprocess.Popen(
        [*before, *BIDRAY, *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )
    with command:
        try:
            yield command
        finally:
            if command.poll() is None:
                os.killpg(command.pid, signal.SIGKILL)


def all_ended(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def on_private_disk(folder: Path, size: str, script: str):
    """Run a shell script that alone sees a disk of `size` at `folder`."""
    mount = f"mount -t tmpfs -o size={size} tmpfs {shlex.quote(str(folder))}"
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else []), "sh", "-c"]
    folder.mkdir()
    if sys.platform != "linux" or subprocess.run([*unshare, mount], capture_output=True).returncode:
        pytest.skip("this machine does not allow a private mount")
    return subprocess.run([*unshare, f"{mount} && {{ {script}; }}"], capture_output=True, text=True)


def shell(*words):
    return shlex.join([*BIDRAY, *map(str, words)])


def undisturbed(folder, days, seats=()):
    """The fingerprint of `SMALL` days simulated right here, with no Ray."""
    market, root = MARKET, Location.of(folder)
    parts = [
        simulate_part(market, 0, block, root, curves=True, impressions=False, guests=[guest(s, market) for s in seats])
        for block in plan_parts(market, days)
    ]
    manifest = dataset.Manifest(origin="simulated", settings={}, ticks=market.ticks, has_curves=True)
    return dataset.finish(root, manifest, parts).fingerprint()
