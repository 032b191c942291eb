"""Argument checks that several box operators share."""

import math

MAX_OUTPUT_BYTES = 2**38


def check_output_size(what: str, shape: tuple[int, ...], itemsize: int) -> None:
    size = math.prod(shape) * itemsize
    if size > MAX_OUTPUT_BYTES:
        raise ValueError(
            f"{what} must take at most {MAX_OUTPUT_BYTES >> 30} GiB, but shape {shape} needs {size >> 30:,} GiB"
        )
