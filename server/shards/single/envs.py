"""Builds, calls and plays the envs of a shard of single envs."""

import functools
from collections.abc import Mapping
from typing import Any

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.live_envs import LiveEnvs
from envloom.server.instances.padded import Padded
from envloom.server.instances.player import Deadline, lead_up
from envloom.server.shards.base import Shard, ShardContext
from envloom.server.shards.single.anchors import Anchors
from envloom.server.shards.single.checked_play import CheckedPlay
from envloom.server.slots.journal import Origin
from envloom.server.slots.rows import Rows
from envloom.shared.fingerprints import episode_seed
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import Call
from envloom.shared.memory.fields import Phase
from envloom.shared.own_generators import OwnGenerators
from envloom.shared.spaces.spec import Spec
from envloom.shared.speedups import Stepper
from envloom.shared.state.recording import Recording


class SingleEnvs(Shard):
    """This is all of such a shard but its steps and resets."""

    @classmethod
    def build(cls, context: ShardContext, i: int) -> EnvHandle:
        seed = episode_seed(context.launch.options.seed, context.env_id(i), 0xFFFF_FFFF)
        generators = OwnGenerators(seed, is_alone=len(context.envs) == 1)
        return EnvHandle.of(generators.call(context.builder.build, context.envs[i]), generators)

    @classmethod
    def describe(cls, context: ShardContext, handle: EnvHandle) -> Spec:
        spec = handle.spec(foreign=context.launch.recipe.drop_in and not handle.is_game)
        return handle.env.with_own_spaces(spec) if isinstance(handle.env, Padded) else spec

    def __init__(self, context: ShardContext, envs: LiveEnvs, buffers: Buffers) -> None:
        super().__init__(context, envs, buffers)
        self.anchors = Anchors(self) if self.writes_anchors else None
        self.steppers: list[Stepper] = []
        self.resting: list[int] = []  # envs that the next step passes over

    def keeps_own_seed(self, handle: EnvHandle) -> bool:
        """Tells whether an unseeded first reset is to get no seed, for its callable's sake."""
        recipe, builder = self.context.launch.recipe, self.context.builder
        if not recipe.seed_is_drawn:
            return False
        if recipe.drop_in and recipe.makers:  # a seed may have been set in ways that do not show
            return True
        return builder.runs_user_setup and handle.was_seeded()

    def take_stock(self, rows: Rows) -> None:
        self.steppers = [
            handle.stepper() if handle else Stepper(_unbuilt) for handle in self.envs.handles
        ]
        self.resting = [i for i, phase in enumerate(rows.phase) if phase > Phase.FRESH]

    def play(self, rows: Rows, recordings: Mapping[int, Recording], deadline: Deadline) -> None:
        ((i, recording),) = recordings.items()
        if recording.moves:
            self._checked_play.play(rows, i, recording, deadline)
        else:
            lead_up(self.envs[i], recording, rows.episode_seed[i], deadline)
            self.envs[i].latest_events = list(recording.checksum.events)

    @functools.cached_property
    def _checked_play(self) -> CheckedPlay:
        return CheckedPlay(self)

    def put_origin(self, before: Rows, out: Rows, i: int, origin: Origin) -> None:
        super().put_origin(before, out, i, origin)
        if self.anchors:  # its next reset has an origin of its own
            self.anchors.changed(i)

    def answer(self, i: int, call: Call) -> list[Any]:
        if self.anchors and self.envs[i].acts(call):
            self.anchors.changed(i)
        return super().answer(i, call)


def _unbuilt(action: object) -> None:
    raise AssertionError("an env that is not built has no episode to step")
