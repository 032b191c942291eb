"""Compile flags and the disk cache, for every kernel."""

import contextlib
import functools
import hashlib
import inspect
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock

from pillarkit._cpu.target import DOT, UNIT

# Kernels allocate nothing, so they need no reference counting, which costs two atomics per array per call.
_FLAGS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a serial function that Python calls. It releases the GIL and is cached on disk."""
    # Numba notices edits to a kernel's own file only, so the name carries a digest of its possible callees.
    function.__qualname__ += "_" + _digest(Path(inspect.getfile(function)).parent)
    dispatcher = numba.njit(**_FLAGS)(function)
    with contextlib.suppress(RuntimeError):  # no writable cache folder: compile in every process
        dispatcher._cache = _RecoveringCache(function)
    return dispatcher


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return numba.njit(**_FLAGS, no_cpython_wrapper=True)(function)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `subroutine`, for the bodies of hot loops."""
    return numba.njit(**_FLAGS, no_cpython_wrapper=True, forceinline=True)(function)


@functools.cache
def _digest(folder: Path) -> str:
    digest = hashlib.sha256(f"{UNIT.name} {DOT}".encode())
    for source in sorted({*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")}):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


@functools.cache
def _announce_compiling() -> None:
    logging.getLogger("pillarkit").warning(
        "pillarkit is compiling its kernels for this CPU; later runs load them from a cache."
    )


class _RecoveringCache(FunctionCache):
    """A cache where a file cut short by a power loss, or a full disk, costs a compile and nothing more."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            compiled = super().load_overload(sig, target_context)
        except Exception:  # unpickling damaged bytes can raise anything
            compiled = None
            with contextlib.suppress(OSError):
                self.flush()
        if compiled is None:
            _announce_compiling()
        return compiled

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(sig, data)


if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit this lock, held for ever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
