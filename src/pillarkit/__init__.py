"""LiDAR 3D detection that installs with pip and runs fast on a CPU."""

from pillarkit import ops
from pillarkit._cpu.threads import get_num_threads, set_num_threads

__all__ = ["get_num_threads", "ops", "set_num_threads"]
