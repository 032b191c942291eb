import os
import subprocess
import sys

from tests.networks import pointpillars

USE = """
import sys, numpy as np, pillarkit as pk
from pillarkit.simulate import simulate_scan
scene = simulate_scan(1, beams=32)
for model in (None, sys.argv[1]):
    assert len(pk.Detector(model)(scene.points)) > 0
boxes = scene.boxes.astype(np.float32)
pk.ops.iou_3d(boxes, boxes), pk.ops.points_in_boxes(scene.points, boxes)
pk.ops.roiaware_pool3d(boxes, scene.points[:, :3], scene.points, 4)
"""


def test_nothing_is_compiled_after_the_compile_command(tmp_path):
    pointpillars().model().save(tmp_path / "model.onnx")

    def run(*arguments):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True)

    compiled = run("-m", "pillarkit", "compile", "--operators")
    assert "compiling" in compiled.stderr
    assert str(tmp_path / "kernels") in compiled.stdout
    assert "compiling" not in run("-c", USE, str(tmp_path / "model.onnx")).stderr
