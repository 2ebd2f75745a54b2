"""Files in a local directory or behind any `pyarrow.fs` URI, written atomically."""

import json
import os
import re
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import gettempdir
from typing import Any, NoReturn

import pyarrow as pa
from pyarrow import fs

from bidray_envs.errors import BidrayError, brief, damaged, translate_os_errors
from bidray_envs.extras import require_supported_system
from bidray_envs.storage import object_stores
from bidray_envs.storage.credentials import refuse_credentials

TEMPORARY_NAME = re.compile(r"\.(.+)\.[0-9a-f]{32}\.tmp")
MAX_STEM_LENGTH = 48  # characters of a file's name inside a longer name, which must fit in 255 bytes

_write_hooks: list[tuple[str, Callable[[str], None]]] = []  # see `Location.hook_writes`


def make_temporary_name(name: str) -> str:
    return f".{name[:MAX_STEM_LENGTH]}.{uuid.uuid4().hex}.tmp"


@dataclass(frozen=True)
class Location:
    """A file or directory. `str()` gives an absolute path or URI that any process can pass to `Location.of`.

    A failure of the disk or the store raises `StorageError`.
    """

    uri: str
    path: str = field(compare=False)
    filesystem: fs.FileSystem = field(compare=False)

    @staticmethod
    def of(where: str | os.PathLike[str] | Location) -> Location:
        require_supported_system()
        if isinstance(where, Location):
            return where
        text = os.fspath(where)
        if "://" not in text:
            path = os.path.abspath(os.path.expanduser(text))
            return Location(path, path, fs.LocalFileSystem())
        refuse_credentials(text)
        try:
            filesystem, path = fs.FileSystem.from_uri(text)
        except (pa.ArrowException, OSError) as error:
            raise BidrayError(f"cannot open {text}: {brief(error)}") from None
        return Location(text, path.rstrip("/"), filesystem)

    def __str__(self) -> str:
        return self.uri

    def _split_uri(self) -> tuple[str, str]:
        """The URI up to its query string, and the query string with its `?`."""
        base, separator, query = self.uri.partition("?") if "://" in self.uri else (self.uri, "", "")
        return base.rstrip("/"), separator + query

    def __truediv__(self, name: str) -> Location:
        base, query = self._split_uri()
        return Location(f"{base}/{name}{query}", f"{self.path.rstrip('/')}/{name}", self.filesystem)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        base, query = self._split_uri()
        parent_uri = base.rpartition("/")[0] or "/"
        return Location(parent_uri + query, self.path.rpartition("/")[0] or "/", self.filesystem)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def _get_info(self) -> fs.FileInfo:
        with translate_os_errors("access", self):
            return object_stores.get_info(self.filesystem, self.path)

    def exists(self) -> bool:
        return self._get_info().type != fs.FileType.NotFound

    def is_file(self) -> bool:
        return self._get_info().is_file

    def size(self) -> int:
        info = self._get_info()
        if not info.is_file:
            raise BidrayError(f"there is no file at {self}")
        return info.size

    def list_entries(self) -> list[fs.FileInfo]:
        """The entries of this directory, sorted by name; none if it does not exist."""
        if self.is_local and self.is_file():
            raise BidrayError(f"{self} already exists and is a file, where a directory is expected")
        with translate_os_errors("list", self):
            return sorted(object_stores.list_entries(self.filesystem, self.path), key=lambda entry: entry.path)

    def listing(self) -> dict[str, int | None]:
        """The size of each entry of this directory by name; None for a subdirectory."""
        return {entry.base_name: entry.size for entry in self.list_entries()}

    def _walk(self) -> list[fs.FileInfo]:
        with translate_os_errors("list", self):
            return self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=True))

    def list_files(self) -> list[str]:
        """The relative path of each file under this directory, at any depth."""
        return sorted(entry.path.removeprefix(f"{self.path}/") for entry in self._walk() if entry.is_file)

    def open(self) -> pa.NativeFile:
        size_bytes = self.size()
        with translate_os_errors("read", self):
            stream = self.filesystem.open_input_file(self.path)
        return stream if self.is_local else pa.PythonFile(object_stores.RemoteReader(stream, size_bytes, self.uri), "r")

    def read_bytes(self) -> bytes:
        with self.open() as file, translate_os_errors("read", self):
            return file.read()

    def read_json(self) -> Any:
        try:
            return json.loads(self.read_bytes(), object_pairs_hook=_build_object, parse_constant=_reject_constant)
        except (ValueError, RecursionError) as error:
            raise damaged(str(self), error) from None

    def read_versioned(self, kind: str, version: int) -> dict[str, Any]:
        """The JSON object in this file, checked to be of format `bidray-<kind>` at a version from 1 to `version`."""
        content = self.read_json()
        if not isinstance(content, dict) or content.get("format") != f"bidray-{kind}":
            raise BidrayError(f"{self} does not describe a bidray {kind}")
        stored_version = content.get("version")
        if type(stored_version) is not int or stored_version < 1:
            raise damaged(str(self), f"version={stored_version!r} is not a positive integer")
        if stored_version > version:
            raise BidrayError(
                f"{self} has {kind} format {stored_version} and this release reads up to {version}; upgrade bidray"
            )
        return content

    @contextmanager
    def hook_writes(self, hook: Callable[[str], None]) -> Iterator[None]:
        """Call `hook` with the relative path of each file, temporary or not, before it appears under this directory.

        It sees the writes of every thread of this process during the block, and can raise to prevent one.
        """
        registration = f"{self.path}/", hook
        _write_hooks.append(registration)
        try:
            yield
        finally:
            _write_hooks.remove(registration)

    def _run_write_hooks(self) -> None:
        for prefix, hook in tuple(_write_hooks):
            if self.path.startswith(prefix):
                hook(self.path.removeprefix(prefix))

    def create_directory(self) -> None:
        """Create this directory and its parents. Object stores need none, and a marker may need wider permissions."""
        if self.is_local:
            with translate_os_errors("write to", self):
                os.makedirs(self.path, exist_ok=True)

    def touch(self) -> None:
        """Write an empty file here, with no temporary file and no hooks."""
        self.parent.create_directory()
        with translate_os_errors("write to", self.parent):
            self.filesystem.open_output_stream(self.path, compression=None).close()

    @contextmanager
    def writing(self) -> Iterator[pa.NativeFile]:
        """A stream whose content appears here only if the block ends without an error."""
        temporary_file = self.parent / make_temporary_name(self.name)
        temporary_file._run_write_hooks()
        self.parent.create_directory()
        try:
            with translate_os_errors("write", self):
                with self.filesystem.open_output_stream(temporary_file.path, compression=None) as stream:
                    yield stream
                self._run_write_hooks()
                self._commit(temporary_file)
        except BaseException:
            with suppress(OSError):
                self.filesystem.delete_file(temporary_file.path)
            raise

    def _commit(self, temporary_file: Location) -> None:
        object_stores.move_file(self.filesystem, temporary_file.path, self.path)

    def write_bytes(self, content: bytes) -> None:
        with self.writing() as stream:
            stream.write(content)

    def write_json(self, content: Any) -> None:
        self.write_bytes(json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")

    @contextmanager
    def stage_directory(self) -> Iterator[Path]:
        """A local directory for another library to fill. Its files appear here if the block ends without an error."""
        if self.is_local:
            self.parent.create_directory()
        staging = (self.parent if self.is_local else Location.of(gettempdir())) / make_temporary_name(self.name)
        try:
            with translate_os_errors("write", self):
                os.mkdir(staging.path, 0o777 if self.is_local else 0o700)
                yield Path(staging.path)
                if self.is_local:
                    self._run_write_hooks()
                    os.rename(staging.path, self.path)
                else:
                    staging.copy_files(self)
        finally:
            staging.remove()

    def copy_files(self, destination: Location) -> None:
        """Copy each file under this directory to the same relative path under `destination`."""
        for relative_path in self.list_files():
            with (self / relative_path).open() as source, (destination / relative_path).writing() as stream:
                shutil.copyfileobj(source, stream)

    def remove(self) -> None:
        """Delete this file, or this directory with all its contents."""
        info = self._get_info()
        if info.type == fs.FileType.NotFound:
            return
        with translate_os_errors("delete", self), suppress(FileNotFoundError):
            if info.is_file:
                self.filesystem.delete_file(self.path)
            elif self.is_local:
                self.filesystem.delete_dir(self.path)
            else:
                object_stores.delete_directory(self.filesystem, self.path)

    def remove_if_empty(self) -> None:
        """Delete this directory unless it has entries."""
        if self.is_local:
            with suppress(OSError):
                os.rmdir(self.path)
        elif not self.is_file() and not self.list_entries():
            self.remove()

    @contextmanager
    def probe(self) -> Iterator[Location]:
        """A new empty file in this directory for the length of the block, for other machines to look for."""
        file = self / make_temporary_name("probe")
        file.touch()
        try:
            yield file
        finally:
            file.remove()

    def remove_drafts(self) -> None:
        """Delete the temporary files of killed writers, anywhere under this directory."""
        for entry in self._walk():
            if TEMPORARY_NAME.fullmatch(entry.base_name):
                (self / entry.path.removeprefix(f"{self.path}/")).remove()


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        ((repeated_key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated_key!r} is repeated")
    return content


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
