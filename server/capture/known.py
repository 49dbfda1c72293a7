"""Known layers are those that the tests hold exact, and that touch nothing outside their process.

They need no rehearsal. Each is matched as the very class that its library exports, so a subclass
or a namesake is not known, and neither is a layer that holds a function or an object of the user's.
"""

import functools
import sys
import types
from typing import Any

from envloom.server.capture.kinds import package_of
from envloom.server.capture.loader import layers_of, members

# By module, the classes that it exports. Of a module with None, all that it or its children define.
KNOWN: dict[str, set[str] | None] = {
    "gymnasium.envs.classic_control": None,
    "gymnasium.envs.toy_text": None,
    "gymnasium.envs.mujoco": None,
    "gymnasium.envs.box2d.lunar_lander": {"LunarLander"},
    "gymnasium.wrappers": {
        *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics"),
        *("NormalizeObservation", "NormalizeReward", "ClipAction", "RescaleAction", "ClipReward"),
        *("FlattenObservation", "FrameStackObservation", "AtariPreprocessing", "DtypeObservation"),
        *("GrayscaleObservation", "ResizeObservation", "TimeAwareObservation", "StickyAction"),
    },
    "gymnasium.wrappers.vector": {
        *("NormalizeObservation", "NormalizeReward", "RecordEpisodeStatistics"),
    },
    "gymnasium.vector": {"SyncVectorEnv"},
    "ale_py.env": {"AtariEnv"},
    "ale_py.vector_env": {"AtariVectorEnv"},
    "minigrid.envs": None,
    "minigrid.wrappers": {"ImgObsWrapper", "FullyObsWrapper"},
    "stable_baselines3.common.atari_wrappers": None,
    "envloom.server.instances.padded": {"Padded"},
    "envloom.server.envs.leduc": {"LeducPoker"},
    "weiss_sim": {"EnvPool"},
}
_NOT_HELD_EXACT = ("minigrid.envs.babyai", "minigrid.envs.wfc")
_CODE = (type, types.FunctionType, types.MethodType)
_PACKAGES = {"builtins", "collections", "numpy", "mujoco", "Box2D", "pygame"}
LIBRARIES = _PACKAGES | {name.partition(".")[0] for name in KNOWN} - {"envloom"}


@functools.lru_cache(1024)
def is_known_class(cls: Any) -> bool:
    name, home = cls.__name__, str(cls.__module__)
    return not home.startswith(_NOT_HELD_EXACT) and any(
        getattr(sys.modules.get(module if names else home), name, None) is cls
        for module, names in KNOWN.items()
        if (name in names if names else f"{home}.".startswith(f"{module}."))
    )


def is_known(env: Any) -> bool:
    """Tells whether every layer of the env is known."""
    layers = layers_of(env)
    kinds: set[Any] = set(map(type, layers))
    if not all(map(is_known_class, kinds)):
        return False
    held, own = [x for layer in layers for x in members(layer).values()], set(map(id, layers))
    owners = {x if isinstance(x, _CODE) else type(x) for x in held if id(x) not in own}
    is_watched = any(members(layer).get("render_mode") == "human" for layer in layers)
    return not is_watched and all(map(_is_of_a_library, owners))


def _is_of_a_library(owner: Any) -> bool:
    return package_of(owner) in LIBRARIES or str(owner.__module__).startswith("envloom.s")
