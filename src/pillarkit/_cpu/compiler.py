"""Changes to Numba's compiler that nearly halve the first run. They need a few of its private names."""

import gc
from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler import Compiler

# A release of Numba that lacks one of these raises AttributeError here, and then its own compiler is used.
_NEEDED = (
    Compiler.compile_extra,
    JITCPUCodegen._module_pass_manager,
    JITCodeLibrary._optimize_functions,
    JITCodeLibrary._optimize_final_module,
    JITCodeLibrary._finalize_final_module,
)


class _KernelLibrary(JITCodeLibrary):
    """Optimises its module once, as a whole. Numba would first optimise each function, and then run two passes."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _SubroutineLibrary(_KernelLibrary):
    """Stops at LLVM's intermediate code. The kernel that links it in optimises it and makes its machine code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    @property
    def codegen(self) -> Any:
        # Numba would store the function's Python environment in its machine code. Kernels never read it.
        return SimpleNamespace(set_env=lambda name, environment: None)


class KernelCompiler(Compiler):
    """Compiles with the garbage collector paused, since it would walk the compiler's objects again and again."""

    library = _KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_enabled:
                gc.enable()


class SubroutineCompiler(KernelCompiler):
    library = _SubroutineLibrary
