"""What is captured, what is left out, and that the state says so."""

import ctypes
import pickle
import socket
import threading
import types

import gymnasium as gym
import numpy as np
import pytest

from envloom import StateError
from envloom.server.capture import Capturer, load_state
from tests.server.capture.stacks import LIMIT, carried, cartpole, left_out, lost, play, used


class Holding(gym.Wrapper):
    def __init__(self, env=None, **attributes):
        super().__init__(env or gym.make("CartPole-v1"))
        vars(self).update(attributes)


def moved(make, change, limit=LIMIT):
    env, capturer = used(make, 5)
    change(env)
    state = capturer.capture(limit=limit)
    load_state(target := make(), state)
    return target, state


def test_another_stack_is_refused_before_anything_changes():
    state = carried(cartpole)[2]

    def make():
        return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))

    target, twin = used(make)[0], used(make)[0]
    with pytest.raises(StateError, match="layer 1 is NormalizeReward in the state, but TimeLimit"):
        load_state(target, state)
    assert play(target, 50) == play(twin, 50)


def test_aliases_and_views_hold_within_and_between_layers():
    def change(env):
        env.a = env.env.b = {"core": env.unwrapped}
        env.rng, env.whole = env.unwrapped.np_random, np.arange(6.0)
        env.env.part = env.whole[4:1:-1]

    target, _ = moved(lambda: Holding(Holding()), change)
    assert target.a is target.env.b and target.a["core"] is target.unwrapped
    assert target.rng is target.unwrapped.np_random
    target.whole += 1
    assert target.env.part.tolist() == [5, 4, 3]


def test_a_closure_stays_the_targets_own_but_gets_its_cells():
    def make():
        total, seen = 0.0, []

        def shape(reward, log=[]):  # noqa: B006
            nonlocal total
            total += reward
            seen.append(reward)
            log.append(reward)
            return total + len(seen) + len(log)

        return Holding(gym.wrappers.TransformReward(gym.make("CartPole-v1"), shape), seen=seen)

    env, capturer = used(make)
    target = make()
    own = target.env.func
    load_state(target, capturer.capture(limit=LIMIT))
    assert target.env.func is own
    assert play(target, 30) == play(env, 30) and len(target.seen) == 80


def test_a_local_class_is_the_targets_own():
    def make():
        class Item:
            pass

        class Making(Holding):
            def new(self):
                return Item()

        return Making()

    env, target, newest = make(), make(), make()
    capturer = Capturer(env)
    env.item = env.new()
    load_state(target, capturer.capture(limit=LIMIT))
    assert type(target.item) is type(target.new()) is not type(newest.new())


class Easy(gym.utils.EzPickle):
    def __init__(self):
        super().__init__()
        self.count = 0


def test_a_nested_ezpickle_keeps_its_attributes():
    target, _ = moved(
        lambda: Holding(parts=[Easy()]), lambda env: setattr(env.parts[0], "count", 4)
    )
    assert target.parts[0].count == 4


def test_a_spaces_generator_is_state_and_its_bounds_are_not():
    def make():
        return Holding(noise=gym.spaces.Dict({"x": gym.spaces.Box(0, 1, (9999,))}, seed=1))

    env, capturer = used(make)
    env.noise.sample()
    load_state(target := make(), state := capturer.capture(limit=LIMIT))
    assert (target.noise.sample()["x"] == env.noise.sample()["x"]).all()
    assert len(state.data) < 5000


def test_without_the_core_only_wrappers_are_loaded():
    def make():
        env = cartpole()
        env.unwrapped.table = {}
        return Holding(env, table=env.unwrapped.table)

    env, target, _ = carried(make, core=False)
    assert target.env.env.return_rms.var == env.env.env.return_rms.var != 1
    assert target.unwrapped.state is None and target.table is target.unwrapped.table


class Saving(Holding):
    level = 0

    def snapshot(self):
        return bytes([self.level])

    def restore(self, saved):
        self.level, self.inner_level = saved[0], getattr(self.env, "level", None)


