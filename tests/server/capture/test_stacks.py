"""Real stacks go on exactly from a captured state."""

import gymnasium as gym
import numpy as np
import pytest

from envloom import StateError
from envloom.diagnosis.replay.state_source import loader_source
from envloom.server.capture import Capturer, layers_of, load_state
from envloom.server.instances.env_handle import EnvHandle
from tests.server.capture.stacks import (
    LIMIT,
    STACKS,
    breakout,
    carried,
    cartpole,
    lost,
    mujoco,
    plain,
    play,
    used,
)
from tests.support import ROOT, run_python


@pytest.mark.parametrize("name", STACKS)
def test_a_new_env_and_a_used_one_go_on_as_the_source(name):
    env, target, state = carried(STACKS[name], 57)
    assert not lost(state)
    assert b"envloom.server.capture" not in state.data
    truth = play(env, 100)
    assert play(target, 100) == truth
    load_state(target, state)
    assert play(target, 100) == truth


@pytest.mark.parametrize("name", ["cartpole", "ant", "minigrid", "sync-vector"])
def test_capturing_at_every_moment_disturbs_nothing(name):
    env, twin, target = (STACKS[name]() for _ in range(3))
    capturer = Capturer(env)
    load_state(target, capturer.capture(limit=LIMIT))
    assert vars(layers_of(env)[-1]).get("_np_random") is None
    assert plain(env.reset(seed=3)) == plain(twin.reset(seed=3)) == plain(target.reset(seed=3))
    for step in range(45):
        load_state(target, capturer.capture(limit=LIMIT))
        assert play(env, 1, step) == play(twin, 1, step) == play(target, 1, step)


def test_the_loader_alone_loads_in_a_process_without_envloom(tmp_path):
    env, capturer = used(STACKS["hopper"])
    state = capturer.capture(limit=LIMIT)
    (tmp_path / "state").write_bytes(state.data)
    code = f"""
import gymnasium as gym
from gymnasium.wrappers import ClipAction, NormalizeObservation, NormalizeReward
env = gym.wrappers.RecordEpisodeStatistics(gym.make("Hopper-v5", max_episode_steps=40))
env = NormalizeReward(NormalizeObservation(ClipAction(env)))
plan(env, {state.layers}, open("state", "rb").read(), True, False, ({{}}, {{}}, {{}}))()
print([(env.step(np.ones(3))[1], env.reset()[0].tolist()) for _ in range(3)])
assert "envloom" not in sys.modules
"""
    ran = run_python(loader_source() + code, cwd=tmp_path)
    truth = [(env.step(np.ones(3))[1], env.reset()[0].tolist()) for _ in range(3)]
    assert ran.stdout.strip() == str(truth), ran.stderr


def test_a_scripts_classes_are_neither_doubled_nor_rewritten_in_another_process(tmp_path):
    code = f"""
        import os, pickle, gymnasium as gym
        from envloom.server.capture import Capturer, load_state
        class Tally:
            n = 0
            def label(self): return LABEL
        class Counting(gym.Wrapper):
            def reset(self, **kwargs):
                self.tally, self.again = Tally(), self.reset
                return self.env.reset(**kwargs)
        env, label, path = Counting(gym.make("CartPole-v1")), Tally.label, {str(tmp_path / "s")!r}
        capturer, LABEL = Capturer(env), "second" if os.path.exists(path) else "first"
        if LABEL == "first":
            env.reset(); env.tally.n = 7
            open(path, "wb").write(pickle.dumps(capturer.capture(limit=1 << 20)))
        load_state(env, pickle.loads(open(path, "rb").read()))
        assert type(env.tally) is Tally and Tally.label is label and env.again == env.reset
        print(env.tally.n, env.tally.label())
    """
    for expected in "7 first\n", "7 second\n":
        ran = run_python(code, cwd=ROOT)
        assert ran.stdout == expected, ran.stderr


def test_atari_keeps_its_screen_and_the_action_that_sticks():
    env, capturer = used(breakout)
    target = breakout()
    target.reset(seed=9)
    for turn in range(40):  # by ALE's own clone_state, about one in six of these diverges
        env.step(2 + turn % 2)
        load_state(target, capturer.capture(limit=LIMIT))
        assert plain(target.unwrapped.ale.getScreenRGB()) == plain(env.unwrapped.ale.getScreenRGB())
        for _ in range(3):
            assert plain(target.step(0)) == plain(env.step(0))
        assert plain(target.unwrapped.ale.getRAM()) == plain(env.unwrapped.ale.getRAM())
    with pytest.raises(StateError, match=r"AtariEnv\.ale: it runs another game"):
        load_state(gym.make("ALE/Pong-v5"), capturer.capture(limit=LIMIT))
    steady = gym.make("ALE/Breakout-v5", frameskip=1, repeat_action_probability=0.0)
    with pytest.raises(StateError, match=r"repeat_action_probability=0\.25"):
        load_state(steady, capturer.capture(limit=LIMIT))


