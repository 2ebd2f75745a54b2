"""Totals by integer key that come out the same, to the last bit, in whatever order the rows arrive.

Each amount is split into a multiple of 2^-20 and a rest that is a multiple of 2^-50. Sums of either kind are exact in
float64 (up to 16 million rows and a total of 8 billion a key), so their order does not matter.
"""

from typing import IO

import numpy as np

from bidray_envs.jit import inline, jit

_COARSE, _FINE = 2.0**20, 2.0**50
_GOLDEN = -0x61C8864680B583EB  # 2^64 / the golden ratio: multiplying by it spreads keys over the high bits
_FIRST_SIZE = 64


class Tally:
    """One row of `width` numbers per key. Rows are numbered in the order in which their keys first came."""

    def __init__(self, width: int, kind: type = np.float64) -> None:
        self.count = 0
        self._keys = np.zeros(_FIRST_SIZE, np.int64)
        self._rows: np.ndarray = np.zeros((_FIRST_SIZE, width), kind)
        self._index = np.zeros(2 * _FIRST_SIZE, np.int32)  # open addressing: row number + 1, or 0 where free
        self._parked_at: int | None = None
        self._parked_count = 0

    @property
    def keys(self) -> np.ndarray:
        return self._keys[: self.count]

    @property
    def rows(self) -> np.ndarray:
        return self._rows[: self.count]

    @property
    def nbytes(self) -> int:
        return self._keys.nbytes + self._rows.nbytes + self._index.nbytes

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The row number of each key; a new key gets a row of zeros."""
        numbers, done = np.empty(len(keys), np.int64), 0
        while True:
            done, self.count = _find(self._index, self._keys, self.count, keys, numbers, done)
            if done == len(keys):
                return numbers
            self._rebuild(self.keys, self.rows)

    def _rebuild(self, keys: np.ndarray, rows: np.ndarray) -> None:
        size = max(1 << len(keys).bit_length(), _FIRST_SIZE)
        self._keys, self._index = np.zeros(size, np.int64), np.zeros(2 * size, np.int32)
        self._rows = np.zeros((size, rows.shape[1]), rows.dtype)
        self._rows[: len(rows)], self.count = rows, 0
        self.find(keys)

    def park(self, scratch: IO[bytes]) -> None:
        """Move the content to the end of `scratch` until `restore` is called."""
        self._parked_at = scratch.seek(0, 2)
        self._parked_count = self.count
        for array in (self.keys, self.rows):
            scratch.write(array.data)  # np.save would lose the errno of a full disk
        self._rebuild(self.keys[:0], self.rows[:0])

    def read(self, scratch: IO[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """The keys and the rows, without restoring them if they are parked."""
        if self._parked_at is None:
            return self.keys, self.rows
        scratch.seek(self._parked_at)
        count, width = self._parked_count, self._rows.shape[1]
        keys = np.fromfile(scratch, np.int64, count)
        return keys, np.fromfile(scratch, self._rows.dtype, count * width).reshape(count, width)

    def restore(self, scratch: IO[bytes]) -> None:
        if self._parked_at is not None:
            self._rebuild(*self.read(scratch))
            self._parked_at = None


@jit
def _find(
    index: np.ndarray, known: np.ndarray, count: int, keys: np.ndarray, numbers: np.ndarray, start: int
) -> tuple[int, int]:
    """Number `keys` from `start` on, until `known` is full. Returns how far it got, and the new count."""
    mask = len(index) - 1
    for row in range(start, len(keys)):
        key = keys[row]
        place = (((key ^ (key >> 32)) * _GOLDEN) >> 32) & mask
        while index[place] and known[index[place] - 1] != key:
            place = (place + 1) & mask
        if not index[place]:
            if count == len(known):
                return row, count
            known[count] = key
            count += 1
            index[place] = count
        numbers[row] = index[place] - 1
    return len(keys), count


@inline
def add(rows: np.ndarray, row: int, column: int, amount: float) -> None:
    """Add to the sum that columns 2 x `column` and the next hold between them."""
    coarse = np.rint(amount * _COARSE) * (1 / _COARSE)
    rows[row, 2 * column] += coarse
    rows[row, 2 * column + 1] += np.rint((amount - coarse) * _FINE) * (1 / _FINE)


def sums(rows: np.ndarray) -> np.ndarray:
    return rows[:, 0::2] + rows[:, 1::2]


def first_repeat(seen: Tally, groups: np.ndarray, members: np.ndarray) -> int | None:
    """Mark each member of each group in `seen`, 64 neighbours to a word, and return the first row already marked."""
    numbers = seen.find((members >> 6) + groups * _GOLDEN)
    row = _mark(seen.rows, numbers, members)
    return None if row < 0 else row


@jit
def _mark(words: np.ndarray, numbers: np.ndarray, members: np.ndarray) -> int:
    for row, number in enumerate(numbers):
        bit = 1 << (members[row] & 63)
        if words[number, 0] & bit:
            return row
        words[number, 0] |= bit
    return -1
