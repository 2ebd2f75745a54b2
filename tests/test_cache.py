"""The caches of arrays and of compiled code."""

import importlib.util
import os
import sys
import tempfile

import numba
import numpy as np
import psutil
import pytest

from bidray_envs import cache, cache_directory
from bidray_envs.errors import BidrayError

VALUES = np.arange(1, 601, dtype=np.float32).reshape(200, 3)
JIT_MODULE = """
from bidray_envs.jit import jit

@jit
def double(x):
    return 2 * x
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BIDRAY_CACHE", str(tmp_path))


def load_values(key="key"):
    """Check the arrays that the cache returns, and return whether it built them."""
    builds = []

    def yield_groups():
        builds.append(key)
        for rows in (VALUES[:150], VALUES[150:]):
            yield {"values": rows, "is_large": rows[:, 0] > 99, "empty": rows[:, :0]}

    arrays = cache.cached(key, len(VALUES), yield_groups)
    assert list(arrays) == ["values", "is_large", "empty"]
    assert np.array_equal(arrays["values"], VALUES) and not arrays["values"].flags.writeable
    assert np.array_equal(arrays["is_large"], VALUES[:, 0] > 99) and arrays["empty"].shape == (200, 0)
    return bool(builds)


def zero_bytes(file, start, count):
    with file.open("r+b") as stream:
        stream.seek(start)
        stream.write(bytes(count))


CORRUPTIONS = {
    "zeroed values": lambda file: zero_bytes(file, 1_000, 96),
    "zeroed header": lambda file: zero_bytes(file, 20, 8),
    "truncated": lambda file: os.truncate(file, 500),
    "deleted": lambda file: file.unlink(),
    "zeroed index": lambda file: zero_bytes(file.with_name(cache.INDEX), 20, 8),
    "empty index": lambda file: file.with_name(cache.INDEX).write_text("{}"),
}


@pytest.mark.parametrize("always_verified_bytes", [0, cache.ALWAYS_VERIFIED_BYTES])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupt_entry_is_rebuilt_once(tmp_path, monkeypatch, corruption, always_verified_bytes):
    monkeypatch.setattr(cache, "ALWAYS_VERIFIED_BYTES", always_verified_bytes)
    assert load_values()
    (file,) = tmp_path.rglob("values.npy")
    os.utime(file, (0, 0))  # so that the corruption changes the mtime, however coarse the clock
    assert not load_values()
    CORRUPTIONS[corruption](file)
    assert [load_values(), load_values()] == [True, False]
    assert np.array_equal(np.load(file), VALUES)


def test_an_unchanged_large_file_is_not_hashed_again(monkeypatch):
    monkeypatch.setattr(cache, "ALWAYS_VERIFIED_BYTES", 0)
    load_values()
    monkeypatch.delattr(cache, "xxh3_64")
    assert not load_values()


@pytest.mark.parametrize("row_count", [199, 201])
def test_groups_with_another_row_count_are_not_cached(tmp_path, row_count):
    with pytest.raises(ValueError, match=f"expected {row_count}"):
        cache.cached("key", row_count, lambda: iter([{"values": VALUES}]))
    assert not list(tmp_path.rglob("*.npy"))


def test_eviction_deletes_the_least_recently_used_entry_and_no_other_file(tmp_path, monkeypatch):
    load_values("old")
    (old_entry,) = (file.parent for file in tmp_path.rglob(cache.INDEX))
    names = "mine.arrow", "mine.npy", f"{'0' * 32}.arrow", f"{'0' * 32}/mine.npy", f"{cache.SUBDIRECTORY}/mine/a.npy"
    user_files = [old_entry / "notes.txt", *(tmp_path / name for name in names)]
    for file in user_files:
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(b"x" * 10_000)
    os.utime(old_entry, (0, 0))
    load_values("recent")
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1.5 * VALUES.nbytes)
    load_values("new")
    assert not list(old_entry.glob("*.npy")) and not load_values("new")
    assert len(list(tmp_path.rglob("values.npy"))) == 2
    assert all(file.exists() for file in user_files)


def test_mapped_arrays_hold_no_file_descriptor():
    load_values()
    descriptor_count = psutil.Process().num_fds()
    arrays = cache.cached("key", len(VALUES), None)
    assert len(arrays) == 3 and psutil.Process().num_fds() <= descriptor_count


def test_a_tilde_in_the_cache_path_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("BIDRAY_CACHE", "~/arrays")
    load_values()
    assert list((tmp_path / "arrays").rglob("values.npy"))


@pytest.fixture
def unwritable_home(tmp_path, monkeypatch):
    """A file stands where each cache directory would be created, which stops root too."""
    for name in ("home", "__pycache__"):
        (tmp_path / name).touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for variable in ("BIDRAY_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def compile_function(directory):
    """Call a jitted function of a new module object, and return whether its code came from the cache."""
    file = directory / "doubling.py"
    if not file.exists():
        file.write_text(JIT_MODULE)
    spec = importlib.util.spec_from_file_location("doubling", file)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patched:
        patched.setitem(sys.modules, "doubling", module)
        spec.loader.exec_module(module)
        assert module.double(21) == 42
    return bool(module.double.stats.cache_hits)


def test_without_a_writable_home_both_caches_use_a_private_temporary_directory(tmp_path, unwritable_home):
    assert [load_values(), load_values()] == [True, False]
    assert [compile_function(tmp_path), compile_function(tmp_path)] == [False, True]
    assert cache_directory.find_cache_directory().stat().st_mode & 0o777 == 0o700


def test_a_temporary_directory_that_others_can_write_is_not_used(tmp_path, unwritable_home):
    cache_directory.find_cache_directory().chmod(0o777)
    assert [compile_function(tmp_path), compile_function(tmp_path)] == [False, False]
    with pytest.raises(BidrayError, match="set BIDRAY_CACHE"):
        load_values()


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_corrupt_compiled_code_is_compiled_again(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    compile_function(tmp_path)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    zero_bytes(file, file.stat().st_size // 2, 96)
    assert [compile_function(tmp_path), compile_function(tmp_path)] == [False, True]
