"""Operators on NumPy arrays. Boxes are ``[x, y, z, dx, dy, dz, yaw]`` with z at the centre."""
