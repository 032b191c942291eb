"""The bundled model's accuracy on KITTI, and how it holds up when the scan or the sensor changes.

python -m benchmarks.accuracy [--model FILE] [--pictures DIR]
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

import pillarkit as pk
from benchmarks.timing import SHARED, print_table
from examples.assemble_unet import assemble_unet
from pillarkit.evaluation import evaluate_frames
from pillarkit.io.labels import LidarLabels, read_labels
from pillarkit.simulate import simulate_scan
from pillarkit.train.dataset import read_frames
from pillarkit.train.geometry import turn_boxes, turn_points
from pillarkit.viz import draw_birds_eye, save_picture

CLASSES = ("Car", "Pedestrian", "Cyclist")
SAMPLES = ("nuscenes/*.bin", "waymo/*.bin", "opencalib/*.pcd", "hdl32/*.pcd", "nebula/velodyne_vlp16*.pcd")
SENSORS = {16: (1800, (-15, 15)), 32: (1080, (-30.7, 10.7)), 64: (1920, (-24.8, 2)), 128: (1024, (-22.5, 22.5))}


def turned(degrees):
    angle = np.radians(degrees)
    return lambda points: turn_points(points, angle), lambda boxes: turn_boxes(boxes, -angle)


def raised(metres):
    return lambda points: points + np.float32([0, 0, metres, 0]), lambda boxes: boxes - [0, 0, metres, 0, 0, 0, 0]


def every_nth_beam(step):
    def thin(points):
        # KITTI stores one beam after another, each starting straight ahead.
        azimuths = np.arctan2(points[:, 1], points[:, 0]) % (2 * np.pi)
        return points[np.cumsum(np.diff(azimuths, prepend=0) < -np.pi) % step == 0]

    return thin, np.asarray


CHANGES = {
    **{f"Turned by {degrees} degrees": turned(degrees) for degrees in (37, 90, 180)},
    "Raised by 1.3 m": raised(1.3),
    "Intensity times 255": (lambda points: points * np.float32([1, 1, 1, 255]), np.asarray),
    "No intensity": (lambda points: points[:, :3], np.asarray),
    "Half of the beams": every_nth_beam(2),
    "A quarter of the beams": every_nth_beam(4),
}


class Validation:
    def __init__(self, folder):
        self.frames = read_frames(folder)
        self.scans = [frame.read().points for frame in self.frames]
        self.labels = [read_labels(frame.label_file) for frame in self.frames]

    def detect(self, detector, change=np.asarray, undo=np.asarray):
        return [replace(found := detector(change(points)), boxes=undo(found.boxes)) for points in self.scans]

    def official(self, found):
        return evaluate_frames(self.labels, found, calibrations=[frame.camera[0] for frame in self.frames])

    def lidar_frame(self, found):
        return evaluate_frames([frame.labels for frame in self.frames], found, classes=CLASSES)


def pair(report, name, level=None, overlap="strict"):
    return " / ".join(f"{report.ap(name, metric, level, overlap=overlap):.1f}" for metric in ("bev", "3d"))


def found_again(before, after):
    """The share of the boxes over 0.5 that have one of their class over 0.3 within 0.6 m."""
    hits = []
    for old, new in zip(before, after, strict=True):
        near = np.linalg.norm(old.boxes[:, None, :3] - new.boxes[:, :3], axis=2) < 0.6
        hits += (near & (new.scores > 0.3) & (old.labels[:, None] == new.labels)).any(axis=1)[old.scores > 0.5].tolist()
    return f"{np.mean(hits):.1%} of {len(hits)}"


def kitti_tables(detector, val):
    finders = {
        "Both stages": detector,
        "First stage alone": pk.Detector(detector.model, refine=False),
        "Teacher": pk.Detector(assemble_unet(SHARED / "models/unet_kitti")),
    }
    found = {name: val.detect(finder) for name, finder in finders.items()}
    official, plain = ([score(result) for result in found.values()] for score in (val.official, val.lidar_frame))
    rows = [
        (f"{name}, {level}", official[0].objects[name][index], *(pair(report, name, level) for report in official))
        for name in CLASSES
        for index, level in enumerate(official[0].difficulties)
        if name == "Car" or level == "moderate"
    ]
    rows += [(f"{name}, every label", *plain[0].objects[name], *(pair(r, name) for r in plain)) for name in CLASSES]
    rows.append(("Car, moderate, orientation", "", *(f"{report.ap('Car', 'aos'):.1f}" for report in official)))
    print_table(["AP, bird's-eye / 3D", "Labels", *finders], rows)

    def changed_rows():
        for name, change in CHANGES.items():
            after = val.detect(detector, *change)
            yield name, pair(val.official(after), "Car"), found_again(found["Both stages"], after)

    print_table(["Scans", "Moderate Car AP", "Boxes found again"], changed_rows())

    def large_vehicles(name):
        hits = []
        for frame, result in zip(val.frames, found["Both stages"], strict=True):
            boxes = frame.labels.boxes[frame.labels.names == name]
            vehicles = result.boxes[np.isin(result.names, ("Car", "Truck")) & (result.scores > 0.3)]
            hits += (pk.ops.iou_bev(boxes, vehicles) > 0.25).any(axis=1).tolist()
        return name, len(hits), sum(hits)

    print_table(["Label", "Labels", "With a Car or Truck over 0.3 on it"], map(large_vehicles, ("Van", "Truck")))


def simulated_rows(detector):
    for beams, (columns, elevation) in SENSORS.items():
        cells = []
        for height in (0.3, 1.0, 1.73, 2.5):
            sensor = {"beams": beams, "columns": columns, "elevation": elevation, "height": height}
            scenes = [simulate_scan(seed, reach=30, **sensor) for seed in range(6)]
            truth = [
                LidarLabels(s.boxes, np.where(s.names == "Van", "Car", s.names), np.ones(len(s.boxes))) for s in scenes
            ]
            report = evaluate_frames(truth, [detector(scene.points) for scene in scenes])
            cells.append(" / ".join(f"{report.ap(name, 'bev', overlap='loose'):.0f}" for name in CLASSES))
        yield beams, *cells


def sample_rows(detector, pictures):
    for path in (path for pattern in SAMPLES for path in sorted((SHARED / "data/sensors").glob(pattern))):
        cloud = pk.read(path)
        found, name = detector(cloud), f"{path.parent.name} {path.stem.partition('-')[0]}"
        if pictures:
            save_picture(draw_birds_eye(cloud, found, title=name), pictures / f"{name.replace(' ', '-')}.png")
        counts = [((found.names == kind) & (found.scores > 0.5)).sum() for kind in detector.classes]
        yield name, *counts, f"{found.scores[found.names == 'Car'].max(initial=0):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="by default the bundled one")
    parser.add_argument("--pictures", type=Path, help="a folder for pictures of the other sensors' scans")
    arguments = parser.parse_args()
    detector = pk.Detector(arguments.model)
    kitti_tables(detector, Validation(SHARED / "data/kitti/val"))
    print("\nSimulated streets: bird's-eye AP at the loose IoU, for " + " / ".join(CLASSES))
    print_table(["Beams", "0.3 m high", "1 m", "1.73 m", "2.5 m"], simulated_rows(detector))
    header = ["Scan", *(f"{name} over 0.5" for name in detector.classes), "Best Car score"]
    print_table(header, sample_rows(detector, arguments.pictures))


if __name__ == "__main__":
    main()
