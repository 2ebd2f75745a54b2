"""Compilation settings and the few machine operations that numba does not expose.

Nothing here allows the compiler to reorder arithmetic, so results are the same on every vector width.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bidray_envs.jit_cache import enable_caching

# numba renews a cached function when its own file changes, but not when code that it took from another file does.
_SHARED = "jit", "score", "streams", "grid", "curves", "market/draws", "market/ranking", "market/settling"
_STAMP = zlib.crc32(b"".join((Path(__file__).parent / f"{name}.py").read_bytes() for name in _SHARED))


def jit[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    enable_caching(compiled, _STAMP)
    return cast(Function, compiled)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """For small helpers of hot loops, which vectorise only when the helper is merged into them."""
    return jit(function, forceinline=True)


def _intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled code calls it without the definition's first argument."""
    return cast(Callable[..., Any], intrinsic(definition))


def _operation(signature: Any, emit: Callable[..., Any]) -> Callable[..., Any]:
    """An intrinsic of one argument, cast to the type that `signature` names."""
    return _intrinsic(lambda typing, x: (signature, lambda context, builder, _, args: emit(builder, *args)))


float_bits = _operation(types.int32(types.float32), lambda builder, x: builder.bitcast(x, ir.IntType(32)))
float_from_bits = _operation(types.float32(types.int32), lambda builder, x: builder.bitcast(x, ir.FloatType()))


def _on_words(emit: Callable[..., Any]) -> Callable[..., Any]:
    """An operation on two 32-bit words. numba's own integers widen to 64 bits, which halves the vector lanes."""
    signature = types.int32(types.int32, types.int32)
    return _intrinsic(lambda typing, x, y: (signature, lambda context, builder, _, args: emit(builder, *args)))


add32 = _on_words(lambda builder, x, y: builder.add(x, y))
multiply32 = _on_words(lambda builder, x, y: builder.mul(x, y))
and32 = _on_words(lambda builder, x, y: builder.and_(x, y))
or32 = _on_words(lambda builder, x, y: builder.or_(x, y))
xor32 = _on_words(lambda builder, x, y: builder.xor(x, y))
shift32 = _on_words(lambda builder, x, shift: builder.ashr(x, shift))
fold32 = _on_words(lambda builder, x, shift: builder.xor(x, builder.lshr(x, shift)))


@_intrinsic
def fma(typing: Any, x: Any, y: Any, z: Any) -> Any:
    """x * y + z in float32, rounded once."""
    return types.float32(*[types.float32] * 3), lambda context, builder, signature, args: builder.fma(*args)


def _row(context: Any, builder: Any, signature: Any, args: Any, position: int, vector: Any) -> Any:
    """A pointer to a row of the array at `position` of the arguments. The next argument says which."""
    data = context.make_array(signature.args[position])(context, builder, args[position]).data
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [args[position + 1]])


@_intrinsic
def add_quad(typing: Any, totals: Any, row: Any, quads: Any, index: Any, second: Any) -> Any:
    """totals[row] += quads[index] with its second entry replaced, in one instruction. Both are (n, 4) float32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        quad = ir.VectorType(ir.FloatType(), 4)
        total, added = (_row(context, builder, signature, args, position, quad) for position in (0, 2))
        addend = builder.insert_element(builder.load(added, align=4), args[4], ir.IntType(32)(1))
        builder.store(builder.fadd(builder.load(total, align=4), addend), total, align=4)

    return types.none(totals, types.intp, quads, types.intp, types.float32), emit


@_intrinsic
def add_wide_quad(typing: Any, totals: Any, row: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """totals[row] += (a, b, c, d) in one instruction, for float32 numbers and (n, 4) float64 totals."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        wide, addend = ir.VectorType(ir.DoubleType(), 4), ir.VectorType(ir.FloatType(), 4)(None)
        for lane, number in enumerate(args[2:]):
            addend = builder.insert_element(addend, number, ir.IntType(32)(lane))
        pointer = _row(context, builder, signature, args, 0, wide)
        builder.store(builder.fadd(builder.load(pointer, align=8), builder.fpext(addend, wide)), pointer, align=8)

    return types.none(totals, types.intp, *[types.float32] * 4), emit


@_intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start bringing array[index] into the CPU's cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, word = _row(context, builder, signature, args, 0, ir.FloatType()), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, word(0), word(3), word(1)])  # for reading, into every level, as data

    return types.none(array, types.intp), emit


@_intrinsic
def pick32(typing: Any, condition: Any, x: Any, y: Any) -> Any:
    """x if condition else y, in 32 bits and without a branch."""
    signature = types.int32(types.boolean, types.int32, types.int32)
    return signature, lambda context, builder, _, args: builder.select(*args)
