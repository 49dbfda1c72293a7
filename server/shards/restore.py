"""What the two ways of restoring share: their reasons for giving up, and their comparison."""

import pickle
import time

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from envloom.server.slots.rows import Rows
from envloom.shared.memory.fields import Lifetime
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.memory.mailbox import Mailboxes

ABANDONED = "a worker died or hung over rebuilding it"
_PLAIN_NAMES = {
    "checksum": "masks, columns, reward vectors, state_bytes(), or an episode's last obs, rewards "
    "or flags",
    **dict.fromkeys(("phase", "terminated", "truncated"), "flags"),
}
_NOT_TRIED = "none is restored under restore_timeout=0, the default for EnvPool, which has no state"


class NotRestored(Exception):
    """The message says why, in words that are the same for every env with that trouble."""


def diverged(field: str) -> str:
    name = field.removeprefix("agent.").removeprefix("vector.").removesuffix("64")
    what = "obs" if name.startswith("obs.") else _PLAIN_NAMES.get(name, name)
    return f"it did not repeat itself when replayed (in {what}); `envloom check` says why"


class Deadline:
    def __init__(self, seconds: float, beat: memoryview) -> None:
        self._time, self._beat = time.monotonic() + seconds, beat
        self._why = "restore_timeout ran out" if seconds else _NOT_TRIED

    def check(self) -> None:
        """Also shows the watchdog that restoring goes on."""
        self._beat[0] += 1
        if time.monotonic() >= self._time:
            raise NotRestored(self._why)


def shown_fields(layout: MemoryLayout, *lifetimes: Lifetime) -> list[str]:
    fields = layout.slot_fields.values()
    return [x.name for x in fields if x.lifetime in lifetimes and x.name != "anchor_side"]


def differences(new: Rows, old: Rows, names: list[str], envs: range) -> dict[int, str]:
    """For each env whose rows differ in any bit, why it is lost."""
    found: dict[int, str] = {}
    for name in reversed(names):
        one, other = new.fields[name], old.fields[name]
        if isinstance(one, Mailboxes):
            rows = [i for i in envs if not _same_pickles(one[i], other[i])]
        else:
            part = slice(envs.start, envs.stop)
            rows = (np.flatnonzero(differing(one[part], other[part])) + envs.start).tolist()
        found |= dict.fromkeys(rows, diverged(name))
    return found


def differing(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Along the first axis. NaN equals itself here."""
    first, second = (
        np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint8) for x in (one, other)
    )
    return (first != second).any(axis=1)


def _same_pickles(one: bytes, other: bytes) -> bool:
    if one == other or not (one and other):
        return one == other
    return data_equivalence(pickle.loads(one), pickle.loads(other), exact=True)
