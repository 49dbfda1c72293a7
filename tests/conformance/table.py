"""The shard kinds and transports. Each joins the suite with one entry here.

A transport that is `costly` runs each kind in one autoreset mode and one setup, and so does a kind
that is a `variant`. To run them all, set ENVLOOM_CONFORMANCE=full, or to the name of one transport
or kind.
"""

import contextlib
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest

import envloom
from tests.conformance.envs import Objectives, Scripted, Wide, vector
from tests.conformance.reference import FAULT_REWARD, ControlledModel, ScriptedModel, WeissModel

MODES = ("same_step", "next_step", "disabled")
SEED = 11


@dataclass(frozen=True)
class Kind:
    name: str
    env: Callable  # from the seats and the autoreset mode to `make`'s env
    options: dict = field(default_factory=dict)
    needs: str = "envloom"  # a module
    model: type = ScriptedModel  # the env of the reference loop
    rows_per_env: int = 1
    seats: int | None = None  # where the kind fixes them
    takes_turns: bool = False  # it always names a seat to act
    fails_whole: bool = False  # a fault ends every episode of the shard
    resets_itself: bool = False  # so a fault in an autoreset is a fault in its step
    seeds_every_episode: bool = False
    refuses: tuple = ()  # options
    lacks: tuple = ()  # fields
    adds_to_infos: tuple = ()
    is_wide: Callable | None = None  # under `pad`: from a row and its actor to whether it is
    has_objectives: bool = False
    variant: tuple = ()  # for a kind that runs as another does: the transports that sample it

    @property
    def scripted(self):
        return issubclass(self.model, ScriptedModel)


def game(name, seats, mode):
    return partial(getattr(importlib.import_module("tests.conformance.games"), name), seats)


def tasks(seats, mode):
    """The first worker, or node, has no env that is as wide as the pool."""
    return [partial(kind, seats) for kind in (Scripted, Scripted, Scripted, Wide)]


def controlled(seats, mode):
    return importlib.import_module("tests.conformance.dm").Controlled


PAD = {"pad": True}
SEAT_FIELDS = ("actor", "last_actor", "final_actor", "seat_rewards")
SCRIPT_FIELDS = ("infos", "final_infos", "events", "columns", "reward_components", "seat_rewards")

# fmt: off
KINDS = (
    Kind("single", lambda seats, mode: partial(Scripted, seats)),
    Kind("batched", lambda seats, mode: partial(vector, seats=seats, mode=mode), {"batched": True}, fails_whole=True, resets_itself=True, refuses=("seeding", "check_actions", "event_capacity"), lacks=("events",)),  # noqa: E501
    Kind("turns", partial(game, "Turns"), needs="pettingzoo", seats=2, takes_turns=True, adds_to_infos=("actor", "seat_rewards")),  # noqa: E501
    Kind("parallel", partial(game, "Together"), needs="pettingzoo", seats=0, rows_per_env=2, lacks=(*SEAT_FIELDS, "decision_kind")),  # noqa: E501
    Kind("weiss", lambda seats, mode: "weiss", {"env_kwargs": {"max_decisions": WeissModel.DECISIONS}, "columns": None}, needs="weiss_sim", model=WeissModel, seats=2, seeds_every_episode=True, lacks=SCRIPT_FIELDS),  # noqa: E501
    Kind("padded_tasks", tasks, PAD, adds_to_infos=("action_mask",), is_wide=lambda row, actor: row == 3, variant=("local", "ray")),  # noqa: E501
    Kind("padded_agents", partial(game, "UnlikeTogether"), PAD, needs="pettingzoo", seats=0, rows_per_env=2, lacks=(*SEAT_FIELDS, "decision_kind"), adds_to_infos=("action_mask",), is_wide=lambda row, actor: row % 2 == 1, variant=("local",)),  # noqa: E501
    Kind("padded_turns", partial(game, "UnlikeTurns"), PAD, needs="pettingzoo", seats=2, takes_turns=True, adds_to_infos=("actor", "seat_rewards", "action_mask"), is_wide=lambda row, actor: actor == 1, variant=("local",)),  # noqa: E501
    Kind("objectives", lambda seats, mode: Objectives, seats=0, has_objectives=True, lacks=("seat_rewards",), variant=("local",)),  # noqa: E501
    Kind("dm_env", controlled, needs="dm_control", model=ControlledModel, seats=0, lacks=("infos", "final_infos", "columns", "reward_components", "masks", "decision_kind", *SEAT_FIELDS), variant=("local",)),  # noqa: E501
)
# fmt: on


