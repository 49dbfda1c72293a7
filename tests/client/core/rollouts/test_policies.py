"""A worker's policy reads the user's code and data as they are in the learner at the call."""

import gc
import importlib
import random
import sys
import textwrap
import threading
import weakref

import numpy as np
import pytest

import envloom
from envloom.client.core.rollouts.policies import LoadedPolicy, pack
from tests.support import serving
from tests.support.inline_pools import closing_inline_pools, inline  # noqa: F401

SETTINGS = """
import threading
import numpy as np
value, table, lock = 1.0, np.ones(1), threading.Lock()
def read():
    return value
"""
HEAD = """
import abc, dataclasses, enum, functools, importlib, sys, typing
import numpy as np
import mine.settings
from mine import settings
from mine.settings import read
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Makes the user's package `mine`, with this as `mine.agent`."""

    def write(source):
        (tmp_path / "mine").mkdir()
        (tmp_path / "mine/__init__.py").touch()
        (tmp_path / "mine/settings.py").write_text(SETTINGS)
        (tmp_path / "mine/agent.py").write_text(HEAD + textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("mine.agent")

    yield write
    for name in [x for x in sys.modules if x.partition(".")[0] == "mine"]:
        del sys.modules[name]


def sent(policy, loaded=None):
    _, structure, weights = pack(policy)
    loaded = loaded or LoadedPolicy()
    weights = np.concatenate([np.empty(0, np.uint8), *weights])
    loaded.load(np.frombuffer(structure, np.uint8), weights)
    return loaded.function


WAYS = {
    "attribute": "policy = lambda: settings.value",
    "package": "policy = lambda: mine.settings.table[0]",
    "helper": "policy = lambda: [read() for _ in 'x'][0]",
    "default": "def policy(of=settings): return of.table[0]",
    "computed": "def policy(name='elbat'): return getattr(settings, name[::-1], [0])[0]",
    "vars": "policy = functools.partial(lambda of, name: vars(of).get(name), settings, 'value')",
    "globals": "def policy(name='daer'): return globals()[name[::-1]]()",
    "import": "def policy():\n from .settings import table\n return table[0]",
    "import_whole": "def policy():\n import mine.settings as s\n return s.table[0]",
    "import_module": "policy = lambda: importlib.import_module('mine.settings').table[0]",
    "sys_modules": "policy = lambda: sys.modules[__name__].settings.table[0]",
    "cache": "@functools.cache\ndef policy(): return settings.value",
    "decorator": "@np.errstate(all='ignore')\ndef policy(): return read()",
    "dispatch": """
        @functools.singledispatch
        def of(x): return 0
        of.register(int, lambda x: read())
        policy = lambda: of(1)
    """,
    "classes": """
        T = typing.TypeVar("T")
        class Base(abc.ABC, typing.Generic[T]):
            def __init_subclass__(cls, *, kind): cls.kind = kind
            @abc.abstractmethod
            def __call__(self): return self.own * self.scale()
            @functools.cached_property
            def own(self): return read()
            def learn(self): settings.lock.acquire()
        Base.register(str)
        class Child(Base[int], kind=1):
            scale = classmethod(lambda cls: cls.kind * isinstance("", Base))
            def __call__(self): return super().__call__()
        policy = Child()
    """,
    "records": """
        class Mode(enum.IntEnum):
            ON = 1
            def of(self): return read() * self
        class Pair(typing.NamedTuple):
            mode: Mode
        class Row(typing.TypedDict):
            pair: Pair
        @dataclasses.dataclass(frozen=True, slots=True)
        class Policy:
            row: Row
            more: list = dataclasses.field(default_factory=list)
            def __call__(self):
                (mode,) = dataclasses.replace(self).row["pair"]
                return mode.of() * (mode is Mode(1) is Mode.ON) * (Policy(self.row) == self)
        policy = Policy(Row(pair=Pair(Mode.ON)))
    """,
    "setstate": """
        FACTORS = {"one": 1}
        class Agent:
            def __getstate__(self): return {"saved": 1}
            def __setstate__(self, state): self.value = FACTORS["one"] * settings.table[0]
            def again(self): return agent
        agent = Agent()
        policy = lambda: agent.again().value
    """,
}


@pytest.mark.parametrize("source", WAYS.values(), ids=WAYS)
def test_each_way_to_a_global_finds_its_value_at_the_call(write, source):
    agent = write(source)
    for value in 2.0, 3.0:
        agent.settings.value = agent.settings.table[0] = value
        policy = sent(agent.policy)
        agent.settings.value = agent.settings.table[0] = -1.0
        assert policy() == value


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def policy():\n with settings.lock: pass", "mine.settings.lock cannot be sent.*Make it"),
        ("class A: lock = settings.lock\npolicy = lambda: A.lock", "A.lock cannot be sent"),
        ("policy = functools.partial(lambda m, x: getattr(m, x)[0], settings, 'table')", "names"),
        ("policy = lambda: importlib.import_module('enim'[::-1]).x", "at the top"),
    ],
)
def test_what_was_not_sent_is_refused_where_it_is_used(write, source, words):
    policy = sent(write(source).policy)
    with pytest.raises(TypeError, match=words):
        policy()


