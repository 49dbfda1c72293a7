"""The part of an emitted test that holds a captured state, its lead-in and their loader."""

import base64
import inspect
import lzma
import pickle
import re
import textwrap
from typing import Any

from envloom.server.capture import loader
from envloom.server.capture.natives import ale, mujoco
from envloom.shared import generators

MODULES = {"base64", "lzma", "pickle"}

_PREPARE = """
def layered(env):
    \"\"\"The layers as the pool had them. It passes over Gymnasium's checker.\"\"\"
    for layer in reversed(layers_of(env)):
        if type(layer).__name__ == "PassiveEnvChecker":
            layer.step, layer.reset = layer.env.step, layer.env.reset
    return env
"""

_PREPARE_GAME = """
def layered(env):
    \"\"\"The layers as the pool had them, with a stand-in for its adapter.\"\"\"
    adapter = type({name!r}, (), {{"adapts_pettingzoo": True}})()
    adapter.game, agent = env, env.possible_agents[0]
    adapter.observation_space = env.observation_space(agent)
    adapter.action_space = env.action_space(agent)
    return adapter
"""

_RECORDED = """
def recorded():
    \"\"\"The env's state before an earlier reset, and the episodes from there to this one.\"\"\"
    packed = (
{lines}
    )
    return pickle.loads(lzma.decompress(base64.b64decode(packed)))
"""


def loader_source() -> str:
    """Returns the loader and all that it needs as one module, which imports nothing of envloom."""
    sources = (inspect.getsource(x).split('"""', 2)[2] for x in (generators, ale, mujoco, loader))
    return re.sub(r"(?m)^from envloom.*\n", "", "\n".join(sources)).lstrip()


def state_parts(recorded: tuple[Any, ...], adapter: str | None) -> list[str]:
    """Returns the functions ``layered`` and ``recorded``, and the loader with all that it needs."""
    text = base64.b64encode(lzma.compress(pickle.dumps(recorded, 5), preset=1)).decode()
    lines = (f'"{text[k : k + 88]}"' for k in range(0, len(text), 88))
    return [
        _PREPARE_GAME.format(name=adapter) if adapter else _PREPARE,
        _RECORDED.format(lines=textwrap.indent("\n".join(lines), 8 * " ")),
        f"# The rest loads a captured state, and is alike in every such test.\n{loader_source()}",
    ]
