"""The backend "cuda" against the backend "cpu"."""

import concurrent.futures
import functools
import os
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import pillarkit as pk
from pillarkit.detect.cuda import replay
from pillarkit.model import BUNDLED_MODEL, Encoder, Head, Model, PillarGrid, Selection, TrainedSensor
from pillarkit.quantization import quantize
from pillarkit.simulate import simulate_scan
from tests.gpu.conftest import DEVICE, ON_GPU, heavy, needs_gpu
from tests.gpu.stand_in import RecordedGraph
from tests.networks import ANCHORS, Network, pointpillars, scattered_points
from tests.pillars.test_encode import seeded_layers
from tests.zoo import center_model, grouped_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FEW = Selection(max_candidates=60)
RANGE = (0, -10, -3, 28, 10, 1)


@pytest.fixture(autouse=True)
def _small_capacity(monkeypatch):
    monkeypatch.setattr(replay, "MIN_CAPACITY", 16)


def on_gpu(model, options=None, **arguments):
    return pk.Detector(model, backend="cuda", backend_options={"device": DEVICE, **(options or {})}, **arguments)


def scan(seed=0, count=200):
    points = scattered_points(seed, count)
    points[3, 0], points[4, 3], points[5, 1], points[6, 0] = np.nan, np.inf, 500, 0
    return points


def assert_same(found, expected, tolerance=2e-4):
    assert (found.points, found.pillars, found.dropped) == (expected.points, expected.pillars, expected.dropped)
    assert found.notes == expected.notes
    assert_array_equal(found.labels, expected.labels, strict=True)
    assert_allclose(found.scores, expected.scores, atol=tolerance, strict=True)
    assert_allclose(found.boxes, expected.boxes, atol=tolerance, rtol=1e-5, strict=True)


def stacked(features, inputs, widths, **options):
    return Encoder(features=features, layers=seeded_layers(inputs, widths), **options)


NORMS = ["x-center", "y-center", "z", "leading-norm", "distance", "x-mean", "intensity"]
OPTIONS = {
    "plain": {},
    "per_class": {"selection": FEW.replace(per_class=True, nms_threshold=0.2, max_candidates=25, max_boxes=20)},
    "corners_and_no_direction": {
        "head": Head(anchors=ANCHORS, placement="corners", anchor_margin=(0, -1, 2, 1), direction_output=None),
        "encoder": stacked("zhulf", 9, [16], padding_floor=np.linspace(-1, 2, 16)),
        "grid": PillarGrid(pillar_size=(0.5, 0.5), point_range=RANGE, max_points=3, keep_low_edge=False),
    },
    "stacked": {
        "encoder": stacked("mmdet3d", 10, [7, 16]),
        "grid": PillarGrid(pillar_size=(0.5, 0.5), point_range=RANGE, max_points=3),
    },
    "norms_and_floor": {"encoder": stacked(NORMS, 7, [5, 6, 16], padding_floor=np.linspace(-1, 2, 16))},
}


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("name", OPTIONS)
def test_the_same_boxes_for_each_kind_of_model(name):
    model = pointpillars().model(**{"selection": FEW} | OPTIONS[name])
    cap = 30 if name == "stacked" else None
    expected = pk.Detector(model, max_pillars=cap)(scan())
    assert len(expected) > 2
    assert expected.dropped.invalid == 2
    assert name != "stacked" or all(expected.dropped)
    assert_same(on_gpu(model, max_pillars=cap)(scan()), expected)


def test_a_shifted_scan_in_map_coordinates():
    model = pointpillars().model(selection=FEW, sensor=TrainedSensor(ground_z=-1.7))
    origin, sensor = np.array([5e5, 4e6, 30]), pk.Sensor(height=2.5)
    points = scattered_points(1, 100) + np.append(origin, 0)
    expected = pk.Detector(model, sensor=sensor)(points, origin=origin)
    found = on_gpu(model, sensor=sensor)(points, origin=origin)
    assert_same(found, expected)
    assert_allclose(found.boxes, expected.boxes, rtol=0, atol=2e-4)


def test_batches_streams_tensors_and_pickling():
    model = pointpillars().model(selection=Selection(max_candidates=20))
    scans = [scan(1, 60), np.empty((0, 4), np.float32), scan(2, 25)]
    expected, detector = pk.Detector(model).batch(scans), pickle.loads(pickle.dumps(on_gpu(model)))
    assert detector.backend == "cuda"
    for found, wanted in zip(
        detector.batch([torch.tensor(scans[0], device=DEVICE), *scans[1:]]), expected, strict=True
    ):
        assert_same(found, wanted)
    assert_same(*detector.stream(scans[2:]), expected[2])
    assert detector.batch([]) == []
    with pytest.raises(TypeError, match="got a single ndarray"):
        detector.batch(scans[0])


def test_float16_is_close():
    model = pointpillars().model(selection=Selection(max_candidates=20, max_boxes=3))
    expected, found = pk.Detector(model)(scan()), on_gpu(model, {"dtype": "float16"})(scan())
    assert not np.array_equal(found.scores, expected.scores)
    assert_same(found, expected, 0.03)