def test_a_snapshot_covers_its_own_layer_and_inner_ones_are_restored_first():
    def make():
        inner = Saving(cartpole(), lock=threading.Lock())
        return Holding(outer := Saving(inner), snapshot=outer.snapshot, restore=outer.restore)

    env, capturer = used(make)
    env.mark, env.env.level, env.env.env.level, env.env.other = 1, 2, 3, 4
    load_state(target := make(), state := capturer.capture(limit=LIMIT))
    assert (target.mark, target.env.level, target.env.inner_level) == (1, 2, 3)
    assert not hasattr(target.env, "other") and not state.omissions
    assert play(target, 60) == play(env, 60)


class Task(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    np_random = property(lambda x: x.task.random, lambda x, new: setattr(x.task, "random", new))

    def __init__(self):
        self.task, self.t = types.SimpleNamespace(random=np.random.RandomState()), 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, self.t + self.np_random.rand(), False, False, {}

    def snapshot(self):
        return pickle.dumps(self.t)

    def restore(self, saved):
        self.t = pickle.loads(saved)


def test_a_core_with_a_snapshot_keeps_a_generator_that_lives_elsewhere():
    env, target, _ = carried(Task)
    assert play(target, 5) == play(env, 5)


def test_a_snapshot_that_raises_is_named():
    state = moved(Saving, lambda env: setattr(env, "level", 999))[1]
    assert "ValueError" in lost(state)["Saving.snapshot()"]


@pytest.mark.parametrize(
    ("resource", "complete"),
    [
        (threading.Lock, True),
        (threading.Thread, True),
        (lambda: socket.socketpair()[0], True),
        (lambda: open(__file__), False),  # noqa: SIM115
        (lambda: ctypes.pointer(ctypes.c_int()), False),
        (lambda: (x for x in range(3)), False),
    ],
)
def test_a_resource_is_named_and_costs_no_sibling(resource, complete):
    def make():
        deep = types.SimpleNamespace(items=[resource(), 0], count=0)
        return Holding(top=resource(), client=deep, steps=1)

    env, capturer = used(make)
    env.client.count = env.client.items[1] = env.steps = 9
    target = make()
    own = target.top, target.client.items[0]
    load_state(target, state := capturer.capture(limit=LIMIT))
    assert (target.top, target.client.items[0]) == own
    assert target.client.count == target.client.items[1] == target.steps == 9
    assert left_out(state) == {"Holding.top", "Holding.client.items.0"}
    assert (not lost(state)) == complete


def test_a_used_env_goes_back_to_its_own_built_values():
    def make():
        return Holding(lock=threading.Lock(), lives=3)

    target, _capturer = used(make)
    target.lives, target.extra = 1, 1
    load_state(target, carried(make)[2])
    assert target.lives == 3 and not hasattr(target, "extra")


def test_a_resource_made_later_costs_no_sibling():
    def change(env):
        env.log.parts.update(thread=[threading.Thread()], lines=2)

    target, state = moved(lambda: Holding(log=types.SimpleNamespace(parts={})), change)
    assert target.log.parts == {"lines": 2} and left_out(state) == {"Holding.log.parts.thread"}


def test_monitor_keeps_its_episodes_and_writes_to_its_own_file(tmp_path):
    monitor = pytest.importorskip("stable_baselines3.common.monitor")
    names = iter("ab")
    env, target, state = carried(lambda: monitor.Monitor(cartpole(), str(tmp_path / next(names))))
    assert not lost(state) and "Monitor.results_writer.file_handler" in left_out(state)
    assert play(target, 60) == play(env, 60)
    assert target.get_episode_rewards() == env.get_episode_rewards()
    assert len((tmp_path / "b.monitor.csv").read_text().splitlines()) > 2


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
def test_what_rendering_made_is_skipped_quietly(name):
    pytest.importorskip("pygame")
    target, state = moved(lambda: gym.make(name, render_mode="rgb_array"), lambda x: x.render())
    assert not lost(state) and target.render().any()


def test_oversize_attributes_are_told_apart():
    def make():
        loader = types.SimpleNamespace(rows=np.ones(50_000), cursor=0)
        return Holding(loader=loader, table=np.zeros(50_000), leak=[])

    def read(env):
        env.loader.cursor = 5

    def learn_and_leak(env):
        env.table[777] = 1
        env.leak += [bytes([k]) * 9000 for k in range(50)]

    target, state = moved(make, read, 100_000)
    assert not lost(state) and left_out(state) == {"Holding.loader.rows", "Holding.table"}
    assert target.loader.cursor == 5 and len(state.data) < 5000
    target, state = moved(make, learn_and_leak, 100_000)
    assert set(lost(state)) == {"Holding.table", "Holding.leak"} and target.leak == []


def test_a_video_goes_on_with_its_frames_and_its_episode_count(tmp_path):
    pytest.importorskip("moviepy")

    def make():
        env = gym.make("CartPole-v1", render_mode="rgb_array")
        return gym.wrappers.RecordVideo(env, str(tmp_path / "videos"), lambda episode: True)

    env, target, state = carried(make, 2, limit=1 << 23)
    assert not lost(state) and target.episode_id == 0
    assert np.array_equal(target.recorded_frames, env.recorded_frames) and target.recording
    env.recorded_frames = target.recorded_frames = []


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("size", [4, 400])
def test_views_stay_views_wherever_their_array_is_and_through_two_loads(order, size):
    def make():
        grid = np.zeros((size, size), order=order)
        return Holding(first=grid[1, :2], world={"all": grid}, flat=grid.reshape(-1, order=order))

    env = make()
    for _ in range(2):
        state = Capturer(env).capture(limit=1 << 23)
        load_state(env := make(), state)
        env.first += 1
    assert env.world["all"][1, :3].tolist() == [2, 2, 0] and env.flat.sum() == 4


def test_a_view_of_a_large_array_that_is_as_built_is_a_view_of_the_targets():
    def change(env):
        env.window = env.table[5:9]

    target, state = moved(lambda: Holding(table=np.arange(50_000.0)), change, 100_000)
    assert target.window.base is target.table and target.window[0] == 5 and not lost(state)


def test_a_data_frame_travels_whole_or_stays_as_built():
    pandas = pytest.importorskip("pandas")

    def make(rows):
        frame = pandas.DataFrame(
            {"x": np.arange(float(rows))}, pandas.date_range("2020", periods=rows)
        )
        return Holding(frame=frame, prices=frame["x"].to_numpy(), days=frame.index.to_numpy()[2:])

    def change(env):
        env.frame["held"] = 3

    target, state = moved(lambda: make(50), change)
    assert not state.omissions and target.frame["held"].sum() == 150 and len(target.days) == 48
    assert not lost(moved(lambda: make(20_000), lambda env: env.frame.iloc[1], 100_000)[1])


class Viewer:
    boredom = 0


def test_an_attribute_is_state_whatever_it_is_called_or_looks_like():
    def change(env):
        env.user.boredom, env.handle, env.port = 4, id(env), 5555

    target, state = moved(lambda: Holding(user=Viewer(), lock=threading.Lock(), port=5000), change)
    assert (target.user.boredom, target.port) == (4, 5555) and target.handle and not lost(state)


CLOSED = []


class Client:
    def __init__(self):
        self.calls = 0

    def __del__(self):
        CLOSED.append(id(self))


def test_an_object_with_a_finalizer_is_loaded_in_place_and_never_copied():
    env, capturer = used(lambda: Holding(client=Client()))
    env.client.calls, env.later = 3, [Client()]
    target = Holding(client=(own := Client()))
    CLOSED.clear()
    load_state(target, state := capturer.capture(limit=LIMIT))
    assert target.client is own and own.calls == 3 and id(own) not in CLOSED
    assert list(lost(state)) == ["Holding.later"]


def test_a_namespace_in_which_code_has_run_is_named():
    state = moved(lambda: Holding(names={}), lambda env: exec("def f(): return x", env.names))[1]
    assert "code has run" in lost(state)["Holding.names"]


def test_a_mapping_stays_the_targets_own(tmp_path):
    names = iter("ab")
    target, state = moved(
        lambda: Holding(counts=np.memmap(tmp_path / next(names), mode="w+", shape=2)),
        lambda env: env.counts.fill(1),
    )
    assert target.counts.filename == tmp_path / "b" and left_out(state) == {"Holding.counts"}
