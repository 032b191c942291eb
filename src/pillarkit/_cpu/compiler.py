"""Changes to Numba's compiler that halve the first run. They need a few of its private names."""

import gc
from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

# A release of Numba that lacks one of these raises AttributeError here, and then its own compiler is used.
_OVERRIDDEN = (
    Compiler.compile_extra,
    JITCodeLibrary._optimize_functions,
    JITCodeLibrary._optimize_final_module,
    JITCodeLibrary._finalize_final_module,
)


class KernelCompiler(Compiler):
    """Compiles with the garbage collector paused, since it would walk the compiler's objects again and again."""

    def compile_extra(self, function: Any) -> Any:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_enabled:
                gc.enable()


class SubroutineCompiler(Compiler):
    """Stops at LLVM's intermediate code. The kernel that calls the function optimises it and makes its machine code."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.state.library = _LinkedOnlyLibrary(self.state.targetctx.codegen(), "subroutine")


class _LinkedOnlyLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    @property
    def codegen(self) -> Any:
        # Numba would store the function's Python environment in its machine code. Kernels never read it.
        return SimpleNamespace(set_env=lambda name, environment: None)
