"""The kernels as other CPUs get them. Each shape compiles anew, so it needs a process of its own."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from pillarkit._cpu.target import FEATURES, UNIT

TESTS = ["tests/engine/test_engine.py", "tests/engine/test_integer.py", "tests/pillars/test_encode.py"]
SHAPES = {
    "avx512": {"PILLARKIT_VECTORS": "avx512"},
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"},
    "neon": {"PILLARKIT_VECTORS": "neon"},
    "sse": {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
}


@pytest.mark.skipif(platform.machine() != "x86_64" or "avx2" not in FEATURES, reason="needs an x86 CPU with AVX2")
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != UNIT.name])
def test_narrower_and_wider_vectors(shape):
    script = (
        "import sys, pytest; from pillarkit._cpu.target import UNIT; "
        f"assert UNIT.name == {shape!r}, UNIT; "
        f"sys.exit(pytest.main(['-qx', *{TESTS}]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | SHAPES[shape],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
