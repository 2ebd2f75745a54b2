"""States as trajectory files spell them: tuples, lists or arrays of numbers, each perhaps inside `np.float64(...)`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidray_envs.features import COLUMN, FEATURES, STATE_SIZE
from bidray_envs.jit import jit
from bidray_envs.limits import MAX_AMOUNT
from bidray_envs.logs.values import RowError, refuse

_SEPARATORS = np.isin(np.arange(256), list(b" \t\r\n,;()[]{}'\""))
_OPEN = ord("(")


def parse_states(cells: pa.Array, title: str) -> np.ndarray:
    """(rows, STATE_SIZE) from text or lists. An empty cell gives a row of NaN."""
    if pa.types.is_nested(cells.type) and hasattr(cells, "value_lengths"):
        counts, items = pc.list_value_length(cells).fill_null(0).to_numpy(), cells.flatten()
    elif pa.types.is_nested(cells.type):
        raise RowError(0, f"{title} holds {cells.type}, not lists of numbers")
    else:
        text = cells.cast(pa.large_string()).fill_null("")
        offsets = np.frombuffer(text.buffers()[1], np.int64, len(text) + 1, 8 * text.offset)
        counts, ends, digits = _split(np.frombuffer(text.buffers()[2] or b"", np.uint8), offsets)
        items = pa.Array.from_buffers(pa.large_binary(), len(ends) - 1, [None, *map(pa.py_buffer, (ends, digits))])
    cause = (
        f"{title} has {{}} numbers, not AuctionNet's {STATE_SIZE}, which are what bidray's policies observe; if yours "
        f"begin with those {STATE_SIZE}, drop the rest, and otherwise import the impression log, from which bidray "
        "computes the states"
    )
    refuse((counts != STATE_SIZE) & (counts != 0), cause, counts)
    rows = np.flatnonzero(counts)
    try:
        numbers = items.cast(pa.float64()).to_numpy(zero_copy_only=False).reshape(-1, STATE_SIZE)
    except pa.ArrowInvalid:
        index = _first_unreadable(items)
        word = str(items[index].as_py()).removeprefix("b")
        raise RowError(rows[index // STATE_SIZE], f"{title} holds {word:.60}, which is not a number") from None
    # Time and budget can run below 0 in files from AuctionNet's converter; nothing else can.
    low = np.where(np.arange(STATE_SIZE) <= COLUMN["budget_left"], -MAX_AMOUNT, 0)
    high = np.where(np.arange(STATE_SIZE) <= COLUMN["budget_left"], 1.0001, MAX_AMOUNT)
    possible = (numbers >= low) & (numbers <= high)
    if not possible.all():
        row, column = divmod(int(possible.argmin()), STATE_SIZE)
        cause = f"number {column + 1} of {title} ({list(FEATURES)[column]}) is {numbers[row, column]:.10g}"
        raise RowError(rows[row], f"{cause}, which is impossible")
    states = np.full((len(cells), STATE_SIZE), np.nan)
    states[rows] = numbers
    return states


def _first_unreadable(items: pa.Array) -> int:
    good, bad = 0, len(items)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            items[good:middle].cast(pa.float64())
            good = middle
        except pa.ArrowInvalid:
            bad = middle
    return good


@jit
def _split(text: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The count of words in each cell, and the words as Arrow's offsets and bytes. A word before "(" names a type."""
    counts = np.zeros(len(offsets) - 1, np.int64)
    ends = np.empty(len(counts) * STATE_SIZE + 1, np.int64)
    digits = np.empty(offsets[-1] - offsets[0], np.uint8)
    ends[0] = words = size = 0
    for row in range(len(counts)):
        cell = text[offsets[row] : offsets[row + 1]]
        for position in range(len(cell) + 1):
            if position < len(cell) and not _SEPARATORS[cell[position]]:
                digits[np.uint64(size)] = cell[position]
                size += 1
            elif size > ends[words]:
                if position == len(cell) or cell[position] != _OPEN:
                    counts[row] += 1
                    if counts[row] <= STATE_SIZE:
                        words += 1
                        ends[words] = size
                size = ends[words]
    return counts, ends[: words + 1], digits
