"""Where this machine keeps its caches."""

import os
import stat
import tempfile
from pathlib import Path

from platformdirs import user_cache_dir


def find_cache_directory() -> Path:
    """`BIDRAY_CACHE`, or the user's cache directory, or if that is not writable a private temporary directory.

    The result exists. `OSError` is raised if it cannot be created.
    """
    if configured_path := os.environ.get("BIDRAY_CACHE"):
        return _create_writable_directory(Path(os.path.abspath(os.path.expanduser(configured_path))))
    try:
        return _create_writable_directory(Path(user_cache_dir("bidray")))
    except OSError:
        return _create_private_directory(Path(tempfile.gettempdir(), f"bidray_cache_{os.getuid()}"))


def _create_writable_directory(directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise PermissionError(f"{directory} is not writable")
    return directory


def _create_private_directory(directory: Path) -> Path:
    """numba executes what it finds in its cache, so no other user may be able to write there."""
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o022:
        raise PermissionError(f"{directory} is not private to this user")
    return directory
