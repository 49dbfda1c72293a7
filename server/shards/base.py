"""A shard is a run of envs that step and commit together. This is what every kind of it has."""

import abc
import inspect
import itertools
import os
import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from envloom.server.capture.results import dumps_result
from envloom.server.instances import capping
from envloom.server.instances.builder import Builder
from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.live_envs import LiveEnvs
from envloom.server.instances.player import Deadline
from envloom.server.shards.extras import AgentExtras, Extras
from envloom.server.slots.derived_fields import derivations
from envloom.server.slots.episodes import Episodes
from envloom.server.slots.journal import Journal, Origin
from envloom.server.slots.obs_writer import ObsWriter
from envloom.server.slots.recordings import recordings_of
from envloom.server.slots.rows import NO_ROWS, Rows
from envloom.server.slots.transitions import Event
from envloom.server.tracebacks import cause_of_exception, format_exception
from envloom.shared.errors import EnvloomError, StateError
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.faults.status import Status
from envloom.shared.fingerprints import episode_seed, seed_after_a_fault
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import (
    AGAIN,
    OPERATION_BITS,
    RESET,
    STEP,
    Call,
    Reply,
    Stage,
    Start,
    idle_after,
    reached,
)
from envloom.shared.memory.fields import Phase, Total
from envloom.shared.memory.info_codec import InfoEncoder, Infos
from envloom.shared.memory.mailbox import Mailboxes, dumps
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.messages import Fault, PendingFault
from envloom.shared.spaces.padding import BadOutput, LackedAction
from envloom.shared.spaces.spec import Spec
from envloom.shared.speedups import copy_all
from envloom.shared.state.recording import Checksum, Recording, Stretch

MAX_REWARD = 3.4028234e38  # float32's
FORBIDDEN = "the mask forbids this action, or it is out of range"
LOSS = PendingFault(Status.COLLATERAL, Stage.RESTORE)
MAX_RESETS, _MOST_RESETS = 16, 100  # of one env in one command, and under a small budget
_STEPS, _HELD = int(Total.STEPS), int(Total.HELD)

Answers = tuple[list[Reply], list[tuple[int, RecordedCall]]]


@dataclass(frozen=True)
class ShardContext:
    """This is a shard's place in its pool, and its line to the coordinator."""

    launch: ResolvedLaunch
    builder: Builder
    worker: int
    envs: range  # within this server
    marker: memoryview  # one word, set around every call into an env
    beat: memoryview  # one word, raised to show progress under an unchanged marker
    busy_ns: memoryview  # one word: the worker's time at work, up to the command in hand
    record_fault: Callable[[Fault], bool]  # waits; True if the env must retire
    catches_up: bool = False  # its rows are published to nobody

    def env_id(self, i: int) -> int:
        return self.launch.first_env_id + self.envs.start + i

    def task(self, i: int) -> str:
        tasks = self.launch.recipe.tasks
        return tasks[self.envs[i] if len(tasks) > 1 else 0] if tasks else ""


