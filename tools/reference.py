"""Writes docs/reference.md from the docstrings of the public names. Run it as `python -m tools.reference`."""

import functools
import importlib
import inspect
import re
import textwrap
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import pydantic

PAGE = Path(__file__).resolve().parents[1] / "docs/reference.md"
INTRODUCTION = """\
# Python reference

This page lists the public classes and functions. For how to use them together, start at the [index by task](index.md).
It is made from the docstrings by `python -m tools.reference`, so do not edit it by hand."""

# Each module, with the page that explains it.
MODULES = {
    "pillarkit": "detection.md",
    "pillarkit.detect": "detection.md",
    "pillarkit.detect.inspection": "sensors.md",
    "pillarkit.core.notes": "detection.md",
    "pillarkit.batch": "many-scans.md",
    "pillarkit.viz": "many-scans.md",
    "pillarkit.importers": "import.md",
    "pillarkit.train": "training.md",
    "pillarkit.evaluation": "scoring.md",
    "pillarkit.io.kitti": "scoring.md",
    "pillarkit.quantization": "quantization.md",
    "pillarkit.export": "boards.md",
    "pillarkit.simulate": "training.md",
    "pillarkit.model": "model-format.md",
    "pillarkit.ops": "operators.md",
    "pillarkit.torch": "pytorch.md",
    "pillarkit.compat": "switching.md",
}
# These modules also hold names for pillarkit's own use. The others list theirs in `__all__`.
_ONLY = {
    "pillarkit.detect.inspection": ["inspect_scan", "Inspection"],
    "pillarkit.core.notes": ["Note", "as_note"],
    "pillarkit.io.kitti": ["Calibration", "KittiLabels", "LidarLabels", "format_results", "read_boxes", "read_labels"],
}
# The parts of a model's description are data. All their methods but these serve the detector.
_METHODS_OF_PARTS = {"canvas_shape", "score_thresholds", "with_batch_norm"}
_WIDTH = 116
# An unindented line that ends in a colon, and the indented lines below it.
_SECTION = re.compile(r"^(\w[\w ]*):\n((?: {4}.*\n|\n(?= {4}))+)", re.MULTILINE)
_EXAMPLE = re.compile(r"^>>> .*\n(?:.+\n)*", re.MULTILINE)


def render() -> str:
    """Return the text of the page."""
    contents = ["| Module | Names |", "|---|---|"]
    sections = []
    for module, names in public_names().items():
        links = ", ".join(f"[`{name}`](#{_anchor(f'{module}.{name}')})" for name in names)
        contents.append(f"| [`{module}`](#{_anchor(module)}) | {links} |")
        summary = _docstring(importlib.import_module(module)).partition("\n\n")[0]
        sections += [f"## {module}", f"{_markdown(summary)} See [the manual]({MODULES[module]})."]
        for name, value in names.items():
            sections += [f"### {module}.{name}", *_entry(name, value)]
            for member_name, member in members(value).items():
                sections += [f"#### {name}.{member_name}", *_entry(member_name, member)]
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *filter(None, sections)]) + "\n"


def public_names() -> dict[str, dict[str, Any]]:
    """Return each module's classes and functions. One that has several names is listed under the first."""
    found: dict[str, dict[str, Any]] = {}
    seen = set()
    for name in MODULES:
        module = importlib.import_module(name)
        found[name] = {}
        for each in sorted(_ONLY.get(name) or module.__all__, key=str.lower):
            value = getattr(module, each)
            if (inspect.isclass(value) or inspect.isfunction(value)) and value not in seen:
                found[name][each] = value
                seen.add(value)
    return found


def members(value: Any) -> dict[str, Any]:
    """Return the public methods and properties that a class itself defines and documents."""
    kinds = (property, functools.cached_property, classmethod, staticmethod, types.FunctionType)
    if not inspect.isclass(value):
        return {}
    if issubclass(value, pydantic.BaseModel):
        return {name: member for name, member in vars(value).items() if name in _METHODS_OF_PARTS}
    return {
        name: member
        for name, member in vars(value).items()
        if (name == "__call__" or not name.startswith("_")) and isinstance(member, kinds) and member.__doc__
    }


def _anchor(heading: str) -> str:
    return heading.replace(".", "").lower()


def _entry(name: str, value: Any) -> Iterator[str]:
    if (parameters := _parameters(value)) is not None:
        call = f"{name}({', '.join(parameters)})"
        lines = textwrap.wrap(call, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
        yield "```text\n" + "\n".join(lines) + "\n```"
    yield _markdown(_docstring(value))


def _parameters(value: Any) -> list[str] | None:
    """Return the parameters as they are written in a call, or None for what is not called."""
    function = getattr(value, "__func__", value)
    if not callable(function) or (inspect.isclass(value) and Protocol in value.__bases__):
        return None
    if inspect.isclass(value):
        if issubclass(value, pydantic.BaseModel):
            fields = value.model_fields.items()
            return ["*", *(name if each.is_required() else f"{name}={_shown(each.default)}" for name, each in fields)]
        if not any({"__init__", "__new__"} & vars(base).keys() for base in value.__mro__ if _is_ours(base)):
            return None
    written = []
    for each in inspect.signature(function).parameters.values():
        if each.name in ("self", "cls") or each.name.startswith("_"):
            continue
        if each.kind is each.KEYWORD_ONLY and not any(earlier.startswith("*") for earlier in written):
            written.append("*")
        bare = str(each.replace(annotation=each.empty, default=each.empty))
        written.append(bare if each.default is each.empty else f"{bare}={_shown(each.default)}")
    return written


def _is_ours(value: type) -> bool:
    return value.__module__.startswith("pillarkit")


def _shown(default: Any) -> str:
    """Spell a plain default. Any other may differ between machines."""
    return repr(default) if default is None or type(default) in (bool, int, float, str, tuple) else "..."


def _docstring(value: Any) -> str:
    return inspect.cleandoc(value.__doc__ or "")


def _markdown(docstring: str) -> str:
    """Turn a docstring in Google's style into Markdown."""
    text = re.sub(r" *# doctest:.*", "", docstring) + "\n"
    text = _SECTION.sub(_section, text.replace("``", "`"))
    return _EXAMPLE.sub(lambda example: f"```pycon\n{example[0]}```\n", text).strip()


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2])
    if body.startswith(">>>"):
        return body
    if title == "Returns":
        return f"**Returns:** {body}"
    # An item's further lines are indented, as Markdown needs them.
    items = re.sub(r"^(\S.*?):(?=\s)", r"- `\1`:", body, flags=re.MULTILINE).replace("\n    ", "\n  ")
    return f"**{'Arguments' if title == 'Args' else title}:**\n\n{items}"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
