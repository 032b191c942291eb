"""A run written by an earlier release. It is never made again, and must keep resuming."""

import json
import shutil
import zlib
from pathlib import Path

import pytest
import torch

import pillarkit as pk
from pillarkit.torch.network import Network
from pillarkit.train import Options, train
from pillarkit.train.checkpoint import load_checkpoint, save_checkpoint
from pillarkit.train.dataset import all_labels, read_frames
from pillarkit.train.first_stage import FirstStage
from pillarkit.train.resuming import set_up_run
from pillarkit.train.second_stage import new_refinement
from tests.model.test_stored import STORED as MODELS
from tests.train.conftest import Recorder, setup_for

STORED = Path(__file__).parent / "stored" / "format-1"


def resume(out, steps, refine_steps):
    shutil.copytree(STORED / "run", out, ignore=shutil.ignore_patterns("*.onnx"))
    start, recorder = MODELS / "format-1-two-stages.onnx", Recorder()
    options = Options(start_from=start, steps=steps, refine_steps=refine_steps, batch_size=1, workers=0)
    return train(STORED / "data", out, options, recorder), [entry[:2] for entry in recorder.steps]


def test_a_finished_run_gives_its_model_again(tmp_path):
    (model, steps), expected = resume(tmp_path / "run", 3, 2), pk.Model.load(STORED / "run" / "model.onnx")
    assert steps == []
    assert model.description.encoder.layers == expected.description.encoder.layers
    assert model.network.graph == expected.network.graph
    assert model.description.refinement.graph().graph == expected.description.refinement.graph().graph


def test_both_stages_go_on(tmp_path):
    _, steps = resume(tmp_path / "run", 5, 3)
    assert steps == [("First stage", 4), ("First stage", 5), ("Second stage", 3)]
    for name, total in (("first-stage.pt", 5), ("second-stage.pt", 3)):
        adam = torch.load(tmp_path / "run" / name, weights_only=True)["state"]["optimizer"]["adam"]
        assert {int(moments["step"]) for moments in adam["state"].values()} == {total}


@pytest.mark.parametrize("release", ["format-1", "format-1-bands"])
@pytest.mark.parametrize("start", [None, "bundled"])
def test_runs_of_earlier_networks_go_on(tmp_path, release, start):
    assert_goes_on(tmp_path, f"{release}-from-{start}" if start else f"{release}-fresh", start)


def test_a_run_from_the_earlier_permissive_model_goes_on(tmp_path):
    assert_goes_on(tmp_path, "format-1-bands-from-permissive", "permissive")


def assert_goes_on(tmp_path, name, start):
    """Their checkpoints are too large to keep, so each is rebuilt from the settings and the shapes that it had."""
    stored = json.loads((STORED.parent / f"{name}.json").read_text())
    options = Options(start_from=start, steps=1, refine=False, simulate=False, batch_size=1, workers=0)
    save_checkpoint(tmp_path / "first-stage.pt", stored["settings"], {})
    setup, settings = set_up_run(all_labels(read_frames(STORED / "data")), [], options, tmp_path, print)
    assert load_checkpoint(tmp_path / "first-stage.pt", settings) == {}
    module = FirstStage(setup.model, setup.model.description, None, fresh=setup.fresh)
    assert {key: list(value.shape) for key, value in module.state_dict().items()} == stored["shapes"]
    assert setup.model.description.head.anchor_boxes().tolist() == stored["anchors"]


def layout_of(network):
    """A checkpoint knows a weight by its place among the graph's constants, and holds no graph."""
    module = Network(network)
    shapes = [(name, tuple(tensor.shape)) for name, tensor in module.state_dict().items()]
    return zlib.crc32(repr((shapes, [node.op_type for node in network.graph.node])).encode())


@pytest.mark.parametrize(
    ("preset", "layout"), [("bundled", 0xC2D9A68F), ("standard", 0x969DFD3A), ("article", 0x969DFD3A)]
)
def test_presets_keep_the_layout_that_their_checkpoints_have(preset, layout):
    setup = setup_for(all_labels(read_frames(STORED / "data")), Options(preset=preset))
    assert layout_of(setup.model.network) == layout


def test_the_second_stage_keeps_the_layout_that_its_checkpoints_have():
    assert layout_of(new_refinement(4, 0).graph()) == 0xE28B992F
