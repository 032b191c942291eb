"""The whole detector beside dense runtimes on the network alone: python -m benchmarks.detection [CASE...]"""

import sys

import numpy as np

import pillarkit as pk
from benchmarks.scans import camera_view_scans, full_scans, typical_scan
from benchmarks.timing import SHARED, print_table
from examples.assemble_unet import assemble_unet
from pillarkit.bench.measure import measure
from pillarkit.bench.peers import installed_peers
from pillarkit.bench.standard_model import standard_model

STAGES = ("encode", "network", "decode", "nms", "refine", "total")


def every_cell() -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    y, x = np.divmod(np.arange(496 * 432), 432)
    columns = [x * 0.16 + 0.08, y * 0.16 - 39.6, rng.uniform(-3, 1, x.shape), rng.random(x.shape)]
    return [np.column_stack(columns).astype(np.float32)]


def cases() -> dict:
    standard = standard_model(typical_scan())
    return {
        "unet": lambda: (
            "U-Net, camera view",
            assemble_unet(SHARED / "models/unet_kitti"),
            camera_view_scans(),
        ),
        "full": lambda: (
            "Standard, full scans, 138 x 138 m",
            standard.with_range((-69.12, -69.12, 69.12, 69.12)),
            full_scans(),
        ),
        "bundled": lambda: ("Bundled, camera view", None, camera_view_scans()),
        "dense": lambda: ("Standard, every cell occupied", standard, every_cell()),
    }


def rows(names: list[str], peers: list[str]):
    available = cases()
    for name in names or available:
        title, model, scans = available[name]()
        result = measure(pk.Detector(model), scans, peers, rounds=3 if len(scans) > 1 else 5)
        assert min(result.same_boxes.values()) > 0.97, result.same_boxes
        total = result.stages["total"]
        compared = [f"{taken:.0f} ({taken / total:.1f}x)" for taken in result.peers.values()]
        yield title, *(result.stages.get(stage, "") for stage in STAGES), *compared


if __name__ == "__main__":
    peers = installed_peers()
    print(f"{pk.get_num_threads()} threads, milliseconds")
    print_table(
        ("Model and scans", *STAGES, *peers),
        rows(sys.argv[1:], peers),
    )
