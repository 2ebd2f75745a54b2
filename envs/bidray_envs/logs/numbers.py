"""Numbers written as text: decimal marks, digit grouping, currency signs, percentages and flags."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DecimalMark = Literal["point", "comma"]

EMPTY = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N")
_EMPTY_WORDS = frozenset(word.lower() for word in EMPTY)
_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "inf": np.inf, "infinity": np.inf}
_CURRENCY_SIGN = re.compile(r"^(-?)[$€£¥₹]\s*|\s*[$€£¥₹]$")


def _compile_notation(decimal_mark: str, group_marks: str) -> re.Pattern[str]:
    grouped_digits = rf"[1-9]\d{{0,2}}(?:[{group_marks}]\d{{2,3}})*[{group_marks}]\d{{3}}"
    return re.compile(rf"[-+]?(?:\d*|{grouped_digits})(?:[{decimal_mark}]\d*)?(?:[eE][-+]?\d+)?")


_NEUTRAL_GROUP_MARKS = " '\u2019"
_GROUP_MARKS = {".": "," + _NEUTRAL_GROUP_MARKS, ",": "." + _NEUTRAL_GROUP_MARKS}
_NOTATIONS = {mark: _compile_notation(mark, group_marks) for mark, group_marks in _GROUP_MARKS.items()}
_TO_PYTHON = {mark: str.maketrans(mark, ".", group_marks) for mark, group_marks in _GROUP_MARKS.items()}


class CellError(Exception):
    """A cell that cannot be parsed. The message continues "<column> is <cell>, "."""


def is_empty(cell: str) -> bool:
    return cell.lower() in _EMPTY_WORDS


def _strip_units(cell: str) -> str:
    plain_cell = unicodedata.normalize("NFKC", cell)  # full-width digits, no-break spaces
    return _CURRENCY_SIGN.sub(r"\1", plain_cell).removesuffix("%").rstrip()


def _find_possible_marks(digits: str) -> list[str]:
    """The decimal marks under which `digits` is a number: both for `12` and `1,200`, one for `0,25` and `1,200.5`."""
    return [mark for mark, notation in _NOTATIONS.items() if notation.fullmatch(digits)]


@dataclass(frozen=True)
class NumberFormat:
    """How a file writes numbers. It matters only for cells such as `1,200` and `1.200`, which have two readings."""

    decimal_mark: str | None = None  # None if unknown
    is_confirmed: bool = False  # by --decimal or by a cell; only then is the other mark read as digit grouping

    @staticmethod
    def infer(option: DecimalMark | None, cells: Iterable[str], default_mark: str | None) -> NumberFormat:
        """The mark of `option`, or else the one mark that the unambiguous `cells` use."""
        if option:
            return NumberFormat("." if option == "point" else ",", is_confirmed=True)
        marked_cells = (cell for cell in cells if "." in cell or "," in cell)
        possible_marks = (_find_possible_marks(_strip_units(cell.strip())) for cell in marked_cells)
        used_marks = {marks[0] for marks in possible_marks if len(marks) == 1}
        if len(used_marks) == 1:
            return NumberFormat(used_marks.pop(), is_confirmed=True)
        return NumberFormat(None if used_marks else default_mark)

    def cast_column(self, cells: pa.Array) -> np.ndarray | None:
        """A column of strings as floats if Arrow can parse all of it, which is far faster than `parse_cell`."""
        if self.decimal_mark != "." and pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        if self.decimal_mark == ",":
            cells = pc.replace_substring(cells, ",", ".")
        try:
            return pc.ascii_trim_whitespace(cells).cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            return None

    def parse_cell(self, cell: str) -> float:
        """NaN for an empty cell."""
        if is_empty(cell):
            return np.nan
        if cell.lower() in _WORDS:
            return _WORDS[cell.lower()]
        digits = _strip_units(cell)
        try:
            readings = {mark: float(digits.translate(_TO_PYTHON[mark])) for mark in _find_possible_marks(digits)}
        except ValueError:  # a sign or a mark without digits
            readings = {}
        if not readings:
            raise CellError("not a number such as 1234.5")
        if len(set(readings.values())) == 1:
            number = readings.popitem()[1]
        elif self.decimal_mark and (self.is_confirmed or self.decimal_mark in digits):
            number = readings[self.decimal_mark]
        else:
            raise CellError(
                f"which is {readings['.']:g} with --decimal point and {readings[',']:g} with --decimal comma; pass one"
            )
        return number / 100 if cell.endswith("%") else number
