"""The private names of other projects are where we take them to be."""

import re

import gymnasium
import pytest

from envloom.shared.compat import RELIANCES
from tests.support import ROOT

ARGUMENTS = {"TimeLimit()": (gymnasium.Env(), 1), "Discrete()": (2,), "RawValue()": ("i",)}
NAMES = sorted({name for reliance in RELIANCES for name in reliance.names})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.thorough_cases("ray.*")
def test_a_private_name_has_not_moved(name):
    module, _, path = name.partition(":")
    pytest.importorskip(module.partition(".")[0])
    found = __import__(module, fromlist=["_"])
    for part in path.split("."):
        found = getattr(found, part.removesuffix("()"))
        found = found(*ARGUMENTS.get(part, ())) if part.endswith("()") else found


def test_each_entry_is_still_needed_and_its_test_is_there():
    for user, names, _, test in RELIANCES:
        source, (file, _, function) = (ROOT / user).read_text(), test.partition("::")
        assert all(re.split("[:.]", name)[-1] in source for name in names), user
        assert function in (ROOT / file).read_text() if test else names, user
