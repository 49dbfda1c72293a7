"""A recovery plan is all that a shard's faults and deaths have left for its next worker to know.

A worker commits a command by publishing its word. Until then the rows before it are untouched, so
a new worker brings its envs to those rows and carries the command out again. The coordinator keeps
the plan, and sends a copy to each new worker. Nothing here does I/O.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from envloom.shared.faults.call_log import CallLog
from envloom.shared.faults.status import DEATHS
from envloom.shared.memory.control import WHOLE_SHARD, Stage
from envloom.shared.memory.fields import Phase
from envloom.shared.protocol.messages import PendingFault

OUTSIDE_KILLS = 5  # at one place, after which the place is taken to be their cause
UNEXPLAINED_DEATHS = 3


class Place(NamedTuple):
    """This is where an env stands. Any step, reset or load of it changes something here."""

    phase: int
    episode: int = 0
    steps: int = 0
    anchor_side: int = 0


@dataclass
class Condition:
    """This is the record of one simulator: a single env, or all the envs of a batched shard."""

    place: Place | None = None  # of a fault in a call, which waits while other envs move on
    setbacks: int = 0  # kills over restoring it, since the last commit
    crashes: int = 0  # its faults in a row, if it has begun no episode since it ended a worker
    is_capturable: bool = True  # until a worker dies over capturing it

    @property
    def is_abandoned(self) -> bool:
        """Tells whether restoring it would only end another worker."""
        return self.setbacks >= OUTSIDE_KILLS


class RecoveryPlan:
    """This is the plan of one shard of so many simulators."""

    def __init__(self, simulators: int, envs_in_pool: int = 1) -> None:
        self.envs = defaultdict[int, Condition](Condition)
        self.pending: dict[int, PendingFault] = {}  # by an env's index, or WHOLE_SHARD
        self.unexplained = 0  # deaths by the worker's own hand, in no env, since the last commit
        self.reached = -1  # the last call into an env that attempts at the command in flight made
        self.doomed_rollout = 0, ""  # the last whose policy ended a worker, and how
        self.last_states: list[bytes] = []  # that a recycled worker has saved
        self.constructed: dict[str, tuple[int, int]] = {}  # the files that constructors wrote
        self.calls = CallLog(envs_in_pool)  # whose number bounds the room of each
        self._simulators, self._commits, self._command = simulators, 0, 0
        self._policy_kills = 0, 0, 0  # a rollout, a command, and how many there

    def __getitem__(self, index: int) -> Condition:
        """Returns the condition of the simulator that a marker's or a fault's index names."""
        return self.envs[0 if index == WHOLE_SHARD else index]

    def move_on(self, commits: int, place_of: Callable[[int], Place], command: int) -> None:
        """Forgets what is past, given the committed rows and the command in flight, or 0."""
        if command != self._command:
            self._command, self.reached = command, -1
        if commits != self._commits:
            self._commits, self.unexplained = commits, 0
            for i, env in self.envs.items():
                env.setbacks = 0
                if (place := place_of(i)) != env.place:
                    env.place = None
                    env.crashes *= place.phase >= Phase.BROKEN
            waits = {i: x for i, x in self.pending.items() if x.stage == Stage.CALL}
            self.pending = {i: fault for i, fault in waits.items() if self[i].place}

    def note_fault(self, index: int, fault: PendingFault, place: Place, streak: int) -> None:
        """Notes a fault that a row has yet to show. An engine may have one for each of its rows."""
        self.pending[index] = fault
        if fault.code in DEATHS:
            self[index].crashes = streak
        if fault.stage == Stage.CALL:
            self[index].place = place

    def died_restoring(self, index: int, *, outside: bool) -> None:
        """Notes such a death. If the env did that, it would do it again."""
        self[index].setbacks += 1 if outside else OUTSIDE_KILLS

    def died_unexplained(self) -> None:
        """Notes such a death. If it recurs, all episodes end, so that the step differs."""
        self.unexplained += 1
        for i in range(self._simulators) if self.distrusts_standby else ():
            self.died_restoring(i, outside=False)

    def died_in_policy(self, rollout: int, command: int, how: str, *, outside: bool) -> None:
        """Notes such a death. The policy would cause it again, and so may a lack of memory."""
        kills = 1 + self._policy_kills[2] * (self._policy_kills[:2] == (rollout, command))
        self._policy_kills = rollout, command, kills
        if not outside or kills >= OUTSIDE_KILLS:
            self.doomed_rollout = rollout, how

    @property
    def distrusts_standby(self) -> bool:
        """Tells whether a copy of the worker would only die again."""
        return self.unexplained >= UNEXPLAINED_DEATHS
