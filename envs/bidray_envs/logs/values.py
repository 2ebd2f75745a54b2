"""Cells as numbers, and the checks that both kinds of file share."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidray_envs.limits import MAX_AMOUNT, MAX_TICKS
from bidray_envs.logs.columns import AUCTIONNET_SCHEMA, IDS, ColumnType, Schema
from bidray_envs.logs.dates import DateParser
from bidray_envs.logs.identifiers import EXACT_INTEGERS, cast_numeric_ids, hash_name, normalize_name, parse_numeric_id
from bidray_envs.logs.numbers import CellError, NumberFormat, is_empty


class RowError(Exception):
    """A row that cannot be imported. Whoever knows the row's place in its file adds that."""

    def __init__(self, row: int, cause: str) -> None:
        self.row, self.cause = int(row), cause


class ContentError(Exception):
    """Rows that cannot be imported together. `cause` has a `{}` for the place of each row, known by its cells."""

    def __init__(self, cause: str, *rows: dict[str, float]) -> None:
        self.cause, self.rows = cause, rows


class DuplicateRowError(ContentError):
    """Two rows with one key."""

    def __init__(self, advice: str, **key: float) -> None:
        cells = ", ".join(f"{name} {value}" for name, value in key.items())
        super().__init__(f"{{1}}: duplicate of {{0}} ({cells}); {advice}", key, key)


def count_true(flags: np.ndarray) -> int:
    return int(np.count_nonzero(flags))


def refuse(rows: np.ndarray, cause: str, values: np.ndarray | None = None) -> None:
    """Raise for the first of `rows` that is true; its entry of `values` fills `cause`."""
    if rows.any():
        row = int(rows.argmax())
        raise RowError(row, cause if values is None else cause.format(f"{values[row]:.10g}"))


