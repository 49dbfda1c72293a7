"""The pools that a run goes through: a seeded mix of all that its flags leave open."""

import importlib.util
import itertools
import math
import pkgutil
import random
from typing import Any, NamedTuple

from envloom.shared.fingerprints import episode_seed
from envloom.stress.twins import Twin

_MOST_POOLS = 72  # six kinds, three modes, and with or without standbys and ready-first stepping
_FAULT_REWARD = -8.0  # one that no env pays
# The chances that a step and a reset fail, and the share of the faults. Under the first, episodes
# are long. Under the last, so many resets fail that some envs are left for the next step.
_RATES = [(0.03, 0.2, 0.2), (0.15, 0.4, 1), (0.15, 0.4, 1), (0.15, 0.85, 1.5)]
_SHARE_WITHOUT_STANDBY = 0.3  # where each death takes longer


class Kind(NamedTuple):
    env: str
    twin: str
    share: float  # of the faults: less where each takes more rows
    needs: str = "gymnasium"
    calm: float = 1  # times the interval between signals, where a recovery is slow


KINDS = {
    "single": Kind("envloom.server.envs.faulty:single", "twins:SingleTwin", 10),
    "vector": Kind("envloom.server.envs.faulty:vector", "twins:VectorTwin", 1),
    "turns": Kind("envloom.stress.games:turns", "twins:TurnsTwin", 4, "pettingzoo"),
    "parallel": Kind("envloom.stress.games:parallel", "twins:ParallelTwin", 2, "pettingzoo"),
    "weiss": Kind("weiss", "weiss_twin:WeissTwin", 0.15, "weiss_sim", 20),
    "outside": Kind("envloom.stress.outside_envs:holder", "", 0.8, calm=3),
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
    if pool.get("autoreset") == "disabled" or pool.get("batch_size") not in (
        None,
        pool.get("num_envs"),
    ):
        misfits["outside"] = "needs autoreset, and steps all its envs together"
    if kind in misfits:
        raise ValueError(f"kind: {kind} {misfits[kind]}")
    return [kind] if kind else [name for name in KINDS if name not in misfits]


def mix(faults: int, kind: str | None, given: dict[str, Any]) -> list[Setup]:
    """The kinds take turns, and each goes through the ways of stepping from its own first one."""
    chance, kinds = random.Random(given["seed"]), kinds_for(kind, given)
    count = min(math.ceil(math.sqrt(faults) / 3), _MOST_POOLS)
    modes = ["same_step", "next_step", "disabled"]
    ways = list(itertools.product(modes, [None, max(given["num_envs"] // 3, 1)], [True, False]))
    chance.shuffle(ways)
    pools = []
    for k in range(count):
        turn, place = divmod(k, len(kinds))
        name, (mode, batch_size, standby) = kinds[place], ways[(turn + 2 * place) % len(ways)]
        pool = {
            "autoreset": mode,
            "seeding": "stream" if name == "vector" else chance.choice(["stream", "episode"]),
            "batch_size": batch_size,
            "standby": standby,
            **given,
            "seed": episode_seed(given["seed"], 0, k) if k else given["seed"],
            "fault_reward": _FAULT_REWARD,
            "fault_budget": None,
        }
        in_step, in_reset, share = chance.choice(_RATES)
        chain = {"step_faults": in_step, "reset_faults": in_reset, **given.get("env_kwargs", {})}
        if name == "weiss":
            pool |= {"check_actions": True, "env_kwargs": {"max_decisions": 60}}
        elif name == "outside":
            mode = "same_step" if pool["autoreset"] == "disabled" else pool["autoreset"]
            pool |= {"autoreset": mode, "batch_size": None}
        else:  # no rehearsal could show a capture whole, since the planted faults would end it
            pool |= {"env_kwargs": chain, "state_by": "capture"}
        if name == "vector":
            pool |= {"batched": True, "env_kwargs": {**chain, "autoreset": pool["autoreset"]}}
        share *= KINDS[name].share * (1 if pool["standby"] else _SHARE_WITHOUT_STANDBY)
        pools.append((name, share, pool))
    whole = sum(share for _, share, _ in pools)
    return [Setup(name, math.ceil(faults * share / whole), pool) for name, share, pool in pools]
