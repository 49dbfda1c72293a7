"""Shows that a state is whole, by two rehearsals.

In the first, the env plays on. In the second, a new env that was given its state plays the same
actions, in a fork of the template. That process has never stepped an env, so no handle, global or
class attribute can make up for what the state lacks. Both must show the same, and touch nothing.
"""

import copy
import functools
import math
import socket
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom.server.recovery import loading
from envloom.server.recovery.rehearsal import Outcome, Rehearsal, rehearse
from envloom.server.recovery.states import handle_of, kind_of, packed_states, what_it_lacks
from envloom.server.shards.base import Shard
from envloom.server.shards.doubles import double_of, shown_fields
from envloom.server.slots.rows import Rows
from envloom.shared.memory.control import LOAD, RESET, STEP_SOME, Start
from envloom.shared.memory.fields import Lifetime, Phase, Values
from envloom.shared.memory.mailbox import Mailboxes, dumps
from envloom.shared.options import Options
from envloom.shared.protocol.messages import Fault
from envloom.shared.saving.saved_env import Kind, Put, Shown
from envloom.shared.spaces.leaves import Leaf
from envloom.shared.state.env_state import Reason
from envloom.shared.state.recording import Recording
from envloom.shared.text import one_line

STEPS, STEPS_AFTER_RESET = 48, 16
_INTO_THE_EPISODE, _MOST_TO_GET_THERE = 3, 12  # steps
_SECONDS = 60.0  # for the steps of one rehearsal
REPLAY = "state_by='replay' if an episode follows from its seed and actions"
SNAPSHOT = "give the class snapshot() and restore(snapshot) methods that cover it"
_OWN = "state_by='capture' if its snapshot() covers all of it"
_ANY = f"{REPLAY}, or state_by='capture' if its attributes are all of it, or {SNAPSHOT}"

StartRehearser = Callable[[socket.socket], None]


@dataclass
class Script:
    """This is all that the second rehearsal needs to do as the first did."""

    worker: int
    spec: bytes
    envs: range  # one single env, or all the rows of a vector env
    modules: list[str]
    actions: list[Values] | None = None  # one for all steps; None for random ones
    may_fault: bool = False  # its first steps too, if the new env faults alike
    states: dict[int, bytes] = field(default_factory=dict)


class Playing:
    """This plays some envs of a shard that nobody else sees, and digests what they show."""

    def __init__(
        self, script: Script, make_shard: Callable[[Callable[[Fault], bool]], Shard]
    ) -> None:
        self.faults: list[Fault] = []
        self.shard, self._script, self._slot = make_shard(self._record_fault), script, 0
        self._envs, self._deadline = list(script.envs), time.monotonic() + _SECONDS

    def _record_fault(self, fault: Fault) -> bool:
        self.faults.append(fault)
        return False

    @property
    def rows(self) -> Rows:
        return self.shard.episodes.committed[self._slot]

    def play(self) -> Iterator[int]:
        """Yields a digest for each command. It always resets, as state may be read only there."""
        has_stepped = False
        for number in range(STEPS + STEPS_AFTER_RESET):
            if number == STEPS:
                yield self.command(RESET, dict.fromkeys(self._envs, Start()))
            yield self.step(number)
            if not (number or self._script.may_fault):
                self._require_no_fault()
            has_stepped |= bool(self.rows.valid[self._envs[0]])
        if not has_stepped:
            self._require_no_fault()

    def play_as_a_copy(self) -> Iterator[int]:
        self.command(LOAD, {i: Put(x, Shown.AS_RESET) for i, x in self._script.states.items()})
        self._require_no_fault()
        return self.play()

    def get_under_way(self) -> None:
        """Takes a few steps, since what a capture lacks may be as new right after a reset."""
        for number in range(1, _MOST_TO_GET_THERE + 1):
            self.step(STEPS + STEPS_AFTER_RESET + number)
            if not self._script.may_fault:
                self._require_no_fault()
            rows, i = self.rows, self._envs[0]
            steps = rows.steps_into_episode(i) if rows.phase[i] == Phase.RUNNING else 0
            if min(number, steps) >= _INTO_THE_EPISODE:
                return

    def _require_no_fault(self) -> None:
        for fault in self.faults:
            raise RuntimeError(fault.cause.message)

    def step(self, number: int) -> int:
        rng, leaves = np.random.default_rng(number), self.shard.layout.spec.action_leaves
        masks = self.rows.fields.get("masks") if self.shard.extras.active else None
        for k, (leaf, target) in enumerate(zip(leaves, self.shard.actions, strict=True)):
            if (given := self._script.actions) is None:
                _draw(leaf, target, self._envs, masks if len(leaves) == 1 else None, rng)
            for i, action in zip(self._envs, given[k] if given else (), strict=False):
                target[i] = action
        return self.command(STEP_SOME, {"moving": self._envs})

    def command(self, operation: int, request: dict[Any, Any]) -> int:
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"{STEPS + STEPS_AFTER_RESET} steps took over {_SECONDS:g} seconds")
        self._slot = 1 - self._slot
        loading.carry_out(self.shard, operation | self._slot, request)
        digest, shown = 0, shown_fields(self.shard.layout, Lifetime.DECISION, Lifetime.STEP)
        for values in (self.rows.fields[name] for name in (*shown, "checksum")):
            if isinstance(values, Mailboxes):
                digest = zlib.crc32(b"".join(values[i] for i in self._envs), digest)
            else:
                digest = zlib.crc32(values[self._envs].tobytes(), digest)
        return digest


