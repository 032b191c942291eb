import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import pillarkit as pk
from pillarkit.cli.train_progress import ConsoleReporter
from pillarkit.model import BUNDLED_MODEL, Model, TrainedSensor
from pillarkit.torch.network import Network
from pillarkit.train import Options, loop, train
from pillarkit.train.batches import Batches
from pillarkit.train.checkpoint import load_checkpoint, save_checkpoint
from pillarkit.train.dataset import all_labels, open_dataset
from pillarkit.train.first_stage import Batch, FirstStage
from pillarkit.train.objectives.anchors import AnchorGrid, decode_boxes
from pillarkit.train.pillars import gather_pillars
from pillarkit.train.pool import TrainingPool
from pillarkit.train.second_stage import RegionBatches, new_refinement
from tests import networks
from tests.train.conftest import NEAR, Recorder, setup_for, write_dataset
from tests.train.test_dataset import write_kitti

BRIEF = {"batch_size": 1, "simulate": False, "refine": False, "workers": 0, "point_range": NEAR}
BRIEF_FLAGS = ["--batch-size=1", "--no-simulate", "--no-refine", "--workers=0", "--range=-25.6,-12.8,25.6,12.8"]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def learned(streets, tmp_path_factory):
    """A run from nothing on six small streets, scored on a copy of them."""
    root, recorder = tmp_path_factory.mktemp("learned"), Recorder()
    val = shutil.copytree(streets, root / "val")
    options = BRIEF | {"refine": True, "batch_size": 2, "steps": 350, "refine_steps": 200, "val": val}
    train(streets, root / "run", Options(**options), recorder)
    return root / "run", recorder


def test_training_learns_to_find_the_boxes(learned):
    report = learned[1].reports[-1]
    assert report.mode == "lidar"
    for name in ("Car", "Pedestrian", "Cyclist"):
        assert report.ap(name, "bev", overlap="loose") > 70
    assert report.ap("Car", "bev") > 45


def test_the_default_thresholds_are_chosen_on_the_validation_scans(learned, scenes):
    thresholds = Model.load(learned[0] / "model.onnx").description.selection.class_thresholds
    assert thresholds.keys() == {"Car", "Pedestrian", "Cyclist", "Truck"}
    assert all(0.2 <= value <= 0.6 for value in thresholds.values())
    detector = pk.Detector(learned[0] / "model.onnx")
    found = [(detector(scene.points), scene) for scene in scenes]
    right = np.concatenate([pk.ops.iou_bev(boxes.boxes, scene.boxes).max(axis=1) > 0.25 for boxes, scene in found])
    assert len(right) > 40
    assert right.mean() > 0.8


def test_the_model_files_boxes_are_the_torch_networks(learned, scenes):
    model = Model.load(learned[0] / "model.onnx")
    description, points = model.description, scenes[0].points
    module = FirstStage(model, description, None, fresh=True).eval()
    module.load_state_dict(torch.load(learned[0] / "first-stage.pt", weights_only=True)["state"]["average"])
    pillars = map(torch.from_numpy, gather_pillars(points, description, 10**6))
    with torch.no_grad():
        maps = module.network(module.canvas(Batch(*pillars, *[None] * 6, torch.ones(1)), torch.float32))
    grid = AnchorGrid(description.head, description.grid.point_range, *maps["cls"].shape[2:])
    logits, terms, direction = (maps[name][0].permute(1, 2, 0).reshape(grid.count, -1) for name in maps)
    scores, labels = logits.sigmoid().max(1)
    rows = np.flatnonzero(scores >= description.selection.score_threshold)
    boxes = decode_boxes(terms[rows], torch.from_numpy(grid.boxes(rows))).numpy()
    boxes[:, 6] = (boxes[:, 6] - np.pi / 4) % np.pi + np.pi / 4 + np.pi * direction[rows].argmax(1).numpy()
    kept = pk.ops.nms(boxes, scores[rows], description.selection.nms_threshold)

    found = pk.Detector(
        model, refine=False, score_threshold="low", sensor=pk.Sensor(height=1.73, rpy_degrees=(0, 0, 0))
    )(points)
    assert len(found) == len(kept) > 10
    np.testing.assert_allclose(found.boxes[:, :6], boxes[kept, :6], atol=1e-3)
    np.testing.assert_allclose(np.exp(1j * found.boxes[:, 6]), np.exp(1j * boxes[kept, 6]), atol=1e-3)
    np.testing.assert_allclose(found.scores, scores[rows][kept], atol=1e-4)
    np.testing.assert_array_equal(found.labels, labels[rows][kept])


