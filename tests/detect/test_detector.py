import tracemalloc

import numpy as np
import pytest

import pillarkit as pk
from examples.assemble_unet import assemble_unet
from pillarkit.engine import UnsupportedGraphError
from pillarkit.simulate import simulate_scan
from tests.networks import Network, pointpillars, scattered_points

BACKENDS = ["cpu", "onnxruntime"]


@pytest.fixture(scope="module")
def model():
    return pointpillars().model()


@pytest.fixture(scope="module", params=BACKENDS)
def detector(model, request):
    return pk.Detector(model, backend=request.param)


def assert_identical(found, expected):
    assert len(expected) > 0
    for name in ("boxes", "scores", "names"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), strict=True)


def assert_same_objects(found, boxes, scores, names, tolerance=3e-3):
    """In any order, since scores may be closer than the tolerance."""
    assert len(found) == len(boxes)
    for box, score, name in zip(boxes, scores, names, strict=True):
        difference = found.boxes - box
        difference[:, 6] = (difference[:, 6] + np.pi) % (2 * np.pi) - np.pi
        nearest = (np.abs(difference).max(axis=1) + (found.names != name)).argmin()
        assert np.abs(difference[nearest]).max() < tolerance
        assert (found.names[nearest], found.scores[nearest]) == (name, pytest.approx(score, abs=tolerance))


def test_the_unet_gives_its_recorded_boxes_on_every_validation_frame(shared):
    folder = shared / "models/unet_kitti"
    detector, expected = pk.Detector(assemble_unet(folder)), np.load(folder / "expected.npz")
    scans = sorted((shared / "data/kitti/val/velodyne").glob("*.bin"))
    assert (detector.backend, len(scans)) == ("cpu", 48)
    for scan in scans:
        found = detector(pk.read(scan))
        assert_same_objects(found, *(expected[f"{scan.stem}_{part}"] for part in ("boxes", "scores", "names")))


@pytest.mark.parametrize("class_bias", [-3.0, 0.0])
@pytest.mark.parametrize("count", [0, 1, 400])
def test_backends_agree_even_when_the_background_scores(class_bias, count):
    model, points = pointpillars(class_bias=class_bias).model(), scattered_points(0, count)
    # Background cells tie, so their order in NMS would be a matter of rounding.
    options = {"nms_threshold": 1, "max_boxes": 5000}
    found, dense = (pk.Detector(model, backend=backend, **options)(points) for backend in BACKENDS)
    assert len(found) > 500 or class_bias < 0
    assert_same_objects(found, dense.boxes, dense.scores, dense.names, 1e-4)


def test_a_result_describes_itself(detector):
    points = scattered_points(0)
    found = detector(pk.Cloud(points, name="scan", time=2.5))
    assert (found.name, found.time, found.points, found.pillars) == (
        "scan",
        2.5,
        400,
        len(detector.encode(points).coords),
    )
    assert (np.diff(found.scores) <= 0).all()
    assert (np.abs(found.boxes[:, 6]) <= np.float32(np.pi)).all()
    assert found.names.tolist() == [detector.classes[label] for label in found.labels]
    assert list(found.timings) == ["encode", "network", "decode", "nms", "total"]
    assert found.timings["total"] == pytest.approx(sum(found.timings.values()) / 2)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("points", [np.zeros((0, 4)), np.full((9, 4), 1000.0)])
def test_nothing_in_range_gives_empty_results(backend, points):
    found = pk.Detector(pointpillars(class_bias=-9).model(), backend=backend)(points)
    assert (found.boxes.shape, found.scores.shape, found.names.shape) == ((0, 7), (0,), (0,))
    assert (found.boxes.dtype, found.dropped.out_of_range) == (np.float32, len(points))


def test_bad_rows_are_dropped_and_counted(detector):
    points = scattered_points(0)
    bad = np.tile(points[0], (5, 1))
    bad[range(5), [0, 2, 1, 3, 3]] = np.nan, np.inf, 1e30, np.nan, 1e30
    found = detector(np.vstack([bad, points]))
    assert found.dropped.invalid == 5
    assert_identical(found, detector(points))


