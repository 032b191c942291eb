"""Scans written in each format, by the formats' own libraries where they can write."""

import io
import struct

import laspy
import lzf
import numpy as np
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

CLOUD_TYPE = "sensor_msgs/msg/PointCloud2"
START_NS = 1_700_000_000_123_456_789
XYZI = np.dtype([(name, "<f4") for name in ("x", "y", "z", "intensity")])
VELODYNE = np.dtype([*XYZI.descr, ("ring", "<u2"), ("time", "<f4")])
OUSTER = np.dtype(
    {
        "names": ["x", "y", "z", "intensity", "t", "reflectivity", "ring", "ambient", "range"],
        "formats": ["<f4", "<f4", "<f4", "<f4", "<u4", "<u2", "u1", "<u2", "<u4"],
        "offsets": [0, 4, 8, 16, 20, 24, 26, 28, 32],
        "itemsize": 48,
    }
)
_DATATYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}


def as_records(points, dtype=XYZI):
    """Fields past the points' columns count the rows."""
    records = np.zeros(len(points), dtype)
    for column, name in enumerate(dtype.names):
        records[name] = points[:, column] if column < points.shape[1] else np.arange(len(points)) % 64
    return records


def text_rows(points, separator=" "):
    return "".join(separator.join(f"{value:.9g}" for value in row) + "\n" for row in points.tolist())