class Stop(Recorder):
    def __init__(self, task, step):
        super().__init__()
        self.at = task, step

    def progress(self, task, done, step=None, losses=None):
        if (task, step) == self.at:
            raise KeyboardInterrupt


def test_a_resumed_run_ends_as_an_unbroken_one_and_the_seed_decides(streets, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    options = BRIEF | {"steps": 5, "refine": True, "refine_steps": 3}
    train(streets, tmp_path / "whole", Options(**options))
    for task, step in (("First stage", 3), ("Second stage", 2)):
        with pytest.raises(KeyboardInterrupt):
            train(streets, tmp_path / "broken", Options(**options), Stop(task, step))
    recorder = Recorder()
    train(streets, tmp_path / "broken", Options(**options | {"workers": 1}), recorder)
    assert [entry[:2] for entry in recorder.steps] == [("Second stage", 2), ("Second stage", 3)]
    train(streets, tmp_path / "other", Options(**options, seed=1))
    whole, broken, other = ((tmp_path / name / "model.onnx").read_bytes() for name in ("whole", "broken", "other"))
    assert whole == broken != other
    with pytest.raises(ValueError, match=r"seed 0, but this one has 1"):
        train(streets, tmp_path / "whole", Options(**options, seed=1))


def test_the_command_resumes_after_a_kill(streets, tmp_path):
    arguments = [
        "train",
        str(streets),
        "-o",
        str(tmp_path),
        "--val",
        str(write_kitti(tmp_path / "val", 1)),
        *BRIEF_FLAGS,
    ]
    eager = "import pillarkit.train.loop as loop, pillarkit.cli; loop.CHECKPOINT_SECONDS = 0; pillarkit.cli.main()"
    with subprocess.Popen([sys.executable, "-c", eager, *arguments, "--steps=100000"], env=ONE_THREAD) as process:
        while process.poll() is None and not (tmp_path / "first-stage.pt").exists():
            time.sleep(0.02)
        time.sleep(0.1)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    command = [sys.executable, "-m", "pillarkit", *arguments, "--steps=40"]
    result = subprocess.run(command, env=ONE_THREAD, capture_output=True, text=True, check=True)
    assert "resuming after step" in result.stderr
    assert "moderate AP, bird's-eye / 3D: Car" in result.stdout
    assert Model.load(tmp_path / "model.onnx").description.refinement is None


TWO_PROCESSES = """
import os, sys, torch
from pillarkit.train import Options, loop, train

def step(self, rate, original=loop.Optimizer.step):
    original(self, rate)
    torch.save((self._hidden, seen), f"{sys.argv[2]}/rank{os.environ['RANK']}.pt")

class Batches(sys.modules["pillarkit.train.run"].Batches):
    def __getitem__(self, step):
        batch = super().__getitem__(step)
        seen.append(len(batch.points))
        return batch

seen, loop.Optimizer.step, sys.modules["pillarkit.train.run"].Batches = [], step, Batches
train(sys.argv[1], sys.argv[2], Options(steps=3, batch_size=1, simulate=False, refine_steps=1, device="cpu", workers=0))
"""


def test_two_processes_see_different_scans_and_keep_equal_weights(streets, tmp_path):
    (tmp_path / "job.py").write_text(TWO_PROCESSES)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={port}", tmp_path / "job.py", streets, tmp_path]
    subprocess.run(command, env=ONE_THREAD, check=True, timeout=600)
    (first, first_seen), (second, second_seen) = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert first_seen != second_seen
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))
    assert Model.load(tmp_path / "model.onnx").description.refinement is not None


