"""Every page's code blocks are run in order, as its reader would, unless a table here says why not."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from pillarkit import cli
from pillarkit.importers import import_model, zhulf
from tests.docs.inputs import readers_names, write_inputs
from tests.docs.pages import PAGES, ROOT, blocks, commands, text_of, words
from tests.docs.shell import check_without_running
from tests.importers.reference import Case, Reference
from tests.importers.test_boxes import export_parts

# Command lines with one of these in them are only checked.
NOT_RUN = {
    "pip install ": "changes the environment",
    "make ": "builds an environment, and takes minutes or a GPU",
    "python -m benchmarks": "takes minutes, and needs real scans",
    "python -m pillarkit.compat": "needs a checkout of OpenPCDet",
    "python examples/train_bundled.py": "takes hours, and needs real scans",
    "python convert.py": "needs Rockchip's toolchain",
    "--ray ": "needs a cluster; tests/batch/test_ray.py starts one",
    "ray start": "contacts other hosts",
    "pillarkit ros": "needs ROS; make test-ros runs it",
    "ros2 ": "needs ROS",
    "rviz2 ": "needs ROS",
    "sudo apt": "changes the system",
    " -m venv ": "changes the environment",
    "--rerun": "may open a window",
}
# Examples with one of these in them run until they miss their device, which they must report in these words.
NEED_A_DEVICE = {
    '"cuda"': "needs an NVIDIA GPU",
    "--backend cuda": "needs an NVIDIA GPU",
    'provider="openvino"': "has no provider 'openvino'",
    "--provider tensorrt": "has no provider 'tensorrt'",
    "model.rknn": "runs on a Rockchip board",
}
# Added to each command that trains, which would otherwise take hours.
BRIEFLY = ["--refine-steps=1", "--batch-size=1", "--workers=0", "--no-simulate", "--range=0,-12.8,25.6,12.8"]
SHELLS, DATA = ("sh", "console"), ("text", "pycon", "yaml", "json")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    write_inputs(root / "work")
    return root


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_and_their_assertions_hold(page, inputs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "reader") / "work")
    names = readers_names()
    for language, text in blocks(page):
        assert language in ("python", *SHELLS, *DATA), "mark the block as one of these"
        if language == "python":
            with perhaps_without_its_device(text):
                exec(compile(text, page.name, "exec"), names)
        for line, shown in commands(language, text) if language in SHELLS else ():
            capsys.readouterr()
            if any(part in line for part in NOT_RUN):
                check_without_running(line)
                if "convert.py" in line:  # leave what it would have made
                    Path("board/model.rknn").write_bytes(b"RKNN")
                continue
            with perhaps_without_its_device(line):
                run(line)
            if shown:
                assert without_figures(capsys.readouterr().out) == without_figures(shown)
    if "on_cloud" in names:
        names["on_cloud"](names["message"])


def run(line):
    arguments = words(line)
    if arguments[1:2] == ["train"]:
        arguments += BRIEFLY + ["--steps=1"] * ("--steps 0" not in line) + ["--simulate"] * ("--simulated" in line)
    if arguments[0] == "pillarkit":
        assert not cli.app(arguments[1:], prog_name="pillarkit", standalone_mode=False), line
        return
    # Anything else runs in a shell of its own, so it changes nothing for the lines after it.
    added = arguments[len(words(line)) :]
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(Path(cli.__file__).resolve().parents[2]),
    }
    subprocess.run(" ".join([line.partition(" #")[0], *added]), shell=True, check=True, env=environment, timeout=600)


@contextlib.contextmanager
def perhaps_without_its_device(example):
    try:
        yield
    except cli.USER_ERRORS as error:
        if not any(part in example and report in str(error) for part, report in NEED_A_DEVICE.items()):
            raise


def without_figures(output):
    return re.sub(r"-?\d[\d,.]*", "#", output).split()


@pytest.mark.parametrize("part", [*NOT_RUN, *NEED_A_DEVICE])
def test_an_exception_is_still_needed(part):
    assert any(part in text_of(page) for page in PAGES)


@pytest.mark.filterwarnings("ignore")
def test_the_import_pages_configurations(tmp_path):
    defaults, description = (text for language, text in blocks(ROOT / "docs/import.md") if language == "yaml")
    assert yaml.safe_load(defaults) == zhulf.DEFAULTS

    one_class = Reference(Case("openpcdet", classes=("Car",), sizes=((3.9, 1.6, 1.56),), bottoms=(-1.78,)))
    network, _ = export_parts(one_class, tmp_path, ["cls", "box", "dir"])
    np.savez(tmp_path / "encoder.npz", weight=np.ones((8, 9)), bias=np.zeros(8))
    (tmp_path / "mine.yaml").write_text(description)
    model = import_model(network, tmp_path / "mine.yaml", encoder=tmp_path / "encoder.npz")
    assert (model.description.classes, model.description.grid.max_points) == (("Car",), 100)
