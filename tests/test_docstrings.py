"""Every example in a docstring of the source runs, and prints what it shows."""

import doctest
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def modules_with_examples():
    names = set()
    for folder in "envloom", "client", "server", "shared":
        for path in (ROOT / folder).rglob("*.py"):
            if ">>>" in path.read_text(encoding="utf-8"):
                name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
                names.add(f"envloom.{name.removeprefix('envloom.')}".removesuffix(".__init__"))
    return sorted(names)


def test_the_search_reaches_every_part_of_the_package():
    expected = {"envloom", "envloom.client.learning.sampling", "envloom.shared.events"}
    assert expected <= set(modules_with_examples())


@pytest.mark.parametrize("name", modules_with_examples())
def test_the_examples_in_docstrings_hold(name):
    results = doctest.testmod(importlib.import_module(name))
    assert results.attempted and not results.failed
