"""These tests use the GPU with TRITON_INTERPRET=0, and otherwise Triton's interpreter on CPU tensors."""

import functools
import os

import pytest
import torch

from pillarkit.torch import _registry

pytest.importorskip("triton")

ON_GPU = os.environ["TRITON_INTERPRET"] == "0"
if ON_GPU and not torch.cuda.is_available():
    raise pytest.UsageError("TRITON_INTERPRET=0 needs a GPU, and torch sees none")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # older torch demands it of deterministic products
DEVICE = "cuda" if ON_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU and TRITON_INTERPRET=0")


def heavy(*values):
    """A case that takes the interpreter long, and a GPU no time."""
    return pytest.param(*values, marks=() if ON_GPU else pytest.mark.slow)


@pytest.fixture(autouse=True)
def _checked_memory(monkeypatch):
    if not ON_GPU:
        from tests.gpu.sanitizer import Sanitizer

        Sanitizer().install(monkeypatch)


@pytest.fixture
def cuda_kernels():
    """Send calls on CPU tensors to the kernels for CUDA, so that the CPU's tests need no change."""
    library = torch.library.Library("pillarkit", "IMPL")
    for name in _registry.ON_CUDA:
        op = getattr(torch.ops.pillarkit, name).default
        if ON_GPU:
            kernel = functools.partial(_through_gpu, op)
        else:
            kernel = functools.partial(op.redispatch, torch.DispatchKeySet(torch.DispatchKey.CUDA))
        library.impl(name, _registry._untraced(kernel), "CPU", allow_override=True)
    yield
    library._destroy()


def _through_gpu(op, *args):
    result = op(*(arg.detach().cuda() if torch.is_tensor(arg) else arg for arg in args))
    return result.cpu() if torch.is_tensor(result) else tuple(part.cpu() for part in result)


@pytest.fixture
def deterministic():
    """This also makes torch fill new tensors with NaN or the largest integer, so that unwritten values show."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
