"""Simultaneous agents, for a library that takes each row for an env of its own.

Such a library cannot leave a row out. So a row's episode is its env's: an agent that is out, or
not yet in, shows zeros and earns nothing, and all the rows of an env end together. The row of an
agent that is truncated sooner ends then too, or no learner could bootstrap from it.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from envloom.client.frames import Frame
from envloom.shared.memory.fields import Phase

ABSENT_KEY = "envloom_absent"
_Value = TypeVar("_Value")


def endings(frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """Each row's terminated and truncated. An agent that was out already has nothing to come."""
    over = frame.per_env("terminated") | frame.per_env("truncated")
    over = over.repeat(len(frame.layout.spec.agents))
    truncated = over & frame.truncated
    if frame.layout.options.autoreset != "disabled":  # where the learner would reset that row alone
        truncated |= frame.truncated & ~frame.terminated
    return over & (frame.terminated | ~frame.truncated), truncated


def absent(frame: Frame) -> list[int]:
    """The rows whose next action is ignored, though their env plays on."""
    playing = frame.per_row("phase") <= Phase.FRESH
    return np.flatnonzero(playing & ~frame.per_row("needs_action")).tolist()


def row_infos(frame: Frame, kind: str) -> dict[int, dict[Any, Any]]:
    """``Frame.env_infos`` by row. Agents may share one dict, and a row's must be its own."""
    infos, agents = frame.env_infos(kind), len(frame.layout.spec.agents)
    if not agents:
        return infos
    return {env * agents + k: dict(x) for env, each in infos.items() for k, x in each.items()}


def for_each_row(values: Sequence[_Value], rows_per_env: int) -> list[_Value]:
    return [value for value in values for _ in range(rows_per_env)]


def whole_envs(rows: Sequence[int], rows_per_env: int, what: str) -> list[int]:
    """The envs of these rows, which must leave out none of their agents."""
    envs = list(dict.fromkeys(row // rows_per_env for row in rows))
    if len(set(rows)) != len(envs) * rows_per_env:
        raise ValueError(
            f"{what}: the {rows_per_env} agents of an env are reset together, so expected all of "
            f"their rows or none but received {list(rows)!r:.200}"
        )
    return envs
