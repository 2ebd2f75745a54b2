"""Parquet files, read in the same chunks as text."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from bidray_envs.logs.columns import Vocabulary
from bidray_envs.logs.numbers import NumberFormat
from bidray_envs.logs.options import FileSettings
from bidray_envs.logs.sources import Source

CHUNK_ROWS = 1 << 15


class ParquetFile:
    titles = 0

    def __init__(self, source: Source, vocabulary: Vocabulary, settings: FileSettings) -> None:
        self.source = source
        self.number_format = NumberFormat.infer(settings.decimal, (), ".")  # of columns that hold numbers as text
        with source.open() as stream:
            self.layout = vocabulary.match(pq.read_schema(stream).names, str(source))

    def chunks(self, names: Collection[str]) -> Iterator[ParquetChunk]:
        titles = {name: self.layout.header[index] for name, index in self.layout.positions.items() if name in names}
        with self.source.open() as stream:
            file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
            start = 0
            for batch in file.iter_batches(CHUNK_ROWS, columns=list(titles.values())):
                progress = self.source.size * (start + len(batch)) // file.metadata.num_rows
                yield ParquetChunk(self, {name: batch[title] for name, title in titles.items()}, start, progress)
                start += len(batch)


@dataclass
class ParquetChunk:
    file: ParquetFile
    columns: dict[str, pa.Array]
    start: int
    progress: int

    def parse(self, repairs: Counter[str]) -> dict[str, pa.Array]:
        return self.columns

    def place(self, row: int) -> str:
        return f"{self.file.source}, row {self.start + row + 1}"