def test_ales_vector_env_says_that_it_cannot_be_captured():
    pytest.importorskip("ale_py")
    state = Capturer(gym.make_vec("ALE/Breakout-v5", 1)).capture(limit=LIMIT)
    assert list(lost(state)) == ["AtariVectorEnv.ale"]


def test_mujoco_keeps_a_changed_model_its_contacts_and_views_of_its_memory():
    env, capturer = used(STACKS["ant"], 25)
    model, data = env.unwrapped.model, env.unwrapped.data
    small = len(capturer.capture(limit=LIMIT).data)
    model.body_mass[1] *= 3
    texture = "tex_data" if hasattr(model, "tex_data") else "tex_rgb"  # in older releases
    model.opt.gravity[2], model.opt.timestep, getattr(model, texture)[5] = -15, 0.008, 77
    env.height, env.torso = data.qpos[2:3], data.body("torso").xpos
    while not data.ncon:
        play(env, 1)
    load_state(target := STACKS["ant"](), capturer.capture(limit=LIMIT))
    assert small < 64_000 and getattr(target.unwrapped.model, texture)[5] == 77
    assert plain(target.unwrapped.data.contact.pos) == plain(data.contact.pos)
    assert play(target, 60) == play(env, 60)
    assert target.height == env.height and plain(target.torso) == plain(env.torso)
    with pytest.raises(StateError, match="layer 7 is AntEnv in the state, but HopperEnv"):
        load_state(mujoco("Hopper-v5"), capturer.capture(limit=LIMIT))


def test_mujoco_takes_a_used_model_back_to_its_textures_and_lights():
    (env, capturer), (painted, _painteds) = used(STACKS["hopper"]), used(STACKS["hopper"])
    models = env.unwrapped.model, painted.unwrapped.model
    models[1].tex_data[:], models[1].vis.headlight.ambient[:] = 7, 0.75
    load_state(painted, capturer.capture(limit=LIMIT))
    assert np.array_equal(models[0].tex_data, models[1].tex_data)
    assert models[1].vis.headlight.ambient[0] == models[0].vis.headlight.ambient[0] != 0.75


class Boxes(gym.Env):
    """A slider runs into a stack of boxes that have gone to sleep."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.mujoco = mujoco = pytest.importorskip("mujoco")
        box = '<body pos="0.5 0 {}"><freejoint/><geom type="box" size=".1 .1 .1"/></body>'
        self.model = mujoco.MjModel.from_xml_string(
            f"""<mujoco><option><flag sleep="enable"/></option><worldbody>
            <geom type="plane" size="4 4 1"/>{box.format(0.1)}{box.format(0.3)}
            <body pos="0 0 .1"><joint type="slide" axis="1 0 0"/><geom size=".08"/></body>
            </worldbody></mujoco>"""
        )
        self.data = mujoco.MjData(self.model)

    def reset(self, *, seed=None, options=None):
        return self.data.qpos.copy(), {}

    def step(self, action):
        self.data.qfrc_applied[-1] = 0.5
        self.mujoco.mj_step(self.model, self.data, 10)
        return self.data.qpos.copy(), 0.0, False, False, {}


def test_mujoco_keeps_bodies_asleep():
    env, target, _ = carried(Boxes, 40)
    assert env.data.ntree_awake < env.model.ntree
    assert play(target, 120) == play(env, 120)


@pytest.mark.parametrize("target_is_used", [False, True])
def test_box2d_goes_on_from_an_episodes_end(target_is_used):
    pytest.importorskip("Box2D")

    def make():
        return gym.wrappers.NormalizeObservation(gym.make("LunarLander-v3"))

    env, capturer = used(make)
    play(env, 1000, until_end=True)
    state = capturer.capture(limit=LIMIT)
    assert state.holds_box2d
    assert "Box2D" in lost(state)["LunarLander.world"]
    load_state(target := used(make, seed=5)[0] if target_is_used else make(), state)
    assert plain(target.reset()) == plain(env.reset())
    assert play(target, 250) == play(env, 250)


@pytest.mark.parametrize("planted_in_source", [False, True])
def test_the_methods_that_the_pool_plants_are_left_alone(planted_in_source):
    env, capturer = used(cartpole)
    target = cartpole()
    EnvHandle(env if planted_in_source else target)
    before = [vars(layer).get("step") for layer in layers_of(target)]
    load_state(target, capturer.capture(limit=LIMIT))
    assert [vars(layer).get("step") for layer in layers_of(target)] == before
    assert play(target, 60) == play(env, 60)
