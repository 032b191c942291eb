"""The bird's-eye view (BEV) of a scan and its boxes, with x up and y to the left."""

import io
import struct
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from pillarkit.core.checks import as_array, check_int
from pillarkit.core.cloud import Points, as_cloud
from pillarkit.core.detections import Detections
from pillarkit.core.files import StrPath, write_atomically
from pillarkit.core.sensor import Sensor
from pillarkit.io.labels import LidarLabels
from pillarkit.ops import box_corners
from pillarkit.viz.scene import Scene, level_scene, padded_extent, sensor_position

Colour = tuple[int, int, int]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
BACKGROUND, GUIDE, TEXT = (14, 17, 23), (48, 55, 68), (205, 212, 222)
_DIM_TEXT = (120, 130, 148)
_KNOWN_COLOURS = {"car": (64, 230, 120), "pedestrian": (255, 96, 190), "cyclist": (255, 205, 60)}
_OTHER_COLOURS = ((255, 140, 60), (70, 220, 255), (190, 140, 255), (215, 185, 140), (200, 255, 90))
# The other classes of nuScenes and Waymo, which would otherwise share colours.
_KNOWN_COLOURS |= dict(zip(("bus", "barrier", "truck", "trailer", "motorcycle"), _OTHER_COLOURS, strict=True))
_KNOWN_COLOURS |= {"vehicle": _KNOWN_COLOURS["car"], "bicycle": _KNOWN_COLOURS["cyclist"]}
_KNOWN_COLOURS |= {"construction_vehicle": (110, 130, 255), "traffic_cone": (255, 170, 165)}
LABEL_COLOUR = (255, 48, 48)
ARROW_COLOUR = (255, 255, 255)
MARK = "Drawn by pillarkit"  # in each file's metadata
_HEIGHTS = (0.0, 0.3, 1.0, 2.5)  # metres above the ground
_HEIGHT_COLOURS = np.array([(58, 74, 104), (70, 120, 180), (140, 195, 240), (240, 246, 255)])
HEIGHT_PALETTE = np.column_stack(
    [np.interp(np.linspace(0, _HEIGHTS[-1], 256), _HEIGHTS, channel) for channel in _HEIGHT_COLOURS.T]
).astype(np.uint8)
_CONFIDENT = 0.3  # boxes below this score are drawn faintly
_HEADER = 34  # pixels


@dataclass(frozen=True)
class _View:
    top_left: np.ndarray  # metres: the largest x and the largest y
    scale: float  # pixels a metre
    size: tuple[int, int]

    def pixels(self, xy: np.ndarray) -> np.ndarray:
        return (self.top_left - xy[..., :2])[..., ::-1] * self.scale + (0, _HEADER)


def class_colour(name: str) -> Colour:
    return (
        _KNOWN_COLOURS.get(name.lower())
        or _OTHER_COLOURS[zlib.crc32(name.encode(errors="replace")) % len(_OTHER_COLOURS)]
    )


def draw_birds_eye(
    points: Points,
    found: Detections,
    *,
    title: str = "",
    size: int = 1200,
    extent: ArrayLike | None = None,
    labels: LidarLabels | None = None,
    sensor: Sensor | None = None,
    origin: ArrayLike | None = None,
    trails: Sequence[np.ndarray] = (),
) -> Image.Image:
    """Draw points coloured by height, and boxes with their headings and scores.

    Tracked objects show their ids in place of scores. An arrow ends where a moving object will be in one second.

    Args:
        size: The picture's longer side, in pixels.
        extent: Low x, low y, high x, high y to show. By default, the boxes and most of the points.
        labels: Drawn in red beside the detections.
        sensor: The detector's. The picture and its `extent` are level, in metres and with forward up.
        origin: Where the sensor was. If it is given, `extent` is measured from there.
        trails: Where each object has been, from `Trails`.
    """
    size = check_int("size", size, 200, 8000)
    cloud, sensor = as_cloud(points), sensor or Sensor()
    centre = sensor_position(cloud, found) if origin is None else origin
    scene = level_scene(cloud, found, labels, sensor, centre, trails)
    xyz, boxes, label_boxes, frame_origin = scene[:4]
    corners = box_corners(boxes)[:, :4, :2]
    if extent is None:
        limits = _interesting_extent(
            xyz, corners[found.scores >= _CONFIDENT].reshape(-1, 2), np.vstack([boxes, label_boxes])[:, :2]
        )
    else:
        limits = as_array("extent", extent, np.float64, (4,)).reshape(2, 2) + (
            frame_origin[:2] if origin is None else 0
        )
        if not (np.isfinite(limits).all() and (limits[0] < limits[1]).all()):
            raise ValueError(f"extent must be low x, low y, high x, high y, got {extent}")
    span = limits[1] - limits[0]
    scale = size / span.max()
    view = _View(limits[1], scale, (max(round(span[1] * scale), 1), round(span[0] * scale) + _HEADER))

    font = ImageFont.load_default(14)
    picture = Image.new("RGB", view.size, BACKGROUND)
    if cloud.viewpoint is not None or not np.array_equal(centre, cloud.origin) or not cloud.origin.any():
        _draw_rings(ImageDraw.Draw(picture), view, limits, font)
    picture = _draw_points(picture, view, xyz)
    draw = ImageDraw.Draw(picture)
    for outline in view.pixels(box_corners(label_boxes)[:, :4]).clip(-1e5, 1e5):
        draw.line([*map(tuple, outline), tuple(outline[0])], LABEL_COLOUR, 3)
    _draw_motion(draw, view, scene, found)
    _draw_boxes(draw, view.pixels(corners), found, font)
    _draw_header(draw, view, title or found.name, found, labels, font)
    return picture


