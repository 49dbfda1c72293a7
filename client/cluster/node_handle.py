"""One node's share of the pool, as the learner holds it. It outlives the actors that fill it."""

from __future__ import annotations

import logging
import time
from types import ModuleType
from typing import TYPE_CHECKING, Any

from envloom.client.cluster.node_actor import NodeActor
from envloom.client.cluster.ray_session import import_ray
from envloom.shared.errors import EnvloomError, ServerGone, StartError
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.stats import NodeStats, Stats

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

logger = logging.getLogger("envloom")

LOOK_SECONDS = 0.5  # how long a wait lasts before it looks whether Ray has found room
_WARN_SECONDS = 20.0
_FROZEN_SECONDS = 5.0  # at least, since a busy machine may starve an actor
_BESIDE = "beside"  # an actor's thread for what must not wait behind a command


class Frozen(Exception):
    """An actor lives, and answers nothing."""


class NodeHandle:
    def __init__(
        self, index: int, launch: ResolvedLaunch, groups: list[range], node_id: str
    ) -> None:
        """``groups`` are ranges of this node's workers, and ``node_id`` is where to try first."""
        self.index, self.launch, self.groups = index, launch, groups
        first, options = launch.first_env_id, launch.options
        self.envs = range(first, first + options.num_envs)
        shards = options.shards()
        self.shards = [self.envs[shards[x[0]].start : shards[x[-1]].stop] for x in groups]
        self.whereabouts: NodeStats = {"node_id": node_id}
        self.actor: ActorHandle = None
        self.generation = -1
        self.failures = 0  # actors in a row that have ended before they answered anything
        self.answered = False  # whether this actor has
        self.stats: Stats | None = None  # this actor's latest
        self.messages = self.bytes_sent = self.bytes_received = 0
        self._placing: ObjectRef | None = None
        self._asked_at = 0.0
        self._warned = False
        self._ping: ObjectRef | None = None
        self._looked_at = self._silence = 0.0

    def __str__(self) -> str:
        return f"node {self.index} (envs {self.envs[0]} to {self.envs[-1]})"

    def place(self, spec_hash: int | None) -> None:
        """Ask Ray for a new actor, and return at once."""
        ray = self.ray()
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.kill()
        where = NodeAffinitySchedulingStrategy(
            self.whereabouts["node_id"], soft=True, _spill_on_unavailable=True
        )
        actor = ray.remote(
            # One CPU whatever the workers, or a full cluster could never take in a lost node.
            num_cpus=1,
            scheduling_strategy=where,
            # Without threads a call is quicker. With them, one is spare for `update` and `close`.
            max_concurrency=1 if len(self.groups) == 1 else len(self.groups) + 1,
            concurrency_groups={_BESIDE: 1},
            enable_task_events=False,
        )(NodeActor).remote(self.launch, self.groups, spec_hash)
        self._placing, self._asked_at = actor.whereabouts.remote(), time.monotonic()
        self.answered, self.stats, self._warned, self._ping = False, None, False, None
        self.actor, self.generation = actor, self.generation + 1

    def halt(self, groups: list[int]) -> ObjectRef:
        return self.actor.halt.options(concurrency_group=_BESIDE).remote(groups)

    def look(self) -> None:
        """Call this every ``LOOK_SECONDS`` of a wait. It raises if the wait is in vain."""
        if self._placing is None:
            self._check_life()
        else:
            self._check_room()

    def _check_life(self) -> None:
        """The server times its envs out, but Ray sees nothing wrong with a frozen actor."""
        ray, now, limit = self.ray(), time.monotonic(), self.launch.options.step_timeout
        since, self._looked_at = now - self._looked_at, now
        if self._ping is None or ray.wait([self._ping], timeout=0)[0]:
            self._ping, self._silence = self.halt([]), 0.0
            return
        self._silence += min(since, 2 * LOOK_SECONDS)  # else this process was the one held up
        if limit is not None and self._silence > max(limit, _FROZEN_SECONDS):
            raise Frozen(f"its actor gave no sign of life for {self._silence:.0f} s (step_timeout)")

    def _check_room(self) -> None:
        ray, waited = self.ray(), time.monotonic() - self._asked_at
        try:
            self.whereabouts = ray.get(self._placing, timeout=0)
        except ray.exceptions.GetTimeoutError:
            limit = self.launch.options.start_timeout
            if limit is not None and waited > limit:
                self._asked_at = time.monotonic()  # the request stands, for a caller who waits on
                raise (ServerGone if self.generation else StartError)(
                    f"Ray has had no room for {self} for start_timeout={limit:g} seconds. It "
                    "needs one free CPU on any node: see `ray status`."
                ) from None
            if waited > _WARN_SECONDS and not self._warned:
                self._warned = True
                logger.warning("envloom: waiting for Ray to find a free CPU for %s", self)
            return
        except ray.exceptions.RayError:  # the call that is being waited for will fail too
            pass
        self._placing = None

    def wait(self, reference: ObjectRef) -> Any:
        """The result of a call to the actor. Ray's error, or ``Frozen``: the node is lost."""
        ray = self.ray()
        while True:
            try:
                result = ray.get(reference, timeout=LOOK_SECONDS)
            except ray.exceptions.GetTimeoutError:
                self.look()
            else:
                if self._placing is not None:
                    self.whereabouts, self._placing = ray.get(self._placing), None
                return result

    def kill(self) -> None:
        """Its server sees that its owner has gone, and ends too."""
        if self.actor is not None:
            self.ray().kill(self.actor)

    @staticmethod
    def ray() -> ModuleType:
        ray = import_ray()
        if not ray.is_initialized():  # any call would now start a new Ray
            raise ServerGone("Ray was shut down while this pool was open")
        return ray


def own_error(error: BaseException) -> EnvloomError | None:
    """What the server on a node raised, out of Ray's wrapping."""
    cause = getattr(error, "cause", None)
    return cause if isinstance(cause, EnvloomError) else None
