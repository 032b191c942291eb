"""LiDAR 3D detection that installs with pip and runs fast on a CPU."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pillarkit import ops as ops
    from pillarkit._cpu.threads import get_num_threads as get_num_threads
    from pillarkit._cpu.threads import set_num_threads as set_num_threads
    from pillarkit.core.cloud import Cloud as Cloud
    from pillarkit.core.detections import Detections as Detections
    from pillarkit.detect import Detector as Detector
    from pillarkit.detect import Sensor as Sensor
    from pillarkit.io import frames as frames
    from pillarkit.io import from_pointcloud2 as from_pointcloud2
    from pillarkit.io import read as read
    from pillarkit.model import Model as Model
    from pillarkit.track import Tracker as Tracker

__version__ = "0.3.0"

# Imported on first use, so that reading a file or printing help does not wait for Numba and ONNX.
_HOMES = {
    "Cloud": "core.cloud",
    "Detections": "core.detections",
    "Detector": "detect",
    "Model": "model",
    "Sensor": "detect",
    "Tracker": "track",
    "frames": "io",
    "from_pointcloud2": "io",
    "get_num_threads": "_cpu.threads",
    "ops": "ops",
    "read": "io",
    "set_num_threads": "_cpu.threads",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"pillarkit.{name}"):
            return importlib.import_module(f"pillarkit.{name}")
        raise AttributeError(f"module 'pillarkit' has no attribute {name!r}")
    module = importlib.import_module(f"pillarkit.{_HOMES[name]}")
    globals()[name] = module if name == _HOMES[name] else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