def save_picture(picture: Image.Image, path: StrPath) -> None:
    """Write a picture as a PNG file, atomically."""
    write_atomically(path, encode_picture(picture))


def encode_picture(picture: Image.Image) -> bytes:
    """Return the picture as the bytes of a PNG file."""
    content = io.BytesIO()
    if picture.mode != "RGB":
        picture.save(content, "PNG")
        return content.getvalue()
    # Pillow tries filters on every row. That takes three times as long as compressing, and gains nothing on dots.
    rows = np.zeros((picture.height, 1 + 3 * picture.width), np.uint8)
    rows[:, 1:] = np.asarray(picture).reshape(picture.height, -1)
    content.write(b"\x89PNG\r\n\x1a\n")
    PngImagePlugin.putchunk(content, b"IHDR", struct.pack(">II5B", *picture.size, 8, 2, 0, 0, 0))
    PngImagePlugin.putchunk(content, b"tEXt", b"Software\0" + MARK.encode())
    PngImagePlugin.putchunk(content, b"IDAT", zlib.compress(rows.data, 1))
    PngImagePlugin.putchunk(content, b"IEND")
    return content.getvalue()


def was_drawn_here(path: StrPath) -> bool:
    """Tell whether a picture or an animation has pillarkit's mark, and so may be replaced by a new one."""
    with Path(path).open("rb") as file:
        return MARK.encode() in file.read(1024)


