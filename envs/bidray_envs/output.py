"""Outputs that overwrite nothing, and are either written whole or left as they were found."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import override

from bidray_envs.errors import BidrayError, StorageError, translate_os_errors
from bidray_envs.storage import LOCK, Location
from bidray_envs.storage.journal import Journal
from bidray_envs.storage.lease import OutputLockedError, hold_lease
from bidray_envs.storage.location import MAX_STEM_LENGTH, TEMPORARY_NAME
from bidray_envs.storage.output_lock import lock_output


def new_file(file: Location) -> Location:
    """`file`, which must not exist now, nor when it is written: of several commands that write it, one succeeds."""
    _require_absent(file)
    if file.is_local:
        ancestor = file.parent
        while not ancestor.exists():
            ancestor = ancestor.parent
        if ancestor.is_file():
            raise BidrayError(f"cannot write {file}, because {ancestor} is a file; choose another --out")
    return _NewFile(file.uri, file.path, file.filesystem)


def _require_absent(file: Location) -> None:
    if file.exists():
        raise BidrayError(f"{file} already exists; choose another --out")


class _NewFile(Location):
    @override
    def _commit(self, temporary_file: Location) -> None:
        if self.is_local:
            try:
                _rename_exclusively(temporary_file.path, self.path)
            except OSError:
                _require_absent(self)
                raise
        else:
            with hold_lease(self, self.parent, f".{self.name}{LOCK}"):
                _require_absent(self)
                super()._commit(temporary_file)
        with suppress(StorageError):
            self._remove_temporary_files()

    def _remove_temporary_files(self) -> None:
        """Those of earlier attempts to write this file, which were killed or can no longer succeed."""
        for name in self.parent.listing():
            match = TEMPORARY_NAME.fullmatch(name)
            if match and match[1] == self.name and len(self.name) < MAX_STEM_LENGTH:
                (self.parent / name).remove()


def _rename_exclusively(source_path: str, destination_path: str) -> None:
    """Rename a local file, or raise `FileExistsError`."""
    try:
        os.link(source_path, destination_path)
    except FileExistsError:
        raise
    except OSError:  # the filesystem has no hard links, so reserve the name first
        with open(destination_path, "x"):
            pass
        os.replace(source_path, destination_path)
    else:
        os.unlink(source_path)


@contextmanager
def all_or_nothing(out: Location) -> Iterator[None]:
    """Lock the directory `out`, which must be new or empty, and delete what the block wrote there if it fails.

    If the process is killed, the next command on `out` deletes it. Only writes through `Location` in this process
    are tracked, and every other file stays.
    """
    journal, existed = Journal(out), out.exists()
    try:
        with lock_output(out, may_have_content=journal.is_open), translate_os_errors("write", out):
            try:
                journal.begin()
                with out.hook_writes(journal.record):
                    yield
            except OutputLockedError:
                raise  # the directory now belongs to another command
            except BaseException:
                with suppress(StorageError):  # the journal stays, for the next command
                    journal.roll_back()
                    (out / LOCK).remove()
                raise
            journal.commit()
    except BaseException:
        if not existed:
            with suppress(StorageError):
                out.remove_if_empty()
        raise
