"""Turning packed records of mixed types into rows of float32.

Each layout gets a kernel of its own: with offsets and types known, a record is a few loads and a store for every
four fields, which is twice as quick as a loop for each field. A sensor has one layout, and the kernel is cached.
"""

import functools
import hashlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic

from pillarkit._cpu.emit import INT32, emit_data, emit_store
from pillarkit._cpu.jit import kernel

_GROUP = 4  # fields stored at once


@functools.lru_cache(64)
def unpacker(step: int, fields: tuple[tuple[str, int], ...]) -> Callable[[np.ndarray, np.ndarray], None]:
    """A kernel from the bytes of records `step` long to ``[N, len(fields)]``. A field is a type and an offset."""
    layout, width = json.dumps(fields), len(fields)

    def unpack(data: np.ndarray, out: np.ndarray) -> None:
        for row in range(len(out)):
            _unpack_record(data, row * step, out, row * width, layout)

    unpack.__qualname__ = "unpack_" + hashlib.sha256(f"{step} {layout}".encode()).hexdigest()[:12]
    return kernel(unpack)


@intrinsic(prefer_literal=True)
def _unpack_record(typing: Any, data: Any, start: Any, out: Any, index: Any, layout: Any) -> Any:
    fields = [(from_dtype(np.dtype(kind)), offset) for kind, offset in json.loads(layout.literal_value)]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        record = builder.gep(emit_data(context, builder, data, values[0]), [values[1]])
        row = builder.gep(emit_data(context, builder, out, values[2]), [values[3]])
        for first in range(0, len(fields), _GROUP):
            group = fields[first : first + _GROUP]
            floats = ir.Constant(ir.VectorType(ir.FloatType(), len(group)), ir.Undefined)
            for lane, (kind, offset) in enumerate(group):
                address = builder.bitcast(
                    builder.gep(record, [INT32(offset)]), context.get_data_type(kind).as_pointer()
                )
                value = context.cast(builder, builder.load(address, align=1), kind, types.float32)
                floats = builder.insert_element(floats, value, INT32(lane))
            emit_store(builder, row, INT32(first), floats)

    return types.none(data, types.intp, out, types.intp, layout), emit