def pcd(records, encoding="binary", **changes):
    kinds = [records.dtype[name] for name in records.dtype.names]
    entries = {
        "VERSION": "0.7",
        "FIELDS": " ".join("_" if name.startswith("_") else name for name in records.dtype.names),
        "SIZE": " ".join(str(kind.base.itemsize) for kind in kinds),
        "TYPE": " ".join(kind.base.kind.upper() for kind in kinds),
        "COUNT": " ".join(str(kind.itemsize // kind.base.itemsize) for kind in kinds),
        **{"WIDTH": len(records), "HEIGHT": 1, "VIEWPOINT": "0 0 0 1 0 0 0", "POINTS": len(records), "DATA": encoding},
    } | changes
    header = "# .PCD v0.7\n" + "".join(f"{key} {value}\n" for key, value in entries.items() if value is not None)
    if encoding == "ascii":
        return (header + text_rows(np.column_stack([records[name] for name in records.dtype.names]))).encode()
    if encoding == "binary":
        return header.encode() + records.tobytes()
    columns = b"".join(records[name].tobytes() for name in records.dtype.names if not name.startswith("_"))
    packed = lzf.compress(columns, 2 * len(columns) + 64)
    return header.encode() + struct.pack("<II", len(packed), len(columns)) + packed


def ply(points, encoding="binary_little_endian", kind="float", count=None):
    header = f"ply\nformat {encoding} 1.0\nelement vertex {len(points) if count is None else count}\n"
    header += "".join(f"property {kind} {name}\n" for name in ("x", "y", "z", "scalar_Intensity")) + "end_header\n"
    dtype = "<>"["big" in encoding] + {"float": "f4", "double": "f8"}[kind]
    return header.encode() + (text_rows(points).encode() if encoding == "ascii" else points.astype(dtype).tobytes())


def las(points, *, compress=False, point_format=1, intensity_max=65535):
    header = laspy.LasHeader(point_format=point_format, version="1.4" if point_format > 5 else "1.2")
    header.scales, header.offsets = [1e-4] * 3, np.round(points[0, :3]).astype(float)
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = points[:, :3].T.astype(float)
    cloud.intensity = np.round(points[:, 3] * intensity_max).astype(np.uint16)
    content = io.BytesIO()
    cloud.write(content, do_compress=compress)
    return content.getvalue()


def npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def types_of(ros1):
    return get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)


_TYPES = {ros1: types_of(ros1) for ros1 in (False, True)}


def message(records, *, stamp=START_NS, ros1=False, height=1):
    kinds = _TYPES[ros1].types
    time = kinds["builtin_interfaces/msg/Time"](*divmod(stamp, 10**9))
    fields = [
        kinds["sensor_msgs/msg/PointField"](name, offset, _DATATYPES[kind.str[1:]], 1)
        for name, (kind, offset) in records.dtype.fields.items()
    ]
    return kinds[CLOUD_TYPE](
        header=kinds["std_msgs/msg/Header"](*[7] * ros1, time, "lidar_top"),
        height=height,
        width=len(records) // height,
        fields=fields,
        is_bigendian=records.dtype[0].str[0] == ">",
        point_step=records.itemsize,
        row_step=records.nbytes // height,
        data=np.frombuffer(records, np.uint8),
        is_dense=True,
    )


def serialize(records, *, ros1=False, **options):
    types = _TYPES[ros1]
    return bytes(
        (types.serialize_ros1 if ros1 else types.serialize_cdr)(message(records, ros1=ros1, **options), CLOUD_TYPE)
    )


RECORDINGS = ("ros1", "ros1_lz4", "ros2_sqlite", "ros2_mcap", "ros2_zstd", "mcap", "mcap_ros1", "mcap_unindexed")


def recording(kind, stem, scans, *, topics=("/points",), times=None, compression=CompressionType.ZSTD):
    """Each scan, records or ready bytes, on each topic. Returns the path."""
    ros1 = "ros1" in kind
    entries = (
        (
            topic,
            stamp + 5 if times is None else times[number],
            scan if isinstance(scan, bytes) else serialize(scan, stamp=stamp, ros1=ros1),
        )
        for number, scan in enumerate(scans)
        for stamp in [START_NS + number * 10**8]
        for topic in topics
    )
    if kind.startswith("mcap"):
        return _mcap(stem.with_suffix(".mcap"), entries, topics, ros1, kind != "mcap_unindexed", compression)
    if ros1:
        writer = rosbag1.Writer(path := stem.with_suffix(".bag"))
        if kind == "ros1_lz4":
            writer.set_compression(writer.CompressionFormat.LZ4)
    else:
        storage = rosbag2.StoragePlugin.MCAP if kind == "ros2_mcap" else rosbag2.StoragePlugin.SQLITE3
        writer = rosbag2.Writer(path := stem, version=8, storage_plugin=storage)
        if kind == "ros2_zstd":
            writer.set_compression(rosbag2.CompressionMode.MESSAGE, rosbag2.CompressionFormat.ZSTD)
    with writer:
        connections = {topic: writer.add_connection(topic, CLOUD_TYPE, typestore=_TYPES[ros1]) for topic in topics}
        for topic, time, content in entries:
            writer.write(connections[topic], time, content)
    return path


def _mcap(path, entries, topics, ros1, indexed, compression):
    bare = dict.fromkeys(("use_chunking", "use_statistics", "repeat_channels", "repeat_schemas"), indexed)
    with path.open("wb") as file:
        writer = McapWriter(file, compression=compression, **bare)
        writer.start("ros1" if ros1 else "ros2")
        schema = writer.register_schema(
            CLOUD_TYPE.replace("/msg", "") if ros1 else CLOUD_TYPE, "ros1msg" if ros1 else "ros2msg", b""
        )
        channels = {topic: writer.register_channel(topic, "ros1" if ros1 else "cdr", schema) for topic in topics}
        for topic, time, content in entries:
            writer.add_message(channels[topic], time, content, time)
        writer.finish()
    return path


# By file name: the bytes for float32 [N, 4] points with intensity from 0 to 1.
FILES = {
    "kitti.bin": lambda points: points.tobytes(),
    "array.npy": npy,
    "ascii.pcd": lambda points: pcd(as_records(points), "ascii"),
    "binary.pcd": lambda points: pcd(as_records(points)),
    "mixed.pcd": lambda points: pcd(as_records(points, VELODYNE)),
    "compressed.pcd": lambda points: pcd(as_records(points, VELODYNE), "binary_compressed"),
    "ascii.ply": lambda points: ply(points, "ascii"),
    "little.ply": ply,
    "big.ply": lambda points: ply(points, "binary_big_endian", "double"),
    "plain.las": las,
    "old.laz": lambda points: las(points, compress=True),
    "layered.laz": lambda points: las(points, compress=True, point_format=7),
    "header.csv": lambda points: ("x,y,z,intensity\n" + text_rows(points, ",")).encode(),
    "bare.xyz": lambda points: text_rows(points).encode(),
    "ros2_message.bin": lambda points: serialize(as_records(points, OUSTER)),
    "ros1_message.bin": lambda points: serialize(as_records(points), ros1=True),
}
