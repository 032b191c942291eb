"""Reading scans and labels, and writing results."""

from pillarkit.io.scans import frames, read

__all__ = ["frames", "read"]
