"""Float32 and int8 beside OpenVINO and ONNX Runtime, and the accuracy of int8: python -m benchmarks.quantized"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.shape_inference import quant_pre_process

import pillarkit as pk
from benchmarks.detection import STAGES
from benchmarks.scans import camera_view_scans, full_scans, typical_scan
from benchmarks.timing import SHARED, median_ms, print_table
from examples.assemble_unet import assemble_unet
from pillarkit.bench.measure import measure
from pillarkit.bench.peers import PEERS, installed_peers
from pillarkit.bench.standard_model import standard_model
from pillarkit.evaluation import evaluate_frames
from pillarkit.export import compare_boxes
from pillarkit.io import kitti
from pillarkit.quantization import quantize

KITTI = SHARED / "data/kitti"
TURNS = np.radians(np.linspace(-2, 2, 12))


def calibration_scans() -> list[pk.Cloud]:
    return [pk.read(path) for path in sorted((KITTI / "train/velodyne").glob("*.bin"))[::7]]


def quantized_for_peers(model: pk.Model, canvas: np.ndarray) -> pk.Model:
    """The form that both run fastest: ONNX Runtime's own, with unsigned activations and every layer in int8."""

    class Reader(quantization.CalibrationDataReader):
        inputs = iter([{"canvas": canvas}])

        def get_next(self):
            return next(self.inputs, None)

    with tempfile.TemporaryDirectory() as folder:
        plain, folded, quantized = (Path(folder, f"{name}.onnx") for name in ("plain", "folded", "quantized"))
        model.save(plain)
        quant_pre_process(plain, folded, skip_symbolic_shape=True)
        quantization.quantize_static(folded, quantized, Reader(), activation_type=quantization.QuantType.QUInt8)
        return pk.Model(onnx.load(quantized), model.description)


def speed_rows(peers: list[str]):
    """The peers always run the standard network: in int8 beside our int8, and otherwise in float32."""
    standard, near, full = standard_model(typical_scan()), camera_view_scans(), full_scans()
    pillars = pk.Detector(standard).encode(near[0])
    canvas = pk.ops.scatter(pillars.features, pillars.coords, (496, 432))[None]
    assert min(measure(pk.Detector(standard), near[:1], peers, rounds=1).same_boxes.values()) > 0.97
    in_float, in_int8 = (
        [PEERS[name](model, canvas, pk.get_num_threads()) for name in peers]
        for model in (standard, quantized_for_peers(standard, canvas))
    )
    for title, model, scans, runs in (
        ("Bundled, full scans | float32", None, full * 8, in_float),
        ("Bundled, full scans | int8", quantize(None, calibration_scans()).model, full * 8, in_int8),
        ("Standard, camera view | float32", standard, near, in_float),
        ("Standard, camera view | int8", quantize(standard, calibration_scans()).model, near, in_int8),
    ):
        detector, rounds = pk.Detector(model), []
        for _ in range(3):
            stages = measure(detector, scans, (), rounds=1).stages
            rounds.append(
                [*(stages.get(name, 0) for name in STAGES), *(median_ms(run, samples=3, warmups=1) for run in runs)]
            )
        ours, theirs = np.split(np.median(rounds, axis=0), [len(STAGES)])
        yield (
            title,
            *(taken or "" for taken in ours.tolist()),
            *(f"{taken:.0f} ({taken / ours[-1]:.1f}x)" for taken in theirs),
        )


def detect_turned(detector: pk.Detector, cloud: pk.Cloud, angle: float) -> pk.Detections:
    """The boxes of the scan turned by `angle`, turned back."""
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]], np.float32)
    found = detector(np.hstack([cloud.points[:, :2] @ turn, cloud.points[:, 2:]]))
    found.boxes[:, :2] = found.boxes[:, :2] @ turn.T
    found.boxes[:, 6] -= angle
    return found


def accuracy_rows():
    clouds = [pk.read(path) for path in sorted((KITTI / "val/velodyne").glob("*.bin"))]
    labels = [kitti.read_labels(KITTI / f"val/label_2/{cloud.name}.txt") for cloud in clouds]
    calibrations = [kitti.Calibration.read(KITTI / f"val/calib/{cloud.name}.txt") for cloud in clouds]

    def car_ap(found: list[pk.Detections]) -> list[float]:
        report = evaluate_frames(labels, found, calibrations=calibrations)
        return [report.ap("Car", "bev"), report.ap("Car", "3d")]

    for name, model in (("U-Net", assemble_unet(SHARED / "models/unet_kitti")), ("Bundled", None)):
        variants = {
            "float32": model,
            "int8": quantize(model, calibration_scans()).model,
        }
        if model:
            variants["int8, `--float-share 0`"] = quantize(model, calibration_scans(), float_share=0).model
        expected = list(map(pk.Detector(model, score_threshold="low"), clouds))
        for precision, source in variants.items():
            detector = pk.Detector(source, score_threshold="low")
            turned = np.array([car_ap([detect_turned(detector, cloud, angle) for cloud in clouds]) for angle in TURNS])
            found = list(map(detector, clouds))
            yield (
                name,
                precision,
                "{:.1f} / {:.1f}".format(*car_ap(found)),
                " / ".join(f"{column.mean():.1f} ± {column.std():.1f}" for column in turned.T),
                f"{compare_boxes(expected, found).mean_iou:.3f}",
            )


if __name__ == "__main__":
    logging.getLogger().setLevel(logging.ERROR)
    parts = sys.argv[1:] or ["speed", "accuracy"]
    if "speed" in parts:
        peers = [name for name in parts if name in PEERS] or installed_peers()
        print_table(("Model and scans", "Numbers", *STAGES, *peers), speed_rows(peers))
    if "accuracy" in parts:
        print_table(("Model", "Precision", "Car AP", "Car AP over the turns", "IoU with float32"), accuracy_rows())
