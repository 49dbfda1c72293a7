"""What an env touches outside its process, as a rehearsal in its worker shows."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import VectorEnv

from envloom.server.instances.muting import is_log
from envloom.server.recovery.rehearsal import Rehearsal, rehearse
from envloom.shared import system
from envloom.shared.memory.control import Stage

_MOST_EFFECTS = 20
_SECONDS = 10.0  # for a rehearsal, which must end well within reset_timeout


@dataclass(frozen=True)
class Outside:
    effects: list[str]  # each as in "it wrote to /tmp/orders.db"
    logs: list[str]  # the same for files that are only written, which a pool can mute
    unknown: str | None  # why there may be more

    @property
    def is_harmless(self) -> bool:
        return not (self.effects or self.unknown)

    @classmethod
    def of_all(cls, parts: "list[Outside | None]") -> "Outside":
        known = [x or cls([], [], "its worker gave no answer") for x in parts]
        effects = dict.fromkeys(effect for x in known for effect in x.effects)
        logs = dict.fromkeys(log for x in known for log in x.logs)
        return cls([*effects], [*logs], next((x.unknown for x in known if x.unknown), None))


def touches(env: Any, seed: int, actions: list[Any]) -> Outside:
    """It runs in the worker. An effect fails in a rehearsal, so the env may raise and is reset."""

    def work(rehearsal: Rehearsal) -> Iterator[int]:
        deadline, ended = time.monotonic() + _SECONDS, True
        for number, action in enumerate([*actions, None]):
            rehearsal.marker[0] = Stage.STEP.mark(number)
            if time.monotonic() > deadline:
                yield number
                return
            with contextlib.suppress(Exception):
                if ended or number == len(actions):
                    env.reset(seed=None if number else seed)
                ended = True
                if number < len(actions):
                    _, _, terminated, truncated, _ = env.step(action)
                    ended = not isinstance(env, VectorEnv) and bool(terminated or truncated)

    beat = memoryview(bytearray(8)).cast("Q")
    muted, loud = (
        rehearse(work, beat=beat, seconds=_SECONDS, logs=logs, envs=_MOST_EFFECTS)
        for logs in (True, False)
    )
    effects = dict.fromkeys(muted.effects.values())
    paths = (system.descriptor_name(x) for x in system.open_descriptors() if x > 2 and is_log(x))
    logs = [f"it writes to {path}" for path in paths if os.path.isfile(path)]
    logs += [x for x in loud.effects.values() if x not in effects][:1]
    cut_short = next((f"only {x:,} steps were rehearsed in time" for x in muted.results), None)
    return Outside([*effects], logs, None if effects else muted.failure or cut_short)
