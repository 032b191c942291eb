"""The disk cache of compiled kernels. It is Numba's, made to survive damage and to be read where it is read-only."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

from numba.core import caching, config
from numba.core.runtime import rtsys


def _read_only(locator: type) -> type:
    """Numba skips a folder that it cannot write to, even if the kernels are in it."""
    tolerant = type(locator.__name__, (locator,), {"ensure_cache_path": lambda self: None})
    implementation = type("Implementation", (caching.CompileResultCacheImpl,), {"_locator_classes": [tolerant]})
    return type("ReadOnlyCache", (caching.FunctionCache,), {"_impl_class": implementation})


_Prebuilt = _read_only(caching.UserProvidedCacheLocator if config.CACHE_DIR else caching.InTreeCacheLocator)


@functools.cache
def _announce_compiling() -> None:
    logging.getLogger("pillarkit").warning(
        "pillarkit is compiling its kernels for this CPU; later runs load them from a cache."
    )


class KernelCache:
    """A file cut short by a power loss, a full disk or no writable folder costs a compile and nothing more."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @functools.cached_property
    def _writable(self) -> Any:
        try:
            return caching.FunctionCache(self._function)
        except RuntimeError:
            return caching.NullCache()

    @property
    def cache_path(self) -> str | None:
        return self._writable.cache_path

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own `load_overload` first imports all that compiling needs, SciPy included: a third of a second.
        rtsys.initialize(context)
        for open_cache in (lambda: _Prebuilt(self._function), lambda: self._writable):
            with contextlib.suppress(Exception):  # unpickling damaged bytes can raise anything
                if compiled := open_cache()._load_overload(signature, context):
                    return compiled
        _announce_compiling()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):
            try:
                self._writable.save_overload(signature, compiled)
            except Exception:  # its index is damaged
                self.flush()
                self._writable.save_overload(signature, compiled)

    def flush(self) -> None:
        self._writable.flush()
