"""From points to boxes."""

from pillarkit._sensor import Sensor
from pillarkit.detect.backends.protocol import Runtime, TensorFormat
from pillarkit.detect.detector import Detector
from pillarkit.detect.encoder import Pillars
from pillarkit.detections import Detections

__all__ = ["Detections", "Detector", "Pillars", "Runtime", "Sensor", "TensorFormat"]
