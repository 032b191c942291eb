import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
from pypcd4 import PointCloud

from pillarkit import ops
from pillarkit.simulate import simulate_scan

ROOT = Path(__file__).resolve().parents[1]
# The other pages' examples need a dataset, a checkpoint or a device.
RUNNABLE = [
    "README.md",
    *(f"docs/{name}.md" for name in ("detection", "model-format", "operators", "pytorch", "switching")),
]


@pytest.mark.parametrize("page", RUNNABLE)
def test_a_pages_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    points = simulate_scan(beams=16).points
    PointCloud.from_xyzi_points(points).save("scan.pcd")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize(
    "name", [module.name for module in pkgutil.iter_modules(ops.__path__) if module.name[0] != "_"]
)
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(importlib.import_module(f"pillarkit.ops.{name}"))
    assert attempted
    assert not failed


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target, section in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', text):
        path = page.parent / target if target else page
        assert path.is_file(), target
        if section:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
