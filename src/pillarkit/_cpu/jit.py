"""The decorators that compile kernels, and the compile flags that they share."""

import functools
import hashlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from pillarkit._cpu import cache
from pillarkit._cpu.target import DOT, UNIT

_CORE_FILES = ("features.py", "grid.py", "kernel_inputs.py")
_FLAGS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
_KERNEL_FLAGS: dict[str, Any] = {}
_SUBROUTINE_FLAGS: dict[str, Any] = {}

try:
    from numba.core.compiler_lock import global_compiler_lock as _lock
    from numba.core.cpu import CPUTargetOptions as _Options

    from pillarkit._cpu.compiler import KernelCompiler, SubroutineCompiler

    if hasattr(os, "register_at_fork"):
        # A child forked while another thread compiles would inherit this lock, held for ever.
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
    # These flags are not documented, so each is looked up before it is used. They only save time: kernels allocate
    # nothing and need no reference counting, which costs two atomic operations for each array in each call.
    _ = _Options._nrt, _Options.no_cfunc_wrapper, _Options.no_cpython_wrapper
    _FLAGS |= {"_nrt": False, "no_cfunc_wrapper": True}
    _KERNEL_FLAGS = {"pipeline_class": KernelCompiler}
    _SUBROUTINE_FLAGS = {"pipeline_class": SubroutineCompiler, "no_cpython_wrapper": True}
except (ImportError, AttributeError):
    cache.warn_of_unknown_numba()


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a serial function that Python calls. It releases the GIL and is cached on disk."""
    # The name carries a digest of all the code that the kernel may use, so an edit never leaves it stale.
    function.__qualname__ += "_" + _digest(Path(inspect.getfile(function)).parent)
    dispatcher = numba.njit(**_FLAGS, **_KERNEL_FLAGS)(function)
    if cache.IS_USABLE and hasattr(dispatcher, "_cache"):
        dispatcher._cache = cache.KernelCache(function)
        return dispatcher
    cache.warn_of_unknown_numba()
    try:
        return numba.njit(**_FLAGS, cache=True)(function)
    except RuntimeError:  # Numba found no writable folder
        return dispatcher


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return _ignoring_constants(numba.njit(**_FLAGS, **_SUBROUTINE_FLAGS)(function))


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call, and inline it. Use it for the bodies of hot loops."""
    return _ignoring_constants(numba.njit(**_FLAGS, **_SUBROUTINE_FLAGS, forceinline=True)(function))


def _ignoring_constants(dispatcher: Any) -> Any:
    """Make a function compile once for each type of argument, and not again for each constant that it is given."""
    if find := getattr(dispatcher, "get_call_template", None):
        dispatcher.get_call_template = lambda args, keywords: find(tuple(map(numba.types.unliteral, args)), keywords)
    return dispatcher


def allowed_sources(folder: Path) -> list[Path]:
    """List the files whose code and constants a kernel in `folder` may use."""
    here = Path(__file__).parent
    folders = [here, folder, *([folder.parent] if folder.parent.name == "kernels" else [])]
    core = [here.parent / "core" / name for name in _CORE_FILES]
    return sorted({*core, *(source for each in folders for source in each.glob("*.py"))})


@functools.cache
def _digest(folder: Path) -> str:
    digest = hashlib.sha256(f"{UNIT.name} {DOT} {_FLAGS}".encode())
    for source in allowed_sources(folder):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]
