"""Counter-based random numbers: draw `i` of a stream is a hash of the stream's key and `i`.

Nothing is stored and nothing depends on NumPy's generators, so any day can be made again anywhere from its seed.
"""

import math
from enum import IntEnum

import numpy as np
from numpy import float32, int32, uint64

from bidray_envs.errors import BidrayError
from bidray_envs.jit import (
    add32,
    and32,
    float_bits,
    float_from_bits,
    fma,
    fold32,
    inline,
    jit,
    multiply32,
    or32,
    shift32,
    xor32,
)

BLOCK = 256  # impressions that the kernel handles at a time
_STEP = 0x9E3779B1
_COUNTERS = (np.arange(BLOCK) * _STEP).astype(int32)


class Purpose(IntEnum):
    """Each purpose has streams of its own. The numbers are part of what a seed means."""

    TRAFFIC = 1
    SEATS = 2
    MEANS = 3
    VALUE = 4
    UNCERTAINTY = 5
    SIGMA = 6
    TRUE_RATE = 7
    EXPOSURE = 8
    CONVERSION = 9
    POPULATION = 10
    REPLAY = 11
    GUESTS = 12


def check_seed(seed: int) -> int:
    if not 0 <= seed < 1 << 63:
        raise BidrayError(f"the seed must be between 0 and 2^63 - 1, not {seed}")
    return seed


@inline
def derive(key: int, label: int) -> int:
    """The key of a sub-stream (SplitMix64's mixer). Keys are int64 so that they pass through Python unchanged."""
    x = _mix(uint64(key) + uint64(0x9E3779B97F4A7C15))
    return np.int64(_mix(x ^ (uint64(label) * uint64(0xD1342543DE82EF95))))  # type: ignore[return-value]


@inline
def _mix(x: uint64) -> uint64:
    x = (x ^ (x >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> uint64(27))) * uint64(0x94D049BB133111EB)
    return x ^ (x >> uint64(31))


@inline
def bits(key: int, index: int) -> int32:
    """32 random bits."""
    return _scramble(key, multiply32(index, _STEP))


@inline
def _scramble(key: int, counter: int32) -> int32:
    # Each half of the key enters a different round, so that streams are not shifts of each other.
    x = multiply32(fold32(add32(counter, key), 16), 0x21F0AAAD)
    return fold32(multiply32(add32(fold32(x, 15), key >> 32), 0x735A2D97), 15)


@inline
def uniform(key: int, index: int) -> float32:
    """In (0, 1)."""
    return _fraction(bits(key, index))


@inline
def _fraction(word: int32) -> float32:
    return fma(float32(shift32(word, 9)), float32(2.0**-23), float32(0.5 + 2.0**-24))


@inline
def normal(key: int, index: int) -> float32:
    word = bits(key, index)
    return _from_depth(_depth(word), word)


@inline
def normal_quantile(probability: float | float32) -> float32:
    """To 3e-4. Polynomials vectorise where a table would not."""
    word = int32(np.int64(probability * 2.0**32))
    return _from_depth(_depth(word), word)


@inline
def _depth(word: int32) -> float32:
    """sqrt(0.8 - log2 p), where p is the probability of both tails beyond the word's place among all words."""
    tail = float_bits(float32(or32(xor32(word, shift32(word, 31)), 1)))  # p x 2^31
    # A float's bits are linear in its logarithm between doublings, and a quartic in the mantissa adds the bend.
    f = float_from_bits(or32(and32(tail, 0x7FFFFF), 0x3F800000)) - float32(1)
    bend = fma(fma(f, float32(0.0803073), float32(-0.23669342)), f, float32(0.43807325))
    return np.sqrt(fma(fma(f, f, -f), bend, fma(float32(tail), float32(-(2.0**-23)), float32(127 + 31 + 0.8))))


@inline
def _from_depth(depth: float32, word: int32) -> float32:
    z = fma(depth, float32(-0.00022059190), float32(0.0048734159))
    z = fma(fma(fma(z, depth, float32(-0.044743186)), depth, float32(0.22408352)), depth, float32(-1.8658323))
    return float_from_bits(xor32(float_bits(fma(z, depth, float32(1.5187551))), and32(word, -(2**31))))


@inline
def block_words(key: int, start: int, words: np.ndarray) -> None:
    """`bits` for BLOCK draws from `start` on. Blocks go in short stages whose constants fit in registers."""
    first = multiply32(start, _STEP)
    for i in range(BLOCK):
        words[i] = _scramble(key, add32(first, _COUNTERS[i]))


@inline
def block_uniforms(words: np.ndarray, out: np.ndarray) -> None:
    for i in range(BLOCK):
        out[i] = _fraction(words[i])


@inline
def block_normals(words: np.ndarray, out: np.ndarray) -> None:
    for i in range(BLOCK):
        out[i] = _depth(words[i])
    for i in range(BLOCK):
        out[i] = _from_depth(out[i], words[i])


@inline
def poisson(key: int, index: int, mean: float) -> float:
    """By inversion, so that with one key a larger mean never gives a smaller count."""
    if mean > 500:
        return max(np.floor(mean + math.sqrt(mean) * normal(key, index) + 0.5), 0.0)
    left, mass, count = float(uniform(key, index)), math.exp(-mean), 0.0
    while left > mass > 0:
        left -= mass
        count += 1
        mass *= mean / count
    return count


@jit
def _draws(key: int, count: int, gaussian: bool) -> np.ndarray:
    result = np.empty(count)
    for index in range(count):
        result[index] = normal(key, index) if gaussian else uniform(key, index)
    return result


class Stream:
    """Arrays of draws for one seed, day and purpose. Every call takes a fresh sub-stream."""

    def __init__(self, seed: int, day: int, purpose: int) -> None:
        self._key = derive(derive(check_seed(seed), day), int(purpose))
        self._calls = 0

    def key(self) -> int:
        self._calls += 1
        return derive(self._key, self._calls)

    def uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        return low + (high - low) * _draws(self.key(), math.prod(shape), False).reshape(shape)

    def normal(self, mean: float, deviation: float, *shape: int) -> np.ndarray:
        return mean + deviation * _draws(self.key(), math.prod(shape), True).reshape(shape)

    def permutation(self, count: int) -> np.ndarray:
        return np.argsort(self.uniform(0, 1, count), kind="stable")