@dataclass
class Rows:
    """A chunk of a file as arrays, by our names for the columns. NaN stands for an empty cell."""

    columns: dict[str, np.ndarray] = field(default_factory=dict)
    repairs: Counter[str] = field(default_factory=Counter)
    names: dict[str, dict[int, str]] = field(default_factory=dict)  # the text behind ids, by column
    schema: Schema = field(default_factory=lambda: AUCTIONNET_SCHEMA)

    def __len__(self) -> int:
        return len(self.columns["day"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name] if name in self.columns else np.full(len(self), np.nan)

    def read(self, name: str, cells: pa.Array, number_format: NumberFormat, date_parser: DateParser) -> None:
        """Add a column as floats, parsed according to its type in `schema`. A name becomes its hash."""
        title, column_type = self.schema[name]
        if pa.types.is_nested(cells.type):
            raise RowError(0, f"{title} holds {cells.type}, not single values")
        numbers: np.ndarray | None = None
        if _is_numeric(cells, column_type):
            numbers = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        elif column_type is ColumnType.NUMBER:
            numbers = number_format.cast_column(cells.cast(pa.string()))
        elif column_type is not ColumnType.NAME:
            numbers = cast_numeric_ids(cells.cast(pa.string()))
        if numbers is None:
            distinct_cells, indices = encode_cells(cells)
            distinct_numbers = np.empty(len(distinct_cells))
            for index, cell in enumerate(distinct_cells):
                try:
                    distinct_numbers[index] = self._parse_cell(name, cell, number_format, date_parser)
                except CellError as error:
                    raise RowError(int((indices == index).argmax()), f"{title} is {cell!r:.60}, {error}") from None
            numbers = distinct_numbers[indices]
        self.columns[name] = numbers

    def _parse_cell(self, name: str, cell: str, number_format: NumberFormat, date_parser: DateParser) -> float:
        column_type = self.schema[name].type
        if column_type is ColumnType.NUMBER or is_empty(cell):
            return number_format.parse_cell(cell)
        if column_type is ColumnType.DAY:
            return _parse_day(cell, number_format, date_parser)
        if column_type is ColumnType.ID and (number := parse_numeric_id(cell)) is not None:
            return number
        if column_type is ColumnType.NAME and "\\x" in cell:
            raise CellError("which has bytes that cannot be decoded; set --encoding, as in --encoding cp1252")
        text = normalize_name(cell)
        code = hash_name(text)
        if name != "impression":
            self.names.setdefault(name, {})[code] = text
        return code

    def require(self, *names: str) -> None:
        for name in names:
            if name in self.columns:
                refuse(np.isnan(self[name]), f"{self.schema[name].title} is empty; fill it in or drop the row")

    def fill(self, name: str, default: np.ndarray | float, meaning: str) -> None:
        """Put `default` in the empty cells of a column, or in place of the column."""
        empty = np.isnan(self[name])
        if name in self.columns:
            self.repairs[f"empty {self.schema[name].title} cells read as {meaning}"] += count_true(empty)
        if empty.any():
            self.columns[name] = np.where(empty, default, self[name])

    def check(self, name: str, low: float = 0, high: float = MAX_AMOUNT, whole: bool = False) -> None:
        if name in self.columns:
            values, title = self[name], self.schema[name].title
            if not low <= np.fmin.reduce(values, initial=low) <= np.fmax.reduce(values, initial=low) <= high:
                cause = f"{title} is {{}}, outside the possible range of {low:g} to {high:g}"
                refuse((values < low) | (values > high), cause, values)
            if whole:
                refuse(values > np.floor(values), f"{title} is {{}}, not a whole number", values)

    def check_keys(self, ticks: int | None, first_tick: int) -> None:
        """Check the columns that say whose row this is, and when. Ticks are renumbered to start at 0."""
        self.require("day", "advertiser", "tick", "impression")
        for name in IDS:
            self.check(name, 0, first_tick + MAX_TICKS - 1 if name == "tick" else EXACT_INTEGERS, whole=True)
        tick = self["tick"]
        if first_tick:
            refuse(tick < first_tick, f"timeStepIndex is {{}}, below --first-tick {first_tick}", tick)
            self.columns["tick"] = tick - first_tick
        if ticks:
            cause = (
                f"timeStepIndex is {{}}, but with --ticks {ticks} it runs from {first_tick} to {first_tick + ticks - 1}"
            )
            advice = "" if first_tick else "; if ticks count from 1, add --first-tick 1"
            refuse(self["tick"] >= ticks, cause + advice, tick)
        self.check("budget")
        self.check("target")
        for name in self.columns.keys() & {"category", "budget", "target", "remaining"}:
            repair = f"empty {self.schema[name].title} cells, left to the campaign's other rows"
            self.repairs[repair] += count_true(np.isnan(self[name]))
        self.columns.setdefault("advertiser", np.zeros(len(self)))
        for name in self.columns.keys() & {"day", "advertiser", "tick", "impression"}:
            self.columns[name] = self[name].astype(np.int64)


def encode_cells(cells: pa.Array) -> tuple[list[str], np.ndarray]:
    """The distinct cells as stripped text, in order of first occurrence, and each row's index among them."""
    encoded = cells.cast(pa.string()).cast(pa.binary()).fill_null(b"").dictionary_encode()
    distinct_cells = [cell.decode(errors="backslashreplace").strip() for cell in encoded.dictionary.to_pylist()]
    return distinct_cells, encoded.indices.to_numpy()


def _is_numeric(cells: pa.Array, column_type: ColumnType) -> bool:
    """Whether the column is already typed, and converts to float64 with its meaning intact."""
    if column_type is ColumnType.NAME:
        return False
    if pa.types.is_integer(cells.type) and column_type is ColumnType.ID:
        return all(0 <= (bound or 0) < EXACT_INTEGERS for bound in pc.min_max(cells).as_py().values())
    predicates = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null
    return any(predicate(cells.type) for predicate in predicates)


def _parse_day(cell: str, number_format: NumberFormat, date_parser: DateParser) -> float:
    if not cell.isdecimal() and (date := date_parser.parse_cell(cell)):
        return date
    try:
        return number_format.parse_cell(cell)
    except CellError:
        raise CellError("not a whole number or a date without a time of day, such as 2024-01-31") from None