@contextlib.contextmanager
def on_this_machine(**options):
    yield partial(envloom.make, **options)


@contextlib.contextmanager
def on_two_raylets():
    import ray

    from benchmarks.loopback_ray import loopback_cluster

    with loopback_cluster([2, 2]) as cluster:
        ray.init(cluster.address, log_to_driver=False)
        yield partial(envloom.make_cluster, address=cluster.address)


@dataclass(frozen=True)
class Transport:
    name: str
    open: Callable  # a context manager that gives a function like `make`
    needs: str = "envloom"
    costly: bool = False
    has_nodes: bool = False
    has_workers: bool = True  # which a crash or a kill may end
    sample: tuple = ()  # if it is costly, only these kinds


def started_by(method, **traits):
    return Transport(method, partial(on_this_machine, start_method=method), costly=True, **traits)


TRANSPORTS = (
    Transport("local", on_this_machine),
    started_by("spawn", sample=("batched",)),
    started_by("fork", sample=("single",)),
    started_by("inline", sample=("single", "batched"), has_workers=False),
    Transport("ray", on_two_raylets, needs="ray", costly=True, has_nodes=True),
)

# Tests with the same setup share a pool. "plain" takes the paths of an env with no extras.
SETUPS = {
    "game": {"layout": "debug", "columns": {"score": "float32"}, "event_capacity": 8},
    "plain": {},
    "strict": {"seeding": "episode", "check_actions": True, "fault_budget": 2},
    "retiring": {"on_fault": "retire"},
}


@dataclass(frozen=True)
class Case:
    """One pool. Envs 0 and 1 share a worker and a node, and so do 2 and 3."""

    transport: Transport
    kind: Kind
    mode: str
    setup: str

    num_envs = 4
    shards = ((0, 1), (2, 3))

    def __str__(self):
        return f"{self.transport.name}-{self.kind.name}-{self.mode}-{self.setup}"

    @property
    def seats(self):
        return 2 * (self.setup == "game") if self.kind.seats is None else self.kind.seats

    @property
    def options(self):
        taken = {k: v for k, v in SETUPS[self.setup].items() if k not in self.kind.refuses}
        common = {"num_workers": 2, "seed": SEED, "fault_reward": FAULT_REWARD}
        return {**common, "fault_budget": None, "autoreset": self.mode} | taken | self.kind.options

    @property
    def fault_groups(self):
        """The envs that fail together."""
        return self.shards if self.kind.fails_whole else [(i,) for i in range(self.num_envs)]

    def failing_with(self, env):
        return next(group for group in self.fault_groups if env in group)


def all_cases():
    for transport in TRANSPORTS:
        for k, kind in enumerate(KINDS):
            full = os.environ.get("ENVLOOM_CONFORMANCE") in ("full", transport.name, kind.name)
            lean = (transport.costly or kind.variant) and not full
            if lean and kind.variant and transport.name not in kind.variant:
                continue
            if lean and transport.sample and kind.name not in transport.sample:
                continue
            modes = MODES[:2] if kind.variant else MODES  # a rollout needs one of those two
            for mode in [modes[k % len(modes)]] if lean else MODES:
                for setup in ["game"] if lean else SETUPS:
                    yield Case(transport, kind, mode, setup)


CASES = list(all_cases())


def is_asked_for(case):
    return os.environ.get("ENVLOOM_CONFORMANCE") in ("full", case.transport.name, case.kind.name)


def is_sampled(case):
    """For tests that Ray changes little in: it runs just one kind, unless it is asked for."""
    return not case.transport.has_nodes or case.kind.name == "single" or is_asked_for(case)


def is_thorough(case):
    """Every run takes just one kind on Ray, where a pool takes seconds to start."""
    return case.transport.has_nodes and case.kind.name != "single" and not is_asked_for(case)


def cases(*setups, scripted=True, where=lambda case: True):
    """Run a test in each case of these setups. With `scripted=False`, for every kind."""
    chosen = []
    for case in CASES:
        if scripted and case.kind.variant and case.transport.has_nodes:
            continue  # nodes differ from workers only in how they come to the pool's spaces
        if case.setup in setups and (case.kind.scripted or not scripted) and where(case):
            needs = case.kind.needs, case.transport.needs
            missing = [name for name in needs if not importlib.util.find_spec(name)]
            marks = [pytest.mark.skipif(bool(missing), reason=f"needs {missing}")]
            if is_thorough(case):
                marks.append(pytest.mark.thorough)
            chosen.append(pytest.param(case, id=str(case), marks=marks))
    return pytest.mark.parametrize("case", chosen)
