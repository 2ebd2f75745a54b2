"""The files behind the paths that a user gives: folders are walked, and archives opened in place."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath

import pyarrow as pa

from bidray_envs.errors import BidrayError, brief
from bidray_envs.formats import DATASET
from bidray_envs.storage import Location

CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
PARQUET = (".parquet", ".pq")
TABLES = (".csv", ".tsv", ".txt", *PARQUET, *CODECS)
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_FOLDER_DEPTH = 16
_DAMAGE = (pa.ArrowException, OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError)


@dataclass(frozen=True)
class Source:
    """One table: a file, or a member of a zip archive."""

    file: Location
    size: int
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.file}/{self.member}" if self.member else str(self.file)

    @property
    def suffix(self) -> str:
        return _suffix(self.member or self.file.name)

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        with _reading(str(self)), ExitStack() as stack:
            stream = stack.enter_context(self.file.open())
            if self.member:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                try:
                    stream = pa.PythonFile(stack.enter_context(archive.open(self.member)), "r")
                except RuntimeError as error:  # a password, or a compression method that Python lacks
                    raise BidrayError(f"cannot open {self} ({error}); unpack the archive first") from None
            yield stream


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise BidrayError(f"there is no permission to read {name}") from None
    except _DAMAGE as error:
        raise BidrayError(f"{name} is truncated or damaged ({brief(error)}); copy or download it again") from None


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def _hidden(path: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in PurePosixPath(path).parts)


def find_sources(path: Location, passed_over: list[str], depth: int = 0) -> Iterator[Source]:
    """The tables at `path`. Other files in folders and archives are added to `passed_over`."""
    if not path.exists():
        raise BidrayError(f"there is no file or folder at {path}")
    if not path.is_file():
        if depth > MAX_FOLDER_DEPTH:
            raise BidrayError(f"{path} lies deeper than the limit of {MAX_FOLDER_DEPTH} folders; name it directly")
        entries = path.listing()
        if {DATASET.file, "trajectories"} <= set(entries):
            passed_over.append(str(path))
            return
        for name in entries:
            if not _hidden(name):
                yield from find_sources(path / name, passed_over, depth + 1)
    elif _suffix(path.name) == ".zip":
        with _reading(str(path)), path.open() as stream, zipfile.ZipFile(stream) as archive:
            members = [entry for entry in archive.infolist() if not entry.is_dir() and not _hidden(entry.filename)]
        for entry in members:
            if _suffix(entry.filename) in TABLES:
                yield Source(path, entry.file_size, member=entry.filename)
            else:
                passed_over.append(f"{path}/{entry.filename}")
    elif depth == 0 and _suffix(path.name) in WORKBOOKS:
        raise BidrayError(f"{path} is a workbook, which import does not read; save the sheet as CSV")
    elif depth == 0 or _suffix(path.name) in TABLES:
        yield Source(path, path.size())
    else:
        passed_over.append(str(path))