@functools.cache
def small_bundled_model():
    model = Model.load(BUNDLED_MODEL).with_range((0, -6.4, 12.8, 6.4))
    selection = model.description.selection.replace(score_threshold=0.01, max_candidates=40, max_boxes=5)
    refinement = model.description.refinement.replace(proposals=5)
    return Model(model.network, model.description.replace(selection=selection, refinement=refinement))


def car(seed, count=300):
    """The roof and two sides of a box on a patch of ground."""
    rng = np.random.default_rng(seed)
    points, part = rng.uniform(-0.5, 0.5, (count, 3)), np.arange(count) % 4
    points[part == 0, 2], points[part == 1, 0], points[part == 2, 1] = 0.5, -0.5, -0.5
    points[part == 3] = points[part == 3] * (1.5, 2, 0) - (0, 0, 0.5)
    return (points * (4, 1.7, 1.5) + (7, 2 + seed / 2, -1)).astype(np.float32)


@pytest.mark.usefixtures("deterministic")
def test_the_second_stage():
    expected = pk.Detector(small_bundled_model())(car(0))
    assert len(expected)
    assert not np.array_equal(expected.boxes, pk.Detector(small_bundled_model(), refine=False)(car(0)).boxes)
    assert_same(on_gpu(small_bundled_model())(car(0)), expected)


def test_a_quantized_second_stage():
    refinement = quantize(None, [simulate_scan(seed).points for seed in range(4)]).model.description.refinement
    assert refinement.is_quantized
    model = small_bundled_model().replace(refinement=refinement.replace(proposals=2))
    expected = pk.Detector(model)(car(0))
    assert len(expected)
    assert_same(on_gpu(model)(car(0)), expected, 0.02)  # a value near a tie may be rounded to the other integer


def constants_read_on_the_host():
    net = Network()
    clipped = net.node("Clip", [net.conv("canvas", 8, stride=2), 0.0, 6.0])
    net.heads(net.node("Resize", [clipped, np.zeros(0), [1, 1, 2, 2]]))
    return net.model(selection=Selection(max_candidates=20), encoder=stacked("paper", 9, [4, 16]))


@pytest.mark.parametrize("make_model", [small_bundled_model, constants_read_on_the_host])
def test_a_graph_captured_on_one_scan_serves_another(make_model, monkeypatch):
    if not ON_GPU:
        RecordedGraph.install(monkeypatch)
    monkeypatch.setattr(replay, "MIN_CAPACITY", 256)
    model, before = make_model(), torch.backends.cudnn.allow_tf32
    points = np.column_stack([car(1, 200), np.linspace(0, 1, 200, dtype=np.float32)])
    detector, expected = on_gpu(model, {"graph": True}), pk.Detector(model, backend="onnxruntime")(points)
    monkeypatch.setattr(detector._pipeline._replay, "_function", None)  # it was captured on the empty scan
    assert len(expected)
    assert_same(detector(points), expected)
    assert torch.backends.cudnn.allow_tf32 == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend_options": {"precision": 16}}, "an option of the backend 'cuda' must be one of"),
        ({"backend_options": {"dtype": "int8"}}, "dtype must be one of 'float32', 'float16'"),
        ({"backend_options": {"device": "mps"}}, "device must be cuda, cuda:N or a GPU's number"),
        ({"backend_options": {"device": 99}}, "needs an NVIDIA GPU|torch sees"),
        ({"backend_options": {"device": DEVICE, "graph": "maybe"}}, "graph must be one of"),
        ({"backend_options": {"device": DEVICE}, "refine": True}, "needs a model with a second stage"),
        ({"provider": "cuda"}, "a provider is for the backend 'onnxruntime'"),
    ],
)
def test_bad_options(arguments, message):
    with pytest.raises(ValueError, match=message):
        pk.Detector(pointpillars().model(), backend="cuda", **arguments)


def test_a_forked_process_is_told_what_to_do(monkeypatch):
    detector = on_gpu(pointpillars().model(selection=Selection(max_candidates=1)))
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(RuntimeError, match="does not survive a fork"):
        detector(scan())


@pytest.mark.parametrize("seed", [heavy(0)])
def test_the_bundled_model_on_a_whole_scan(seed):
    points = simulate_scan(seed).points[:: 1 if ON_GPU else 8]
    expected = pk.Detector()(points)
    assert len(expected)
    assert_same(on_gpu(None)(points), expected, 5e-3)  # a point on a border of the second stage's cells may cross it


@needs_gpu
def test_threads_share_detectors_while_others_capture():
    model = pointpillars().model(selection=FEW)
    scans, detectors = [scan(seed, 50 << seed % 6) for seed in range(24)], [on_gpu(model), on_gpu(model)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda number: detectors[number // 3 % 2](scans[number]), range(24)))
    for found, expected in zip(results, pk.Detector(model).batch(scans), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("make", [center_model, heavy(grouped_model)])
def test_heads_that_the_host_decodes(make):
    model, scans = make(sweeps=None), [np.pad(scan(seed, 60), ((0, 0), (0, 1))) for seed in range(2)]
    for found, expected in zip(on_gpu(model).batch(scans), pk.Detector(model).batch(scans), strict=True):
        assert len(expected) > 2
        assert_same(found, expected)
        assert_allclose(found.velocities, expected.velocities, atol=2e-4)
