"""Operators on NumPy arrays. Boxes are ``[x, y, z, dx, dy, dz, yaw]`` with z at the centre."""

from pillarkit.ops.decorate import decorate
from pillarkit.ops.scatter import scatter
from pillarkit.ops.voxelize import Voxels, voxelize

__all__ = ["Voxels", "decorate", "scatter", "voxelize"]
