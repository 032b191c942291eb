import sys

import pytest

from pillarkit import cli
from tests.batch.small import small_model, write_scans


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run `pillarkit` in a folder with model.onnx and two scans in kitti/velodyne. Gives its status and outputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "1000")  # advice is wrapped to the terminal
    small_model().save("model.onnx")
    write_scans(tmp_path / "kitti/velodyne", range(2))

    def call(line):
        monkeypatch.setattr(sys, "argv", ["pillarkit", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return call
