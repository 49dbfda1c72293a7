"""The control segment: the few words with which a learner, a worker and the coordinator meet.

A command is one word, so that it is given, and later published as done, by a single store.
Each worker has its own cache lines. ``doorbell`` has the rules for reading and writing a word.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from envloom.shared.memory.buffers import Regions
from envloom.shared.memory.fields import Field
from envloom.shared.memory.layout import NESTED_ASIDES

TIMED_STEPS = 256

# A command is `sequence << 24 | asides << 8 | operation | slot`. After it, `slot` holds the rows.
# RESUME puts back the rows of a lost cluster node, whose episodes the next step shows as lost.
# STEP_SOME's request has, under "moving", the envs that step. The others are held.
# ASIDE only reads states, and may come from a signal handler in the midst of giving another
# command. So it counts on from the worker's last word, and stays below the next sequence. It may
# interrupt another ASIDE too, so its count also picks one of several mailboxes.
STEP, RESET, CALL, RESUME, STEP_SOME, ASIDE, LOAD = 2, 4, 6, 8, 10, 12, 14
OPERATION_BITS = 0x3E
GIVES_WAY = 0x40  # set in a step of only some workers, while the learner or others may go on
GOES_ON = 0x80  # set in each command of a chunk but the last
NEXT_ASIDE, NEXT_COMMAND = 1 << 8, 1 << 24

# The words of `Control.progress`, which the worker writes.
DONE = 0
BUSY_NS = 1
MARKER = 16  # a line of its own, since a learner spins on DONE while this one changes
BEAT = 17
STANDBY = 18  # its pid, or 0
ROLLED = 19  # the number of the last rollout that it ended
DRAWS = 20  # the steps of rollouts since its envs were seeded, which a seed or a load sets anew
NEXT_SEED = 21  # after an evaluation, 1 more than its first env's seed for an unseeded reset

# The words of `Control.notices`, which are for the worker or about it.
LEAVE = 0
PID = 1
LOST_STANDBY = 2  # the pid of the last one that died
ATTENTION = 3  # changes when there is something to look at
ROLLOUT = 4  # the number of the last one that was ordered
HALT = 5  # the number of one that is to end early
PAUSE = 6  # a `Pause`, while a served pool's coordinator wants states for a checkpoint
NEXT_DRAWS = 7  # what DRAWS becomes as the rollout that was ordered begins
CHUNK_END = 8  # the sequence of the last command of the latest chunk

# The words of `Control.terminated`, each set when that process has had SIGTERM.
COORDINATOR, TEMPLATE = 0, 1

# The words of `Control.places`.
CORE = 0  # where the worker ran lately
LEARNER_CORE = 1
APART = (
    2  # 1 if a yield of the learner's does not let the workers run, nor one of theirs the learner
)


class Pause(IntEnum):
    """When a worker is to stop taking commands."""

    BETWEEN_COMMANDS = 1  # of the learner's, so not within a rollout
    AT_ONCE = 2


class Stage(IntEnum):
    """What a worker is doing. The marker is ``stage << 32 | env index within the shard``."""

    STEP = 0  # zero, so that the per-env loop stores the bare index
    RESET = 1
    CALL = 2
    BUILD = 3
    RESTORE = 4
    CLOSE = 5
    IDLE = 6  # waiting, or in envloom's own code
    CAPTURE = 7  # reading an env's state
    IMPORT = 8  # a new interpreter is loading the env's modules, or a worker a policy's
    POLICY = 9  # between two steps of a rollout

    def mark(self, index: int = 0) -> int:
        return self << 32 | index


IDLE_MARK = Stage.IDLE.mark()
WHOLE_SHARD = 0xFFFF_FFFF  # the index for a call into a batched env, where no one env is to blame
# Added to an index where the worker comes back to an env, after it has been through them all.
AGAIN = 1 << 23
_NO_INDEX_BITS = 0xFF00_0000


def next_aside(last: int, depth: int) -> int:
    """The ASIDE to follow the command ``last``, in the midst of so many others."""
    count = last // NEXT_ASIDE + 1
    return (count + (depth - count) % NESTED_ASIDES) * NEXT_ASIDE | ASIDE | last & 1


def aside_cell(worker: int, word: int) -> int:
    """The mailbox with the request of this ASIDE. The next one has its answers."""
    return 2 * (worker * NESTED_ASIDES + word // NEXT_ASIDE % NESTED_ASIDES)


def read_mark(marker: int) -> tuple[Stage, int]:
    index = marker & 0xFFFF_FFFF
    return Stage(marker >> 32), index if index == WHOLE_SHARD else index & ~AGAIN


def idle_after(mark: int) -> int:
    """Idle, within a command in which the envs' calls up to ``mark`` have been made."""
    return IDLE_MARK | (mark >> 32) + 1 << 24 | mark & 0xFF_FFFF


