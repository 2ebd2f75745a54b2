"""Reading many files as one stream of checked rows, parsed on several cores."""

from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from bidray_envs.errors import BidrayError
from bidray_envs.limits import MAX_DAYS
from bidray_envs.logs.columns import STATES
from bidray_envs.logs.dates import DateParser
from bidray_envs.logs.options import ImportSettings
from bidray_envs.logs.parquet import ParquetChunk, ParquetFile
from bidray_envs.logs.steps import MIXED_RATIO
from bidray_envs.logs.text import TextChunk, TextFile
from bidray_envs.logs.values import ContentError, RowError, Rows, count_true
from bidray_envs.threads import map_ahead

File = TextFile | ParquetFile
Chunk = TextChunk | ParquetChunk
FileDay = tuple[File, int]
MAX_THREADS = 8  # more parsers would only wait for the one thread that adds up
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_DIGEST_KEYS = ("advertiser", "tick", "impression")
_DIGEST_AMOUNTS = ("budget", "target", "value", "bid", "cost", "conversions", "price", "left", "action", "reward")


class Cleaner(Protocol):
    names: set[str]  # the columns that it needs

    def clean(self, rows: Rows, states: dict[str, pa.Array]) -> None:
        """Check and repair `rows` in place. Called from several threads at once."""


class ParsedChunk(NamedTuple):
    chunk: Chunk
    rows: Rows  # of the selected days
    row_indices: np.ndarray  # of `rows` within the chunk
    logged_days: list[float]  # selected or not


class Reader:
    """Reads `files`, except the days that `settings` leaves out and the `copies` that an earlier reader found."""

    def __init__(
        self,
        files: Sequence[File],
        settings: ImportSettings,
        date_parser: DateParser,
        cleaner: Cleaner,
        copies: Collection[FileDay] = (),
    ) -> None:
        self._files, self._settings, self._cleaner = files, settings, cleaner
        self._date_parser = date_parser
        self._copied_days: dict[File, list[int]] = {}
        for file, day in copies:
            self._copied_days.setdefault(file, []).append(day)
        self._digests: Counter[FileDay] = Counter()
        self.rows: Counter[File] = Counter()
        self.days: dict[int, set[File]] = {}
        self.logged_days: set[int] = set()
        self.repairs = Counter({"title lines above a header dropped": sum(file.titles for file in files)})
        self.names: dict[str, dict[int, str]] = {}

    def read(self, advance: Callable[[float], None]) -> Iterator[Rows]:
        """Every wanted row, in the order of the files. `advance` is told the stored bytes as they are read."""
        done: Counter[File] = Counter()
        for chunk, rows, _, logged_days in self._parsed(self._files):
            self.rows[chunk.file] += len(rows)
            self.repairs.update(rows.repairs)
            self.logged_days.update(map(int, logged_days))
            for column, names in rows.names.items():
                self.names.setdefault(column, {}).update(names)
            if len(rows):
                days = days_of(rows)
                for day in days:
                    self.days.setdefault(day, set()).add(chunk.file)
                if len(self.days) > MAX_DAYS:
                    raise BidrayError(f"{chunk.file.source} passes the limit of {MAX_DAYS:,} days; choose with --days")
                if len(self._files) > 1:
                    self._update_digests(chunk.file, rows, days)
                yield rows
            advance(chunk.progress - done[chunk.file])
            done[chunk.file] = chunk.progress
        if rest := sum(file.source.size for file in self._files) - done.total():
            advance(rest)

    def _update_digests(self, file: File, rows: Rows, days: list[int]) -> None:
        """A day's digest is the sum of its rows' hashes, so it depends neither on row order nor on file format."""
        fields = [rows[name].view(np.uint64) for name in _DIGEST_KEYS if name in rows.columns]
        fields += [rows[name].astype(np.float32).view(np.uint32) for name in _DIGEST_AMOUNTS if name in rows.columns]
        hashes = np.ones(len(rows), np.uint64)
        for field in fields:
            hashes += field
            hashes *= _HASH_MULTIPLIER
            hashes ^= hashes >> 32
        digests = np.zeros(len(days), np.uint64)
        np.add.at(digests, np.searchsorted(days, rows["day"]), hashes)
        for day, digest in zip(days, digests.tolist(), strict=True):
            self._digests[file, day] += digest

    def find_copies(self) -> list[FileDay]:
        """After `read`: the days of each file whose rows equal that day's rows in an earlier file."""
        originals: dict[tuple[int, int], File] = {}
        return [
            (file, day)
            for (file, day), digest in self._digests.items()
            if originals.setdefault((day, digest % 2**64), file) is not file
        ]

    def _parsed(self, files: Sequence[File]) -> Generator[ParsedChunk]:
        chunks = (chunk for file in files for chunk in file.chunks(self._cleaner.names))
        return map_ahead(self._parse, chunks, MAX_THREADS, per_thread=2)

    def _parse(self, chunk: Chunk) -> ParsedChunk:
        rows = Rows()
        cells = chunk.parse(rows.repairs)
        row_indices = np.arange(len(cells["day"]))
        try:
            rows.read("day", cells.pop("day"), chunk.file.number_format, self._date_parser)
            day = rows["day"]
            logged_days = np.unique(day[np.isfinite(day)]).tolist() if self._settings.selects_days else []
            is_requested = self._settings.wants(day) | np.isnan(day)
            is_copy = np.isin(day, self._copied_days.get(chunk.file, []))
            is_selected = is_requested & ~is_copy
            if not is_selected.all():
                row_indices = row_indices[is_selected]
                rows.columns["day"] = day[is_selected]
                cells = {name: column.filter(is_selected) for name, column in cells.items()}
                rows.repairs["rows of other days left out"] += count_true(~is_requested)
                rows.repairs["rows dropped as copies of another file's"] += count_true(is_copy)
            for name, column in cells.items():
                if name not in STATES:
                    rows.read(name, column, chunk.file.number_format, self._date_parser)
            if len(rows):
                rows.check_keys(self._settings.ticks, self._settings.first_tick)
                self._cleaner.clean(rows, {name: cells[name] for name in STATES if name in cells})
        except RowError as error:
            raise BidrayError(f"{chunk.place(int(row_indices[error.row]))}: {error.cause}") from None
        return ParsedChunk(chunk, rows, row_indices, logged_days)

    def explain(self, error: ContentError) -> BidrayError:
        """The error with its places, found by reading the days that it concerns once more."""
        places: dict[int, str] = {}
        targets = []
        files = [file for file in self._files if any(file in self.days[int(cells["day"])] for cells in error.rows)]
        with closing(self._parsed(files)) as parsed:
            for chunk, rows, row_indices, _ in parsed:
                free = np.ones(len(rows), bool)
                for index, cells in enumerate(error.rows):
                    matches = free & np.all([rows[name] == value for name, value in cells.items()], 0)
                    if index not in places and matches.any():
                        row = matches.argmax()
                        free[row] = False
                        places[index] = chunk.place(int(row_indices[row]))
                        targets.append(rows["target"][row])
                if len(places) == len(error.rows):
                    break
        message = error.cause.format(
            *(places.get(index, "a file that has changed since") for index in range(len(error.rows)))
        )
        is_one_campaign = "advertiser" in error.rows[0]
        if is_one_campaign and len(targets) == 2 and 0 < MIXED_RATIO * np.min(targets) <= np.max(targets):
            message += ". Their CPA targets differ as in dense and sparse files, which need a dataset each"
        return BidrayError(message)


def days_of(rows: Rows) -> list[int]:
    day = rows["day"]
    return [int(day[0])] if day.min() == day.max() else np.unique(day).tolist()