def test_all_pillars_are_used_unless_capped():
    model = pointpillars().model(240, 256)
    y, x = np.divmod(np.arange(60_000), 256)
    points = np.column_stack([x * 0.5 + 0.2, y * 0.5 - 59.8, 0 * x, 0 * x])
    assert pk.Detector(model)(points).pillars == 60_000
    capped = pk.Detector(model, max_pillars=8000)(points)
    assert (capped.pillars, capped.dropped.over_pillar_cap) == (8000, 52_000)


def test_a_crowded_pillar_keeps_its_first_points_on_any_thread_count(model):
    crowd = np.random.default_rng(0).uniform((5.01, 0.01, -2, 0), (5.49, 0.49, 0, 1), (700, 4))
    expected = pk.Detector(model, threads=1, score_threshold=0.05)(crowd[:32])
    for threads in (1, 8):
        detector = pk.Detector(model, threads=threads, score_threshold=0.05)
        for _ in range(100):
            found = detector(crowd)
            assert_identical(found, expected)
    assert found.dropped.over_point_cap == 668


def test_scans_leave_no_trace_in_each_other(detector):
    first, pillars = detector(scattered_points(0)), detector.encode(scattered_points(0))
    boxes, features = first.boxes.copy(), pillars.features.copy()
    detector(scattered_points(1))
    np.testing.assert_array_equal(first.boxes, boxes)
    np.testing.assert_array_equal(pillars.features, features)
    assert_identical(detector(scattered_points(0)), first)


def structured(points):
    layout = {"names": ["intensity", "z", "y", "x"], "formats": ["f4"] * 4, "offsets": [0, 8, 12, 16], "itemsize": 32}
    array = np.zeros(len(points), layout)
    array["x"], array["y"], array["z"], array["intensity"] = points.T
    return array


@pytest.mark.parametrize(
    "convert",
    [
        lambda points: np.hstack([points, points])[:, :4],
        lambda points: np.hstack([points, np.full_like(points, np.nan)]),
        lambda points: np.frombuffer(b"." + points.tobytes(), np.float32, offset=1).reshape(-1, 4),
        lambda points: points.astype(np.float64),
        lambda points: points.astype(">f4"),
        lambda points: points.tolist(),
        np.asfortranarray,
        structured,
    ],
    ids=[
        "slice",
        "unused columns",
        "read-only and unaligned",
        "float64",
        "big-endian",
        "list",
        "fortran",
        "structured",
    ],
)
def test_any_array_gives_the_result_of_a_plain_one(detector, convert):
    points = scattered_points(0)
    given = convert(points)
    before = np.asarray(given).tobytes()
    assert_identical(detector(given), detector(points))
    assert np.asarray(given).tobytes() == before


def test_map_coordinates_come_back_as_map_coordinates(detector):
    points, origin = scattered_points(0), np.array([512_345.67, 4_123_456.78, 231.5])
    expected, found = detector(points), detector(points + np.append(origin, 0), origin=origin)
    assert found.boxes.dtype == np.float64
    assert_same_objects(found, expected.boxes + np.pad(origin, (0, 4)), expected.scores, expected.names, 1e-4)