def height_levels(xyz: np.ndarray) -> np.ndarray:
    """Return each point's row of `HEIGHT_PALETTE`, from 1 to 255."""
    ground = np.percentile(xyz[:: len(xyz) // 5000 | 1, 2], 20) if len(xyz) else 0
    return np.clip((xyz[:, 2] - ground) * (254 / _HEIGHTS[-1]), 0, 254).astype(np.uint8) + 1


def _interesting_extent(xyz: np.ndarray, corners: np.ndarray, centres: np.ndarray) -> np.ndarray:
    bulk = np.percentile(xyz[:: len(xyz) // 5000 | 1, :2], (1, 99), axis=0) if len(xyz) else np.zeros((1, 2))
    return padded_extent(np.concatenate([bulk, corners.clip(-1e5, 1e5), centres.clip(-1e5, 1e5)]))


def _draw_rings(draw: ImageDraw.ImageDraw, view: _View, limits: np.ndarray, font: Font) -> None:
    x, y = view.pixels(np.zeros(2))
    farthest = float(np.hypot(*np.abs(limits).max(axis=0)))
    step = next((step for step in (2, 5, 10, 20, 50, 100) if farthest / step <= 9), 0)
    for distance in range(step, int(farthest) + 1, step) if step else ():
        radius = distance * view.scale
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), outline=GUIDE)
        for angle in np.radians([90, 60, 45, 30, 20, 10, 0, -20, -45, -90]):  # to the left, where there is room
            at = (x - radius * np.sin(angle) - 3, y - radius * np.cos(angle))
            if 45 < at[0] < view.size[0] and _HEADER + 18 < at[1] < view.size[1]:
                draw.text(at, f"{distance} m", _DIM_TEXT, font, anchor="rb")
                break
    draw.polygon([(x, y - 9), (x - 6, y + 6), (x + 6, y + 6)], TEXT)


def _draw_points(picture: Image.Image, view: _View, xyz: np.ndarray) -> Image.Image:
    if len(xyz) == 0:
        return picture
    rows, columns = ((view.top_left[axis] - xyz[:, axis]) * view.scale for axis in (0, 1))
    width, height = view.size
    shown = (columns >= 0) & (columns < width - 1) & (rows >= 0) & (rows < height - _HEADER - 1)
    highest = np.zeros((height, width), np.uint8)
    places = rows[shown].astype(np.intp) * width + columns[shown].astype(np.intp)
    np.maximum.at(highest[_HEADER:].reshape(-1), places, height_levels(xyz)[shown])
    highest[1:] = np.maximum(highest[1:], highest[:-1])  # dots of 2 x 2 pixels
    highest[:, 1:] = np.maximum(highest[:, 1:], highest[:, :-1])
    dots = Image.fromarray(highest)
    dots.putpalette(HEIGHT_PALETTE.tobytes())
    picture.paste(dots.convert("RGB"), mask=Image.fromarray(highest > 0))
    return picture


def _draw_motion(draw: ImageDraw.ImageDraw, view: _View, scene: Scene, found: Detections) -> None:
    for trail, name in zip(scene.trails, found.names.tolist(), strict=False):
        draw.line(view.pixels(trail).clip(-1e5, 1e5).ravel().tolist(), _faint(class_colour(name)), 3, joint="curve")
    for box, velocity in zip(scene.boxes, scene.velocities, strict=True):
        start, tip = view.pixels(np.array([box[:3], box[:3] + velocity])).clip(-1e5, 1e5)
        if (length := float(np.hypot(*(tip - start)))) >= 1:
            ahead = (tip - start) / length
            neck, across = tip - 9 * ahead, 4 * ahead[::-1] * (1, -1)
            draw.line([tuple(start), tuple(neck)], ARROW_COLOUR, 2)
            draw.polygon([tuple(tip), tuple(neck + across), tuple(neck - across)], ARROW_COLOUR)


def _draw_boxes(draw: ImageDraw.ImageDraw, corners: np.ndarray, found: Detections, font: Font) -> None:
    corners = corners.clip(-1e5, 1e5)
    colours = [
        class_colour(name) if score >= _CONFIDENT else _faint(class_colour(name))
        for name, score in zip(found.names.tolist(), found.scores, strict=True)
    ]
    for outline, colour, score in reversed(list(zip(corners, colours, found.scores, strict=True))):
        width = 2 if score >= _CONFIDENT else 1
        draw.line([*map(tuple, outline), *map(tuple, outline[:2])], colour, width, joint="curve")
        centre, front = outline.mean(axis=0), (outline[0] + outline[3]) / 2
        ahead = (front - centre) / max(float(np.hypot(*(front - centre))), 1e-6)
        tip, across = front + 9 * ahead, 4 * ahead[::-1] * (1, -1)
        draw.line([tuple(centre), tuple(front)], colour, width)
        draw.polygon([tuple(tip), tuple(front + across), tuple(front - across)], colour)

    # Best first, each score on a side where it hides neither a confident box nor another score.
    hulls = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
    taken = hulls[found.scores >= _CONFIDENT]
    texts = [f"{score:.2f}" for score in found.scores] if found.ids is None else [f"#{each}" for each in found.ids]
    for (left, top, right, bottom), colour, text in zip(hulls, colours, texts, strict=True):
        x, y = (left + right) / 2, (top + bottom) / 2
        for at_x, at_y in ((right + 21, y), (left - 21, y), (x, bottom + 18), (x, top - 18)):
            space = np.array([at_x - 16, at_y - 7, at_x + 16, at_y + 7])
            inside = space[0] >= 0 and space[2] <= draw.im.size[0]
            if inside and not ((space[:2] < taken[:, 2:]) & (space[2:] > taken[:, :2])).all(axis=1).any():
                draw.text((at_x, at_y), text, colour, font, anchor="mm", stroke_width=2, stroke_fill=BACKGROUND)
                taken = np.vstack([taken, space])
                break


def _faint(colour: Colour) -> Colour:
    red, green, blue = ((own + behind) // 2 for own, behind in zip(colour, BACKGROUND, strict=True))
    return red, green, blue


def _draw_header(
    draw: ImageDraw.ImageDraw, view: _View, title: str, found: Detections, labels: LidarLabels | None, font: Font
) -> None:
    draw.rectangle((0, 0, view.size[0], _HEADER - 1), (26, 31, 41))
    left = 12.0
    entries = [(" ".join(title.encode(errors="replace").decode().split())[-60:], TEXT)] if title else []
    entries += [(f"{name} {count}", class_colour(name)) for name, count in Counter(found.names.tolist()).most_common()]
    entries += [] if labels is None else [(f"labels {len(labels.boxes)}", LABEL_COLOUR)]
    for text, colour in entries:
        draw.text((left, _HEADER / 2), text, colour, font, anchor="lm")
        left += draw.textlength(text, font) + 22
    key = f"x up, y left; faint under {_CONFIDENT}"
    if left + draw.textlength(key, font) < view.size[0]:
        draw.text((view.size[0] - 12, _HEADER / 2), key, _DIM_TEXT, font, anchor="rm")