class Shard(abc.ABC):
    """A kind says how to build and step its envs. ``Episodes`` says what follows from that."""

    batched = False  # whether one simulator holds all the envs

    @classmethod
    @abc.abstractmethod
    def build(cls, context: ShardContext, i: int) -> EnvHandle: ...

    @classmethod
    def describe(cls, context: ShardContext, handle: EnvHandle) -> Spec:
        return handle.spec()

    def __init__(self, context: ShardContext, envs: LiveEnvs, buffers: Buffers) -> None:
        self.context, self.envs, self.marker = context, envs, context.marker
        self.buffers, self.layout, self.options = buffers, buffers.layout, buffers.layout.options
        self.size, self.saves_as_one = len(context.envs), self.layout.spec.saves_as_one
        self.seeds_every_episode = self.options.seeding == "episode"
        self.episodes = Episodes(buffers, context.worker)
        self.journal = Journal(buffers, context.worker)
        self.recordings = recordings_of(self.journal, self.layout)
        self.writer = ObsWriter(self.layout.spec)
        kind = AgentExtras if self.layout.spec.agents else Extras
        self.extras = kind(buffers, filter(None, envs.handles))
        self._derivations = derivations(self.layout, buffers["discovered"])
        self.actions = buffers.actions(context.envs)
        self.pending: dict[int, PendingFault] = {}  # for the env's next step or reset to show
        self.writes_anchors = bool(self.journal.size) and not context.catches_up
        self._pid = os.getpid()
        self._encoders = {False: InfoEncoder(), True: InfoEncoder()}
        self._recorders = [self.journal.recorder(self.actions, x) for x in self.episodes.committed]

    def mates(self, i: int) -> range:
        """Returns the envs of env ``i``'s simulator. The first has the index of its handle."""
        return range(i, i + 1)

    def blamed(self, i: int) -> int:
        """Returns the index under which a fault of env ``i``'s simulator is recorded."""
        return i

    def take_stock(self, rows: Rows) -> None:  # noqa: B027
        """Notes that the envs have come to ``rows`` by other means than its last command."""

    @abc.abstractmethod
    def step(self, before: Rows, out: Rows) -> None: ...

    def step_some(self, before: Rows, out: Rows, moving: list[int]) -> None:
        raise NotImplementedError("a batched env steps as a whole")

    @abc.abstractmethod
    def restart(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        """Reset these envs until it works or they must retire."""

    def answer(self, i: int, call: Call) -> list[Any]:
        """Makes a call to simulator ``i``. Returns a result for each of its envs."""
        return [self.envs[i].invoke(call)]

    def place(self, rows: Rows, i: int) -> tuple[int, int]:
        """Returns the episode and the step at which a call to simulator ``i`` is recorded."""
        episode = -1 if rows.phase[i] == Phase.UNSTARTED else rows.episode_index[i]
        return episode, rows.steps_into_episode(i)

    @abc.abstractmethod
    def play(self, rows: Rows, recordings: Mapping[int, Recording], deadline: Deadline) -> None:
        """Brings one simulator to ``rows`` by the recordings of its envs, or raises."""

    def record(self, rows: Rows, i: int, *, large: bool = True) -> Recording:
        """Returns a capture of env ``i``, or the journal's recording if it needs a replay.

        With ``large``, it takes even very large attributes. Raises ``NotRecorded``.
        """
        handle, by_replay = self.envs[i], self.options.state_by == "replay"
        state, episode = handle.whole_state(core=not by_replay, large=large), rows.episode_index[i]
        by_replay |= state.holds_box2d or (bool(state.losses()) and handle.is_known)
        if by_replay and rows.phase[i] < Phase.BROKEN and self.blamed(i) not in self.pending:
            recording = self.journalled(rows, i)[i]
        else:
            skipped = rows.steps_into_episode(i)
            recording = Recording(state, [Stretch()], episode, skipped, self.envs.log.settings(i))
            recording = recording.but(generators=handle.saved_generators())
        return recording.but(
            checksum=Checksum(recording.moves, rows.checksum[i], handle.latest_events)
        )

    def journalled(self, rows: Rows, i: int) -> dict[int, Recording]:
        """Returns what ``play`` takes for env ``i``'s simulator. Raises ``NotRecorded``."""
        calls = self.envs.log.to_replay(i, rows.episode_index[i])
        return {i: self.recordings.of(rows, i).but(calls=calls)}

    def put_origin(self, before: Rows, out: Rows, i: int, origin: Origin) -> None:
        """Has the journal of env ``i`` go on from a state that is being loaded."""
        if self.writes_anchors:
            self.journal.put_origin(before, out, i, origin)

    def lose(self, rows: Rows, envs: Iterable[int]) -> set[int]:
        """Have their next rows say that they lost their state. Returns those that will."""
        envs = {i for i in envs if rows.phase[i] <= Phase.BROKEN and i not in self.pending}
        return {i for i in envs if self.pending.setdefault(self.blamed(i), LOSS) is LOSS}

    def call(self, rows: Rows, calls: dict[int, Call], command: int) -> Answers:
        """Asks each simulator once. Returns a reply for each env, and what the journal records."""
        replies, recorded = [], []
        for mates, group in itertools.groupby(calls, self.mates):
            envs, first = list(group), mates.start
            call, fault = calls[envs[0]], self.pending.get(self.blamed(first))
            self.marker[0] = Stage.CALL.mark(self.blamed(first))
            try:
                if fault and fault.command == command:
                    lost = f"{fault.code.name} in {call.name!r}: the env was lost; see panics()"
                    raise EnvloomError(lost)
                if any(calls.get(i) != call for i in (mates if call.recorded else envs)):
                    raise ValueError("a batched env takes one call for all the envs of its shard")
                acts, results = self.envs[first].acts(call), self.answer(first, call)
            except BaseException as error:
                replies += [failed_reply(error)] * len(envs)
                continue
            replies += [_reply_with(call, results[i - first]) for i in envs]
            if acts:
                has_effect = results[0] is None or self.envs[first].call_left_a_trace
                persists = call.persists(returned_none=has_effect)
                episode, step = self.place(rows, first)
                recorded.append((first, RecordedCall(episode, step, *call, persists)))
                self.envs.log.add(*recorded[-1])
        self.marker[0] = idle_after(Stage.CALL.mark(self.size))
        self.take_stock(rows)  # a call may have replaced a `step`
        return replies, recorded

    def carry_out(self, word: int, request: dict[Any, Any]) -> None:
        """Carries out a command that steps or resets envs."""
        before, out = self.episodes.committed[1 - (word & 1)], self.episodes.slots[word & 1]
        operation = word & OPERATION_BITS
        if operation == RESET:
            self._reset(before, out, request)
        elif operation == STEP or len(request["moving"]) == self.size:
            self.step(before, out)
        elif request["moving"]:
            self.step_some(before, out, request["moving"])
        else:
            self._reset(before, out, {})  # which repeats the rows
        self.complete(out)

    def complete(self, out: Rows) -> None:
        """Ends every command that writes a slot, which is then ready to be published."""
        for derive in self._derivations:
            derive(out)
        out.sat_out = NO_ROWS
        copy_all(self.episodes.kept_copies[out.slot])

    def reset_failure(self, before: Rows, out: Rows, i: int) -> Event:
        """Without a budget to end it, a reset that always fails would never return."""
        budget = self.options.fault_budget
        limit = MAX_RESETS if budget is None or budget > _MOST_RESETS else budget + 2
        is_first = before.phase[i] == Phase.UNSTARTED  # so one attempt had the index 0
        failed = out.episode_index[i] - before.episode_index[i] + is_first
        return Event.GAVE_UP if failed >= limit else Event.RESET_FAILED

    def open_step(self, before: Rows, out: Rows) -> None:
        if before.totals[_HELD]:
            self._recorders[before.slot](self.journal.entries)
            self.journal.share_out(before)
        else:
            self._recorders[before.slot](int(before.totals[_STEPS]) % self.journal.entries)
        self.episodes.open_step(before, out)
        if every := self.options.fingerprint_every:
            self.extras.due = (out.totals[_STEPS] + out.totals[Total.EARLIER_STEPS]) % every == 0
            for kind in ("state", "events", "mask"):
                out.fields[f"{kind}_fingerprint"].fill(0)

    def _reset(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        self.episodes.open_reset(before, out)
        self.extras.due = False
        due = {}
        for i, start in starts.items():
            phase, pending = before.phase[i], self.pending.get(i)
            code = Status.OK
            if pending and pending.row is None:  # its episode was over already
                code = self.pending.pop(i).code
                phase = Phase.RETIRED if pending.retire else Phase.BROKEN
                phase = before.phase[i] if before.phase[i] == Phase.UNSTARTED else phase
            for_good = phase == Phase.RETIRED and self.options.on_fault == "retire"
            if self.episodes.apply(before, out, i, phase, Event.RESET_ASKED, code, retire=for_good):
                due[i] = start
                if start.base is not None:
                    index = 0 if phase == Phase.UNSTARTED else before.episode_index[i] + 1
                    origin = start.base, index, self.context.env_id(i) - start.first_env_id
                    out.fields["seed_origin"][i] = np.array(origin, np.uint64)
        self.restart(before, out, due)

    def own_seed(self, out: Rows, i: int) -> int:
        """Returns the seed of an episode that does not go on from the env's random stream."""
        base, origin, env_id = out.fields["seed_origin"][i].tolist()
        derive = episode_seed if self.seeds_every_episode else seed_after_a_fault
        return derive(base, env_id, out.episode_index[i] - origin)

    def leave_if_forked(self, error: BaseException) -> None:
        """Ends a child that the user's code forked, and that has unwound into our loop."""
        if os.getpid() != self._pid:
            os._exit(error.code if isinstance(error, SystemExit) and type(error.code) is int else 1)

    def record_fault(
        self, i: int, code: Status, stage: Stage, error: BaseException
    ) -> PendingFault:
        self.leave_if_forked(error)
        mark = stage.mark(i) | AGAIN * (reached(self.marker[0]) > stage.mark(i))
        self.marker[0] = mark  # its __str__ is the env's code too
        capping.check(error)
        cause = cause_of_exception(error)
        self.marker[0] = idle_after(mark)
        retire = self.context.record_fault(Fault(i, code, stage, cause))
        self.context.beat[0] += 1
        return PendingFault(code, stage, retire)

    def put_infos(self, box: Mailboxes, infos: Infos, *, of_reset: bool) -> dict[int, Exception]:
        """Send what can be sent, and return what was wrong with the rest."""
        encode = self._encoders[of_reset].encode
        try:
            box[0] = encode(infos)
            return {}
        except Exception as error:
            problems = {i: p for i, info in infos.items() if (p := _unsendable(info))}
            too_large = ValueError(f"this shard's infos cannot be sent: {error}")
            problems = problems or dict.fromkeys(infos, too_large)
        box[0] = encode({i: info for i, info in infos.items() if i not in problems})
        return problems


def event_of(fault: PendingFault) -> Event:
    return Event.LOST if fault.code == Status.COLLATERAL else Event.FAULTED


def saved_row(fault: PendingFault) -> dict[str, np.ndarray]:
    return pickle.loads(fault.row or b"")


def step_status(error: BaseException) -> Status:
    if isinstance(error, (LackedAction, BadOutput)):
        return Status.ACTION_ERROR if isinstance(error, LackedAction) else Status.BAD_OUTPUT
    return Status.INVARIANT_VIOLATION if isinstance(error, AssertionError) else Status.PANIC


def _reply_with(call: Call, result: object) -> Reply:
    try:
        return Reply(True, dumps_result(result))
    except StateError as error:
        # Some libraries ask for a method only to learn that it is there.
        return Reply(True, dumps(result)) if inspect.ismethod(result) else failed_reply(error)
    except Exception as error:
        return failed_reply(TypeError(f"the value of {call.name!r} cannot be pickled: {error}"))


def failed_reply(error: BaseException) -> Reply:
    exception = cause_of_exception(error).exception if isinstance(error, Exception) else None
    return Reply(False, exception, format_exception(error))


def _unsendable(info: dict[object, object]) -> Exception | None:
    for key, value in info.items():
        try:
            dumps((key, value))
        except Exception as error:
            return TypeError(f"info[{key!r}] cannot be pickled ({error}); infos=False drops infos")
    return None
