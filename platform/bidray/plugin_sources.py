"""The source of a user's algorithm or policy: its hash, and the copy that a run, sweep or leaderboard keeps.

A record's `plugin` entry has the `hash`, the `files` under `source/`, and the `entry` FILE.py:Class among them. A class
that was passed as an object and that no file exports has no `entry`; its own definition is stored for reference.
"""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from bidray_algos.class_handle import ClassHandle
from bidray_envs.errors import BidrayError, damaged
from bidray_envs.plugins import is_plugin, list_source_files
from bidray_envs.storage import Location

SOURCE_DIRECTORY = "source"
_CLASS_FILE = "class.txt"
_RAY_UPLOAD_DIRECTORY = "/runtime_resources/"  # inside Ray's temporary directory

_handles_by_hash: dict[str, ClassHandle] = {}  # lets `load_model` find a class that exists only in this process
_downloads: dict[str, TemporaryDirectory[str]] = {}  # by hash; deleted at exit


class SourceChangedError(BidrayError):
    """A source file was edited while a command was using it."""


@dataclass(frozen=True)
class PluginSource:
    entry: str | None
    files: dict[str, bytes]  # by relative path
    paths: dict[str, Path] = field(default_factory=dict)  # where each was read

    @property
    def hash(self) -> str:
        """Independent of the files' directories, so that a project may move."""
        digests = [(PurePosixPath(name).name, hashlib.sha256(code).hexdigest()) for name, code in self.files.items()]
        return hashlib.sha256(repr(sorted(digests)).encode()).hexdigest()

    def to_record(self) -> dict[str, Any]:
        return {"hash": self.hash, "entry": self.entry, "files": list(self.files)}

    def write(self, directory: Location) -> None:
        for name, code in self.files.items():
            if not (file := directory / SOURCE_DIRECTORY / name).is_file():
                file.write_bytes(code)

    def require_unchanged(self) -> None:
        for name, path in self.paths.items():
            if path.is_file() and path.read_bytes() != self.files[name]:
                raise SourceChangedError(
                    f"{path} was edited while this command was using it; "
                    "undo the edit and add --resume, or choose another --out"
                )


def read_source(name: str) -> PluginSource | None:
    """The source behind an algorithm or policy name; None for one of bidray's own."""
    if isinstance(name, ClassHandle):
        source = read_source(name.label) or PluginSource(None, {_CLASS_FILE: name.definition.encode()})
        _handles_by_hash[source.hash] = name
        return source
    if not is_plugin(name):
        return None
    paths = list_source_files(name)
    entry = f"{next(iter(paths))}:{name.partition('.py:')[2]}"
    return PluginSource(entry, {key: path.read_bytes() for key, path in paths.items()}, paths)


def require_same_source(out: Location, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse to resume the record `earlier` with other source. Older records have no hash to compare."""
    if earlier.get("plugin") and earlier["plugin"]["hash"] != (now["plugin"] or {}).get("hash"):
        raise BidrayError(
            f"{out} was started with another version of {os.path.basename(earlier['algorithm'])} or of a module that "
            f"it imports; restore that version from {out / SOURCE_DIRECTORY}, or choose another --out"
        )


def get_durable_name(record: Mapping[str, Any], directory: Location) -> str:
    """The record's `algorithm` as text. A file that is gone, or that a job uploaded, is replaced by its stored copy."""
    name, entry = record["algorithm"], (record.get("plugin") or {}).get("entry")
    name = name.label if isinstance(name, ClassHandle) else name
    if entry and directory.is_local and (_RAY_UPLOAD_DIRECTORY in name or not os.path.isfile(name.rpartition(":")[0])):
        return f"{(directory / SOURCE_DIRECTORY).path}/{entry}"
    return name


def resolve_algorithm(record: Mapping[str, Any], directory: Location) -> str:
    """A name for `find_algorithm` that gives the code of `record`: the original if it is unchanged, else the copy."""
    name, plugin = record["algorithm"], record.get("plugin")
    if not plugin:
        return name
    if plugin["hash"] in _handles_by_hash:
        return _handles_by_hash[plugin["hash"]]
    if not plugin["entry"]:
        raise BidrayError(f"{directory} was trained with the class {name}, which no file exports; pass it as algorithm")
    with suppress(BidrayError):
        if (source := read_source(name)) and source.hash == plugin["hash"]:
            return name
    return _open_stored_copy(plugin, directory)


def _open_stored_copy(plugin: Mapping[str, Any], directory: Location) -> str:
    stored = directory / SOURCE_DIRECTORY
    if any(PurePosixPath(name).is_absolute() or ".." in name.split("/") for name in plugin["files"]):
        raise damaged(str(directory), "a source file lies outside it")
    source = PluginSource(plugin["entry"], {name: (stored / name).read_bytes() for name in plugin["files"]})
    if source.hash != plugin["hash"]:
        raise damaged(str(stored), "its hash differs from the recorded one")
    if not directory.is_local:
        if source.hash not in _downloads:
            _downloads[source.hash] = TemporaryDirectory(prefix="bidray-source-")
        directory = Location.of(_downloads[source.hash].name)
        source.write(directory)
    return f"{(directory / SOURCE_DIRECTORY).path}/{source.entry}"
