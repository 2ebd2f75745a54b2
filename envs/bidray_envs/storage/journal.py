"""A write-ahead list of the files that a command creates in its output directory, so that exactly those can be deleted.

The list is a tree of empty files with the same relative paths: object stores cannot append to a file.
"""

from dataclasses import dataclass
from pathlib import PurePosixPath

from bidray_envs.errors import BidrayError
from bidray_envs.storage.location import Location

JOURNAL = ".bidray-journal"
_OPEN_FLAG = ".bidray-journal-open"  # deleting this one file commits


@dataclass(frozen=True)
class Journal:
    output_directory: Location

    @property
    def _directory(self) -> Location:
        return self.output_directory / JOURNAL

    def is_open(self) -> bool:
        """Whether a command has begun to write the output, and has neither committed nor rolled back."""
        return (self._directory / _OPEN_FLAG).is_file()

    def begin(self) -> None:
        (self._directory / _OPEN_FLAG).touch()

    def record(self, relative_path: str) -> None:
        """Note that `relative_path` is about to be written. A file there that the journal does not list is refused."""
        file, entry = self.output_directory / relative_path, self._directory / relative_path
        if file.exists() and not entry.exists():
            raise BidrayError(f"{file} already exists; move it or choose another --out")
        entry.touch()

    def commit(self) -> None:
        (self._directory / _OPEN_FLAG).remove()
        self._directory.remove()

    def roll_back(self) -> None:
        """Delete the uncommitted files, if any, and the subdirectories that this leaves empty."""
        if self.is_open():
            relative_paths = [path for path in self._directory.list_files() if path != _OPEN_FLAG]
            for relative_path in relative_paths:
                (self.output_directory / relative_path).remove()
            subdirectories = {str(parent) for path in relative_paths for parent in PurePosixPath(path).parents[:-1]}
            for subdirectory in sorted(subdirectories, reverse=True):
                (self.output_directory / subdirectory).remove_if_empty()
        self._directory.remove()
