"""Finding and reading the scans in files, recordings, folders and globs."""

import contextlib
import glob
import logging
import os
import re
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from pillarkit.core.checks import check_int
from pillarkit.core.cloud import Cloud
from pillarkit.core.files import StrPath
from pillarkit.core.notes import InputError, as_note
from pillarkit.io import scans
from pillarkit.io._binary import BoundedFile
from pillarkit.io._binary import naming as naming
from pillarkit.io.bag_files import files_of_bag
from pillarkit.io.bags import Recording
from pillarkit.io.poses import Times, add_poses, odometry_topic
from pillarkit.io.recorded_poses import RecordedPoses
from pillarkit.io.scans import RECORDING_SUFFIXES, SUFFIXES, read_scan, split_name

Sources = StrPath | Iterable[StrPath]

_RESULTS_START = b"scan,time,class,score,"
_ARGOVERSE_TABLES = {  # these lie beside the sweeps of a log
    f"{name}.feather" for name in ("annotations", "city_SE3_egovehicle", "egovehicle_SE3_sensor", "intrinsics")
}
_NUMBER = re.compile(r"(\d+)(\.\d+)?")


def read(path: StrPath, *, columns: int | None = None, topic: str | None = None, index: int | None = None) -> Cloud:
    """Read one scan: ``.bin``, PCD, PLY, LAS, LAZ, E57, Feather, NPY, CSV, XYZ, PTS, TXT or a ROS recording.

    Args:
        columns: How many values a point has in a ``.bin`` file. By default this is found from the values.
        topic: Which topic to read, if a recording has several with point clouds.
        index: Which scan of a recording, a folder or a glob. By default the first, with a warning if there are more.

    Raises:
        ValueError: The file is damaged or holds no cloud. The message is one line, and starts with its path.
    """
    if columns is not None:
        check_columns(columns)
    if index is None and split_name(path)[1] not in RECORDING_SUFFIXES:
        try:
            return scans.read_file(path, columns)
        except OSError:
            if not (Path(path).is_dir() or _is_pattern(path)):
                raise
    wanted, passed = check_int("index", index or 0, 0), 0
    inputs = list_inputs(path)
    for each in inputs:
        if wanted < passed + (count := count_scans(each, topic)):
            if index is None and (count > 1 or len(inputs) > 1):
                logging.getLogger("pillarkit").warning(
                    "%s holds several scans, and read gives the first; use frames for all or index= for one.", path
                )
            with contextlib.closing(_read_all([each], columns, topic, wanted - passed)) as clouds:
                return next(clouds)
        passed += count
    raise ValueError(f"{path}: index must be below {passed:,}, its count of scans, got {index}")


def frames(
    sources: Sources,
    *,
    columns: int | None = None,
    topic: str | None = None,
    poses: StrPath | None = None,
    frame: str | None = None,
    times: Times | None = None,
    keep_going: bool = False,
) -> Iterator[Any]:
    """Read the scans of recordings, files, folders and globs, one Cloud at a time and in order.

    Folders are searched to any depth. Names are sorted with their numbers by value, so scan2 comes before scan10.
    A recording's scans get the `pose` and the `mount` that its TF or its odometry states. If a transform is missing
    or stale, the pose is None and `cloud.notes` says why.

    Args:
        columns, topic: As for `read`.
        poses: A KITTI or TUM file, a recording's odometry topic, or ``"kiss-icp"`` to estimate them from the scans.
        frame: The fixed frame. By default TF's odom, or else its map or world.
        times: Each scan's time in seconds, or a file with one on each line. With `poses`, scans that have no time
            take it from a times.txt in or beside their folder, or from Unix times in their names.
        keep_going: Yield a damaged scan's exception in its place.

    Example:
        >>> for cloud in pk.frames("drive.mcap", topic="/ouster/points"):  # doctest: +SKIP
        ...     print(cloud.time, len(cloud), cloud.pose)
    """
    inputs = list_inputs(sources)
    odometry = odometry_topic(poses, in_recordings=any(map(is_recording, inputs)))
    clouds = _read_all(inputs, check_columns(columns), topic, frame=frame, odometry=odometry, keep_going=keep_going)
    if times is None and (poses is None or odometry):
        return clouds
    count = sum(count_scans(path, topic) for path in inputs)
    return add_poses(clouds, inputs, count, None if odometry else poses, frame, times)


def check_columns(columns: int | None) -> int | None:
    return None if columns is None else check_int("columns", columns, 3, 1024)


