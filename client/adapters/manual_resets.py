"""A pool for libraries that reset each env themselves, whatever its own autoreset mode.

Under ``same_step`` an env has begun its next episode by the time that the library asks for it. The
step then shows the last observation, and the reset hands over the episode that is waiting.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from envloom.client.adapters import common
from envloom.client.adapters.fault_share import FaultShare
from envloom.client.batch import Batch, frame_of
from envloom.client.frames import Frame
from envloom.client.per_env import pickled_options
from envloom.client.pool import Pool, core_of
from envloom.shared.errors import EnvPanic, FaultBudgetError, UsageError
from envloom.shared.faults.status import Status
from envloom.shared.memory.fields import Phase


class Decision(NamedTuple):
    """Of the envs that were named, in that order. The caller owns every array."""

    obs: list[Any]  # per leaf: an array, or a list
    masks: np.ndarray | None
    actors: np.ndarray | None  # of a turn-based game
    statuses: np.ndarray
    infos: list[dict[Any, Any]]


class Outcome(NamedTuple):
    rewards: np.ndarray  # float64
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    seat_rewards: np.ndarray | None


class _Begun(NamedTuple):
    """An episode that no reset has handed over yet."""

    episode: int
    info: dict[Any, Any]


class ManualResets:
    """Envs are named by their positions in the pool. Without ``infos``, those come back empty."""

    def __init__(self, pool: Pool, library: str, *, infos: bool) -> None:
        common.refuse_misfits(pool, library)
        self._pool, self._core, self._reads_infos = pool, core_of(pool), infos
        if self._core.layout.spec.autoreset == "next_step":
            raise ValueError(
                f"{library} resets single envs, which a batched env in next_step mode need not "
                "be able to do. Make the pool without batched=True, or the env in same_step mode."
            )
        self.everyone = list(range(pool.num_envs))
        self._begun: dict[int, _Begun] = {}
        self._fault_share = FaultShare(pool, library)
        self._ended: set[int] = set()
        self._lost: set[int] = set()  # to a reset of others in their batched shard

    def start(self) -> Frame:
        """The current rows. A pool's first reset is of all envs, whose episodes then wait."""
        if not self._core.begin().was_reset:
            count = len(self.everyone)
            self._run(self._note_begun, self._core.reset, self.everyone, None, [None] * count)
        return self._core.scheduler.current_frame()

    def current(self) -> Decision:
        """What every env shows now."""
        frame, count = self._core.scheduler.current_frame(), len(self.everyone)
        shown = _shown(frame, np.arange(count), None)
        return Decision(*shown, np.zeros(count, np.uint8), [{} for _ in range(count)])

    def ended(self, envs: Sequence[int]) -> list[int]:
        """Those of these envs that must be reset before their next step."""
        return sorted(self._ended.intersection(envs))

    def forget_begun(self, envs: Sequence[int]) -> None:
        """Something has changed that their next resets should see."""
        for env in envs:
            self._begun.pop(env, None)

    def reset(
        self, envs: list[int], seeds: Sequence[int | None] | None = None, options: Any = None
    ) -> Decision:
        seed_of = dict(zip(envs, [None] * len(envs) if seeds is None else seeds, strict=True))
        if len(envs) < len(self.everyone):
            self.start()
        waiting = self._waiting() if options is None else set()
        due = [env for env in envs if env not in waiting or seed_of[env] is not None]
        statuses = np.zeros(len(self.everyone), np.uint8)
        if due:
            pickled = pickled_options(options, len(due))
            given = [seed_of[env] for env in due]
            frame = self._run(
                lambda frame: self._note_reset(frame, due), self._core.reset, due, given, pickled
            )
            statuses[due] = frame.per_env("engine_status")[due]
        else:
            frame = self._core.scheduler.current_frame()
        infos = [self._begun.pop(env).info for env in envs]
        self._ended.difference_update(envs)
        self._lost.difference_update(envs)
        return Decision(*_shown(frame, np.array(envs, np.intp), None), statuses[envs], infos)

    def step(self, envs: list[int], actions: Any) -> tuple[Decision, Outcome]:
        """A row that is no real transition is truncated, and not valid."""
        if ended := self.ended(envs):
            raise UsageError(f"envs {ended!r:.200} have ended: reset them before their next step")
        pool, rows = self._pool, np.array(envs, np.intp)
        ids = None if envs == self.everyone else [pool.env_ids[env] for env in envs]
        self.forget_begun(envs)
        frame = self._run(lambda frame: self._note_step(frame, rows), pool.step, actions, ids)
        terminated, truncated = frame.terminated[rows], frame.truncated[rows]
        valid, statuses = frame.per_env("valid")[rows], frame.per_env("engine_status")[rows]
        if (dones := terminated | truncated).any():
            self._fault_share.count(Batch(frame), dones, rows)
        shown = _shown(frame, rows, dones if frame.layout.same_step else None)
        if self._lost:
            lost = np.isin(rows, list(self._lost))
            valid[lost], statuses[lost] = False, Status.COLLATERAL
            self._ended.update(rows[lost].tolist())
        given = frame.env_infos("step_infos") if self._reads_infos else {}
        infos = [dict(given.get(env, {})) for env in envs]
        rewards = frame.per_row("rewards64")[rows]
        by_seat = frame.per_env("seat_rewards")[rows] if frame.layout.spec.seats else None
        outcome = Outcome(rewards, terminated & valid, truncated | ~valid, valid, by_seat)
        return Decision(*shown, statuses, infos), outcome

    def _waiting(self) -> set[int]:
        """Somebody may have stepped or reset the pool itself since."""
        if not self._begun:
            return set()
        field = self._core.begin().current_frame().per_env
        phases, indices = field("phase"), field("episode_index")
        begun = self._begun.items()
        return {env for env, x in begun if phases[env] == Phase.FRESH and indices[env] == x.episode}

    def _run(
        self, note: Callable[[Frame], None], command: Callable[..., Batch], *args: Any
    ) -> Frame:
        def noted() -> Batch:
            try:
                batch = command(*args)
            except (EnvPanic, FaultBudgetError) as error:  # the command was carried out
                note(frame_of(error.batch))
                raise
            note(frame_of(batch))
            return batch

        return frame_of(common.raising_env_errors(noted))

    def _note_begun(self, frame: Frame, envs: list[int] | None = None) -> None:
        infos = frame.env_infos("reset_infos") if self._reads_infos else {}
        indices = frame.per_env("episode_index")
        for env in self.everyone if envs is None else envs:
            self._begun[env] = _Begun(int(indices[env]), dict(infos.get(env, {})))

    def _note_reset(self, frame: Frame, envs: list[int]) -> None:
        self._note_begun(frame, envs)
        if frame.layout.is_batched:
            cut = np.flatnonzero(frame.truncated).tolist()
            self._lost.update(set(cut) - self._ended - set(envs))

    def _note_step(self, frame: Frame, rows: np.ndarray) -> None:
        over = frame.terminated | frame.truncated | ~frame.per_env("valid")
        if ended := rows[over[rows]].tolist():
            self._ended.update(ended)
            self._note_begun(frame, ended)


def _shown(
    frame: Frame, rows: np.ndarray, final: np.ndarray | None
) -> tuple[list[Any], np.ndarray | None, np.ndarray | None]:
    """Observations, masks and actors, from the ``final_`` fields where ``final`` is true."""
    last = np.empty(0, np.intp) if final is None else np.flatnonzero(final)

    def array(name: str) -> np.ndarray:
        values = frame.per_env(name)[rows]
        if len(last):
            values[last] = frame.per_env(f"final_{name}")[rows[last]]
        return values

    def objects(name: str) -> list[Any]:
        pickles = [frame.per_env(name)[row] for row in rows.tolist()]
        for k in last:
            pickles[k] = frame.per_env(f"final_{name}")[int(rows[k])]
        return [pickle.loads(data) if data else None for data in pickles]

    leaves = enumerate(frame.layout.spec.obs_leaves)
    obs = [(objects if leaf.opaque else array)(f"obs.{k}") for k, leaf in leaves]
    masks = array("masks") if frame.mask_format else None
    return obs, masks, array("actor") if frame.layout.spec.seats else None
