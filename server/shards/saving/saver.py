"""The ASIDE command, which changes nothing: it takes states, or says whether they would fit."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgpack
from msgspec.structs import replace

from envloom.server.instances import global_generators
from envloom.server.shards.base import CURE, Shard, Way
from envloom.server.shards.loading import fills_the_shard
from envloom.server.shards.saving.trial import Trial, Verdict, differ
from envloom.server.slots.rows import Rows
from envloom.server.slots.saved_rows import lacking, saved_row
from envloom.shared.errors import StateError
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.control import IDLE_MARK, WHOLE_SHARD, Stage
from envloom.shared.memory.fields import Total
from envloom.shared.memory.info_codec import decode_infos
from envloom.shared.memory.mailbox import dumps
from envloom.shared.saving.saved_env import Group, Kind, Misfit, Purpose, Put, SavedEnv, Take, Unfit
from envloom.shared.text import one_line

logger = logging.getLogger("envloom.worker")

_ON_TRIAL = 2  # envs of each kind
_DRAWS = "it draws from the global random generators, which it shares with its worker's other envs"
_BATCHED = "the envs of a batched shard are one simulator"


@dataclass
class _Known:
    """What trials have shown of one kind of env."""

    steps: float = -1  # of the shard, at the last one
    replays: bool = False  # a capture misses something that playing its episode again brings back
    draws: bool = False  # from the global generators
    made_anew: set[str] = field(default_factory=set)
    warned: bool = False

    def warn(self, kind: Kind, why: str) -> None:
        if not self.warned:
            self.warned = True
            logger.warning("the saved state of %s is unchecked: %s", kind, one_line(why))


class Saver:
    def __init__(self, shard: Shard, can_fork: Callable[[], bool]) -> None:
        self._shard, self._can_fork = shard, can_fork
        self._known: dict[Kind, _Known] = {}
        spec = shard.layout.spec
        self._spaces = hash_bytes(msgpack.packb(spec.identity(bounds=False))), spec.summary()[:400]
        self._server = f"{shard.context.launch.name} {shard.options.seed}"

    def answer(self, rows: Rows, parts: Mapping[int, Take | Put]) -> list[bytes | Unfit | None]:
        """For each env in turn."""
        try:
            if takes := [x for x in parts.values() if isinstance(x, Take)]:
                return [
                    *self.take(rows, list(parts), whole_pool=takes[0].purpose is Purpose.CHECKPOINT)
                ]
            puts = {i: x for i, x in parts.items() if isinstance(x, Put)}
            return [*map(self._judge(rows, puts).get, parts)]
        except BaseException as error:
            self._shard.leave_if_forked(error)
            why = str(error) if isinstance(error, StateError) else repr(error)
            return [Unfit(why)] * len(parts)
        finally:
            self._shard.marker[0] = IDLE_MARK

    def take(self, rows: Rows, envs: list[int], *, whole_pool: bool) -> list[bytes]:
        shard = self._shard
        if shard.layout.spec.autoreset and len(envs) < shard.size:
            raise StateError(f"{_BATCHED}: ask for all of {self._neighbours()}")
        by_kind: dict[Kind, list[int]] = {}
        for i in envs:
            by_kind.setdefault(self._kind(i), []).append(i)
        states: dict[int, SavedEnv] = {}
        for kind, some in by_kind.items():
            states |= self._take_kind(rows, kind, some, thorough=whole_pool)
        draws = any(self._known[kind].draws for kind in by_kind)
        has_generators = (draws or whole_pool) and len(envs) == shard.size
        states = self._bound(states, draws=draws, keeps_place=has_generators)
        if has_generators:
            states[0] = replace(states[0], generators=global_generators.saved())
        return [states[i].pack() for i in envs]

    def _bound(
        self, states: dict[int, SavedEnv], *, draws: bool, keeps_place: bool = False
    ) -> dict[int, SavedEnv]:
        why = _BATCHED if self._shard.layout.spec.autoreset else _DRAWS * draws
        if not (why or keeps_place):
            return states
        key, size = secrets.randbits(63), self._shard.size
        return {i: replace(x, group=Group(why, key, i, size)) for i, x in states.items()}

    def _kind(self, i: int) -> Kind:
        self._shard.marker[0] = Stage.CAPTURE.mark(0 if self._shard.batched else i)
        handle = self._shard.envs[0 if self._shard.batched else i]
        return Kind(*handle.kind(), *self._spaces)

    def _take_kind(
        self, rows: Rows, kind: Kind, envs: list[int], *, thorough: bool
    ) -> dict[int, SavedEnv]:
        """A trial takes as long as many captures, so there is one when the steps have doubled."""
        known, steps = self._known.setdefault(kind, _Known()), rows.totals[Total.STEPS]
        ways = self._ways(rows, envs, known)
        doubted = [i for i in envs if self._doubts(ways[i], known)]
        is_due = thorough or doubted or steps > 2 * known.steps
        if is_due and self._shard.needs_trials and self._can_fork():
            longest = sorted(doubted or envs, key=rows.steps_into_episode)[-_ON_TRIAL:]
            replayed = known.replays
            self._try(rows, kind, envs if self._shard.batched else longest, known, ways)
            known.steps = steps
            ways = ways if known.replays == replayed else self._ways(rows, envs, known)
        for i in envs:
            for name, reason in self._doubts(ways[i], known).items():
                raise self._refusal(i, f"{kind.layers[-1]}.{name} {reason}. {CURE}")
        return self._states(rows, kind, ways)

    def _ways(self, rows: Rows, envs: list[int], known: _Known) -> dict[int, Way]:
        ways = {}
        for i in envs:
            self._shard.marker[0] = Stage.CAPTURE.mark(0 if self._shard.batched else i)
            try:
                ways[i] = self._shard.way_to(rows, i, by_replay=known.replays)
            except StateError as error:
                raise self._refusal(i, str(error)) from None
        return ways

    @staticmethod
    def _doubts(way: Way, known: _Known) -> dict[str, str]:
        """What was not captured, and is not known to come back with a reset."""
        lost = way.lost.items()
        return {name: why for name, why in lost if name.partition(".")[0] not in known.made_anew}

    def _states(self, rows: Rows, kind: Kind, ways: dict[int, Way]) -> dict[int, SavedEnv]:
        shard, states = self._shard, {}
        infos = decode_infos(rows.step_infos[0]), decode_infos(rows.reset_infos[0])
        steps = int(rows.totals[Total.STEPS] + rows.totals[Total.EARLIER_STEPS])
        for i, way in ways.items():
            pair = [each.get(i) for each in infos]
            fault = shard.pending.get(i) or shard.pending.get(WHOLE_SHARD)
            states[i] = SavedEnv(
                *(kind, self._server, rows.episode_index[i], saved_row(shard.layout, rows, i)),
                *(shard.extras.discovered(), steps, dumps(pair) if any(pair) else b"", way.calls),
                pending=fault.code if fault else 0,
                crashed=(0 if shard.batched else i) in shard.envs.crashed,
                way=way.data,
                replays=way.replays,
            )
        return states

    def _try(
        self, rows: Rows, kind: Kind, envs: list[int], known: _Known, ways: dict[int, Way]
    ) -> None:
        """Find the way of saving after which a new env goes on as the old one does."""

        def trial_of(ways: dict[int, Way]) -> Trial:
            states = self._bound(self._states(rows, kind, {i: ways[i] for i in envs}), draws=False)
            return Trial(self._shard, rows, {i: state.pack() for i, state in states.items()})

        trial = trial_of(ways)
        verdict = trial.run(lend=known.draws)
        known.made_anew |= verdict.made_anew or set()
        if not verdict.differs:
            if verdict.cut_short:
                known.warn(kind, verdict.cut_short)
            return
        if not (known.draws or trial.run(lend=True).differs):
            known.draws = True
        elif differ(verdict.shown, trial.run(copies=False).shown) and not verdict.failure:
            known.warn(kind, "it does not repeat itself")
        elif self._replay_helps(rows, envs, known, ways, trial_of):
            known.replays = True
        else:
            raise self._refusal(envs[0], _explain(kind, verdict, ways[envs[0]]))

    def _replay_helps(
        self,
        rows: Rows,
        envs: list[int],
        known: _Known,
        ways: dict[int, Way],
        trial_of: Callable[[dict[int, Way]], Trial],
    ) -> bool:
        if all(ways[i].replays for i in envs):
            return False
        try:
            others = {i: self._shard.way_to(rows, i, by_replay=True) for i in envs}
        except StateError:
            return False
        return not trial_of(others).run(lend=known.draws).differs

    def _refusal(self, i: int, why: str) -> StateError:
        return StateError(
            f"the state of env {self._shard.context.env_id(i)} cannot be taken: {why}"
        )

    def _neighbours(self) -> str:
        env_id = self._shard.context.env_id
        return f"envs {env_id(0)} to {env_id(self._shard.size - 1)}"

    def _judge(self, rows: Rows, puts: dict[int, Put]) -> dict[int, Unfit]:
        shard, found = self._shard, dict[int, Unfit]()
        states = {i: SavedEnv.unpack(put.state) for i, put in puts.items()}
        is_whole = fills_the_shard(states, shard.size)
        for i, state in states.items():
            if why := self._misfit(i, state):
                found[i] = Unfit(why)
            elif state.group and state.group.why and not is_whole:
                why = (
                    f"{state.group.why}. It goes on exactly only with all {state.group.size} "
                    f"states of its shard, in their order, in a shard of that size, and this one "
                    f"is {self._neighbours()}"
                )
                found[i] = Unfit(why, Misfit.APART)
        if shard.batched and found:
            return {i: found.get(i) or next(iter(found.values())) for i in puts}
        unsure = {
            i: puts[i].state
            for i, state in states.items()
            if (state.replays or state.server != self._server) and i not in found
        }
        if unsure and self._can_fork():
            states_on_trial = {i: x.state for i, x in puts.items()} if shard.batched else unsure
            for i, why in Trial(shard, rows, states_on_trial).rehearse().items():
                why = one_line(why.removeprefix(f"{StateError.__name__}: "), 600)
                found |= dict.fromkeys(puts if i == WHOLE_SHARD else [i], Unfit(why))
        return found

    def _misfit(self, i: int, state: SavedEnv) -> str | None:
        own, saved = self._kind(i), state.kind
        if saved.spaces != own.spaces:
            return f"it is of {saved} with {saved.summary}, and this is {own} with {own.summary}"
        if state.group and state.group.why == _BATCHED and state.group.size != self._shard.size:
            saved = replace(saved, layers=own.layers)  # which may name each of its envs
        if saved.layers != own.layers:
            return f"it is of {saved}, and this is {own}"
        if saved.id != own.id and saved.id and own.id:
            return f"it is of {saved.id}, and this is {own.id}"
        if missing := lacking(self._shard.layout, state.row):
            return f"its pool had another layout, without {', '.join(missing)}"
        return None


def _explain(kind: Kind, verdict: Verdict, way: Way) -> str:
    if verdict.outside:
        names = ", ".join(verdict.outside[:5])
        return (
            f"it depends on {names}, which is in a class or a module and not in the env. Keep it "
            "in an attribute, or cover it with snapshot() and restore(snapshot) methods."
        )
    for name, reason in way.lost.items():
        return f"{kind.layers[-1]}.{name} {reason}. {CURE}"
    how = f"failed ({one_line(verdict.failure, 300)})" if verdict.failure else "went another way"
    return (
        f"a new {kind} that was given it {how}. So it keeps state that is in no attribute, such "
        f"as in C behind a handle. {CURE}"
    )
