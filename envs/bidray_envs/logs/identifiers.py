"""Ids written as text. An id is a number only if it is spelled as that whole number; any other id is a name."""

import hashlib
import re
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa

from bidray_envs.jit import jit
from bidray_envs.logs.numbers import CellError

EXACT_INTEGERS = 2**53

_WHOLE_NUMBER = re.compile(r"(0|[1-9][0-9]{0,15})(?:[.,]0+)?")
_SCIENTIFIC = re.compile(r"[0-9](?:[.,][0-9]+)?[eE]\+[0-9]{1,2}")  # the sign tells it from a hexadecimal id
_SPREADSHEET_SCIENTIFIC_MIN = 10**11  # from here on, spreadsheets save integers with six significant digits
_NO_BREAK_SPACES = str.maketrans("\u00a0\u202f", "  ")
_MAX_DIGITS = 15  # every integer of this length is below EXACT_INTEGERS
_ZERO, _NINE, _POINT = b"09."


def parse_numeric_id(cell: str) -> int | None:
    """7 for `7`, `7.0` and `7.0e+00`. None for a name, such as `007`, `1e5`, `Infinity` or a number past 2^53."""
    if match := _WHOLE_NUMBER.fullmatch(cell):
        number = Decimal(match[1])
    elif _SCIENTIFIC.fullmatch(cell):
        number = Decimal(cell.replace(",", "."))
        if number >= _SPREADSHEET_SCIENTIFIC_MIN and len(number.as_tuple().digits) <= 6:
            raise CellError("an id that a spreadsheet has rounded; save the column as text")
    else:
        return None
    return int(number) if number < EXACT_INTEGERS and number == int(number) else None


def normalize_name(cell: str) -> str:
    """One spelling for names that look the same: composed accents, and plain spaces."""
    return cell if cell.isascii() else unicodedata.normalize("NFC", cell).translate(_NO_BREAK_SPACES)


def hash_name(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]) % EXACT_INTEGERS


def cast_numeric_ids(cells: pa.StringArray) -> np.ndarray | None:
    """A column as floats if every cell is spelled like `7` or `7.0`: the fast path of `parse_numeric_id`."""
    if cells.null_count or not len(cells):
        return None
    _, offsets, text = cells.buffers()
    numbers = np.empty(len(cells))
    cell_offsets = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return numbers if _parse_whole_numbers(np.frombuffer(text or b"", np.uint8), cell_offsets, numbers) else None


@jit
def _parse_whole_numbers(text: np.ndarray, offsets: np.ndarray, numbers: np.ndarray) -> bool:
    for row in range(len(numbers)):
        start, end = offsets[row], offsets[row + 1]
        if end - start > 2 and text[end - 2] == _POINT and text[end - 1] == _ZERO:
            end -= 2
        if not 0 < end - start <= _MAX_DIGITS or (text[start] == _ZERO and end - start > 1):
            return False
        number = 0
        for index in range(start, end):
            if not _ZERO <= text[index] <= _NINE:
                return False
            number = 10 * number + text[index] - _ZERO
        numbers[row] = number
    return True
