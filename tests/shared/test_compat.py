"""The private names of other projects are where we take them to be."""

import ast
import re

import gymnasium
import pytest

from envloom.shared.compat import RELIANCES
from tests.support import ROOT

ARGUMENTS = {"TimeLimit()": (gymnasium.Env(), 1), "Discrete()": (2,), "RawValue()": ("i",)}
NAMES = sorted({name for reliance in RELIANCES for name in reliance.names if ":" in name})
SOURCES = (
    "client",
    "server",
    "shared",
    *(f"envloom/{x}" for x in ("bench", "cli", "diagnosis", "stress")),
)
# A NamedTuple's public method, keys of Gymnasium's infos, and strings of envloom's own.
NOT_PRIVATE = {"_asdict", "_final_info", "_action_mask", "_envloom_twin", "_i16", "_module"}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.thorough_cases("ray.*", "torch*", "stable*")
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
        can_be_found = names and all(":" in name for name in names)
        assert function in (ROOT / file).read_text() if test else can_be_found, user


def test_each_private_name_in_the_source_is_envlooms_own_or_listed():
    own, used = set(NOT_PRIVATE), {}
    for file in (x for folder in SOURCES for x in (ROOT / folder).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        suffixes = {x for node in nodes if isinstance(node, ast.JoinedStr) for x in node.values}
        for node in nodes:
            match node:
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                    own.add(name)
                case ast.Name(name, ast.Store()) | ast.Attribute(
                    ast.Name("self"), name, ast.Store()
                ):
                    own.add(name)
                case ast.Attribute(_, name) | ast.Constant(str(name)) if node not in suffixes:
                    used[name] = file
                case ast.alias(name) | ast.ImportFrom(str(name)):
                    used |= dict.fromkeys(name.split("."), file)
    listed = {x for each in RELIANCES for name in each.names for x in re.split("[:.]", name)}
    private = {name for name in used if re.fullmatch(r"_[a-zA-Z]\w*", name)}
    assert not {name: used[name] for name in private - own - listed}
