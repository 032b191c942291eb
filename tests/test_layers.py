"""Imports follow the table in docs/architecture.md."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "src" / "pillarkit"


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def package_of(module):
    return [*module.split("."), "__init__"][1]


@pytest.fixture(scope="module")
def imports():
    """Each module with those of ours that it imports anywhere, even inside a function or only for types."""
    paths = {module_name(path): path for path in PACKAGE.rglob("*.py")}
    found = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                found[module].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                found[module].update(name if name in paths else node.module for name in names)
    return {module: targets & paths.keys() for module, targets in found.items()}


@pytest.fixture(scope="module")
def rows():
    layout = (ROOT / "docs" / "architecture.md").read_text("utf-8").partition("## Layout")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", layout, re.MULTILINE)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)`", cell)}


def test_the_table_lists_every_package(imports, rows):
    assert set(map(package_of, imports)) == rows.keys()


def test_imports_point_downwards(imports, rows):
    upwards = [
        f"{module} imports {target}"
        for module, targets in imports.items()
        for target in targets
        if package_of(module) != package_of(target) and rows[package_of(target)] <= rows[package_of(module)]
    ]
    assert not upwards


def test_no_modules_import_each_other(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)
