"""What gets stepped: the standard workloads, and the shape of a user's own."""

import importlib.util
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from envloom.server.envs import register_bundled


@dataclass(frozen=True)
class Workload:
    """Some number of one env, described so that every contestant builds the same thing."""

    name: str
    env: str
    num_envs: int
    wrappers: tuple[str | Callable[[gymnasium.Env], gymnasium.Env], ...] = ()
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    batched: bool = False
    #: Its steps wait and do not compute, so it gets a process per env and not one per core.
    waits: bool = False
    #: It is stepped beside one process that computes without a pause.
    busy: bool = False
    #: The modules that the env needs, between spaces, and the extra of ours that installs them.
    needs: tuple[str, str] | None = None
    #: Arguments of ``envpool.make_gymnasium`` for the C++ version, where there is one.
    envpool: Mapping[str, object] | None = None

    @property
    def installed(self) -> bool:
        return self.needs is None or all(map(importlib.util.find_spec, self.needs[0].split()))

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of ``envloom.make`` that describe it."""
        return {
            "env_kwargs": dict(self.env_kwargs) or None,
            "wrappers": self.wrappers,
            "batched": self.batched,
            "num_workers": self.num_envs if self.waits else None,
            "seed": 0,
        }

    def in_envpool(self) -> "Workload":
        """The same workload as a pool hosts EnvPool's version of it."""
        config = dict(self.envpool or {})
        env = f"envpool/{config.pop('task_id')}"
        return replace(self, env=env, wrappers=(), env_kwargs=config, batched=False)

    def processes(self, cores: int) -> int:
        """How many processes share its envs, in the limit and in the baseline."""
        return self.num_envs if self.waits else min(cores, self.num_envs)

    def make_env(self) -> gymnasium.Env:
        """One env, as a user of Gymnasium would build it."""
        register_bundled()
        env = gymnasium.make(self.env, **self.env_kwargs)
        for wrapper in self.wrappers:
            env = (pkgutil.resolve_name(wrapper) if isinstance(wrapper, str) else wrapper)(env)
        return env


_CARTPOLE = {"task_id": "CartPole-v1"}

# EnvPool preprocesses Atari by default. These settings give ALE/Pong-v5's own images and rules.
_PONG = {
    "task_id": "Pong-v5",
    "stack_num": 1,
    "gray_scale": False,
    "img_height": 210,
    "img_width": 160,
    "repeat_action_probability": 0.25,
    "noop_max": 1,
    "use_fire_reset": False,
}

# EnvPool's preprocessing is that of AtariPreprocessing with a stack of 4.
_BREAKOUT = {"task_id": "Breakout-v5", "repeat_action_probability": 0.25, "use_fire_reset": False}

_STATISTICS = "gymnasium.wrappers:RecordEpisodeStatistics"

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("cartpole-4", "CartPole-v1", 4, envpool=_CARTPOLE),
        Workload("cartpole-16", "CartPole-v1", 16, envpool=_CARTPOLE),
        Workload("cartpole-64", "CartPole-v1", 64, envpool=_CARTPOLE),
        Workload("cartpole-1024", "CartPole-v1", 1024, envpool=_CARTPOLE),
        Workload(
            "cheetah-64",
            "HalfCheetah-v5",
            64,
            needs=("mujoco", "mujoco"),
            envpool={"task_id": "HalfCheetah-v5"},
        ),
        Workload(
            "hopper-16",
            "Hopper-v5",
            16,
            wrappers=(
                _STATISTICS,
                "gymnasium.wrappers:ClipAction",
                "gymnasium.wrappers:NormalizeObservation",
                "gymnasium.wrappers:NormalizeReward",
            ),
            needs=("mujoco", "mujoco"),
        ),
        Workload(
            "minigrid-64",
            "minigrid:MiniGrid-Empty-8x8-v0",
            64,
            wrappers=("minigrid.wrappers:ImgObsWrapper",),
            needs=("minigrid", "minigrid"),
            envpool={"task_id": "MiniGrid-Empty-8x8-v0"},
        ),
        Workload("pong-16", "ale_py:ALE/Pong-v5", 16, needs=("ale_py", "atari"), envpool=_PONG),
        Workload(
            "atari-16",
            "ale_py:ALE/Breakout-v5",
            16,
            wrappers=(
                _STATISTICS,
                AtariPreprocessing,
                partial(FrameStackObservation, stack_size=4),
            ),
            env_kwargs={"frameskip": 1},
            needs=("ale_py cv2", "bench"),
            envpool=_BREAKOUT,
        ),
        Workload("uneven-16", "envloom/Uneven-v0", 16, waits=True),
        Workload("cartpole-32768-batched", "CartPole-v1", 32768, batched=True, envpool=_CARTPOLE),
        Workload(
            "atari-16-batched",
            "ale_py:ALE/Breakout-v5",
            16,
            env_kwargs={"num_threads": 1, "use_fire_reset": False},
            batched=True,
            needs=("ale_py", "atari"),
            envpool=_BREAKOUT,
        ),
        Workload("cartpole-16-busy", "CartPole-v1", 16, busy=True, envpool=_CARTPOLE),
        Workload("cartpole-64-busy", "CartPole-v1", 64, busy=True, envpool=_CARTPOLE),
    )
}
