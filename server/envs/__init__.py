"""Envs that ship with envloom, for demos, benchmarks and stress runs."""

import gymnasium

_GYMNASIUM = {
    "envloom/Demo-v0": "envloom.server.envs.demo:make_demo",
    "envloom/Leduc-v0": "envloom.server.envs.leduc:LeducPoker",
    "envloom/Uneven-v0": "envloom.server.envs.uneven:UnevenEnv",
}
# These are not Gymnasium envs, so its registry cannot hold them.
OTHERS = {"envloom/Swarm-v0": "envloom.server.envs.swarm:Swarm"}


def register_bundled() -> None:
    for name, entry_point in _GYMNASIUM.items():
        if name not in gymnasium.registry:
            gymnasium.register(name, entry_point, disable_env_checker=True)
