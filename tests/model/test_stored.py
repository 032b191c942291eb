"""Files written by earlier releases. They are never made again: each must keep giving the boxes recorded beside it."""

from pathlib import Path

import numpy as np
import pytest

import pillarkit as pk
from tests.detect.test_detector import assert_same_objects

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["format-1", "format-1-int8", "format-1-two-stages"])
def test_a_stored_model_gives_its_boxes(name):
    expected = np.load(STORED / f"{name}.npz")
    found = pk.Detector(STORED / f"{name}.onnx")(expected["points"])
    assert len(found) >= 3
    assert_same_objects(found, expected["boxes"], expected["scores"], expected["names"])
