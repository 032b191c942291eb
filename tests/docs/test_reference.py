"""The Python reference is complete and up to date."""

from tests.docs.pages import text_of
from tools import reference


def test_the_reference_matches_the_docstrings():
    is_current = text_of(reference.PAGE) == reference.render()
    assert is_current, "docs/reference.md is stale; run: python -m tools.reference"


def test_every_public_name_has_a_docstring():
    # A dataclass or a named tuple without one gets its signature instead.
    missing = [
        f"{module}.{name}"
        for module, names in reference.public_names().items()
        for name, value in names.items()
        if not value.__doc__ or value.__doc__.startswith(f"{name}(")
    ]
    assert missing == []
