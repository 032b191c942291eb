"""Small stand-ins for the files and objects that the manual expects its reader to have."""

import shutil

import numpy as np
import onnxruntime
import yaml
from pypcd4 import PointCloud

import pillarkit as pk
from pillarkit.importers import zhulf
from pillarkit.io import kitti
from pillarkit.simulate import simulate_scan
from tests.batch.small import scan, small_model, write_scans
from tests.docs.pages import ROOT
from tests.evaluation.samples import CALIBRATION
from tests.importers.reference import Case, Reference, openpcdet_config
from tests.importers.test_boxes import export_parts
from tests.importers.test_onnx import Autoware
from tests.io import writers
from tests.train.conftest import write_dataset


def write_inputs(folder):
    """Fill the reader's working folder."""
    folder.mkdir()
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name in ("model.onnx", "imported.onnx"):
        small_model().save(folder / name)
    _write_scans(folder)
    _write_checkpoints(folder)
    scenes = [simulate_scan(seed, beams=32, columns=512, reach=20) for seed in range(3)]
    write_dataset(folder / "my_data", scenes)
    write_dataset(folder / "test_data", scenes[2:])
    for name, chosen in ("site/lidar", scenes[:2]), ("check/lidar", scenes[2:]), ("yard/pointclouds", scenes[:1]):
        (folder / name).mkdir(parents=True)
        for number, scene in enumerate(chosen):
            PointCloud.from_xyzi_points(scene.points).save(folder / name / f"{number:06}.pcd")
    _write_kitti(folder / "kitti", scenes)
    (folder / "val.txt").write_text("000001\n000002\n")


def _write_scans(folder):
    PointCloud.from_xyzi_points(scan(0)).save(folder / "scan.pcd")
    for name in ("scan", "a", "b"):
        scan(0).tofile(folder / f"{name}.bin")
    write_scans(folder / "scans", range(2))
    np.savetxt(folder / "poses.txt", [np.eye(4)[:3].ravel()] * 2)
    # The sensor of docs/sensors.md.
    turn = pk.Sensor(rpy_degrees=(0, 12, 0)).rotation
    clouds = [simulate_scan(seed, beams=32, height=0.9, columns=1024, elevation=(-16, 15)).points for seed in range(2)]
    messages = [writers.as_records(np.column_stack([each[:, :3] @ turn, each[:, 3]])) for each in clouds]
    for path in (folder / "drive", folder / "drives/monday", folder / "recordings/monday"):
        path.parent.mkdir(exist_ok=True)
        writers.recording("mcap", path, messages)


def _write_checkpoints(folder):
    openpcdet = Reference(Case("openpcdet"))
    as_for_kitti = {"classes": zhulf.DEFAULTS["classes"], "sizes": zhulf.DEFAULTS["sizes"], "bottoms": (-0.6,) * 3}
    for reference, names in (
        (openpcdet, ["checkpoint.pth", "checkpoint_epoch_80.pth"]),
        (Reference(Case("mm1")), ["epoch_80.pth"]),
        (Reference(Case("zhulf", strides=(2, 2, 2), upsampling=(1, 2, 4), **as_for_kitti)), ["epoch_160.pth"]),
    ):
        for name in names:
            shutil.copy(reference.save(folder)[0], folder / name)
    for path in (folder / "pointpillar.yaml", folder / "cfgs/kitti_models/pointpillar.yaml"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(yaml.safe_dump(openpcdet_config(openpcdet.case)))
    export_parts(openpcdet, folder, ["cls", "box", "dir"])[0].rename(folder / "network.onnx")
    (folder / "lidar_centerpoint").mkdir()
    autoware = Autoware(folder / "lidar_centerpoint", name="centerpoint")
    autoware.write("centerpoint_ml_package", model_params=autoware.package)


def _write_kitti(folder, scenes):
    for name in ("velodyne", "label_2", "calib"):
        (folder / name).mkdir(parents=True)
    for number, scene in enumerate(scenes):
        scene.points.tofile(folder / f"velodyne/{number:06}.bin")
        (path := folder / f"calib/{number:06}.txt").write_text(CALIBRATION)
        results = kitti.format_results(scene.boxes, [1] * len(scene.boxes), scene.names, kitti.Calibration.read(path))
        lines = (line.replace(" -1 -1 ", " 0 0 ", 1).rpartition(" ")[0] + "\n" for line in results.splitlines())
        (folder / f"label_2/{number:06}.txt").write_text("".join(lines))


class Device:
    """A vendor's runtime, with an int8 canvas that has its channels last."""

    def shared_buffer(self, size):
        return bytearray(size)

    def infer(self, canvas):
        session = onnxruntime.InferenceSession("board/model.onnx")
        return session.run(None, {"canvas": canvas.transpose(0, 3, 1, 2) + np.float32(128)})


def readers_names():
    """What an example may use without defining it. A comment in the example must say what it is."""
    return {"device": Device(), "message": writers.message(writers.as_records(scan(0)))}
