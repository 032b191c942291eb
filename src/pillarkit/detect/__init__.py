"""From points to boxes."""

from pillarkit.detect.detections import Detections
from pillarkit.detect.detector import Detector
from pillarkit.detect.encoder import Pillars
from pillarkit.detect.sensor import Sensor

__all__ = ["Detections", "Detector", "Pillars", "Sensor"]
