"""numba's cache of compiled code, extended through private API, which is why numba's version is capped."""

import pickle
import zlib
from contextlib import suppress
from typing import Any, override

import numba
from numba.core.caching import IndexDataCacheFile

from bidray_envs.cache_directory import find_cache_directory

_CHECKSUM_BYTES = 4


def enable_caching(dispatcher: Any, source_stamp: int) -> None:
    """Cache `dispatcher` until its own file or `source_stamp` changes. With no writable directory, do nothing."""
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # neither the installation nor numba's directory in the user's home is writable
        try:
            numba.config.CACHE_DIR = str(find_cache_directory() / "bidray-numba")  # type: ignore[attr-defined]
            dispatcher.enable_caching()
        except OSError, RuntimeError:
            return
    cache = dispatcher._cache
    stamp = cache._cache_file._source_stamp, source_stamp
    cache._cache_file = _VerifiedCacheFile(cache.cache_path, cache._impl.filename_base, stamp)


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


class _VerifiedCacheFile(IndexDataCacheFile):
    """Treats a corrupt file as a miss, where numba would raise or execute it, and a failed write as harmless."""

    @override
    def save(self, key: Any, data: Any) -> None:
        with suppress(OSError):
            super().save(key, data)

    @override
    def _dump(self, value: Any) -> bytes:
        content = super()._dump(value)
        return content + _compute_checksum(content)  # pickle ignores trailing bytes

    @override
    def _load_data(self, name: str) -> Any:
        with open(self._data_path(name), "rb") as stream:
            content = stream.read()
        is_intact = _compute_checksum(content[:-_CHECKSUM_BYTES]) == content[-_CHECKSUM_BYTES:]
        return pickle.loads(content) if is_intact else None

    @override
    def _load_index(self) -> dict[Any, str]:
        try:
            return super()._load_index()
        except Exception:  # unpickling corrupt bytes can raise any type
            return {}
