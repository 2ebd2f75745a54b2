"""Exclusive use of an output directory by one command."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from filelock import FileLock, Timeout

from bidray_envs.errors import BidrayError, translate_os_errors
from bidray_envs.storage.journal import JOURNAL, Journal
from bidray_envs.storage.lease import OutputLockedError, hold_lease, is_lease
from bidray_envs.storage.location import TEMPORARY_NAME, Location

LOCK = ".lock"


def is_transient(name: str) -> bool:
    """Whether a directory's entry is a lock, a journal or a temporary file, and so no part of its content."""
    return name in (LOCK, JOURNAL) or is_lease(name, LOCK) or bool(TEMPORARY_NAME.fullmatch(name))


def claim(out: Location, resume: bool = False) -> AbstractContextManager[None]:
    """Lock the output directory `out` for one command. Unless resuming, it must be new or empty."""
    return lock_output(out, may_have_content=lambda: resume)


@contextmanager
def lock_output(directory: Location, may_have_content: Callable[[], bool]) -> Iterator[None]:
    """Lock `directory`, and delete the temporary and uncommitted files that killed commands left there."""

    def require_available() -> None:
        if directory.is_file():
            raise BidrayError(f"{directory} already exists and is a file; --out must name a directory")
        if not may_have_content() and (name := _find_content(directory)):
            raise BidrayError(f"{directory} already exists and contains {name}; choose another --out")

    require_available()
    with _hold_file_lock(directory) if directory.is_local else hold_lease(directory, directory, LOCK):
        require_available()  # another command may have finished since
        Journal(directory).roll_back()
        directory.remove_drafts()
        yield


def _find_content(directory: Location) -> str | None:
    """The name of an entry of `directory` that is not transient, nor a mere directory marker of an object store."""
    for entry in directory.list_entries():
        name = entry.base_name
        if not is_transient(name) and (directory.is_local or entry.is_file or (directory / name).list_files()):
            return name
    return None


@contextmanager
def _hold_file_lock(directory: Location) -> Iterator[None]:
    directory.create_directory()
    lock = FileLock((directory / LOCK).path, timeout=0)
    with translate_os_errors("write to", directory):
        try:
            lock.acquire()
        except Timeout:
            raise OutputLockedError.for_output(directory) from None
    try:
        yield
    finally:
        lock.release()
