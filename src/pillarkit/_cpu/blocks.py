"""Memory for large results.

Above 32 MiB, the C allocator returns every freed block to the system. The first write to a new block costs three times
as much as a write to an old one. So the last two such blocks that are no longer in use are kept for reuse.
"""

import contextlib
import math
import mmap
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

_LINE_BYTES = 64
_ALIGNED_FROM, _REUSED_FROM, _REUSED_UP_TO = 64 << 10, 31 << 20, 256 << 20
_spare: deque[np.ndarray] = deque(maxlen=2)


class _Lease:
    """The base object of an array. When the array's last view or tensor is gone, it offers the block for reuse."""

    def __init__(self, block: np.ndarray) -> None:
        self._block, self._spare = block, _spare
        self.__array_interface__ = block.__array_interface__

    def __del__(self) -> None:
        self._spare.append(self._block)


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> tuple[np.ndarray, bool]:
    """Allocate an array, aligned to a cache line unless it is small. Also return whether it is all zeros."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _ALIGNED_FROM:
        return np.empty(shape, dtype), False
    block = _take_spare(size + _LINE_BYTES) if size >= _REUSED_FROM else np.empty(size + _LINE_BYTES, np.uint8)
    zero = block is None
    if block is None:
        block = np.zeros(size + _LINE_BYTES, np.uint8)
    if _REUSED_FROM <= size <= _REUSED_UP_TO:
        block = np.asarray(_Lease(block))
    return _aligned_view(shape, dtype, block), zero


def aligned_floats(*shape: int) -> np.ndarray:
    """Allocate float32 memory that starts on a cache line, so that no vector lies across two lines."""
    return _aligned_view(shape, np.float32, np.empty(4 * math.prod(shape) + _LINE_BYTES, np.uint8))


def untouched_zeros(count: int, dtype: DTypeLike) -> np.ndarray:
    """Allocate zeros of which only a small part will be written. Only those pages take memory.

    NumPy would ask for huge pages, and then each place that is written takes 2 MiB.
    """
    try:
        pages = mmap.mmap(-1, max(int(count), 1) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"cannot reserve memory for {count:,} values: {error.strerror}") from None
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages that come unasked
        pages.madvise(mmap.MADV_NOHUGEPAGE)  # type: ignore[attr-defined,unused-ignore]
    return np.frombuffer(pages, dtype, count)


def _aligned_view(shape: tuple[int, ...], dtype: DTypeLike, block: np.ndarray) -> np.ndarray:
    return np.ndarray(shape, dtype, block, -block.ctypes.data % _LINE_BYTES)


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    array, zero = allocate(shape, dtype)
    if not zero:
        array.reshape(-1).view(np.uint8).fill(0)  # NumPy calls memset for bytes only
    return array


def _take_spare(size: int) -> np.ndarray | None:
    with contextlib.suppress(IndexError):  # another thread took the last
        for _ in range(len(_spare)):
            block = _spare.popleft()
            if size <= len(block) <= size + size // 4:
                return block
            _spare.append(block)
    return None
