"""Operations for which Arrow's S3, GCS and Azure filesystems differ from a local one."""

import io
import posixpath

import pyarrow as pa
from pyarrow import fs

from bidray_envs.errors import translate_os_errors


def get_info(filesystem: fs.FileSystem, path: str) -> fs.FileInfo:
    """`get_file_info`, also under credentials that are limited to a prefix.

    S3 can deny HeadObject for an absent key unless the whole bucket may be listed, and denies it for the prefix itself.
    """
    try:
        return filesystem.get_file_info(path)
    except OSError as error:
        if "ACCESS_DENIED" not in str(error):
            raise
    try:
        siblings = list_entries(filesystem, posixpath.dirname(path))
    except OSError:
        return fs.FileInfo(path, fs.FileType.Directory if list_entries(filesystem, path) else fs.FileType.NotFound)
    return next((entry for entry in siblings if entry.path == path), fs.FileInfo(path, fs.FileType.NotFound))


def list_entries(filesystem: fs.FileSystem, path: str) -> list[fs.FileInfo]:
    """The files and subdirectories of `path`; none if it does not exist."""
    if filesystem.type_name != "gcs":
        return filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True))
    # On GCS, a non-recursive listing omits each subdirectory that has no marker object.
    entries = {}
    for entry in filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True)):
        name, separator, _ = entry.path.removeprefix(f"{path}/").partition("/")
        entries[name] = fs.FileInfo(f"{path}/{name}", fs.FileType.Directory) if separator else entry
    return list(entries.values())


def move_file(filesystem: fs.FileSystem, source_path: str, destination_path: str) -> None:
    try:
        filesystem.move(source_path, destination_path)
    except NotImplementedError:  # Azure without a hierarchical namespace
        filesystem.copy_file(source_path, destination_path)
        filesystem.delete_file(source_path)


def delete_directory(filesystem: fs.FileSystem, path: str) -> None:
    """Delete the remote directory `path` with its contents. Markers stay if the store lets only files be deleted.

    `delete_dir` fails on GCS if `path` has no marker object, and on S3 where `get_info` needs its fallback.
    """
    for entry in list_entries(filesystem, path):
        if not entry.is_file:  # a store with real directories, such as SeaweedFS, would keep nested ones
            delete_directory(filesystem, entry.path)
    try:
        filesystem.delete_dir(path)
    except OSError:
        for entry in list_entries(filesystem, path):
            if entry.is_file:
                filesystem.delete_file(entry.path)


class RemoteReader:
    """Raises `StorageError` for a failed request. Arrow raises `OSError` both for that and for corrupt content."""

    def __init__(self, stream: pa.NativeFile, size_bytes: int, uri: str) -> None:
        self._stream, self._size_bytes, self._uri = stream, size_bytes, uri
        self._position = 0
        self._stream_position = 0  # follows only on a read, because a seek on GCS is a request
        self.closed = False

    def read(self, size: int = -1) -> bytes:
        return self.read_buffer(size).to_pybytes()

    def read_buffer(self, size: int = -1) -> pa.Buffer:
        remaining_bytes = self._size_bytes - self._position
        if remaining_bytes <= 0:
            return pa.py_buffer(b"")
        with translate_os_errors("read", self._uri):
            if self._stream.closed:  # how Arrow reports that the first request to GCS failed
                raise OSError("the request for its content failed")
            if self._stream_position != self._position:
                self._stream.seek(self._position)
            content = self._stream.read_buffer(remaining_bytes if size < 0 else min(size, remaining_bytes))
        self._position = self._stream_position = self._position + content.size
        return content

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size_bytes}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self.closed = True
        self._stream.close()