def list_inputs(sources: Sources) -> list[Path]:
    """List the scans and recordings that `sources` name. A missing file is listed, and its reader reports it."""
    inputs = []
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        path = Path(source)
        if path.name == "metadata.yaml":
            found = [path.parent]
        elif path.is_dir():
            found = _select([path], set())
        elif _is_pattern(path):
            matches = glob.glob(os.path.expanduser(path), recursive=True)  # noqa: PTH111, PTH207
            found = _select(map(Path, matches), set())
        else:
            found = [_whole_recording(path)]
        if not found:
            raise ValueError(f"{source}: expected files ending in {', '.join(SUFFIXES)}, found none")
        inputs += [each for each in found if not (each.is_dir() and each in inputs)]
    return inputs


def is_recording(path: Path) -> bool:
    return split_name(path)[1] in RECORDING_SUFFIXES or path.is_dir()


def input_name(path: Path) -> str:
    return path.resolve().name if path.is_dir() else scans.scan_name(path)


def frame_name(recording: str, index: int) -> str:
    return f"{recording}_{index:06d}"


def count_scans(path: Path, topic: str | None) -> int:
    if not is_recording(path):
        return 1
    with naming(path), Recording(path) as recording:
        return recording.cloud_topics[recording.choose_topic(topic)]


def _read_all(
    inputs: list[Path],
    columns: int | None,
    topic: str | None,
    first: int = 0,
    *,
    frame: str | None = None,
    odometry: str | None = None,
    keep_going: bool = False,
) -> Generator[Any, None, None]:
    faults = (ValueError, OSError) if keep_going else ()
    for path in inputs:
        try:
            with naming(path):
                if not is_recording(path):
                    yield read_scan(path, columns)
                    continue
                recording = Recording(path)
                name, chosen = input_name(path), recording.choose_topic(topic)
                poses = RecordedPoses(recording, chosen, frame, odometry)
                for index, message in enumerate(recording.messages(chosen, first=first), first):
                    try:
                        with naming(f"scan {index}"):
                            cloud = message.to_cloud(frame_name(name, index))
                    except faults as error:
                        yield InputError(as_note(error).at(path))
                    else:
                        yield poses.locate(cloud, message.logged)
        except faults as error:
            yield error


def _is_pattern(path: StrPath) -> bool:
    return any(mark in os.fspath(path) for mark in "*?[") and not Path(path).exists()


def _select(paths: Iterable[Path], seen: set[Path]) -> list[Path]:
    """List the scans and recordings among and below `paths`, each once. Notes, labels and results are left out."""
    found, files = [], sorted(paths, key=_natural_order)
    for path in files:
        if path.is_dir():
            if (real := path.resolve()) in seen:
                continue
            seen.add(real)
            inside = [each for each in path.iterdir() if not each.name.startswith(".")]
            if _is_bag(path):
                found.append(path)
                seen.update(each.absolute() for each in inside)
            else:
                found += _select(inside, seen)
        elif (suffix := split_name(path)[1]) in SUFFIXES and path.absolute() not in seen:
            seen.add(path.absolute())
            if (whole := _whole_recording(path)) != path:
                found += _select([whole], seen)
            elif (
                not (suffix.endswith(".zstd") and path.with_suffix("").exists()) and path.name not in _ARGOVERSE_TABLES
            ):
                found.append(path)
    # A damaged scan must be reported, so a file stays in the list if its name belongs to a numbered series of scans.
    kept = {path: may_be_scan(path) for path in files if split_name(path)[1] in (".txt", ".csv") and path.is_file()}
    series = {_series(path) for path, scan in kept.items() if scan and path.suffix.lower() == ".txt"}
    return [path for path in found if kept.get(path, True) or _series(path) in series]


def _is_bag(folder: Path) -> bool:
    try:
        return bool(files_of_bag(folder))
    except ValueError:  # its reader will report this
        return True


def _whole_recording(path: Path) -> Path:
    """Return the folder of the ROS 2 bag if `path` is one of its several files, and otherwise `path`."""
    if split_name(path)[1].startswith((".db3", ".mcap")) and path.is_file():
        with contextlib.suppress(ValueError):
            names = [file.name.removesuffix(".zstd") for file in files_of_bag(path.parent)]
            if len(names) > 1 and path.name.removesuffix(".zstd") in names:
                return path.parent
    return path


def _series(path: Path) -> str:
    return _NUMBER.sub("0", path.name)


def may_be_scan(path: Path) -> bool:
    from pillarkit.io.table import holds_points

    with contextlib.suppress(OSError), BoundedFile(path) as file:
        return holds_points(file) if path.suffix.lower() == ".txt" else not file.peek(1).startswith(_RESULTS_START)
    return True


def _natural_order(path: Path) -> tuple[str, str]:
    return _NUMBER.sub(lambda number: number[1].zfill(24) + (number[2] or "."), str(path)).casefold(), str(path)
