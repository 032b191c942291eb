"""Reading scans and labels, and writing results."""

from pillarkit.io.scans import read

__all__ = ["read"]