def test_a_package_that_was_installed_into_a_folder_is_a_library(write, tmp_path):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/RECORD").write_text("mine/settings.py,,")
    agent = write("policy = lambda: read")
    assert sent(agent.policy) is not agent.policy and sent(agent.policy)() is agent.read


def test_a_server_needs_none_of_its_learners_modules(write):
    with serving("CartPole-v1", "-n", 1), envloom.connect("test") as pool:
        agent = write("policy = lambda batch, rng: [int(read())]")
        pool.reset()
        for value in 1, 0:
            agent.settings.value = value
            assert pool.rollout(agent.policy, 1).actions.item() == value


def test_a_closure_that_cannot_be_sent_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"policy: lock, which .* holds, cannot be sent"):
        pack(lambda: lock)


def test_the_last_policys_weights_are_freed_without_a_collection(write):
    agent = write("class A:\n w = np.ones(3)\n def __call__(self): return A.w, settings.table")
    loaded = LoadedPolicy()
    gc.disable()
    try:
        arrays = list(map(weakref.ref, sent(agent.A(), loaded)()))
        assert all(x() is not None for x in arrays)
        sent(len, loaded)
        assert all(x() is None for x in arrays)
    finally:
        gc.enable()


SHARED = """
    import gymnasium
    from random import random
    class Phase(enum.Enum):
        EARLY = "early"
    class Mistake(Exception): pass
    class Counting(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(99)
        steps = 0
        def reset(self, *, seed=None, options=None):
            return 0, {"phase": Phase.EARLY}
        def step(self, action):
            Counting.steps += 1
            return Counting.steps, settings.value, False, False, {"phase": Phase.EARLY}
    def policy(batch, rng):
        if settings.value < 0:
            raise Mistake
        Counting.steps += 10
        settings.value += 1
        seen = [Counting.steps, settings.value, batch.infos[0]["phase"] is Phase.EARLY, random()]
        return [0], {"seen": np.array([seen])}
"""


def test_a_generator_that_a_policy_turns_to_only_later_does_not_repeat_itself():
    def policy(batch, rng):
        late = np.random.random() if batch.episode_length[0] else 0
        return [0], {"drawn": np.array([[random.random(), late]])}

    with envloom.make("CartPole-v1", 1, start_method="inline") as pool:
        pool.reset()
        drawn = pool.rollout(policy, 5).extras["drawn"]
    assert len(np.unique(drawn)) == 10


@pytest.mark.parametrize("start_method", ["template", "fork"])
def test_a_policy_and_the_envs_do_not_disturb_each_other(write, start_method):
    agent = write(SHARED)
    with envloom.make(agent.Counting, 1, start_method=start_method) as pool:
        pool.reset()
        for k, value in enumerate([5, 5, 7]):
            agent.Counting.steps = agent.settings.value = value
            rollout = pool.rollout(agent.policy, 2)
            seen = rollout.extras["seen"][:, 0]
            assert seen[:, :3].tolist() == [[value + 10, value + 1, 1], [value + 20, value + 2, 1]]
            assert rollout.next_obs[:, 0].tolist() == [2 * k + 1, 2 * k + 2]
            assert rollout.rewards.tolist() == [[1], [1]]
        agent.settings.value = -1
        with pytest.raises(agent.Mistake):
            pool.rollout(agent.policy, 2)


def test_inline_the_learners_values_stay_and_global_generators_go_on(write):
    agent = write(SHARED)
    with inline("CartPole-v1", 1) as pool:
        pool.reset()

        def policy(batch, rng):
            agent.settings.value += 1
            return [0], {"draw": np.array([agent.random()])}

        draws = [pool.rollout(policy, 1).extras["draw"].item() for _ in range(3)]
    assert len(set(draws)) == 3 and agent.settings.value == 1


def test_tensors_behind_setstate_and_conversions_are_current():
    torch = pytest.importorskip("torch")

    class Rebuilt:
        def __init__(self):
            self.net = torch.nn.Linear(1, 1)

        def __getstate__(self):
            return self.net.state_dict()

        def __setstate__(self, state):
            self.__init__()
            self.net.load_state_dict(state)

        @torch.no_grad()
        def __call__(self, batch, rng):
            return [0], {"bias": self.net.double().bias}

    policy = Rebuilt()
    with inline("CartPole-v1", 1) as pool:
        pool.reset()
        for value in 1.0, 2.0:
            policy.net.bias.data.fill_(value)
            before = torch.get_rng_state()
            assert pool.rollout(policy, 1).extras["bias"].item() == value
            assert torch.equal(before, torch.get_rng_state())
