"""The Point Cloud Library's ``.pcd`` files.

pypcd4 parses the header. The body is read here, because pypcd4 takes a file cut between rows for a smaller cloud,
allocates whatever the header claims and scrambles compressed fields that have several values.
"""

import dataclasses
import functools
import re
import struct
from pathlib import Path

import lzf
import numpy as np
from pydantic import ValidationError
from pypcd4 import MetaData

from pillarkit.core.cloud import Cloud, from_columns, from_records
from pillarkit.io._binary import BoundedFile
from pillarkit.io.rotations import from_quaternions

_HEADER_BYTES = 2**16
_DATA_LINE = re.compile(rb"\n[ \t]*DATA[ \t][^\n]*\n")
_MAX_POINT_BYTES = 2**16
_LZF_MAX_RATIO = 88  # three bytes stand for 264 at most


def read_pcd(file: BoundedFile) -> Cloud:
    text = _read_header(file)
    header, dtype, viewpoint = _parse_header(text)
    cloud = _read_points(file, header, dtype, len(text.splitlines()))
    if viewpoint is None:
        return cloud
    # PCL means the sensor's pose among the points. SLAM tools keep the points around the sensor, and store its pose.
    sample = cloud.points[:: len(cloud) // 500 | 1, :3] + cloud.origin
    sample = sample[np.isfinite(sample).all(axis=1) & sample.any(axis=1)]
    if len(sample) and _median_range(sample - viewpoint[:3, 3]) > 1.5 * _median_range(sample):
        return dataclasses.replace(cloud, pose=viewpoint)
    return dataclasses.replace(cloud, viewpoint=viewpoint)


def _median_range(points: np.ndarray) -> float:
    return float(np.median(np.linalg.norm(points, axis=1)))


def _read_points(file: BoundedFile, header: MetaData, dtype: np.dtype, header_lines: int) -> Cloud:
    start = file.tell()
    if header.data == "ascii":
        return _read_ascii(file, dtype, header.points, header_lines)
    if header.data != "binary" and (header.points or file.read(8).strip(b"\0\r\n ")):
        file.seek(start)
        return _read_compressed(file, dtype, header.points)
    records = file.read_array(dtype, header.points, "points")
    # PCL pads files with zeros. Anything else of a point's size is points that the header does not count.
    if (left := file.left) >= dtype.itemsize and file.read().strip(b"\0\r\n "):
        held = header.points + left // dtype.itemsize
        raise ValueError(f"the header promises {header.points:,} points, but the file holds {held:,}")
    return from_records(records)


def _read_header(file: BoundedFile) -> bytes:
    if not (
        end := _DATA_LINE.search(start := file.peek(1)) or _DATA_LINE.search(start := file.read(_HEADER_BYTES) + b"\n")
    ):
        raise ValueError("expected a PCD header that ends in a DATA line, found none")
    file.seek(min(end.end(), file.size))
    return start[: end.end()]


@functools.lru_cache(16)  # the scans of an organised sensor all have one header
def _parse_header(text: bytes) -> tuple[MetaData, np.dtype, np.ndarray | None]:
    lines = map(str.split, text.decode("utf-8-sig", "replace").splitlines())
    entries = {words[0].upper(): words[1:] for words in lines if words}
    fields = entries.get("FIELDS", [])
    # Older versions leave out what has a default.
    given = {"count": ["1"] * len(fields)} | {
        key.lower(): entries[key] for key in ("FIELDS", "SIZE", "TYPE", "COUNT") if key in entries
    }
    if len(set(map(len, given.values()))) == 1:  # PCL writes padding fields of COUNT 0, which take no room
        given = {
            key: [v for v, count in zip(row, given["count"], strict=True) if count != "0"] for key, row in given.items()
        }
    single = {
        key.lower(): " ".join(entries[key]).lower() for key in ("WIDTH", "HEIGHT", "POINTS", "DATA") if key in entries
    }
    try:
        header = MetaData.model_validate({"width": 0} | ({"points": 0} if "width" in single else {}) | given | single)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(f"the PCD header's {str(fault['loc'][0]).upper()} is wrong: {fault['msg'].lower()}") from None
    if not len(header.fields) == len(header.size) == len(header.type) == len(header.count):
        raise ValueError(f"the PCD header must give a SIZE, TYPE and COUNT for each of {len(header.fields)} FIELDS")
    area = header.width * header.height
    if "points" not in single:
        header.points = area
    if area not in (0, header.points):
        raise ValueError(
            f"the PCD header has POINTS {header.points:,}, but WIDTH {header.width:,} and HEIGHT {header.height:,}"
        )
    dtype = _point_type(tuple(zip(header.fields, header.type, header.size, header.count, strict=True)))
    return header, dtype, _parse_viewpoint(entries.get("VIEWPOINT", []))


def _parse_viewpoint(words: list[str]) -> np.ndarray | None:
    """Turn ``x y z qw qx qy qz`` into a ``[4, 4]`` pose. Return None for the identity, which most files have."""
    try:
        values = np.array(words or ["0"] * 7, np.float64).reshape(7)
    except ValueError:
        raise ValueError(f"the PCD header's VIEWPOINT must be 7 numbers, got {' '.join(words)[:160]!r}") from None
    if not np.isfinite(values).all() or not values[[0, 1, 2, 4, 5, 6]].any():
        return None
    pose = np.eye(4)
    pose[:3, :3] = from_quaternions(values[None, [4, 5, 6, 3]])[0]
    pose[:3, 3] = values[:3]
    return pose


def _point_type(fields: tuple[tuple[str, str, int, int], ...]) -> np.dtype:
    if (size := sum(size * count for _, _, size, count in fields)) > _MAX_POINT_BYTES or not fields:
        raise ValueError(f"expected points of 1 to {_MAX_POINT_BYTES:,} bytes, but the header says {size:,}")
    parts = []
    for number, (name, kind, size, count) in enumerate(fields):
        if size not in ((4, 8) if kind == "F" else (1, 2, 4, 8)):
            raise ValueError(f"the field {name!r} has TYPE {kind} and SIZE {size}, which PCD does not have")
        parts.append((f"_{number}" if name == "_" else name, f"<{kind.lower()}{size}", (count,) if count > 1 else ()))
    return np.dtype(parts)


def _read_ascii(file: BoundedFile, dtype: np.dtype, count: int, header_lines: int) -> Cloud:
    names = dtype.names or ()
    # Writers print integer fields as 12.0 or nan, and packed colours as integers whatever their TYPE.
    floats = np.dtype([(name, "f8" if dtype[name].base.itemsize == 8 else "f4", dtype[name].shape) for name in names])
    try:
        records = np.empty(0, floats)
        if file.read(_HEADER_BYTES).strip():  # NumPy warns of no rows, and is quicker on a path than on a file
            path = Path(file.name).absolute()
            records = np.loadtxt(path, floats, comments=None, skiprows=header_lines, ndmin=1, encoding="latin-1")
    except ValueError as error:
        raise ValueError(f"the points are damaged or cut short: {str(error).split(';')[0]}") from None
    if len(records) != count:
        raise ValueError(f"the header promises {count:,} points, but {len(records):,} follow it")
    return dataclasses.replace(from_records(records), intensity_max=from_records(np.empty(0, dtype)).intensity_max)


def _read_compressed(file: BoundedFile, dtype: np.dtype, count: int) -> Cloud:
    left = file.left
    packed, size = struct.unpack("<II", file.read(8).ljust(8, b"\0"))
    if left < 8 + packed:
        raise ValueError(f"expected {8 + packed:,} bytes of compressed points, found {left:,}; the file is cut short")
    names = list(dtype.names or ())
    if size != count * dtype.itemsize:  # PCL compresses no padding
        names = [name for name in names if not name.startswith("_")]
    if size != count * sum(dtype[name].itemsize for name in names) or size > _LZF_MAX_RATIO * packed:
        raise ValueError(
            f"the header promises {count:,} points in {count * dtype.itemsize:,} bytes, "
            f"but its {packed:,} compressed bytes claim to hold {size:,}"
        )
    try:
        content = lzf.decompress(file.read(packed), size)
    except ValueError:
        content = None
    if content is None or len(content) != size:
        raise ValueError(f"the compressed points are damaged: they do not unpack to {size:,} bytes")
    columns, offset = {}, 0
    for name in names:
        columns[name] = np.frombuffer(content, dtype[name], count, offset)
        offset += columns[name].nbytes
    return from_columns(columns)
