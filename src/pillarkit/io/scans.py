"""Reading one scan from a file of any supported format."""

import dataclasses
import glob
from collections.abc import Iterator
from pathlib import Path

from pillarkit._cloud import Cloud
from pillarkit._files import StrPath
from pillarkit.io.npy import read_npy
from pillarkit.io.raw import read_raw

SUFFIXES = (".bin", ".npy", ".pcd")
MAX_FILE_BYTES = 8 * 2**30


def read(path: StrPath, *, columns: int | None = None) -> Cloud:
    """Read a scan: a KITTI, nuScenes or Waymo ``.bin``, a ``.pcd``, or a ``.npy`` array.

    Args:
        columns: The float32 values that a point has in a ``.bin`` file. By default they are counted from its content.

    Raises:
        ValueError: The file is damaged or holds no points. The message starts with its path.
    """
    path = Path(path)
    size, suffix = path.stat().st_size, path.suffix.lower()
    try:
        if suffix not in SUFFIXES:
            raise ValueError(f"expected a file ending in {' or '.join(SUFFIXES)}, got {suffix or 'no suffix'}")
        if not 0 < size <= MAX_FILE_BYTES:
            raise ValueError(f"expected a scan of 1 to {MAX_FILE_BYTES:,} bytes, got {size:,}")
        if suffix == ".pcd":
            from pillarkit.io.pcd import read_pcd

            cloud = read_pcd(path)
        else:
            cloud = read_raw(path, columns) if suffix == ".bin" else read_npy(path)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None
    return dataclasses.replace(cloud, name=scan_name(path))


def frames(source: StrPath, *, columns: int | None = None) -> Iterator[Cloud]:
    """Read the scans of a folder or a glob one by one, in the order of their names."""
    pattern = f"{glob.escape(str(source))}/**/*" if Path(source).is_dir() else str(source)
    paths = [Path(name) for name in sorted(glob.glob(pattern, recursive=True))]  # noqa: PTH207
    for path in [path for path in paths if path.suffix.lower() in SUFFIXES] or [Path(source)]:
        yield read(path, columns=columns)


def scan_name(path: Path) -> str:
    return path.stem.removesuffix(".pcd") or path.stem
