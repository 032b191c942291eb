"""The links, commands, options and names in the manual's sentences exist, and docstrings' examples hold."""

import doctest
import functools
import importlib
import pkgutil
import re
import subprocess
import sys

import pytest

import pillarkit
from pillarkit import ops
from tests.docs.inputs import readers_names
from tests.docs.pages import PAGES, ROOT, blocks, prose, spans, text_of
from tests.docs.shell import COMMANDS, EXTRAS, check_without_running

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
OTHERS_OPTIONS = {"--set", "--disable-usage-stats"}
METADATA_KEYS = {"pillarkit.format", "pillarkit.description", "pillarkit.checksums"}


def options_of(*names):
    return {option for name in names for each in COMMANDS[name].params for option in each.opts + each.secondary_opts}


@each_page
def test_links_lead_somewhere(page):
    for target, section in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', prose(page)):
        path = page.parent / target if target else page
        assert path.is_file(), target
        if section:
            headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@each_page
def test_commands_and_options_exist(page):
    benchmarks = {each for path in ROOT.glob("benchmarks/*.py") for each in re.findall(r'"(--[\w-]+)"', text_of(path))}
    for span in spans(page):
        options = set(re.findall(r"(?<!\S)--?[a-z][\w-]*", span))
        if named := re.match(r"pillarkit (\w+)", span):
            assert options <= options_of(named[1]) | {"--help"}, span
        elif span.startswith("--"):
            assert options <= options_of(*COMMANDS) | benchmarks | OTHERS_OPTIONS, span
        elif span.startswith(("make ", "pip install ", "python -m ")):
            check_without_running(span)


@each_page
def test_names_exist(page):
    for span in spans(page):
        if span.startswith("from pillarkit"):
            exec(span, {})
        elif (name := re.match(r"(?:pillarkit|pk)((?:\.\w+)+)", span)) and span not in METADATA_KEYS:
            functools.reduce(member, name[1].split(".")[1:], pillarkit)


def member(owner, name):
    return getattr(owner, name) if hasattr(owner, name) else importlib.import_module(f"{owner.__name__}.{name}")


@each_page
def test_examples_that_cannot_run_here_leave_no_name_undefined(page):
    code = "\n".join(
        [
            *(f"{name} = None" for name in readers_names()),
            *(text for language, text in blocks(page) if language == "python"),
        ]
    )
    checked = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=F821", "-"]
    subprocess.run(checked, input=code, text=True, check=True)


def test_the_readme_lists_every_page_and_extra():
    readme = text_of(ROOT / "README.md")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [extra for extra in EXTRAS.keys() - {"test", "bench"} if f"`{extra}`" not in readme] == []


def test_the_index_leads_to_every_page():
    index = text_of(ROOT / "docs/index.md")
    unlisted = [page.name for page in PAGES[1:] if f"({page.name}" not in index]
    assert unlisted == ["index.md"]


def test_subpackages_are_reached_from_a_plain_import():
    subprocess.run([sys.executable, "-c", "import pillarkit; pillarkit.simulate.simulate_scan"], check=True)
    assert not hasattr(pillarkit, "nothing")


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_in_a_commands_help_parse(name):
    for line in re.findall(r"^ *((?:pillarkit|torchrun) .*)", COMMANDS[name].help, re.MULTILINE):
        check_without_running(line)


@pytest.mark.parametrize(
    "name", [module.name for module in pkgutil.iter_modules(ops.__path__) if module.name[0] != "_"]
)
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(importlib.import_module(f"pillarkit.ops.{name}"))
    assert attempted
    assert not failed
