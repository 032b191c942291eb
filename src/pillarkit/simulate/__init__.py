"""A small seeded ray-casting LiDAR simulator, for the demo, for tests and for objects that real data lacks."""

from pillarkit.simulate.scan import Scene, simulate_scan

__all__ = ["Scene", "simulate_scan"]
