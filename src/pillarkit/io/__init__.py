"""Reading scans and labels, and writing results."""

from pillarkit.io.pointcloud2 import from_pointcloud2
from pillarkit.io.sources import frames, read

__all__ = ["frames", "from_pointcloud2", "read"]
