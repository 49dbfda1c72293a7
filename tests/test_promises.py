"""A name that any release's manual has shown stays, or goes with an upgrade step."""

import re

import pytest

from tests.public_names import public_names, recorded_names
from tests.support import ROOT

CHANGELOG = """
### New
- `Pool.load` is quicker.
### Removed
- `Pool.save`: call `state_dict`.
- `Ring`: use a list.
- `Batch.obs`
### Fixed
- `Pool.step`: no longer hangs.
"""


def without_upgrade_step(gone, changelog):
    """A step is an entry under "Removed" with the name, or that of what held it, and a cure."""
    sections = "".join(re.findall(r"^### Removed\n(.*?)(?=^#|\Z)", changelog, re.M | re.S))
    told = re.findall(r"^- `([^`]+)`: \S", sections, re.M)
    return sorted(
        x for x in gone if not any(re.match(rf"{re.escape(y)}($|[.( ])", x) for y in told)
    )


@pytest.fixture(scope="module")
def names():
    pytest.importorskip("stable_baselines3")
    return public_names()


def test_a_name_goes_only_with_an_upgrade_step(names):
    gone = recorded_names() - names
    assert without_upgrade_step(gone, (ROOT / "CHANGELOG.md").read_text()) == []


def test_every_public_name_is_recorded(names):
    assert sorted(names - recorded_names()) == [], "run `python -m tests.public_names`"


def test_only_an_entry_under_removed_that_has_a_cure_is_an_upgrade_step():
    told = ["Pool.save", "Pool.save(path=)", "Ring.push"]
    untold = ["Batch.obs", "Pool.load", "Pool.step", "RingBatch"]
    assert without_upgrade_step(told + untold, CHANGELOG) == untold
