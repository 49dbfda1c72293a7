"""Answers the ASIDE command, which changes nothing: it takes states, or says whether they fit.

A state is whole if its env is known, if the user vouches for it by ``state_by``, or if two
rehearsals have shown it. Any other is refused, or holds only the env's wrappers.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from envloom.server.capture import plan_load
from envloom.server.recovery.showing import REPLAY, SNAPSHOT, Showing, StartRehearser
from envloom.server.recovery.states import (
    HASHING,
    handle_of,
    kind_of,
    packed_states,
    server_of,
    what_it_lacks,
)
from envloom.server.shards.base import Shard
from envloom.server.slots.rows import Rows
from envloom.server.slots.saved_rows import lacking
from envloom.shared.errors import StateError
from envloom.shared.faults.episode import NotRecorded
from envloom.shared.memory.control import IDLE_MARK
from envloom.shared.memory.fields import Phase
from envloom.shared.saving.saved_env import OWN, Group, Misfit, Purpose, Put, SavedEnv, Take, Unfit
from envloom.shared.state.env_state import Reason
from envloom.shared.state.recording import Recording
from envloom.shared.text import one_line

_AS_ONE = "the envs of a batched shard are one simulator"


class Saver:
    """This takes and checks the states of one shard."""

    def __init__(self, shard: Shard, start_rehearser: StartRehearser | None = None) -> None:
        self._shard, self._showing = shard, Showing(shard, start_rehearser)

    def answer(self, rows: Rows, parts: Mapping[int, Take | Put]) -> list[bytes | Unfit | None]:
        """Returns an answer for each env in turn."""
        try:
            if takes := [x for x in parts.values() if isinstance(x, Take)]:
                return [*self._take(rows, list(parts), takes[0].purpose)]
            puts = {i: x for i, x in parts.items() if isinstance(x, Put)}
            return [*map(self._misfits(rows, puts).get, parts)]
        except BaseException as error:
            self._shard.leave_if_forked(error)
            why = str(error) if isinstance(error, StateError) else repr(error)
            return [Unfit(why)] * len(parts)
        finally:
            self._showing.unshown.clear()
            self._shard.marker[0] = IDLE_MARK

    def _take(self, rows: Rows, envs: list[int], purpose: Purpose) -> list[bytes]:
        """Returns the packed states. That of an env which has never been reset is empty."""
        shard, why_not = self._shard, dict[int, str]()
        if shard.saves_as_one and len(envs) < shard.size:
            raise StateError(f"{_AS_ONE}: ask for all of {self._neighbours()}")
        if purpose in (Purpose.CHECKPOINT, Purpose.RECYCLING):
            self._showing.shown.clear()
        recordings = {i: Recording() for i in envs if rows.phase[i] != Phase.UNSTARTED}
        if purpose is Purpose.WRAPPERS:
            recordings = {i: x for i, x in recordings.items() if not handle_of(shard, i).is_bare}
        # The env that has played the longest is the one to rehearse.
        for i in sorted(recordings, key=rows.steps_into_episode, reverse=True):
            try:
                if not (shard.saves_as_one and i):
                    recordings[i] = self._record(rows, i, purpose)
            except NotRecorded as error:
                why_not[i], first = one_line(str(error), 1000), shard.mates(i).start
                if purpose is Purpose.BRANCH:
                    whose = f"the state of env {shard.context.env_id(i)}"
                    raise StateError(f"{whose} cannot be taken: {why_not[i]}") from None
                state = handle_of(shard, i).capture(core=False) if i == first else None
                recordings[i] = Recording(state, calls=shard.envs.log.settings(first))
        states = packed_states(shard, rows, recordings, why_not)
        return [states.get(i, b"") for i in envs]

    def _record(self, rows: Rows, i: int, purpose: Purpose) -> Recording:
        """Returns a recording that is whole, or raises ``NotRecorded`` with the cure."""
        handle, spared = handle_of(self._shard, i), [Reason.GROWN] * (purpose is Purpose.RECYCLING)
        if purpose is Purpose.WRAPPERS:
            raise NotRecorded("only its wrappers were saved")
        try:
            recording = self._shard.record(rows, i, large=not spared)
        except NotRecorded as error:
            raise NotRecorded(f"{error}. Raise journal_size, or {SNAPSHOT}.") from None
        if lacked := what_it_lacks(recording, handle, *spared):
            raise NotRecorded(f"{lacked}. Pass {REPLAY}, or {SNAPSHOT}.")
        if why := self._showing.why_not(rows, i, recording, *spared):
            raise NotRecorded(why)
        return recording

    def _neighbours(self) -> str:
        env_id = self._shard.context.env_id
        return f"envs {env_id(0)} to {env_id(self._shard.size - 1)}"

    def _misfits(self, rows: Rows, puts: dict[int, Put]) -> dict[int, Unfit | bytes]:
        shard, found, own = self._shard, dict[int, Unfit](), dict[int, Unfit | bytes]()
        states = {i: SavedEnv.unpack(put.state) for i, put in puts.items()}
        groups = [x.group for _, x in sorted(states.items())]
        key = groups[0].key if groups and groups[0] else 0
        is_together = groups == [Group(key, i, shard.size) for i in range(shard.size)]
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
            elif state.server != server_of(shard):
                is_all_in_first = shard.saves_as_one and i
                if not is_all_in_first and (unfit := self._misfit_of_a_stranger(rows, i, state)):
                    found[i] = unfit
            elif not state.group:
                own[i] = OWN
        for i, unfit in list(found.items()):
            found = dict.fromkeys(shard.mates(i), unfit) | found
        return own | found

    def _other_kind(self, i: int, state: SavedEnv) -> str | None:
        own, saved, group = kind_of(self._shard, i), state.kind, state.group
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
        handle, by = handle_of(self._shard, i), self._shard.options.state_by
        recording = saved.unpickle_recording(by)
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
            return f"an earlier release saved it as its actions. Pass {REPLAY}."
        return self._showing.why_not(rows, i, None)
