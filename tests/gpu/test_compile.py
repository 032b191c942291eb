"""The compiler refuses much that the interpreter accepts, and one process cannot have both."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("options", [[], pytest.param(["--every-type"], marks=pytest.mark.slow)], ids=["once", "all"])
@pytest.mark.parametrize("architecture", [87, 90])
def test_every_kernel_compiles(architecture, options):
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compile_kernels", str(architecture), *options],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert f"kernels compile for sm_{architecture}" in done.stdout
