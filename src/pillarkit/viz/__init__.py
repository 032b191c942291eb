"""Pictures, animations and Rerun recordings of scans and boxes."""

from pillarkit.viz.animation import save_animation
from pillarkit.viz.birds_eye import draw_birds_eye, save_picture
from pillarkit.viz.rerun_recording import RerunRecording

__all__ = ["RerunRecording", "draw_birds_eye", "save_animation", "save_picture"]
