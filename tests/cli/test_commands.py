import re
from pathlib import Path

import pytest
from PIL import Image

import pillarkit as pk


def test_the_demo_finds_cars_says_that_it_is_simulated_and_draws_them(command):
    status, out, err = command("demo")
    assert status == 0
    assert "simulated" in out
    assert len(re.findall(r"^  Car +0\.[5-9]", out, re.MULTILINE)) >= 3
    assert "pillarkit-demo.png" in err
    with Image.open("pillarkit-demo.png") as picture:
        assert max(picture.size) >= 1000


def test_bench_times_a_model_beside_onnx_runtime(command):
    status, out, err = command("bench kitti/velodyne/000000.bin -m model.onnx --rounds 1")
    assert status == 0
    assert re.search(r"total +Hz.*onnxruntime\n +model.onnx +1 given .*x\)", out)
    assert "agree" not in err


def test_quantize_writes_a_model_and_reports_its_agreement(command):
    status, out, _ = command("quantize model.onnx --calibrate kitti/velodyne -o int8.onnx")
    assert status == 0
    assert "convolutions are in int8" in out
    assert "boxes in 2 scans are found again" in out
    assert pk.Detector("int8.onnx").backend == "cpu"
    assert Path("int8.onnx").stat().st_size < Path("model.onnx").stat().st_size / 2


def test_quantize_keeps_the_float_model(command):
    before = Path("model.onnx").read_bytes()
    status, _, err = command("quantize model.onnx --calibrate kitti/velodyne -o ./model.onnx")
    assert (status, Path("model.onnx").read_bytes()) == (1, before)
    assert err.startswith("error: --out must be a new file")


@pytest.mark.parametrize("name", ["detect kitti/velodyne", "demo", "bench", "compile"])
def test_a_damaged_model_is_one_line(command, name):
    Path("cut.onnx").write_bytes(Path("model.onnx").read_bytes()[:5000])
    status, out, err = command(f"{name} --model cut.onnx")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("error: cut.onnx: ")
