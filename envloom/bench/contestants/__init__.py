"""Who runs on a workload, at which settings, and why the others do not."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from envloom.bench.contestants import ours, peers
from envloom.bench.contestants.polling import polling
from envloom.bench.driver import Build
from envloom.bench.workloads import Workload
from envloom.shared.system import LINUX

#: Past this many envs, a library that needs a process for each is not run.
MOST_PROCESSES = 256

READY_FIRST_BATCH = 4

BASELINE = "polling"

#: The settings to try, each under its description.
Candidates = dict[str, Build]


@dataclass(frozen=True)
class Entrant:
    title: str
    #: From a workload and a number of cores: the candidates, or the reason that there are none.
    enter: Callable[[Workload, int], Candidates | str]
    module: str = "envloom"

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None


def _envloom(workload: Workload, cores: int) -> Candidates:
    settings = "a worker per env" if workload.waits else "defaults"
    return {"batched=True" if workload.batched else settings: partial(ours.native, workload)}


def _ready_first(workload: Workload, cores: int) -> Candidates | str:
    if not workload.waits:
        return "no stragglers to skip"
    build = partial(ours.native, workload, batch_size=READY_FIRST_BATCH)
    return {f"a worker per env, batch_size={READY_FIRST_BATCH}": build}


def _on_an_engine(workload: Workload, cores: int) -> Candidates | str:
    """Offers EnvPool's version and Gymnasium's NumPy CartPole, each whole and in two groups."""
    versions = {}
    if workload.envpool and importlib.util.find_spec("envpool"):
        versions['"envpool/..."'] = workload.in_envpool()
    if workload.env == "CartPole-v1" and not workload.batched:
        versions["batched=True"] = replace(workload, batched=True)
    candidates: Candidates = {}
    for name, version in versions.items():
        candidates[name] = partial(ours.native, version)
        candidates[f"{name}, groups=2"] = partial(ours.native, version, groups=2)
    return candidates or "no native version is installed"


def _polling(workload: Workload, cores: int) -> Candidates | str:
    if workload.batched:
        return "does not step batched envs"
    if not LINUX:
        return "needs Linux"
    return {"a barrier and nothing else": partial(polling, workload, workload.processes(cores))}


def _own_vector_env(workload: Workload, cores: int) -> Candidates | str:
    if not workload.batched:
        return "is for batched envs"
    if "num_threads" in workload.env_kwargs:
        return {f"num_threads={cores}": partial(peers.own_vector_env, workload, num_threads=cores)}
    return {"one process": partial(peers.own_vector_env, workload)}


def _fixed(
    build: Callable, settings: str, process_per_env: bool = False
) -> Callable[[Workload, int], Candidates | str]:
    """An entrant with one way to step envs one by one."""

    def enter(workload: Workload, cores: int) -> Candidates | str:
        if workload.batched:
            return "does not step batched envs"
        if process_per_env and workload.num_envs > MOST_PROCESSES:
            return "would need a process per env"
        return {settings: partial(build, workload)}

    return enter


def _shaped(build: Callable, name: str, shapes: list[tuple[int, int]]) -> Candidates:
    return {f"{name}={n}, batch_size={batch}": partial(build, n, batch) for n, batch in shapes}


def _pufferlib(workload: Workload, cores: int) -> Candidates | str:
    if workload.batched:
        return "does not step batched envs"
    count = workload.num_envs
    if workload.waits:
        # Its workers spin while they wait, so fewer than one per env may do better.
        shapes = [(count, count), *((count // per, READY_FIRST_BATCH) for per in (1, 2, 4))]
    else:
        # Its learner spins, so it may do best with a core left free, or with two groups of
        # envs that alternate. It needs shards of equal size.
        def fit(workers: int) -> int:
            return max(n for n in range(1, max(workers, 1) + 1) if count % n == 0)

        shapes = [(fit(workers), count) for workers in (1, cores - 1, cores)]
        shapes += [(fit(n), count // 2) for n in (cores, 2 * cores) if fit(n) % 2 == 0]
    return _shaped(partial(peers.pufferlib, workload), "num_workers", shapes)


def _envpool(workload: Workload, cores: int) -> Candidates | str:
    if workload.envpool is None:
        return "has no version of this env"
    count = workload.num_envs
    shapes = [(cores, count), (cores, count // 2)]
    if workload.env == "CartPole-v1":
        shapes.append((1, count))  # Steps this cheap can cost less than handing them out.
    return _shaped(partial(peers.envpool, workload), "num_threads", shapes)


# Each adapter is in the autoreset mode that its library's own vector envs default to.
_AS_GYMNASIUM = partial(ours.adapted, "as_gymnasium", "next_step")
_AS_SB3 = partial(ours.adapted, "as_sb3", "same_step")
_SYNC = partial(peers.gymnasium_vector, SyncVectorEnv)
_ASYNC = partial(peers.gymnasium_vector, partial(AsyncVectorEnv, context="fork"))

OURS = {
    "envloom": Entrant("envloom", _envloom),
    "envloom-ready-first": Entrant("envloom, ready-first", _ready_first),
}
PEERS = {
    BASELINE: Entrant("polling baseline", _polling),
    "envloom-native": Entrant("envloom, native engine", _on_an_engine),
    "envloom-gymnasium": Entrant(
        "envloom as Gymnasium", _fixed(_AS_GYMNASIUM, "autoreset=next_step")
    ),
    "envloom-sb3": Entrant(
        "envloom as SB3", _fixed(_AS_SB3, "autoreset=same_step"), "stable_baselines3"
    ),
    "gymnasium-sync": Entrant("Gymnasium sync", _fixed(_SYNC, "copy=False")),
    "gymnasium-async": Entrant(
        "Gymnasium async", _fixed(_ASYNC, "shared memory, copy=False, fork", process_per_env=True)
    ),
    "own-vector-env": Entrant("the env's own vector env", _own_vector_env),
    "sb3": Entrant(
        "SB3 subprocess",
        _fixed(peers.sb3_subprocess, "fork", process_per_env=True),
        "stable_baselines3",
    ),
    "pufferlib": Entrant("PufferLib", _pufferlib, "pufferlib"),
    "envpool": Entrant("EnvPool (C++ envs)", _envpool, "envpool"),
}
ENTRANTS = OURS | PEERS