def reached(marker: int) -> int:
    """The mark of the last call into an env that the command in hand has made; -1 for none.

    It must never go back within a command, or a new worker would take a step twice unawares.
    """
    stage, index = marker >> 32, marker & 0xFF_FFFF
    if stage == Stage.IDLE and marker != IDLE_MARK:
        return (marker >> 24 & 0xFF) - 1 << 32 | index
    if stage in (Stage.CAPTURE, Stage.RESET):  # a reset that died is followed by a new one
        return Stage.RESET.mark(index) - 1
    return stage << 32 | index if stage <= Stage.CALL else -1


def is_past(mark: int, reached: int) -> bool:
    """Tells whether this is a command's call into an env that comes after ``reached``."""
    return reached < mark & ~_NO_INDEX_BITS < Stage.BUILD.mark()


class Start(NamedTuple):
    """How one env begins an episode in a RESET command."""

    seed: int | None = None  # for this episode, as given
    base: int | None = None  # from which this and later seeds are derived
    options: bytes | None = None  # pickled
    # To begin a journalled episode again: its anchor, episode index and episode seed.
    resume: tuple[bytes, int, int] | None = None
    is_default: bool = False  # the reset was given no seed, so this is the pool's
    first_env_id: int = 0  # of the learner's lease, from which its seeds count


class Call(NamedTuple):
    """What one env does in a CALL command. Reports store these, so the kinds are a format.

    The journal records ``set`` and ``set_outer`` (the outermost wrapper only), which carry a
    pickled value, and ``call``, which carries ``(args, kwargs)``. It does not record ``get``,
    ``fingerprint`` (of the ``state`` or the ``events``) or ``query`` (``(function, args)``).
    """

    kind: str
    name: str
    payload: bytes

    @property
    def recorded(self) -> bool:
        return self.kind in ("set", "set_outer", "call")

    def persists(self, *, returned_none: bool) -> bool:
        """A call that returns nothing was made for its effect, which a new env should have too."""
        return self.kind != "call" or (returned_none and self.name not in ("render", "seed"))


class Reply(NamedTuple):
    """One env's answer to a call."""

    worked: bool
    data: bytes | None  # the pickled value, or the exception if it could be pickled
    traceback: str = ""


# For each worker, its envs' parts of a command, by index within the shard; or fields.
Requests = Mapping[int, Mapping[Any, Any]]


@dataclass(frozen=True)
class Control:
    commands: np.ndarray  # [worker], written by the learner; in a rollout, by the worker
    progress: np.ndarray  # [worker, word]
    notices: np.ndarray  # [worker, word]
    places: np.ndarray  # [worker, word]
    asleep: np.ndarray  # [worker], a flag that the worker sets
    awaited: np.ndarray  # [worker], a flag of a learner that sleeps until the worker is done
    step_ns: np.ndarray  # [worker, TIMED_STEPS], a ring of the latest commands' durations
    alerts: np.ndarray  # [1], raised by the coordinator when it has news for a learner
    terminated: np.ndarray  # [2]

    @staticmethod
    def regions(workers: int) -> Regions:
        shapes = {"progress": 32, "notices": 16, "places": 16, "step_ns": TIMED_STEPS}
        fields = [Field(name, np.uint64, (workers, words)) for name, words in shapes.items()]
        singles = [Field("alerts", np.uint64, (1,)), Field("terminated", np.uint8, (2,))]
        fields += [Field(name, np.uint8, (workers,)) for name in ("asleep", "awaited")]
        return Regions([*fields, Field("commands", np.uint64, (workers,)), *singles])

    @classmethod
    def map(cls, descriptor: int, workers: int) -> Control:
        mapped = cls.regions(workers).map(descriptor)
        del mapped["memory"]
        return cls(**mapped)

    def done(self, worker: int) -> int:
        return int(self.progress[worker, DONE])

    def is_rolling(self, worker: int) -> bool:
        return bool(self.notices[worker, ROLLOUT] != self.progress[worker, ROLLED])

    def halt(self, workers: range) -> None:
        """Have a rollout end after the steps in hand."""
        self.notices[workers, HALT] = self.notices[workers, ROLLOUT]

    def in_flight(self, worker: int) -> bool:
        return int(self.commands[worker]) != self.done(worker)

    def behind(self, workers: Sequence[int]) -> list[int]:
        """Of these paused workers, those that have yet to finish what one of them has begun."""
        latest, draws = max(map(self.done, workers)) | 1, self.progress[workers, DRAWS].tolist()

        def is_behind(worker: int) -> bool:
            if self.is_rolling(worker):
                notices = self.notices[worker]
                return notices[PAUSE] != Pause.AT_ONCE and notices[NEXT_DRAWS] in draws
            return self.in_flight(worker) and self.commands[worker] <= latest

        return list(filter(is_behind, workers))
