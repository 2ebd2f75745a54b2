"""A lock for object stores, which have none: an empty file that its holder keeps rewriting."""

import random
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bidray_envs.errors import BidrayError, StorageError
from bidray_envs.storage.location import Location

HEARTBEAT_SECONDS = 2.0
LEASE_SECONDS = 15.0


class OutputLockedError(BidrayError):
    """Another command holds the lock on an output."""

    @classmethod
    def for_output(cls, output: Location) -> OutputLockedError:
        return cls(f"another command is writing {output}; wait for it or choose another --out")


def is_lease(name: str, prefix: str) -> bool:
    return bool(re.fullmatch(re.escape(prefix) + "-[0-9a-f]{32}", name))


@contextmanager
def hold_lease(output: Location, directory: Location, prefix: str) -> Iterator[None]:
    """Lock `output` by a file `prefix-UUID` in `directory`. If the lease is lost, later writes under `output` raise."""
    lease_file = _acquire_lease(output, directory, prefix)
    is_released, is_lost = threading.Event(), threading.Event()

    def renew_lease() -> None:
        while not is_released.wait(HEARTBEAT_SECONDS):
            with suppress(StorageError):  # the next heartbeat tries again
                if not lease_file.exists():
                    is_lost.set()
                    return
                lease_file.touch()

    def require_lease(_relative_path: str) -> None:
        if is_lost.is_set():
            raise OutputLockedError(f"another command took over {output} while this one was stalled")

    heartbeat = threading.Thread(target=renew_lease, daemon=True)
    heartbeat.start()
    try:
        with output.hook_writes(require_lease):
            yield
    finally:
        is_released.set()
        heartbeat.join()
        with suppress(StorageError):  # it expires
            lease_file.remove()


def _acquire_lease(output: Location, directory: Location, prefix: str) -> Location:
    """Each attempt writes a new lease before it lists the others, so of two that overlap at least one sees the other.

    An attempt that sees another withdraws, and retries after a random delay. So only a holder ever rewrites a lease.
    Ages are measured on the store's clock.
    """
    first_mtimes: dict[str, int] = {}
    while True:
        lease_file = directory / f"{prefix}-{uuid.uuid4().hex}"
        lease_file.touch()
        entries = directory.list_entries()
        mtimes = {entry.base_name: entry.mtime_ns for entry in entries if is_lease(entry.base_name, prefix)}
        now = mtimes.pop(lease_file.name, None)
        if now is None:
            raise OutputLockedError.for_output(output)
        if not mtimes:
            return lease_file
        lease_file.remove()
        for name, mtime in mtimes.items():
            if first_mtimes.setdefault(name, mtime) != mtime:
                raise OutputLockedError.for_output(output)
            if now - mtime > LEASE_SECONDS * 1e9:
                (directory / name).remove()
        time.sleep(random.SystemRandom().uniform(0, HEARTBEAT_SECONDS / 2))  # a seeded generator would keep the tie
