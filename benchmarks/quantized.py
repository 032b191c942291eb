"""Quantized detection beside OpenVINO and ONNX Runtime in int8, and its accuracy: python -m benchmarks.quantized"""

import logging
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.shape_inference import quant_pre_process

import pillarkit as pk
from benchmarks.scans import camera_view_scans, typical_scan
from benchmarks.timing import SHARED, median_ms, print_table
from examples.assemble_unet import assemble_unet
from pillarkit.bench.measure import measure
from pillarkit.bench.peers import PEERS, installed_peers
from pillarkit.bench.standard_model import standard_model
from pillarkit.evaluation import evaluate_frames
from pillarkit.io import kitti
from pillarkit.quantization import quantize

KITTI = SHARED / "data/kitti"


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
    model, scans = standard_model(typical_scan()), camera_view_scans()
    detectors = {"float32": pk.Detector(model), "int8": pk.Detector(quantize(model, calibration_scans()).model)}
    pillars = detectors["float32"].encode(scans[0])
    canvas = pk.ops.scatter(pillars.features, pillars.coords, (496, 432))[None]
    for precision, theirs in (("float32", model), ("int8", quantized_for_peers(model, canvas))):
        runs = [PEERS[name](theirs, canvas, pk.get_num_threads()) for name in peers]
        rounds = []
        for _ in range(3):
            time.sleep(0.03)
            ours = measure(detectors[precision], scans, (), rounds=1).stages["total"]
            rounds.append([ours, *(median_ms(run, samples=3, warmups=1) for run in runs)])
        ours, *others = np.median(rounds, axis=0).tolist()
        yield precision, ours, *(f"{taken:.0f} ({taken / ours:.1f}x)" for taken in others)


def accuracy_rows():
    clouds = [pk.read(path) for path in sorted((KITTI / "val/velodyne").glob("*.bin"))]
    labels = [kitti.read_labels(KITTI / f"val/label_2/{cloud.name}.txt") for cloud in clouds]
    calibrations = [kitti.Calibration.read(KITTI / f"val/calib/{cloud.name}.txt") for cloud in clouds]
    for name, model in (("U-Net", assemble_unet(SHARED / "models/unet_kitti")), ("Bundled", None)):
        for precision, source in (("float32", model), ("int8", quantize(model, calibration_scans()).model)):
            found = list(map(pk.Detector(source), clouds))
            report = evaluate_frames(labels, found, calibrations=calibrations)
            taken = float(np.mean([result.timings["total"] for result in found]))
            yield name, precision, report.ap("Car", "bev"), report.ap("Car", "3d"), taken


if __name__ == "__main__":
    logging.getLogger().setLevel(logging.ERROR)
    parts = sys.argv[1:] or ["speed", "accuracy"]
    if "speed" in parts:
        peers = [name for name in parts if name in PEERS] or installed_peers()
        print_table(("Standard model", "Whole detector, ms", *peers), speed_rows(peers))
    if "accuracy" in parts:
        print_table(("Model", "Precision", "Car AP, bird's-eye", "Car AP, 3D", "ms"), accuracy_rows())
