"""docs/config.md is written from the schema."""

import runpy
from pathlib import Path

import pytest

from baton.config.loading import KEYS
from baton.config.sections.values import Count, Section

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/config_reference.py"))


class Example(Section):
    size: Count | None = None
    """How many. Default: all."""
    bare: int = 1
    twice: int = 1
    """How often. Default: 2."""


def test_reference_is_current_and_whole():
    page = SCRIPT["PAGE"].read_text(encoding="utf-8")
    assert page == SCRIPT["page"](), "docs/config.md is stale. Run `make docs`."
    assert [key for key in KEYS if f"\n| `{key}` |" not in page] == []


def test_row_has_the_type_range_default_and_meaning():
    assert SCRIPT["table"](Example, "x.", ["size"]).endswith(
        "| `x.size` | integer ≥ 1 | all | How many |"
    )


@pytest.mark.parametrize(("key", "cause"), [("bare", "no description"), ("twice", "its default")])
def test_key_without_a_fit_description_is_refused(key, cause):
    with pytest.raises(ValueError, match=f"x.{key} has {cause}"):
        SCRIPT["table"](Example, "x.", [key])
