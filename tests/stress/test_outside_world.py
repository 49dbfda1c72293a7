"""The look at the envs' files and sockets can fail, at each harm that a pool might do to them."""

import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

from envloom.stress.ledger import Discrepancy
from envloom.stress.outside_envs import holder
from envloom.stress.outside_world import World

HOLDERS = ["files", "database", "memmap", "socket"]


@contextlib.contextmanager
def played(holds):
    """An env that has taken steps 1 to 40, and the folder of its files."""
    with contextlib.ExitStack() as closing:
        folder = closing.enter_context(tempfile.TemporaryDirectory())
        world = World(folder, [holds], closing)
        env = closing.enter_context(holder(**world.env_kwargs[0]))
        env.reset(seed=0)
        for ticket in range(1, 41):
            env.step(np.array([ticket, 0]))
            world.note(0, ticket, stepped=True)
            world.look()
        yield world, env, Path(folder)


@pytest.mark.parametrize("holds", HOLDERS)
@pytest.mark.parametrize(("ticket", "words"), [(7, "7 took effect twice"), (99, "never asked")])
def test_a_step_that_is_repeated_or_invented_is_noticed(holds, ticket, words):
    with played(holds) as (world, env, _), pytest.raises(Discrepancy, match=words):
        env.step(np.array([ticket, 0]))
        world.look()


@pytest.mark.parametrize(
    ("holds", "pattern", "words"),
    [
        ("files", "0.log", "step 1 has lost its effect"),
        ("files", "*.episode", "removed or written again"),
        ("database", "0.db", "damaged"),
        ("memmap", "0.counts", "step 1 has lost its effect"),
        ("reader", "learner.db", "damaged"),
    ],
)
def test_a_file_that_is_emptied_is_noticed(holds, pattern, words):
    with played(holds) as (world, _, folder), pytest.raises(Discrepancy, match=words):
        os.truncate(next(folder.glob(pattern)), 0)
        world.look()
