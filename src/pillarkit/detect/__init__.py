"""From points to boxes."""

from pillarkit.detect.backends.protocol import Runtime, TensorFormat
from pillarkit.detect.detections import Detections
from pillarkit.detect.detector import Detector
from pillarkit.detect.encoder import Pillars
from pillarkit.detect.sensor import Sensor

__all__ = ["Detections", "Detector", "Pillars", "Runtime", "Sensor", "TensorFormat"]
