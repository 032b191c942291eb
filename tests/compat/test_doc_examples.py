import doctest
import importlib
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[2] / "docs"


@pytest.mark.parametrize("page", ["operators.md", "pytorch.md", "switching.md"])
def test_a_pages_examples_run_and_their_assertions_hold(page):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize(
    "name", ["box_layouts", "dynamic_scatter", "iou", "nms", "points_in_boxes", "roiaware_pool3d", "roipoint_pool3d"]
)
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(importlib.import_module(f"pillarkit.ops.{name}"))
    assert attempted
    assert not failed
