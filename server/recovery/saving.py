"""Answers the ASIDE command, which changes nothing: it takes states, or says whether they fit.

A state is whole if its env is known, if the user vouches for it by ``state_by``, or if two
rehearsals have shown it. Any other is refused, or holds only the env's wrappers.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from envloom.server.capture import plan_load
from envloom.server.recovery.showing import StartRehearser, show
from envloom.server.recovery.states import HASHING, States, what_it_lacks
from envloom.server.shards.base import Shard
from envloom.server.shards.loading import recording_for
from envloom.server.slots.rows import Rows
from envloom.server.slots.saved_rows import lacking
from envloom.shared.errors import StateError
from envloom.shared.faults.episode import NotRecorded
from envloom.shared.memory.control import IDLE_MARK
from envloom.shared.memory.fields import Phase
from envloom.shared.saving.saved_env import Group, Kind, Misfit, Purpose, Put, SavedEnv, Take, Unfit
from envloom.shared.state.env_state import Reason
from envloom.shared.state.recording import Recording
from envloom.shared.text import one_line

_REPLAY = "state_by='replay' if an episode follows from its seed and actions"
_SNAPSHOT = "give the class snapshot() and restore(snapshot) methods that cover it"
_OWN = "state_by='capture' if its snapshot() covers all of it"
_CAPTURE = "state_by='capture' if its attributes are all of it"
_AS_ONE = "the envs of a batched shard are one simulator"

Task = tuple[str, Kind]


class Saver:
    """This takes and checks the states of one shard, and remembers what has been shown of them."""

    def __init__(self, shard: Shard, start_rehearser: StartRehearser | None = None) -> None:
        self._shard, self._start_rehearser, self._states = shard, start_rehearser, States(shard)
        self._shown: dict[Task, set[object]] = {}  # the contents of states that were whole
        self._unshown: dict[Task, str] = {}  # why not, for the aside in hand

    def answer(self, rows: Rows, parts: Mapping[int, Take | Put]) -> list[bytes | Unfit | None]:
        """Returns an answer for each env in turn."""
        try:
            if takes := [x for x in parts.values() if isinstance(x, Take)]:
                return [*self.take(rows, list(parts), takes[0].purpose)]
            puts = {i: x for i, x in parts.items() if isinstance(x, Put)}
            return [*map(self._misfits(rows, puts).get, parts)]
        except BaseException as error:
            self._shard.leave_if_forked(error)
            why = str(error) if isinstance(error, StateError) else repr(error)
            return [Unfit(why)] * len(parts)
        finally:
            self._unshown.clear()
            self._shard.marker[0] = IDLE_MARK

    def take(self, rows: Rows, envs: list[int], purpose: Purpose) -> list[bytes]:
        """Returns the packed states. That of an env which has never been reset is empty."""
        shard, is_all = self._shard, len(envs) == self._shard.size
        if shard.saves_as_one and not is_all:
            raise StateError(f"{_AS_ONE}: ask for all of {self._neighbours()}")
        if purpose in (Purpose.CHECKPOINT, Purpose.RECYCLING):
            self._shown.clear()
        begun = [i for i in envs if rows.phase[i] != Phase.UNSTARTED]
        if purpose is Purpose.WRAPPERS:
            begun = [i for i in begun if not self._states.handle(i).is_bare]
        if not shard.saves_as_one:  # the env that has played the longest is the one to rehearse
            begun.sort(key=rows.steps_into_episode, reverse=True)
        recordings, why_not = {}, dict[int, str]()
        for i in begun:
            if shard.saves_as_one and i:
                recordings[i], why_not[i] = Recording(), why_not[0]
                continue
            recordings[i], why_not[i] = self._record(rows, i, purpose)
            if why_not[i] and purpose is Purpose.BRANCH:
                raise StateError(
                    f"the state of env {shard.context.env_id(i)} cannot be taken: {why_not[i]}"
                )
        states = self._states.saved(rows, recordings)
        states |= {i: replace(states[i], not_whole=why) for i, why in why_not.items() if why}
        if shard.saves_as_one:
            states = self._states.grouped(states)
        return [states[i].pack() if i in states else b"" for i in envs]

    def _record(self, rows: Rows, i: int, purpose: Purpose) -> tuple[Recording, str]:
        """Returns the env's recording, and why that has only its wrappers."""
        handle, is_recycled = self._states.handle(i), purpose is Purpose.RECYCLING
        spared = [Reason.GROWN] * is_recycled
        if purpose is Purpose.WRAPPERS:
            return self._states.wrappers_of(i), "only its wrappers were saved"
        try:
            recording = self._shard.record(rows, i, large=not is_recycled)
        except NotRecorded as error:
            why = f"{error}. Raise journal_size, or {_SNAPSHOT}."
        else:
            if lacked := what_it_lacks(recording, handle, *spared):
                why = f"{lacked}. Pass {_REPLAY}, or {_SNAPSHOT}."
            elif not (why := self._why_not_shown(rows, i, recording, *spared)):
                return recording, ""
        return self._states.wrappers_of(i), one_line(why, 1000)

    def _why_not_shown(
        self, rows: Rows, i: int, recording: Recording | None, *spared: Reason
    ) -> str:
        """Rehearses one env of each task, and another only if its state has new kinds of things."""
        handle = self._states.handle(i)
        if self._shard.options.state_by != "auto" or handle.is_known:
            return ""
        task, contents = (self._shard.context.task(i), self._states.kind(i)), handle.contents()
        if task in self._shown and contents <= self._shown[task]:
            return ""
        if task not in self._unshown:
            found = show(self._shard, rows, i, recording, self._start_rehearser, *spared)
            if found.why_not is None:
                self._shown.setdefault(task, set()).update(contents, found.contents)
                return ""
            cures = _OWN if handle.takes_snapshots else f"{_REPLAY}, or {_CAPTURE}, or {_SNAPSHOT}"
            self._unshown[task] = (
                f"the state of {task[1]} is not shown to be whole: {found.why_not}. Pass {cures}."
            )
        return self._unshown[task]

    def _neighbours(self) -> str:
        env_id = self._shard.context.env_id
        return f"envs {env_id(0)} to {env_id(self._shard.size - 1)}"

    def _misfits(self, rows: Rows, puts: dict[int, Put]) -> dict[int, Unfit]:
        shard, found = self._shard, dict[int, Unfit]()
        states = {i: SavedEnv.unpack(put.state) for i, put in puts.items()}
        is_together = _fills_the_shard(states, shard.size)
        for i, state in states.items():
            group = None if is_together else state.group
            if why := self._other_kind(i, state):
                found[i] = Unfit(why)
            elif group:
                why = (
                    f"{_AS_ONE}. It goes on exactly only with all {group.size} states of "
                    f"its shard, in their order, in a shard of that size, and this one is "
                    f"{self._neighbours()}"
                )
                found[i] = Unfit(why, Misfit.APART)
            elif state.not_whole:
                found[i] = Unfit(state.not_whole, Misfit.NOT_WHOLE)
            elif state.server != self._states.server:
                is_all_in_first = shard.saves_as_one and i
                if not is_all_in_first and (unfit := self._misfit_of_a_stranger(rows, i, state)):
                    found[i] = unfit
        for i, unfit in list(found.items()):
            found = dict.fromkeys(shard.mates(i), unfit) | found
        return found

    def _other_kind(self, i: int, state: SavedEnv) -> str | None:
        own, saved, group = self._states.kind(i), state.kind, state.group
        if saved.spaces != own.spaces:
            return f"it is of {saved} with {saved.summary}, and this is {own} with {own.summary}"
        if group and group.size != self._shard.size:
            saved = replace(saved, layers=own.layers)  # which may name each of its envs
        if saved.layers != own.layers:
            return f"it is of {saved}, and this is {own}"
        if saved.id != own.id and saved.id and own.id:
            return f"it is of {saved.id}, and this is {own.id}"
        if missing := lacking(self._shard.layout, state.row):
            return f"its pool had another layout, without {', '.join(missing)}"
        return None

    def _misfit_of_a_stranger(self, rows: Rows, i: int, saved: SavedEnv) -> Unfit | None:
        """Looks into a state that another pool took."""
        handle, by = self._states.handle(i), self._shard.options.state_by
        recording = recording_for(self._shard, saved)
        state, is_doubted = recording.state, by == "auto" and not handle.is_known
        if recording.moves and state and not state.has_core and by != "replay":
            return Unfit("it was saved with state_by='replay', and so needs that here too")
        if is_doubted and (why := self._doubt(rows, i, saved, recording)):
            return Unfit(why, Misfit.NOT_WHOLE)
        try:
            if state:
                plan_load(handle.env, state)
        except StateError as error:
            return Unfit(one_line(str(error), 600))
        return None

    def _doubt(self, rows: Rows, i: int, saved: SavedEnv, recording: Recording) -> str:
        if saved.hashing and saved.hashing[1] != HASHING[1]:
            return (
                f"it was saved under the hash seed {saved.hashing[0]}, and this pool has another, "
                "so a set of strings has another order. Give both one PYTHONHASHSEED, or pass "
                "state_by='capture' if the env iterates over no such set."
            )
        if saved.version > 1 or (recording.state and recording.state.holds_box2d):
            return ""
        if recording.moves:
            return f"an earlier release saved it as its actions. Pass {_REPLAY}."
        return self._why_not_shown(rows, i, None)


def _fills_the_shard(states: dict[int, SavedEnv], size: int) -> bool:
    """Tells whether these are all the states of one vector env of this size, in their order."""
    key = states[0].group.key if 0 in states and states[0].group else 0
    return [x.group for _, x in sorted(states.items())] == [
        Group(key, i, size) for i in range(size)
    ]
