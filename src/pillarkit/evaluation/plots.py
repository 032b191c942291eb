"""Precision-recall curves as a picture."""

import itertools

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pillarkit.evaluation.report import METRIC_TITLES, Report

MAX_ROWS = 24

_SCALE = 2  # Pillow's lines are jagged, so draw large and shrink
_PANEL_WIDTH, _PANEL_HEIGHT, _HEADER = 360, 340, 36
_LEFT, _TOP, _WIDTH, _HEIGHT = 56, 32, 280, 210
_COLOURS = ("#0072b2", "#e69f00", "#009e73")  # told apart with any colour vision
_INK, _FAINT, _GRID = "#222222", "#666666", "#e3e3e3"


def plot_curves(report: Report) -> Image.Image:
    """Draw the curves at the strict IoU, with a row for each class that has labels and a column for each metric.

    Of more than 24 classes, those with the most labels are drawn.
    """
    labelled = [name for name in report.classes if any(report.objects[name])] or list(report.classes)
    commonest = sorted(labelled, key=lambda name: -max(report.objects[name]))[:MAX_ROWS]
    names = [name for name in labelled if name in commonest]
    metrics = list(report.curves[names[0]]["strict"])
    canvas = _Canvas(len(metrics) * _PANEL_WIDTH, _HEADER + len(names) * _PANEL_HEIGHT)
    shown = "" if names == labelled else f"; the {len(names)} commonest of {len(labelled)} classes"
    canvas.text((_LEFT, _HEADER / 2), report.title + shown, size=16, anchor="lm")
    for (row, name), (column, metric) in itertools.product(enumerate(names), enumerate(metrics)):
        canvas.origin = np.array([column * _PANEL_WIDTH + _LEFT, _HEADER + row * _PANEL_HEIGHT + _TOP])
        _draw_axes(canvas, "Similarity" if metric == "aos" else "Precision")
        title = f"{name[:20]}: {METRIC_TITLES[metric]}, IoU {report.iou[name]['strict'][metric]:g}"
        canvas.text((_WIDTH / 2, -14), title, size=14)
        _draw_curves(canvas, report, name, metric)
    return canvas.image.reduce(_SCALE)


class _Canvas:
    def __init__(self, width: int, height: int) -> None:
        self.image = Image.new("RGB", (width * _SCALE, height * _SCALE), "white")
        self.origin = np.zeros(2)
        self._draw = ImageDraw.Draw(self.image)
        self._fonts = {size: ImageFont.load_default(size * _SCALE) for size in (12, 14, 16)}

    def line(self, points: list[tuple[float, float]], colour: str, width: int = 1) -> None:
        self._draw.line(((self.origin + points) * _SCALE).ravel().tolist(), colour, width * _SCALE, joint="curve")

    def text(self, at: tuple[float, float], text: str, colour: str = _INK, size: int = 12, anchor: str = "mm") -> None:
        x, y = (self.origin + at) * _SCALE
        self._draw.text((x, y), text, colour, self._fonts[size], anchor)

    def upright_text(self, at: tuple[float, float], text: str) -> None:
        mask = Image.new("L", (_HEIGHT * _SCALE, 16 * _SCALE))
        ImageDraw.Draw(mask).text((mask.width / 2, mask.height / 2), text, 255, self._fonts[12], "mm")
        x, y = (self.origin + at - (8, _HEIGHT / 2)) * _SCALE
        self._draw.bitmap((x, y), mask.rotate(90, expand=True), _FAINT)


def _draw_axes(canvas: _Canvas, quantity: str) -> None:
    for tick in np.linspace(0, 1, 6).tolist():
        x, y = tick * _WIDTH, (1 - tick) * _HEIGHT
        canvas.line([(x, 0), (x, _HEIGHT)], _GRID)
        canvas.line([(0, y), (_WIDTH, y)], _GRID)
        canvas.text((x, _HEIGHT + 11), f"{tick:.1f}", _FAINT)
        canvas.text((-6, y), f"{tick:.1f}", _FAINT, anchor="rm")
    canvas.text((_WIDTH / 2, _HEIGHT + 26), "Recall", _FAINT)
    canvas.upright_text((-38, _HEIGHT / 2), quantity)


def _draw_curves(canvas: _Canvas, report: Report, name: str, metric: str) -> None:
    levels = zip(report.difficulties, report.curves[name]["strict"][metric], report.objects[name], strict=True)
    for index, (difficulty, curve, count) in enumerate(levels):
        colour, y = _COLOURS[index], _HEIGHT + 46 + 15 * index
        if count:
            canvas.line(list(zip(np.linspace(0, _WIDTH, len(curve)), (1 - curve) * _HEIGHT, strict=True)), colour, 2)
        figure = f"R40 {report.ap(name, metric, difficulty):.2f}" if count else "-"
        canvas.line([(0, y), (18, y)], colour, 2)
        labels = "1 label" if count == 1 else f"{count:,} labels"
        for x, text in (26, difficulty), (100, figure), (180, labels):
            canvas.text((x, y), text, anchor="lm")
