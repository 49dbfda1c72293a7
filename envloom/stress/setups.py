"""The pools that a run goes through: a seeded mix of all that its flags leave open."""

import importlib.util
import itertools
import math
import pkgutil
import random
from typing import Any, NamedTuple

from envloom.shared.fingerprints import episode_seed
from envloom.stress.twins import Twin

_MOST_POOLS = 60  # five kinds, three modes, and with or without standbys and ready-first stepping
_FAULT_REWARD = -8.0  # one that no env pays
_STUBBORN = 0.15  # of the pools: so many of their resets fail that some envs are left for a step


class Kind(NamedTuple):
    env: str
    twin: str
    share: float  # of the faults: less where each takes more rows
    needs: str = "gymnasium"


KINDS = {
    "single": Kind("envloom.server.envs.faulty:single", "twins:SingleTwin", 10),
    "vector": Kind("envloom.server.envs.faulty:vector", "twins:VectorTwin", 2),
    "turns": Kind("envloom.stress.games:turns", "twins:TurnsTwin", 4, "pettingzoo"),
    "parallel": Kind("envloom.stress.games:parallel", "twins:ParallelTwin", 2, "pettingzoo"),
    "weiss": Kind("weiss", "weiss_twin:WeissTwin", 0.3, "weiss_sim"),
}


class Setup(NamedTuple):
    kind: str
    faults: int
    pool: dict[str, Any]  # keywords of `make`

    @property
    def twin(self) -> type[Twin]:
        return pkgutil.resolve_name(f"envloom.stress.{KINDS[self.kind].twin}")

    def __str__(self) -> str:
        names = ("autoreset", "seeding", "batch_size", "standby", "seed")
        return " ".join([self.kind, *(f"{name}={self.pool[name]}" for name in names)])


def kinds_for(kind: str | None, pool: dict[str, Any]) -> list[str]:
    """The kinds that can be run here. Raises ValueError if the one asked for cannot."""
    misfits = {
        name: f"needs {x.needs}, which is not installed"
        for name, x in KINDS.items()
        if not importlib.util.find_spec(x.needs)
    }
    if pool.get("seeding") == "episode":
        misfits["vector"] = "does not go with seeding='episode'"
    if kind in misfits:
        raise ValueError(f"kind: {kind} {misfits[kind]}")
    return [kind] if kind else [name for name in KINDS if name not in misfits]


def mix(faults: int, kind: str | None, given: dict[str, Any]) -> list[Setup]:
    """Each list is gone through in turn. Their lengths are coprime, so every mixture comes up."""
    chance, kinds = random.Random(given["seed"]), kinds_for(kind, given)
    count = min(math.ceil(math.sqrt(faults) / 3), _MOST_POOLS)
    modes = ["same_step", "next_step", "disabled"]
    ways = list(itertools.product([None, max(given["num_envs"] // 3, 1)], [True, False]))
    chance.shuffle(modes)
    chance.shuffle(ways)
    turns = [kinds[k % len(kinds)] for k in range(count)]
    whole, setups = sum(KINDS[name].share for name in turns), []
    for k, name in enumerate(turns):
        batch_size, standby = ways[k % len(ways)]
        pool = {
            "autoreset": modes[k % len(modes)],
            "seeding": "stream" if name == "vector" else chance.choice(["stream", "episode"]),
            "batch_size": batch_size,
            "standby": standby,
            **given,
            "seed": episode_seed(given["seed"], 0, k) if k else given["seed"],
            "fault_reward": _FAULT_REWARD,
            "fault_budget": None,
        }
        chain = {"step_faults": 0.05, "reset_faults": 0.85 if chance.random() < _STUBBORN else 0.2}
        if name == "weiss":
            pool |= {"check_actions": True, "env_kwargs": {"max_decisions": 60}}
        elif name == "vector":
            chain |= {"step_faults": 0.1, "autoreset": pool["autoreset"]}
            pool |= {"batched": True, "env_kwargs": chain | given.get("env_kwargs", {})}
        else:
            pool["env_kwargs"] = chain | given.get("env_kwargs", {})
        setups.append(Setup(name, math.ceil(faults * KINDS[name].share / whole), pool))
    return setups
