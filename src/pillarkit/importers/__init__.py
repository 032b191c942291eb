"""Model files from other frameworks' checkpoints, with none of those frameworks installed."""

from pillarkit.importers.recognise import FRAMEWORKS, import_model

__all__ = ["FRAMEWORKS", "import_model"]
