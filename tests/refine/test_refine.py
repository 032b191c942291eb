import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import pillarkit as pk
from pillarkit.model import BUNDLED_MODEL, Model, Refinement
from pillarkit.model.networks import refinement_network
from pillarkit.refine.chain import Chain, read_chain
from pillarkit.refine.regions import apply_corrections, describe, encode_corrections
from pillarkit.simulate import simulate_scan
from pillarkit.torch.network import Network
from tests import networks

NEAR = (-25.6, -12.8, 25.6, 12.8)


@pytest.fixture(scope="module")
def scenes():
    return [simulate_scan(seed, beams=32, columns=1024, reach=22) for seed in range(6)]


@pytest.fixture(scope="module")
def detector():
    return pk.Detector(point_range=NEAR)


@pytest.mark.parametrize(("channels", "shape"), [(32, (20, 12)), (21, (7, 5))])
@pytest.mark.parametrize("count", [0, 1, 13])
def test_the_chain_equals_torch(channels, shape, count):
    module = Network(refinement_network(channels, shape, 9, seed=0)).train()
    maps = np.random.default_rng(0).normal(size=(13, *shape, channels)).astype(np.float32)
    with torch.no_grad():
        module(torch.from_numpy(maps).permute(0, 3, 1, 2) + 1)  # so that the norms do something
        expected = module.eval()(torch.from_numpy(maps).permute(0, 3, 1, 2))["corrections"].flatten(1)
    chain = Chain(read_chain(module.to_onnx(), shape, channels))
    np.testing.assert_allclose(chain(maps[:count], 1), expected[:count], atol=1e-6)
    np.testing.assert_array_equal(chain(maps[:count], 1), chain(maps[:count], 3))


def test_regions_hold_each_cells_mean_in_the_proposals_frame(scenes):
    refinement, scene = Refinement(network="", cells=(6, 4, 3)), scenes[0]
    maps = describe(refinement, scene.points, scene.boxes, np.arange(len(scene.boxes)) % 2, 2)
    for number, (box, found) in enumerate(zip(scene.boxes.astype(float), maps, strict=True)):
        flat = ((scene.points[:, 0] - box[0]) + 1j * (scene.points[:, 1] - box[1])) * np.exp(-1j * box[6])
        local = np.column_stack([flat.real, flat.imag, scene.points[:, 2] - box[2]])
        places = (local / (box[3:6] * refinement.growth + refinement.margin) + 0.5) * refinement.cells
        places = places[((places > 0) & (places < refinement.cells)).all(axis=1)]
        expected = np.zeros((6, 4, 3, 4))
        for cell in np.unique(places.astype(int), axis=0):
            expected[tuple(cell)] = 1, *(2 * (places[(places.astype(int) == cell).all(axis=1)].mean(axis=0) - cell) - 1)
        np.testing.assert_allclose(found[..., :12], expected.reshape(6, 4, 12), atol=2e-3)
        np.testing.assert_allclose(found[3, 2, 12:], [*np.log(box[3:6]), 1 - number % 2, number % 2, 1], atol=1e-6)


def test_corrections_lead_to_the_box(scenes):
    refinement, boxes = Refinement(network=""), scenes[0].boxes
    proposals = boxes + np.random.default_rng(0).normal(0, (0.2, 0.2, 0.2, 0.1, 0.1, 0.1, 3), boxes.shape)
    terms, flips = encode_corrections(refinement, proposals, boxes)
    found = apply_corrections(refinement, proposals, np.column_stack([terms, 0 * flips, flips - 0.5]))
    np.testing.assert_allclose(found[:, :6], boxes[:, :6], atol=1e-5)
    np.testing.assert_allclose(np.cos(found[:, 6] - boxes[:, 6]), 1, atol=1e-6)


def test_the_bundled_second_stage_tightens_the_boxes(detector, scenes):
    def mean_overlap(finder):
        pairs = ((scene.boxes[scene.names == "Car"], finder(scene.points).boxes) for scene in scenes)
        return np.concatenate([pk.ops.iou_3d(*pair).max(axis=1) for pair in pairs]).mean()

    plain = pickle.loads(pickle.dumps(pk.Detector(point_range=NEAR, refine=False)))
    assert "refine" not in plain(scenes[0].points).timings
    assert mean_overlap(detector) > max(mean_overlap(plain), 0.7)


def test_limits_apply_to_the_final_scores(detector, scenes):
    every = detector(scenes[0].points)
    assert (np.diff(every.scores) <= 0).all()
    for limit, count in (({"score_threshold": 0.7}, (every.scores >= 0.7).sum()), ({"max_boxes": 3}, 3)):
        np.testing.assert_array_equal(
            pk.Detector(point_range=NEAR, **limit)(scenes[0].points).boxes, every.boxes[:count]
        )


def test_bad_rows_and_threads_change_nothing(detector, scenes):
    points = scenes[1].points
    spoiled = np.concatenate(
        [points[::50] * np.float32([np.nan, 1, 1, 1]), points, np.full((2, 4), np.inf, np.float32)]
    )
    np.testing.assert_array_equal(pk.Detector(point_range=NEAR, threads=3)(spoiled).boxes, detector(points).boxes)
    assert detector(points[:0]).boxes.shape == (0, 7)


def test_a_missing_or_unfit_second_stage_is_refused():
    plain, bundled = networks.pointpillars().model(), Model.load(BUNDLED_MODEL).description.refinement
    with pytest.raises(ValueError, match="needs a model with a second stage"):
        pk.Detector(plain, refine=True)
    unfit = [bundled, bundled.replace(network="no base 64"), bundled.with_graph(refinement_network(31, (8, 8), 9, 0))]
    for refinement in unfit:
        with pytest.raises(ValueError, match="network"):
            pk.Detector(Model(plain.network, plain.description.replace(refinement=refinement)))


def test_refinement_needs_no_torch():
    code = (
        "import sys; sys.modules['torch'] = sys.modules['onnxruntime'] = None; import pillarkit as pk; "
        "from pillarkit.simulate import simulate_scan; found = pk.Detector()(simulate_scan(beams=16).points); "
        "assert len(found) and 'refine' in found.timings"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
