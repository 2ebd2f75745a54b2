"""RLlib's checkpoints, stored through `Location`, with checksums.

RLlib itself calls `create_dir`, which S3 denies to keys that are limited to a prefix, and verifies no content.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from bidray_envs.storage import Location

CHECKSUMS = "SHA256SUMS"


class CorruptCheckpointError(ValueError):
    """A checkpoint's files do not match its checksums."""


def save_checkpoint(save_to_path: Callable[[str], object], checkpoint: Location) -> None:
    """Store what `save_to_path` writes to a local directory as the directory `checkpoint`."""
    checkpoint.remove()  # left by a process that was killed before it recorded this checkpoint
    with checkpoint.stage_directory() as local_directory:
        save_to_path(str(local_directory))
        (local_directory / CHECKSUMS).write_bytes(_compute_checksums(local_directory))


def restore_checkpoint(restore_from_path: Callable[[str], object], checkpoint: Location) -> None:
    """Verify `checkpoint`, if it has checksums, and pass it to `restore_from_path` as a local directory."""
    with TemporaryDirectory(prefix="bidray-checkpoint-") as local_path:
        checkpoint.copy_files(Location.of(local_path))
        checksums_file = Path(local_path, CHECKSUMS)
        if checksums_file.exists():
            expected_checksums = checksums_file.read_bytes().splitlines()
            if not set(expected_checksums) <= set(_compute_checksums(Path(local_path)).splitlines()):
                raise CorruptCheckpointError(str(checkpoint))
        restore_from_path(local_path)


def remove_checkpoints(directory: Location, keep: str | None = None) -> None:
    """Delete the checkpoints in `directory`, whose names are update counts, except the one named `keep`."""
    for name in directory.listing():
        if name.isdecimal() and name != keep:
            (directory / name).remove()
    directory.remove_if_empty()


def _compute_checksums(directory: Path) -> bytes:
    """One line for each file, in the format of `sha256sum`."""
    lines = []
    for relative_path in Location.of(directory).list_files():
        with (directory / relative_path).open("rb") as stream:
            lines.append(f"{hashlib.file_digest(stream, 'sha256').hexdigest()}  {relative_path}\n")
    return "".join(lines).encode()
