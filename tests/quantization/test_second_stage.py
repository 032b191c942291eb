import numpy as np
import onnxruntime
import pytest

import pillarkit as pk
from pillarkit.quantization import quantize
from pillarkit.quantization.agreement import compare_boxes
from pillarkit.refine.chain import Chain, read_chain
from pillarkit.refine.regions import describe, without_negative_values
from pillarkit.simulate import simulate_scan

NEAR = (-25.6, -25.6, 25.6, 25.6)


@pytest.fixture(scope="module")
def scenes():
    return [simulate_scan(seed, beams=32, reach=22) for seed in range(8)]


@pytest.fixture(scope="module")
def models(scenes, tmp_path_factory):
    source, path = pk.Model.load("bundled").with_range(NEAR), tmp_path_factory.mktemp("int8") / "model.onnx"
    quantize(source, [scene.points for scene in scenes[:4]], float_share=0).model.save(path)
    return source, pk.Model.load(path)


def regions(refinement, scene):
    return describe(refinement, scene.points, scene.boxes, np.arange(len(scene.boxes)) % 4, 4)


def test_the_lifted_input_has_no_negative_value(models, scenes):
    refinement = models[0].description.refinement
    maps = regions(refinement, scenes[0])
    assert maps.min() < -0.9
    assert (maps @ without_negative_values(refinement, 4)).min() > -1e-3


def test_the_chain_computes_what_the_file_says(models, scenes):
    refinement = models[1].description.refinement
    assert refinement.is_quantized
    maps, options = regions(refinement, scenes[5]), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(refinement.graph().SerializeToString(), options)
    expected = np.array([session.run(None, {"regions": one.transpose(2, 0, 1)[None]})[0].ravel() for one in maps])
    chain = Chain(read_chain(refinement.graph(), refinement.cells[:2], maps.shape[3]))
    # A value that lies between two levels may round the other way, which moves that region's outputs a little.
    errors = np.abs(chain(maps, 2) - expected).max(axis=1)
    assert np.median(errors) < 1e-4
    assert errors.max() < 0.1
    np.testing.assert_array_equal(chain(maps, 1), chain(maps, 3))


def test_its_boxes_stay_close_on_other_scans(models, scenes):
    source, quantized = models
    only_second = source.replace(refinement=quantized.description.refinement)
    before, after = ([pk.Detector(model)(scene.points) for scene in scenes[4:]] for model in (source, only_second))
    assert sum(map(len, before)) > 20
    assert compare_boxes(before, after).mean_iou > 0.95


def test_with_too_few_proposals_to_calibrate_on_it_stays_in_float(models):
    ground = np.random.default_rng(0).uniform((-9, -9, -1.74), (9, 9, -1.72), (500, 3))
    assert not quantize(models[0], [ground], float_share=0).model.description.refinement.is_quantized
