"""Pictures of scans and boxes."""

from pillarkit.viz.birds_eye import draw_birds_eye, save_picture

__all__ = ["draw_birds_eye", "save_picture"]
