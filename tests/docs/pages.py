"""The manual's pages, and the code in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^ *```(.*?)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    """Each block's language and text."""
    return _BLOCK.findall(text_of(page))


def prose(page):
    return _BLOCK.sub("", text_of(page))


def spans(page):
    """The code within sentences and tables."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def commands(language, text):
    """A shell block's command lines, each with the output that it shows, if any."""
    text = re.sub(r"\\\n *", "", text)
    if language == "console":
        return [part.partition("\n")[::2] for part in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]
    return [(line, "") for line in text.splitlines() if words(line)]


def words(line):
    return shlex.split(line, comments=True)
