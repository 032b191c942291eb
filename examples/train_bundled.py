"""Train the bundled model again: unpack the unlabelled scans, assemble the teacher, and run `pillarkit train`.

    python examples/train_bundled.py SHARED OUT

SHARED holds `data/kitti` and `models/unet_kitti`. Further arguments go to `pillarkit train`.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from assemble_unet import assemble_unet

STEPS, REFINE_STEPS = 22_127, 17_642


def train_bundled(shared: Path, out: Path, more: list[str]) -> int:
    kitti, scans, teacher = shared / "data/kitti", out / "unlabelled", out / "teacher.onnx"
    scans.mkdir(parents=True, exist_ok=True)
    with np.load(kitti / "unlabelled.npz") as packed:
        for name, differences in packed.items():
            points = differences.T.cumsum(0, dtype="int16") / [400, 400, 400, 100]
            points.astype(np.float32).tofile(scans / f"{name}.bin")
    assemble_unet(shared / "models/unet_kitti").save(teacher)
    options = {
        "out": out,
        "val": kitti / "val",
        "drives": kitti / "sources.tsv",
        "teacher": teacher,
        "teacher-classes": "Car",
        "unlabelled": scans,
        "steps": STEPS,
        "refine-steps": REFINE_STEPS,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    return subprocess.call([sys.executable, "-m", "pillarkit", "train", kitti / "train", *flags, *more])


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    sys.exit(train_bundled(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
