"""How many labelled KITTI scans the permissive model needs: python -m benchmarks.few_labels [SCANS...]"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

import pillarkit as pk
from benchmarks.accuracy import TURNS, Kitti
from benchmarks.timing import SHARED, print_table
from pillarkit.train import Options, train

TRAINING = SHARED / "data/kitti/train"


def write_subset(folder: Path, count: int) -> None:
    """Copy evenly spread frames, and list them all for training."""
    names = sorted(path.stem for path in (TRAINING / "label_2").iterdir())
    chosen = [names[int((number + 0.5) * len(names) / count)] for number in range(count)]
    for kind, suffix in (("velodyne", "bin"), ("label_2", "txt"), ("calib", "txt")):
        (folder / kind).mkdir(parents=True)
        for name in chosen:
            shutil.copy(TRAINING / kind / f"{name}.{suffix}", folder / kind)
    (folder / "ImageSets").mkdir()
    (folder / "ImageSets/train.txt").write_text("\n".join(chosen))


def rows(counts: list[int], options: Options):
    kitti = Kitti()
    for count in counts:
        with tempfile.TemporaryDirectory() as scratch:
            write_subset(Path(scratch, "data"), count)
            detector = pk.Detector(train(Path(scratch, "data"), Path(scratch, "run"), options), score_threshold="low")
        yield count, "{:.1f} / {:.1f}".format(*np.mean([kitti.car_ap(detector, angle) for angle in TURNS], axis=0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", nargs="*", type=int, default=[5, 20, 80, 216])
    parser.add_argument("--model", default="permissive")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--refine-steps", type=int, default=600)
    given = parser.parse_args()
    settings = Options(start_from=given.model, steps=given.steps, refine_steps=given.refine_steps)
    print_table(("Labelled scans", "Moderate Car AP, BEV / 3D"), rows(given.scans, settings))
