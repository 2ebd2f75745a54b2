"""Cleanup that also happens after SIGKILL, by a child process that waits for EOF on a pipe from its parent.

The child runs this file as a script. Its argument is a directory to remove, if any; each line of its standard input is
the id and creation time of a process to kill.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def start_watchdog(directory: str | None) -> Iterator[Callable[[Any], None]]:
    """Yield `watch(process)`. If this process dies inside the block, kill each watched one and remove `directory`."""
    command = [sys.executable, "-P", __file__, *filter(None, [directory])]
    # In a new session, the watchdog does not receive signals sent to this process group.
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    ) as watchdog:

        def watch(process: Any) -> None:
            assert watchdog.stdin
            watchdog.stdin.write(f"{process.pid} {process.create_time()}\n".encode())

        try:
            yield watch
        finally:
            watchdog.kill()


@contextmanager
def create_temporary_directory(prefix: str) -> Iterator[str]:
    """Yield a new directory that is removed when the block ends or this process is killed."""
    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as directory, start_watchdog(directory):
        yield directory


def _kill_processes(lines: list[str]) -> None:
    import ray  # noqa: F401  (puts its copy of psutil on sys.path)

    import psutil  # isort: skip

    for pid, creation_time in map(str.split, lines):
        with suppress(psutil.Error):
            process = psutil.Process(int(pid))
            if process.create_time() == float(creation_time):  # otherwise the id has been reused
                process.kill()


if __name__ == "__main__":
    if process_lines := sys.stdin.readlines():
        _kill_processes(process_lines)
    for path in sys.argv[1:]:
        shutil.rmtree(path, ignore_errors=True)
