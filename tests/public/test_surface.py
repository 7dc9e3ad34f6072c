"""The promise of `docs/public.md`: nothing pinned goes, and nothing new slips out unseen."""

import pytest

from tests.docs.pages import MANUAL, ROOT
from tests.public import surface


@pytest.fixture(scope="module")
def current():
    return surface.current()


def test_all_that_is_pinned_still_works(current):
    assert not surface.breaks(surface.pinned(), current)


def test_all_that_is_exported_is_pinned(current):
    new = surface.additions(surface.pinned(), current)
    assert not new, "hide these, or promise them for good with `python -m tests.public.surface`"


def test_the_page_lists_each_name_and_variable():
    page, pinned = (ROOT / "docs/public.md").read_text(), surface.pinned()
    names = [name.rpartition(".")[2] for name in pinned["python"] if name.startswith("stoker.")]
    assert not [name for name in [*names, *pinned["environment"]] if f"`{name}`" not in page]


def test_the_manual_names_each_route():
    manual = "".join((ROOT / page).read_text() for page in MANUAL)
    paths = {route.split()[1].partition("{")[0] for route in surface.pinned()["routes"]}
    assert not [path for path in paths if path not in manual]


@pytest.mark.parametrize(
    ("old", "new", "holds"),
    [
        ("(a, b=1)", "(a, b=1, *, c=2)", True),
        ("(a)", "(a=1)", True),
        ("(a, b=1)", "(a, c=2, b=1)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a)", "(a, *, b)", False),
        ("(a)", "(a) awaited", False),
        ("x y", "x y z", True),
        ("x y", "x z", False),
    ],
)
def test_what_counts_as_a_break(old, new, holds):
    assert surface.still_holds(old, new) == holds
