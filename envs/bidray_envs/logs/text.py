"""Delimited text: finding the header, cutting the file into chunks that parse on their own, and naming lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from bidray_envs.errors import BidrayError
from bidray_envs.logs.columns import ColumnType, NotALogError, Vocabulary
from bidray_envs.logs.numbers import EMPTY, NumberFormat
from bidray_envs.logs.options import FileSettings
from bidray_envs.logs.sources import CODECS, Source

CHUNK_BYTES = 4 << 20
MAX_LINE_BYTES = 1 << 17
MAX_TITLE_LINES = 100
DELIMITERS = ",\t;|"
_QUOTED_LINES = 64  # how far a cut moves back to get out of a quoted cell
_UNITS_ROW = re.compile(r"\D*[^\d\s,;|\"]\D*")  # every row of data has a digit
_TOTAL_LABEL = "(?:grand )?totals?"
_BOM = "\ufeff"


class TextFile:
    def __init__(self, source: Source, vocabulary: Vocabulary, settings: FileSettings) -> None:
        self.source, self._encoding = source, settings.encoding
        with self._stream() as (stream, _):
            lines = stream.read(2 * MAX_LINE_BYTES).splitlines(keepends=True)[: 2 * MAX_TITLE_LINES]
        text = [line.decode(errors="replace").rstrip("\r\n").removeprefix(_BOM)[:MAX_LINE_BYTES] for line in lines]
        if not text:
            raise BidrayError(f"{source} is empty; copy or download it again")
        # The header is the line, split at the delimiter, that names most of the known columns.
        row, self.delimiter = max(
            ((row, delimiter) for row in range(min(len(text), MAX_TITLE_LINES + 1)) for delimiter in DELIMITERS),
            key=lambda choice: (
                choice[1] in text[choice[0]] and vocabulary.recognised(_cells(text[choice[0]], choice[1]))
            ),
        )
        if "\0" in text[row]:
            raise BidrayError(f"{source} is not {self._encoding} text; name its encoding, as in --encoding utf-16")
        header = [title.strip() for title in _cells(text[row], self.delimiter)]
        if not any(header):
            raise NotALogError(f"{source} has no header line that names its columns")
        has_units_row = len(text) > row + 2 and _UNITS_ROW.fullmatch(text[row + 1]) is not None
        first_row = row + 1 + has_units_row
        samples = [_cells(line, self.delimiter) for line in text[first_row:-1] or text[first_row:] if line.strip()]
        if len(samples) > 1 and all(len(cells) == len(header) + 1 for cells in samples):
            # Either every row ends in a delimiter, or rows begin with an index that has no title.
            header = ["", *header] if any(cells[-1] for cells in samples) else [*header, ""]
        self.layout = vocabulary.match(header, str(source))
        schema, positions = self.layout.schema, self.layout.positions
        number_indices = [index for name, index in positions.items() if schema[name].type is ColumnType.NUMBER]
        numbers = {cells[index] for cells in samples if len(cells) == len(header) for index in number_indices}
        self.number_format = NumberFormat.infer(settings.decimal, numbers, "." if self.delimiter == "," else None)
        self.start = sum(map(len, lines[:first_row]))
        self.newline = b"\r" if lines[row].endswith(b"\r") else b"\n"
        self.titles = sum(bool(line.strip()) for line in text[:row]) + has_units_row
        self.clutter = _clutter(text[row], text[:row], self.delimiter, positions["day"])

    @contextmanager
    def _stream(self) -> Iterator[tuple[pa.NativeFile, pa.NativeFile]]:
        """The text as UTF-8, and the stored bytes under it."""
        with self.source.open() as raw:
            stream = pa.input_stream(raw, compression=CODECS.get(self.source.suffix))
            try:
                yield pa.transcoding_input_stream(stream, self._encoding, "utf-8"), raw
            except UnicodeError as error:
                raise BidrayError(f"{self.source} is not {self._encoding} text ({error}); fix --encoding") from None

    def chunks(self, names: Collection[str]) -> Iterator[TextChunk]:
        with self._stream() as (stream, raw):
            offset, rest = len(stream.read(self.start)), b""
            while block := stream.read(CHUNK_BYTES):
                block = rest + block
                end = self._cut(block)
                if not end and len(block) > MAX_LINE_BYTES:
                    line = self.lines_before(offset) + 1
                    raise BidrayError(f"{self.source}, line {line}: longer than the limit of {MAX_LINE_BYTES:,} bytes")
                rest = block[end:]
                if end:
                    yield TextChunk(self, names, memoryview(block)[:end], offset, raw.tell())
                offset += end
        if rest:
            yield TextChunk(self, names, memoryview(rest), offset, self.source.size, unfinished=True)

    def _cut(self, block: bytes) -> int:
        """Where the last whole record of `block` ends."""
        end = last = block.rfind(self.newline) + 1
        if b'"' not in block:
            return last
        quotes = np.count_nonzero(np.frombuffer(block, np.uint8, last) == ord('"'))
        for _ in range(_QUOTED_LINES):
            if quotes % 2 == 0:
                return end
            start = block.rfind(self.newline, 0, end - 1) + 1
            quotes, end = quotes - block.count(b'"', start, end), start
        return last  # a stray quote, which opens no cell

    def lines_before(self, offset: int) -> int:
        """Counted only when a line has to be named, as it would slow every import."""
        lines = 0
        with self._stream() as (stream, _):
            for start in range(0, offset, CHUNK_BYTES):
                lines += stream.read(min(CHUNK_BYTES, offset - start)).count(self.newline)
        return lines


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _clutter(header: str, titles: list[str], delimiter: str, day_index: int) -> dict[str, re.Pattern[bytes]]:
    """The lines among the rows that hold no data."""
    bom, mark = f"(?:{_BOM})?", re.escape(delimiter)
    title = "|".join([f"[^\n{mark}]+{mark}*", *(re.escape(line) for line in titles if line)])
    # A campaign may be named Total, but then its row has a day.
    up_to_empty_day = f'(?:{mark}[^\n{mark}]*){{{day_index - 1}}}{mark}(?: |"")?' if day_index else ""
    patterns = {
        "repeated headers dropped": f"(?:^{bom}(?:(?:{title})?\n){{0,{len(titles)}}})?{bom}{re.escape(header)}$",
        "comment lines dropped": f"^#[^\n{mark}]*$|^# .*$|^```$",
        "lines of empty cells dropped": f'^[ \t"\x1a{mark}]+$',
        "total rows dropped": f'^"?{_TOTAL_LABEL}\\b[^\n{mark}]*{up_to_empty_day}(?:{mark}.*)?$',
    }
    return {name: re.compile(pattern.encode(), re.MULTILINE | re.IGNORECASE) for name, pattern in patterns.items()}


@dataclass
class TextChunk:
    file: TextFile
    names: Collection[str]
    data: memoryview
    offset: int
    progress: int  # stored bytes read so far
    unfinished: bool = False  # the file's last line, with no line break after it

    def parse(self, repairs: Counter[str]) -> dict[str, pa.Array]:
        """The chunk's columns. If it is clean, NUMBER columns are floats; all other cells are text, for `Rows.read`."""
        if self.unfinished and bytes(self.data).count(b'"') % 2 and self.file.layout.kind == "trajectories":
            raise BidrayError(f"{self.place(0)}: the file ends inside a quoted cell, so it is truncated; copy it again")
        if self.file.number_format.decimal_mark:
            with suppress(pa.ArrowInvalid):
                columns = self._read(pa.float64())
                last_day = b"".join(columns["day"][-1:].cast(pa.binary()).drop_null().to_pylist())
                if not columns["day"].null_count and not re.match(_TOTAL_LABEL.encode(), last_day, re.IGNORECASE):
                    return columns
        data = bytes(self.data).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        for name, pattern in self.file.clutter.items():
            data, count = pattern.subn(lambda found: b"\n" * found[0].count(b"\n"), data)  # lines keep their numbers
            repairs[name] += count
        self.data = memoryview(data + b"\n")
        try:
            return self._read(pa.string())
        except pa.ArrowInvalid as error:
            raise self._malformed(error) from None

    def _read(self, number: pa.DataType) -> dict[str, pa.Array]:
        layout = self.file.layout
        wanted = {name: str(index) for name, index in layout.positions.items() if name in self.names}
        table = arrow_csv.read_csv(
            pa.BufferReader(self.data),
            arrow_csv.ReadOptions(
                column_names=list(map(str, range(len(layout.header)))), use_threads=False, block_size=len(self.data) + 1
            ),
            arrow_csv.ParseOptions(delimiter=self.file.delimiter, newlines_in_values=True),
            arrow_csv.ConvertOptions(
                include_columns=list(wanted.values()),
                column_types={
                    key: number if layout.schema[name].type is ColumnType.NUMBER else pa.string()
                    for name, key in wanted.items()
                },
                decimal_point=self.file.number_format.decimal_mark or ".",
                null_values=list(EMPTY),
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
        return {name: table[key].combine_chunks() for name, key in wanted.items()}

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each record's first line within the chunk, and its cells."""
        text = io.StringIO(bytes(self.data).decode(errors="replace"), newline="")
        reader, line = csv.reader(text, delimiter=self.file.delimiter), 1
        try:
            for cells in reader:
                if cells:
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error:  # a quote that never closes
            yield line, []

    def _line(self, line: int) -> str:
        return f"{self.file.source}, line {self.file.lines_before(self.offset) + line}"

    def place(self, row: int) -> str:
        return self._line(next(islice(self._records(), row, None), (1, []))[0])

    def _malformed(self, error: Exception) -> BidrayError:
        width = len(self.file.layout.header)
        for line, cells in self._records():
            if len(cells) != width:
                cause = "the file is truncated; copy it again" if self.unfinished else "repair or drop the line"
                return BidrayError(f"{self._line(line)}: {len(cells)} cells where the header has {width}; {cause}")
        return BidrayError(f"{self._line(1)} or later: {error}")
