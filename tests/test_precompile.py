import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pillarkit
from tests.networks import pointpillars

USE = """
import sys, numpy as np, pillarkit as pk
from pillarkit.simulate import simulate_scan
scene = simulate_scan(1, beams=32)
for model in (None, *sys.argv[1:]):
    for points in (scene.points, scene.points[::2].astype(float), scene.points[:0], scene.points + [900, 0, 3, 0]):
        pk.Detector(model)(points)
boxes = scene.boxes.astype(np.float32)
pk.ops.iou_3d(boxes, scene.boxes), pk.ops.points_in_boxes(scene.points, boxes)
pooled, backward = pk.ops.roiaware_pool3d_vjp(boxes, scene.points[:, :3], scene.points.astype(np.float16), 4)
backward(pooled)
"""


def run_with(cache, *arguments):
    environment, root = os.environ | {"NUMBA_CACHE_DIR": str(cache)}, Path(__file__).parents[1]
    done = subprocess.run([sys.executable, *arguments], env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    compiled = run_with(folder, "-m", "pillarkit", "compile")
    assert "compiling" in compiled.stderr
    assert str(folder) in compiled.stdout
    return folder


def test_every_kernel_compiles_for_a_cortex_a55(cache, tmp_path):
    """LLVM has faults that show only on ARM, and that abort the process."""
    run_with(cache, "-m", "tools.cross", "list", tmp_path / "signatures")
    run_with(tmp_path / "arm", "-m", "tools.cross", "compile", tmp_path / "signatures")
    assert len(list(tmp_path.rglob("*.nbc"))) == len(list(cache.rglob("*.nbc")))


def test_nothing_is_compiled_after_the_compile_command(cache, tmp_path):
    pointpillars().model().save(tmp_path / "model.onnx")
    stored = Path(__file__).parent.glob("model/stored/*.onnx")
    assert "compiling" not in run_with(cache, "-c", USE, tmp_path / "model.onnx", *stored).stderr

    # A new kernel that `precompile` does not call shows up here. Training's own kernels need torch, and are left out.
    cached = {re.sub(r"_\w{12}-.*", "", path.name) for path in cache.rglob("*.nbc")}
    sources = [path for path in Path(pillarkit.__file__).parent.rglob("*.py") if path.parent.name != "train"]
    kernels = {
        f"{path.stem}.{name}"
        for path in sources
        if "from pillarkit._cpu.jit import" in (text := path.read_text("utf-8"))
        for name in re.findall(r"^@kernel\ndef (\w+)", text, re.MULTILINE)
    }
    assert kernels == cached