def _draw(
    leaf: Leaf, target: Any, envs: list[int], masks: np.ndarray | None, rng: np.random.Generator
) -> None:
    if isinstance(leaf.space, spaces.Discrete):
        legal = True if masks is None else masks[envs]
        shape = (*target[envs].shape, min(int(leaf.space.n), 1 << 20))
        target[envs] = ((1 + rng.random(shape)) * legal).argmax(axis=-1) + leaf.space.start
        return
    space = copy.copy(leaf.space)
    space.seed(int(rng.integers(1 << 31)))
    for i in envs:
        target[i] = dumps(space.sample()) if leaf.opaque else space.sample()


def rehearse_state(
    work: Callable[[Rehearsal], Iterator[Any]], options: Options, **more: Any
) -> Outcome:
    """Here a file that a step opens for writing is an effect, since the env may read it back."""
    return rehearse(work, seconds=options.step_timeout or _SECONDS, logs=False, **more)


class Showing:
    """This rehearses one env of each task, and another if its state has new kinds of things."""

    def __init__(self, shard: Shard, start_rehearser: StartRehearser | None) -> None:
        self._shard, self._start_rehearser = shard, start_rehearser
        self.shown: dict[tuple[str, Kind], set[object]] = {}  # the contents of whole states
        self.unshown: dict[tuple[str, Kind], str] = {}  # why not, for the aside in hand

    def why_not(self, rows: Rows, i: int, recording: Recording | None, *spared: Reason) -> str:
        """Says why env ``i``'s state is in doubt. Without a recording, it takes one later."""
        shard, handle = self._shard, handle_of(self._shard, i)
        if shard.options.state_by != "auto" or handle.is_known:
            return ""
        task, contents = (shard.context.task(i), kind_of(shard, i)), handle.contents()
        if task in self.shown and contents <= self.shown[task]:
            return ""
        if task not in self.unshown:
            if not (why := self._show(rows, i, recording, spared, contents)):
                self.shown.setdefault(task, set()).update(contents)
                return ""
            why = f"{why}. Pass {_OWN if handle.takes_snapshots else _ANY}."
            self.unshown[task] = f"the state of {task[1]} is not shown to be whole: {why}"
        return self.unshown[task]

    def _show(
        self, rows: Rows, i: int, recording: Recording | None, spared: Any, contents: set[object]
    ) -> str | None:
        """Holds both rehearsals, and adds to ``contents`` what the state that they tried held."""
        if self._start_rehearser is None:
            return "start_method='inline' has no process to rehearse it in"
        shard, envs = self._shard, self._shard.mates(i)
        script = Script(shard.context.worker, dumps(shard.layout.spec), envs, [*sys.modules])

        def play_on(rehearsal: Rehearsal) -> Iterator[Any]:
            i, tried = envs[0], recording
            double = functools.partial(double_of, shard, rows.fields, rows.totals, rehearsal.marker)
            playing = Playing(script, double)
            if rows.phase[i] == Phase.UNSTARTED:
                playing.command(RESET, {k: Start(seed=k) for k in envs})
            if not tried or not (tried.moves or (tried.state and tried.state.holds_box2d)):
                playing.get_under_way()
                tried = playing.shard.record(playing.rows, i, large=not spared)
            if lacked := what_it_lacks(tried, shard.envs[i], *spared):
                raise RuntimeError(lacked)
            recordings = dict.fromkeys(envs, Recording()) | {i: tried}
            yield packed_states(playing.shard, playing.rows, recordings, {})
            yield shard.envs[i].contents()
            yield from playing.play()

        first = rehearse_state(play_on, shard.options, beat=shard.context.beat)
        if first.failure and not first.effects:
            # Random actions may be illegal, and those that it last took were not.
            last = [
                [rows.fields[f"actions.{k}"][j] for j in envs] for k in range(len(shard.actions))
            ]
            has_acted = not any(type(leaf[0]) is bytes and not leaf[0] for leaf in last)
            script.actions, script.may_fault = last if has_acted else None, True
            first = rehearse_state(play_on, shard.options, beat=shard.context.beat)
        if first.why:
            return first.why
        script.states, held, *shown = first.results
        contents |= held
        second = _ask_rehearser(script, self._start_rehearser, shard)
        if any(x != y for x, y in zip(shown, second.results, strict=False)):
            return (
                "a new env that was given it went another way. So the env does not repeat itself, "
                "or keeps state in no attribute: in a class, in a module, or behind a handle"
            )
        return second.why and f"a new env was given it, and {second.why}"


def _ask_rehearser(script: Script, start: StartRehearser, shard: Shard, tries: int = 5) -> Outcome:
    """Has the second rehearsal held. ``server/worker/rehearser.py`` is the other end."""
    seconds = (shard.options.start_timeout or math.inf) + 2 * _SECONDS
    ours, theirs = socket.socketpair()
    with theirs:
        start(theirs)
    ours.settimeout(None)
    try:
        with Connection(ours.detach()) as line:
            line.send(script)
            while not line.poll(0.1):
                shard.context.beat[0] += 1
                if (seconds := seconds - 0.1) < 0:  # a suspended job uses up none of it
                    return Outcome(failure="its rehearsal hung")
            return line.recv()
    except (EOFError, OSError) as error:
        if tries > 1:  # a worker that the coordinator has adopted outlives the template
            return _ask_rehearser(script, start, shard, tries - 1)
        return Outcome(failure=f"no rehearsal could be started: {one_line(repr(error))}")
