"""Arrays derived from datasets, kept once per node as NumPy files that every process maps without a copy.

An entry is a directory with one `.npy` file per array and an index of their checksums, which is written last.
"""

import hashlib
import json
import mmap
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout
from xxhash import xxh3_64

from bidray_envs.cache_directory import find_cache_directory
from bidray_envs.errors import StorageError, brief

Arrays = dict[str, np.ndarray]
VERSION = 2  # raise it when anything that is cached changes its meaning: scalers, columns, the optimum
MAX_CACHE_BYTES = 20 << 30  # beyond this, the least recently used entries are deleted
ALWAYS_VERIFIED_BYTES = 16 << 20  # a larger file is verified only when `_get_file_state` has changed
SUBDIRECTORY = "bidray-arrays"
INDEX = "index.json"

_ENTRY_NAME = re.compile("[0-9a-f]{32}")


def cached(key: Any, rows: int, groups: Callable[[], Iterator[Arrays]]) -> Arrays:
    """Read-only arrays of `rows` rows, named by the JSON `key`. If absent or corrupt, `groups()` yields them."""
    entry_name = hashlib.sha256(json.dumps([VERSION, key]).encode()).hexdigest()[:32]
    try:
        entry = find_cache_directory() / SUBDIRECTORY / entry_name
        entry.parent.mkdir(exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if not _verify_entry(entry):
                _evict_entries(entry.parent)
                _build_entry(entry, rows, groups())
            os.utime(entry)
            return {name: _map_array(entry / f"{name}.npy") for name in _read_index(entry)}
    except OSError as error:
        raise StorageError(
            f"cannot write the cache ({brief(error)}); free space or set BIDRAY_CACHE to a writable directory"
        ) from error


def _read_index(entry: Path) -> dict[str, Any]:
    return json.loads((entry / INDEX).read_bytes())


def _get_file_state(file: Path) -> list[int]:
    """Changes when `file` is written or replaced, and with the boot time, since a crash can lose unflushed pages."""
    status = file.stat()
    boot_minute = int((time.time() - time.monotonic()) // 60)
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, boot_minute]


def _verify_entry(entry: Path) -> bool:
    """Whether `entry` is complete and each file has its checksum. The states of verified files are recorded."""
    try:
        index = _read_index(entry)
        if not index or {file.stem for file in entry.glob("*.npy")} != set(index):
            return False
        has_new_state = False
        for name, record in index.items():
            file = entry / f"{name}.npy"
            state = _get_file_state(file)
            is_changed = state != record["state"]
            if is_changed or file.stat().st_size <= ALWAYS_VERIFIED_BYTES:
                with file.open("rb") as stream:
                    if hashlib.file_digest(stream, xxh3_64).hexdigest() != record["checksum"]:
                        return False
            record["state"] = state
            has_new_state |= is_changed
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        return False
    if has_new_state:
        (entry / INDEX).write_text(json.dumps(index))
    return True


def _build_entry(entry: Path, row_count: int, groups: Iterator[Arrays]) -> None:
    _remove_entry(entry)  # processes that map the old files keep them
    entry.mkdir(exist_ok=True)
    try:
        index = {
            name: {"checksum": checksum, "state": _get_file_state(entry / f"{name}.npy")}
            for name, checksum in _write_arrays(entry, row_count, groups).items()
        }
        (entry / INDEX).write_text(json.dumps(index))
    except BaseException:
        _remove_entry(entry)
        raise
    finally:
        pa.default_memory_pool().release_unused()


def _write_arrays(entry: Path, row_count: int, groups: Iterator[Arrays]) -> dict[str, str]:
    """Append each group to its arrays' files, and return their checksums.

    Writing through a memory map would end in SIGBUS on a full disk.
    """
    first_group = next(groups)
    dtypes = {name: array.dtype for name, array in first_group.items()}
    hashes = {name: xxh3_64() for name in dtypes}
    row_counts = dict.fromkeys(dtypes, 0)
    with ExitStack() as stack:
        streams = {name: stack.enter_context((entry / f"{name}.npy").open("w+b")) for name in dtypes}
        for name, array in first_group.items():
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": (int(row_count), *array.shape[1:])}
            np.lib.format.write_array_header_1_0(streams[name], header)
            streams[name].seek(0)
            hashes[name].update(streams[name].read())
        for group in chain([first_group], groups):
            for name, array in group.items():
                content = np.ascontiguousarray(array, dtypes[name]).data
                streams[name].write(content)
                hashes[name].update(content)
                row_counts[name] += len(array)
    if set(row_counts.values()) != {row_count}:
        raise ValueError(f"the groups have {row_counts} rows, expected {row_count} of each array")
    return {name: file_hash.hexdigest() for name, file_hash in hashes.items()}


def _map_array(file: Path) -> np.ndarray:
    """As `np.load(mmap_mode="r")`, which would keep a file descriptor open for each array."""
    with file.open("rb") as stream:
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
        return np.ndarray(shape, dtype, content, offset=stream.tell())


def _remove_entry(entry: Path) -> None:
    for file in (entry / INDEX, *entry.glob("*.npy")):
        file.unlink(missing_ok=True)
    with suppress(OSError):  # it is absent, or holds a file of the user's
        entry.rmdir()


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries beyond `MAX_CACHE_BYTES`, and those that killed processes left."""
    usage = []
    for entry in directory.iterdir():
        if _ENTRY_NAME.fullmatch(entry.name):
            with suppress(FileNotFoundError):  # another process is evicting too
                usage.append((entry.stat().st_mtime, sum(file.stat().st_size for file in entry.glob("*.npy")), entry))
    total_bytes = 0
    for _, size_bytes, entry in sorted(usage, reverse=True):
        total_bytes += size_bytes
        if total_bytes > MAX_CACHE_BYTES or not (entry / INDEX).exists():
            with suppress(Timeout), FileLock(entry.with_suffix(".lock"), timeout=0):  # else it is in use
                _remove_entry(entry)