@pytest.mark.parametrize(("preset", "features", "cells"), [("standard", 10, (432, 496)), ("article", 9, (512, 512))])
def test_the_papers_presets_train(tmp_path, preset, features, cells):
    options = Options(preset=preset, steps=1, batch_size=1, workers=0, precision="float32")
    description = train(write_kitti(tmp_path / "data", 2), tmp_path, options).description
    assert np.shape(description.encoder.layers[0].weight) == (64, features)
    assert description.grid.cells().shape == (*cells, 1)
    assert (description.grid.max_points, len(description.head.anchors), description.refinement) == (32, 6, None)
    state = torch.load(tmp_path / "first-stage.pt")["state"]["optimizer"]
    assert sum(momentum.numel() for momentum in state["momenta"]) == 4_800_512
    assert all(momentum.any() for momentum in state["momenta"])


def test_fine_tuning_keeps_what_the_model_knew(streets, scenes, tmp_path):
    train(streets, tmp_path, Options(**BRIEF | {"refine": None, "simulate": True}, start_from=BUNDLED_MODEL, steps=4))
    before, after = (
        pk.Detector(model, point_range=NEAR, score_threshold=0.6)(scenes[0].points)
        for model in (None, tmp_path / "model.onnx")
    )
    assert "refine" in after.timings
    assert not np.array_equal(before.boxes, after.boxes)
    assert (pk.ops.iou_bev(before.boxes, after.boxes).max(axis=1) > 0.5).mean() > 0.8


def test_fine_tuning_is_as_gentle_with_large_activations(scenes, tmp_path):
    """Networks that were once int8 have no norms, and values in the hundreds."""
    net = networks.Network(16)
    hidden = net.relu(net.conv("canvas", 16, stride=2, gain=100))
    for name, channels, bias in (("cls", 6, -3), ("box", 14, 0), ("dir", 4, 0)):
        net.conv(hidden, channels, 1, gain=0.001, bias=bias, output=name)
    net.model().save(tmp_path / "start.onnx")
    folder = write_dataset(tmp_path / "data", scenes[:2])
    train(folder, tmp_path, Options(start_from=tmp_path / "start.onnx", steps=10, batch_size=1, workers=0))
    before, after = (
        Network(Model.load(tmp_path / name).network).output_weights() for name in ("start.onnx", "model.onnx")
    )
    for old, new in zip(before, after, strict=True):
        assert 0 < (new - old).norm() < 0.1 * old.norm()


def test_any_model_is_fine_tuned_to_any_classes(scenes, tmp_path):
    networks.pointpillars().model().save(tmp_path / "start.onnx")
    folder = write_dataset(tmp_path / "data", scenes[:2], {"Car": "pallet", "Van": "pallet", "Cyclist": "forklift"})
    options, recorder = {"start_from": tmp_path / "start.onnx", "classes": ["pallet", "forklift"]}, Recorder()
    model = train(folder, tmp_path, Options(**options, steps=160, batch_size=1, rate=2, workers=0), recorder)
    assert pk.Detector(model).classes == ("pallet", "forklift")
    assert model.description.grid.point_range[0] == -28  # the labels go all round
    assert "Not taught: Pedestrian" in recorder.notes[0]
    losses = [sum(entry[2].values()) for entry in recorder.steps]
    assert np.mean(losses[-30:]) < 0.8 * np.mean(losses[:30])


def test_a_teacher_labels_unlabelled_scans(streets, scenes, tmp_path):
    (tmp_path / "more").mkdir()
    np.save(tmp_path / "more" / "a.npy", scenes[5].points)
    folder = write_dataset(tmp_path / "data", scenes[:1])
    train(folder, tmp_path, Options(**BRIEF, steps=2, teacher=BUNDLED_MODEL, unlabelled=tmp_path / "more"))
    (path,) = tmp_path.glob("model-labels-*/unlabelled/a.txt")
    found, cars = np.loadtxt(path, usecols=range(7)), scenes[5].boxes[scenes[5].names == "Car"]
    assert (pk.ops.iou_bev(cars, found).max(axis=1) > 0.6).mean() > 0.6


