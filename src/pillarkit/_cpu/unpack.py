"""Turning packed records of mixed types into rows of float32."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from pillarkit._cpu.jit import inline, kernel
from pillarkit._cpu.simd import emit_data, emit_load, emit_store

_BLOCK = 256  # records whose fields are unpacked together, so that they stay in the first-level cache


@intrinsic
def _read(typing: Any, data: Any, offset: Any, kind: Any) -> Any:
    """The value of the NumPy type `kind` at any byte offset."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.gep(emit_data(context, builder, data, values[0]), [values[1]])
        return builder.load(builder.bitcast(address, context.get_data_type(kind.dtype).as_pointer()), align=1)

    return kind.dtype(data, types.intp, kind), emit


@intrinsic
def _write(typing: Any, out: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], builder.gep(emit_data(context, builder, out, values[0]), [values[1]]))

    return types.none(out, types.intp, types.float32), emit


@intrinsic
def _copy_four(typing: Any, data: Any, offset: Any, out: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        four = emit_load(builder, emit_data(context, builder, data, values[0]), values[1], 4)
        four.align = 1
        emit_store(builder, emit_data(context, builder, out, values[2]), values[3], four)

    return types.none(data, types.intp, out, types.intp), emit


@inline
def _convert(data: np.ndarray, out: np.ndarray, span: tuple[int, int, int, int, int], kind: Any) -> None:
    count, offset, step, index, width = span
    for row in range(count):
        _write(out, index + row * width, np.float32(_read(data, offset + row * step, kind)))


@kernel
def unpack(data: np.ndarray, step: int, moves: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` from records of `step` bytes.

    Each row of `moves` is a kind, its offset and its column of `out`. Kinds are numbered as `_cloud.UNPACK_KINDS`.
    """
    width = out.shape[1]
    for start in range(0, len(out), _BLOCK):
        count = min(_BLOCK, len(out) - start)
        for move in range(len(moves)):
            kind, offset, index = moves[move, 0], start * step + moves[move, 1], start * width + moves[move, 2]
            span = (count, offset, step, index, width)
            if kind == 10:
                for row in range(count):
                    _copy_four(data, offset + row * step, out, index + row * width)
            elif kind == 0:
                _convert(data, out, span, np.float32)
            elif kind == 1:
                _convert(data, out, span, np.float64)
            elif kind == 2:
                _convert(data, out, span, np.uint8)
            elif kind == 3:
                _convert(data, out, span, np.uint16)
            elif kind == 4:
                _convert(data, out, span, np.uint32)
            elif kind == 5:
                _convert(data, out, span, np.uint64)
            elif kind == 6:
                _convert(data, out, span, np.int8)
            elif kind == 7:
                _convert(data, out, span, np.int16)
            elif kind == 8:
                _convert(data, out, span, np.int32)
            else:
                _convert(data, out, span, np.int64)
