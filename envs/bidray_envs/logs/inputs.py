"""The logs among the paths that a user gives, with their headers read."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike

from bidray_envs.errors import BidrayError
from bidray_envs.logs.columns import Kind, NotALogError, Vocabulary
from bidray_envs.logs.dates import DateParser
from bidray_envs.logs.options import FileSettings
from bidray_envs.logs.parquet import ParquetFile
from bidray_envs.logs.reader import File
from bidray_envs.logs.sources import PARQUET, find_sources
from bidray_envs.logs.text import TextFile
from bidray_envs.logs.values import encode_cells
from bidray_envs.storage import Location

Path = str | PathLike[str] | Location


@dataclass(frozen=True)
class Inputs:
    files: list[File]
    passed_over: list[str]
    date_parser: DateParser

    @staticmethod
    def find(paths: Path | Iterable[Path], vocabulary: Vocabulary, settings: FileSettings) -> Inputs:
        files, passed_over = list[File](), list[str]()
        for path in map(Location.of, [paths] if isinstance(paths, str | PathLike | Location) else paths):
            known, refusal = len(files), BidrayError(f"{path} holds no CSV or Parquet log; give the path of one")
            for source in find_sources(path, passed_over):
                try:
                    file_type = ParquetFile if source.suffix in PARQUET else TextFile
                    files.append(file_type(source, vocabulary, settings))
                except NotALogError as error:
                    refusal = error
                    passed_over.append(str(source))
            if len(files) == known:
                raise refusal
        if not files:
            raise BidrayError("give at least one file or folder to import")
        if unused := vocabulary.unused([file.layout for file in files]):
            raise BidrayError(f"--column names {min(unused)!r}, which no file has")
        return Inputs(files, passed_over, DateParser(settings.date_order, lambda: _scan_day_cells(files)))

    @property
    def size(self) -> int:
        return sum(file.source.size for file in self.files)

    def of_kind(self, kind: Kind) -> list[File]:
        return [file for file in self.files if file.layout.kind == kind]


def _scan_day_cells(files: Iterable[File]) -> Iterator[str]:
    for file in files:
        for chunk in file.chunks({"day"}):
            distinct_cells, _ = encode_cells(chunk.parse(Counter())["day"])
            yield from distinct_cells