def taught_labels(tmp_path, scenes, teacher, points):
    (tmp_path / "more").mkdir(parents=True)
    np.save(tmp_path / "more" / "a.npy", points)
    frames = open_dataset(write_dataset(tmp_path / "data", scenes[:1]), None)[0]
    options = Options(simulate=False, teacher=teacher, unlabelled=tmp_path / "more")
    return (
        TrainingPool(setup_for(all_labels(frames), options), frames, options, tmp_path, Recorder())
        .sources[1]
        .prepared()
    )


def test_a_teachers_labels_lie_on_the_points_in_map_coordinates(scenes, tmp_path):
    sample = taught_labels(tmp_path, scenes, BUNDLED_MODEL, scenes[5].points + np.array([5e5, 4e6, 30, 0])).sample
    objects = sample.boxes[sample.labels >= 0]
    assert len(objects) > 10
    assert np.median(pk.ops.points_in_boxes(sample.points, objects, all_boxes=True).sum(axis=0)) > 20


def test_a_teacher_is_told_the_intensity_scale_that_a_file_states(scenes, tmp_path):
    networks.pointpillars().model(sensor=TrainedSensor(intensity_max=1)).save(teacher := tmp_path / "teacher.onnx")
    records = np.empty(len(scenes[5].points), [("x", "f4"), ("y", "f4"), ("z", "f4"), ("intensity", "u1")])
    for name, column in zip(records.dtype.names, (scenes[5].points * np.float32([1, 1, 1, 255])).T, strict=True):
        records[name] = column
    floats = np.column_stack([scenes[5].points[:, :3], records["intensity"] * np.float32(1 / 255)])
    found, expected = (
        taught_labels(tmp_path / name, scenes, teacher, points).sample.boxes
        for name, points in (("bytes", records), ("floats", floats))
    )
    assert len(expected)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_batches_pickle_for_spawned_workers(streets, tmp_path):
    frames, options = open_dataset(streets, None)[0], Options(simulate=False)
    setup = setup_for(all_labels(frames), options)
    with ConsoleReporter() as reporter:
        pool = TrainingPool(setup, frames, options, tmp_path, reporter)
    batches = Batches(setup, pool, 1, (0,))
    regions = RegionBatches(setup, setup.model.replace(refinement=new_refinement(4, 0)), pool, 1, (0,))
    for own in (batches, regions):
        assert all(map(torch.equal, own[3], pickle.loads(pickle.dumps(own))[3]))


def test_a_time_limit_ends_the_run(streets, tmp_path):
    recorder = Recorder()
    train(streets, tmp_path, Options(**BRIEF, minutes=1e-6), recorder)
    assert len(recorder.steps) == 1
    assert (tmp_path / "model.onnx").is_file()


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_checkpoints_are_checked_and_never_executed(tmp_path):
    path = tmp_path / "stage.pt"
    save_checkpoint(path, {"seed": 0}, {"weights": torch.arange(4000)})
    assert load_checkpoint(path, {"seed": 0})["weights"][-1] == 3999
    whole = path.read_bytes()
    for content in (b"", whole[:-40], whole[:9000] + b"?" + whole[9001:]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"stage\.pt: damaged"):
            load_checkpoint(path, {"seed": 0})
    torch.save({"pillarkit.checkpoint": 1, "state": Payload(str(tmp_path / "ran"))}, path)
    with pytest.raises(ValueError, match="damaged"):
        load_checkpoint(path, {})
    assert not (tmp_path / "ran").exists()
    torch.save({"pillarkit.checkpoint": 2}, path)
    with pytest.raises(ValueError, match="format 2 is newer"):
        load_checkpoint(path, {})
