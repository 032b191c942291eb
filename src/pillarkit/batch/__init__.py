"""Detection over folders and recordings, on this machine or on a Ray cluster."""

from pillarkit.batch.job import Job
from pillarkit.batch.task import Result

__all__ = ["Job", "Result"]