def test_map_coordinates_with_no_origin_still_give_the_cars(shared):
    detector = pk.Detector(assemble_unet(shared / "models/unet_kitti"))
    points, shift = pk.read(shared / "data/kitti/val/velodyne/000008.bin").points, np.array([5e5, 4e6, 200, 0])
    expected, found = detector(points), detector(points + shift)
    cars = expected.boxes[expected.scores > 0.7, :3] + shift[:3]
    assert len(cars) >= 4
    assert (np.linalg.norm(cars[:, None] - found.boxes[:, :3], axis=2).min(axis=1) < 0.5).all()
    assert "map coordinates" in found.notes[0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_steady_state_allocates_nothing_of_the_size_of_the_grid(backend):
    detector = pk.Detector(pointpillars(class_bias=-9).model(800, 800), backend=backend)
    detector(scattered_points(0))
    tracemalloc.start()
    detector(scattered_points(1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * 400  # one byte for each cell of the head


def test_the_range_is_an_option(model):
    points = scattered_points(0)
    sparse, dense = (pk.Detector(model, backend=backend, point_range=(-16, -8, 16, 8))(points) for backend in BACKENDS)
    assert (
        sparse.dropped.out_of_range
        == ((points[:, 0] >= 16) | (np.abs(points[:, 1]) > 8) | (np.abs(points[:, 2] + 1) > 2)).sum()
    )
    assert_same_objects(sparse, dense.boxes, dense.scores, dense.names, 1e-4)


def test_a_range_that_the_strides_do_not_divide_is_refused_with_one_that_they_do(model):
    with pytest.raises(
        ValueError, match=r"250 x 40 pillars.*nearest range that works is \(0.0, -10.0, -3.0, 124.0, 10.0"
    ):
        pk.Detector(model, point_range=(0, -10, 125, 10))
    pk.Detector(model, point_range=(0, -10, 124, 10))


def test_another_operator_runs_on_onnx_runtime():
    net = Network()
    net.heads(net.node("Tanh", [net.conv("canvas", 16)]))
    model = net.model()
    detector = pk.Detector(model)
    assert detector.backend == "onnxruntime"
    assert len(detector(scattered_points(0))) > 0
    with pytest.raises(UnsupportedGraphError, match=r"Tanh.*'onnxruntime'"):
        pk.Detector(model, backend="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "threads must be from 1"),
        ({"backend": "gpu"}, "backend must be"),
        ({"score_threshold": 50}, "score_threshold must be from 0 to 1, got 50"),
        ({"point_range": (0, 0, 1)}, "point_range must have 4 or 6 numbers"),
        ({"point_range": (0, 0, 9000, 9000)}, "at most 16,777,216 pillars"),
        ({"point_range": (0, 0, -1, 8)}, "each low below its high"),
    ],
)
def test_bad_options_are_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        pk.Detector(model, **options)


def test_missing_columns_are_named(detector):
    with pytest.raises(ValueError, match="needs points with x, y, z, intensity, got 3 columns"):
        detector(scattered_points(0)[:, :3])


def test_the_bundled_model_does_not_report_the_vehicle_that_carries_the_sensor(shared):
    detector = pk.Detector()
    description = detector.model.description
    keeping = description.replace(selection=description.selection.replace(skip_own_vehicle=False))
    cloud = pk.read(min((shared / "data/sensors/nuscenes").glob("*.bin")))
    found, everything = detector(cloud), pk.Detector(pk.Model(detector.model.network, keeping))(cloud)
    own = np.hypot(*everything.boxes[:, :2].T) < 2
    assert everything.names[own].tolist() == ["Car"]
    np.testing.assert_array_equal(found.boxes, everything.boxes[~own])


def test_the_bundled_model_reports_a_car_at_a_guessed_sensor_position():
    scene, detector = simulate_scan(0, beams=32, columns=1024), pk.Detector()
    car = min(scene.boxes[scene.names == "Car"], key=lambda box: np.hypot(*box[:2]))
    around = scene.points[np.hypot(*(scene.points[:, :2] - car[:2]).T) < 6]
    # Ground on every side puts the middle of the tile inside the car.
    rng = np.random.default_rng(0)
    ring = np.exp(2j * np.pi * rng.random(50_000)) * rng.uniform(6, 9, 50_000) + complex(*car[:2])
    ground = np.column_stack([ring.real, ring.imag, np.full((len(ring), 2), (-1.73, 0))])
    shift = np.array([5e5, 4e6, 30])
    found = detector(np.concatenate([around, ground])[:, :3] + shift)
    assert pk.ops.iou_bev(found.boxes, [car + np.pad(shift, (0, 4))]).max(initial=0) > 0.5
