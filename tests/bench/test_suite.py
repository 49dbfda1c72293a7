import dataclasses
import inspect

import gymnasium
import numpy as np
import psutil
import pytest

from envloom.bench.actions import draw_actions
from envloom.bench.contestants import ENTRANTS
from envloom.bench.contestants.bare_loop import bare_loop
from envloom.bench.suite import run_workload
from envloom.bench.workloads import WORKLOADS, Workload
from envloom.shared.spaces.leaves import map_tree
from tests.bench.test_driver import still_running


class Recorder(gymnasium.Env):
    """Ends on every third step, and notes what it is asked to do."""

    observation_space = gymnasium.spaces.Discrete(4)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, note):
        self.note = note

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.note("reset")
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.note(type(action))
        self.steps += 1
        return self.steps, 0.0, self.steps == 3, False, {}


def test_the_limit_asks_of_an_env_just_what_sync_vector_env_does(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Recorder-v0", Recorder)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    bare, sync = [], []
    step = bare_loop(Workload("", spec.id, 2, env_kwargs={"note": bare.append}), range(2))
    envs = gymnasium.make_vec(
        spec.id, 2, "sync", {"autoreset_mode": "SameStep"}, note=lambda what: sync.append(what)
    )
    envs.reset(seed=0)
    for _ in range(7):
        assert step() == 2
        envs.step(envs.action_space.sample())
    assert bare == sync


def test_the_limit_skips_the_passive_checkers_and_no_other_wrapper(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Recorder-v0", Recorder, max_episode_steps=9)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    layers = []

    def note(what):
        callers = (call.frame.f_locals.get("self") for call in inspect.stack(0))
        layers[:] = [type(each).__name__ for each in callers if isinstance(each, gymnasium.Env)]

    wrappers = ("gymnasium.wrappers:RecordEpisodeStatistics",)
    bare_loop(Workload("", spec.id, 1, wrappers, {"note": note}), range(1))()
    assert set(layers) == {"Recorder", "TimeLimit", "RecordEpisodeStatistics"}


def test_nested_actions_are_cut_to_the_rows_that_are_ready():
    spaces = gymnasium.spaces
    space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Tuple([spaces.Box(0, 1, (2,))]))
    actions = draw_actions(space, 4096)[0]
    cut = map_tree(lambda part: part[:3], actions)
    np.testing.assert_array_equal(cut["a"], actions["a"][:3])
    assert cut["b"][0].shape == (3, 2)


def test_a_run_scores_who_can_play_explains_who_cannot_and_leaves_no_process(monkeypatch):
    absent = dataclasses.replace(ENTRANTS["pufferlib"], module="no_such_library")
    monkeypatch.setitem(ENTRANTS, "pufferlib", absent)
    monkeypatch.setattr("envloom.bench.contestants.MOST_PROCESSES", 3)
    workload = dataclasses.replace(WORKLOADS["uneven-16"], num_envs=8)
    names = ["envloom-ready-first", "gymnasium-sync", "gymnasium-async", "pufferlib"]
    before, seen = set(psutil.Process().children(recursive=True)), set()

    def note_processes():
        seen.update(set(psutil.Process().children(recursive=True)) - before)

    result = run_workload(workload, names, rounds=1, seconds=0.01, on_round=note_processes)
    outcomes = list(result.outcomes.values())
    assert [outcome.status for outcome in outcomes] == ["ok", "ok", "not run", "missing"], outcomes
    assert [outcome.score is not None for outcome in outcomes] == [True, True, False, False]
    assert len(seen) > 16
    assert not still_running(seen)


@pytest.mark.parametrize("cores", [1, 2, 3, 12, 64])
@pytest.mark.parametrize("name", [name for name in WORKLOADS if not WORKLOADS[name].batched])
def test_pufferlib_is_offered_only_shapes_that_it_accepts(name, cores):
    workload = WORKLOADS[name]
    for build in ENTRANTS["pufferlib"].enter(workload, cores).values():
        _, workers, batch = build.args
        assert workload.num_envs % workers == 0
        assert batch % (workload.num_envs // workers) == 0


def test_native_engines_are_tried_whole_and_in_groups_where_there_are_any():
    enter = ENTRANTS["envloom-native"].enter
    assert "no native version" in enter(WORKLOADS["hopper-16"], 2)
    grouped = enter(WORKLOADS["cartpole-64"], 2)["batched=True, groups=2"]
    assert grouped.args[0].batched and grouped.keywords == {"groups": 2}
    hosted = WORKLOADS["atari-16"].in_envpool()
    assert (hosted.env, hosted.wrappers) == ("envpool/Breakout-v5", ())
    assert hosted.env_kwargs == {"repeat_action_probability": 0.25, "use_fire_reset": False}


def test_envpool_has_no_stand_in_for_our_own_env():
    assert "no version" in ENTRANTS["envpool"].enter(WORKLOADS["uneven-16"], 2)
