import math
import re

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from envloom.shared.checks import MAX_COLUMNS
from envloom.shared.options import MAX_ENVS, MAX_SEED, MAX_WORKERS, Options
from envloom.shared.protocol.channel import pack, unpack

ACCEPTED = [
    ("num_envs", np.int32(4), 4),
    ("seed", np.uint64(MAX_SEED), MAX_SEED),
    ("autoreset", AutoresetMode.NEXT_STEP, "next_step"),
    ("infos", np.False_, False),
    ("step_timeout", 2, 2.0),
    ("step_timeout", math.inf, None),
    ("memory_limit", "512MiB", 512 << 20),
    ("memory_limit", " 1.5 gb", 1_500_000_000),
    ("memory_limit", 2e9, 2_000_000_000),
    ("report_dir", "/a/../b", "/b"),
    ("columns", {"a": float, "b": ("f4", (2,))}, {"a": "float64", "b": "(2,)float32"}),
]


@pytest.mark.parametrize(("name", "given", "resolved"), ACCEPTED)
def test_a_value_is_resolved_as_plain_data_that_survives_the_wire(name, given, resolved):
    options = Options(**{name: given})
    assert getattr(options, name) == resolved
    assert type(getattr(options, name)) is type(resolved)
    assert Options(**unpack(pack(options.plain()))) == options


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("num_envs", True, TypeError),
        ("num_envs", 4.0, TypeError),
        ("num_envs", MAX_ENVS + 1, ValueError),
        ("num_workers", 0, ValueError),
        ("num_workers", MAX_WORKERS + 1, ValueError),
        ("seed", -1, ValueError),
        ("seed", MAX_SEED + 1, ValueError),
        ("layout", None, ValueError),
        ("on_fault", ["raise"], ValueError),
        ("infos", 0, TypeError),
        ("event_capacity", 65_536, ValueError),
        ("fault_reward", math.nan, ValueError),
        ("fault_reward", -math.inf, ValueError),
        ("fault_reward", 10**400, ValueError),
        ("step_timeout", 0, ValueError),
        ("step_timeout", "60", TypeError),
        ("restore_timeout", None, TypeError),
        ("memory_limit", "lots", ValueError),
        ("memory_limit", 0.5, TypeError),
        ("report_dir", 5, TypeError),
        ("report_dir", "a\0b", ValueError),
        ("wrappers", "module:name", TypeError),
        ("wrappers", ["TimeLimit"], TypeError),
        ("env_kwargs", "a=1", TypeError),
        ("env_kwargs", [{}, {}], ValueError),
        ("batch_size", 2, ValueError),
        ("columns", ["lives"], TypeError),
        ("columns", {"lives": "integer"}, TypeError),
        ("columns", {"lives": str}, ValueError),
        ("columns", {str(k): int for k in range(MAX_COLUMNS + 1)}, ValueError),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_wrong_value_names_the_option_and_what_was_expected(name, value, error):
    with pytest.raises(error, match=f"^{name}.*: expected .* but received "):
        Options(**{name: value})


@pytest.mark.parametrize(
    ("keywords", "hint"),
    [
        ({"auto_reset": "disabled"}, "Did you mean 'autoreset'?"),
        ({"SEED": 1}, "Did you mean 'seed'?"),
        ({"autoreset": "NextStep"}, "Did you mean 'next_step'?"),
        ({"gravity": 9.8}, "Arguments for the env go in env_kwargs."),
    ],
)
def test_a_misspelling_gets_the_nearest_word(keywords, hint):
    with pytest.raises((TypeError, ValueError), match=re.escape(hint)):
        Options.of(keywords)
