import copy
import functools
import multiprocessing
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import (
    AlreadyPendingCallError,
    ClosedEnvironmentError,
    NoAsyncCallError,
    ResetNeeded,
)
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as vector_wrappers

import envloom
from envloom import Status
from tests.support import alive, wait_until
from tests.support.learner_envs import Counter, Generated, as_plain, assert_same, generated_space

GO, RAISE, CRASH, WAIT = range(4)


def both(ours, theirs, method, *args, **kwargs):
    """Make one call on each, and return the reference's result if they agree."""
    results = [getattr(x, method)(*args, **copy.deepcopy(kwargs)) for x in (ours, theirs)]
    assert_same(*results, where=method)
    return results[1]


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.thorough_cases("[6-8]")
def test_it_agrees_with_sync_vector_env_on_generated_spaces_and_calls(seed):
    rng = np.random.default_rng(seed)
    mode = list(AutoresetMode)[seed % 3]
    shapes = [generated_space(rng, seed // 3, opaque=seed >= 6) for _ in range(2)]
    infos = ("numbers", "mixed")[seed % 2]
    env_fns = [lambda: gymnasium.Wrapper(Generated(*copy.deepcopy(shapes), infos))] * 4
    theirs = SyncVectorEnv(env_fns, autoreset_mode=mode)
    with envloom.VectorEnv(env_fns, autoreset_mode=mode, num_workers=3) as ours:
        for name in ("observation_space", "action_space"):
            assert getattr(ours, name) == getattr(theirs, name)
            assert getattr(ours, f"single_{name}") == getattr(theirs, f"single_{name}")
        assert (ours.metadata, ours.render_mode) == (theirs.metadata, theirs.render_mode)
        theirs.action_space.seed(seed)
        both(ours, theirs, "reset", seed=seed)
        for move in rng.integers(30, size=160):
            if move == 0:
                both(ours, theirs, "reset", seed=[7, None, 0, None], options={"level": 2})
                both(ours, theirs, "get_attr", "last_options")
            elif move == 1:
                both(ours, theirs, "reset")
            elif move == 2:
                mask = rng.permutation([True, False, True, False])
                both(ours, theirs, "reset", seed=3, options={"reset_mask": mask, "level": 1})
                both(ours, theirs, "get_attr", "last_options")
            elif move == 3:
                both(ours, theirs, "set_attr", "bonus", rng.random(4).tolist())
            elif move == 4:
                both(ours, theirs, "set_attr", "bonus", rng.random())
            elif move == 5:
                both(ours, theirs, "call", "scaled", 3, env_ids=2)
                assert ours.np_random_seed == theirs.np_random_seed
            elif move == 6:
                both(ours, theirs, "render")
                both(ours, theirs, "get_attr", "render")
            elif move == 7:
                assert as_plain(ours.call("last_action")) == as_plain(theirs.call("last_action"))
            else:
                *_, terminated, truncated, _ = both(
                    ours, theirs, "step", theirs.action_space.sample()
                )
                ended = terminated | truncated
                if mode is AutoresetMode.DISABLED and ended.any():
                    both(ours, theirs, "reset", options={"reset_mask": ended})


@pytest.mark.parametrize(
    ("env_id", "mode"),
    [("Hopper-v5", AutoresetMode.SAME_STEP), ("ale_py:ALE/Pong-v5", AutoresetMode.NEXT_STEP)],
)
def test_make_vec_agrees_with_gymnasiums_on_real_envs(env_id, mode):
    arguments = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 15}
    theirs = gymnasium.make_vec(env_id, 2, "sync", **arguments)
    with closing(theirs), envloom.make_vec(env_id, 2, "async", **arguments) as ours:
        theirs.action_space.seed(0)
        both(ours, theirs, "reset", seed=1)
        for _ in range(40):
            both(ours, theirs, "step", theirs.action_space.sample())


@pytest.mark.skipif(
    gymnasium.__version__.startswith("1.1."),
    reason="its DictInfoToList fails on what its RecordEpisodeStatistics adds",
)
def test_gymnasiums_vector_wrappers_give_the_same_results():
    def wrapped(envs):
        envs = vector_wrappers.RecordEpisodeStatistics(envs)
        envs = vector_wrappers.NormalizeReward(vector_wrappers.NormalizeObservation(envs))
        return vector_wrappers.DictInfoToList(vector_wrappers.ClipAction(envs))

    theirs = wrapped(gymnasium.make_vec("Pendulum-v1", 3, "sync", max_episode_steps=9, g=3.0))
    with closing(wrapped(envloom.make_vec("Pendulum-v1", 3, max_episode_steps=9, g=3.0))) as ours:
        assert isinstance(ours.unwrapped, gymnasium.vector.VectorEnv)
        assert ours.spec.id == "Pendulum-v1"
        both(ours, theirs, "reset", seed=0)
        episodes = 0
        for actions in np.random.default_rng(0).normal(size=(30, 3, 1)).astype(np.float32):
            results = [envs.step(actions) for envs in (ours, theirs)]
            for info in results[0][4] + results[1][4]:
                episodes += info.get("episode", {}).pop("t", None) is not None
            assert_same(*results)
        assert episodes == 18
    assert ours.unwrapped.closed


def test_arrays_are_the_callers_unless_copy_is_off_and_keep_the_spaces_dtype():
    with envloom.make(Counter, 2, layout="minimal_i16") as pool:
        envs = pool.as_gymnasium()
        assert envs.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
        envs.reset()
        kept = envs.step([GO, GO])
        shared = pool.as_gymnasium(copy=False).step([GO, GO])
        for _ in range(2):
            envs.step([GO, GO])
        assert_same(kept[:2], (np.array([[1], [1]], np.int32), np.array([1.0, 1.0])))
        assert_same(shared[:2], (np.array([[2], [2]], np.int32), np.array([2.0, 2.0])))


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_fault_is_contained_and_shows_in_its_rows_info(mode):
    with envloom.VectorEnv([Counter] * 3, autoreset_mode=mode, num_workers=2) as envs:
        envs.reset(seed=0)
        assert envs.step([GO] * 3)[4] == {}
        obs, rewards, terminated, truncated, infos = envs.step([GO, RAISE, CRASH])
        assert (obs[0, 0], rewards.tolist()) == (2, [2, 0, 0])
        assert truncated.tolist() == infos["_envloom_fault"].tolist() == [False, True, True]
        fault = infos["envloom_fault"]
        assert fault["status"][1:].tolist() == [Status.PANIC, Status.CRASH]
        assert "planted" in fault["panic"][1].message and fault["panic"][2].env_id == 2
        assert not terminated.any() and not fault["valid"][1:].any()
        last = infos["final_obs"] if mode is AutoresetMode.SAME_STEP else obs
        assert [each[0] for each in last[1:]] == [1, 1]
        assert envs.reset(options={"reset_mask": np.array([True, False, False])})[1] == {}
        assert envs.step([GO] * 3)[4] == {}

        envs.set_attr("failing_resets", [0, 1, 0])
        assert envs.reset()[1]["envloom_fault"]["status"][1] is Status.RESET_ERROR


def test_on_fault_raise_gives_the_envs_own_exception():
    env_fns = [Counter, functools.partial(Counter, error=TimeoutError)]
    with envloom.VectorEnv(env_fns, on_fault="raise") as envs:
        envs.reset()
        with pytest.raises(KeyError, match="planted") as caught:
            envs.step([RAISE, GO])
        assert "learner_envs.py" in str(caught.value.__cause__)
        envs.reset()
        envs.step_async([GO, RAISE])
        with pytest.raises(TimeoutError, match="planted"):
            envs.step_wait(60)
        envs.reset()
        with pytest.raises(envloom.EnvPanic, match="CRASH"):
            envs.step([CRASH, GO])
        envs.set_attr("failing_resets", [1, 0])
        with pytest.raises(KeyError, match="no level"):
            envs.reset()


def test_misuse_raises_the_types_that_async_vector_env_does():
    envs = envloom.VectorEnv([Counter] * 2)
    with pytest.raises(ResetNeeded):
        envs.step([GO, GO])
    for kind, start in [
        ("reset", envs.reset_async),
        ("step", lambda: envs.step_async([GO, GO])),
        ("call", lambda: envs.call_async("count")),
    ]:
        wait = getattr(envs, f"{kind}_wait")
        with pytest.raises(NoAsyncCallError) as caught:
            wait()
        assert caught.value.name == kind
        start()
        for again in (start, envs.reset, envs.render, lambda: envs.set_attr("count", 1)):
            with pytest.raises(AlreadyPendingCallError) as caught:
                again()
            assert caught.value.name == kind
        result = wait()
    assert result == (1, 1)

    for error, wrong in [
        (ValueError, lambda: envs.reset(seed=[1])),
        (TypeError, lambda: envs.reset(options={"reset_mask": [True, True]})),
        (TypeError, lambda: envs.reset(options={"reset_mask": np.array([1, 0])})),
        (ValueError, lambda: envs.reset(options={"reset_mask": np.array([True])})),
        (ValueError, lambda: envs.reset(options={"reset_mask": np.zeros(2, bool)})),
        (ValueError, lambda: envs.set_attr("count", [1, 2, 3])),
        (ValueError, lambda: envs.step_async([GO])),
        (ValueError, lambda: envs.call("step", GO)),
        (AttributeError, lambda: envs.get_attr("missing")),
    ]:
        with pytest.raises(error):
            wrong()
    assert envs.step([GO, GO])[0].tolist() == [[2], [2]]
    envs.close()
    envs.close()
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()


def test_a_wait_times_out_and_loses_nothing(tmp_path):
    gate = tmp_path / "gate"
    envs = envloom.VectorEnv([functools.partial(Counter, gate)] * 2, reset_timeout=60)

    def times_out(wait):
        with pytest.raises(multiprocessing.TimeoutError):
            wait(0.02)

    with envs:
        envs.reset()
        envs.step_async([WAIT, GO])
        times_out(envs.step_wait)
        gate.touch()
        assert envs.step_wait()[0].tolist() == [[1], [1]]

        gate.unlink()
        envs.call_async("wait")
        times_out(envs.call_wait)
        gate.touch()
        assert envs.step([GO, GO])[0].tolist() == [[2], [2]]  # with no second wait

        gate.unlink()
        envs.set_attr("gated_reset", True)
        processes = [envs.pool.server_pid, *envs.pool.worker_pids]
        envs.reset_async()
        times_out(envs.reset_wait)
        envs.close(terminate=True)
        wait_until(lambda: not any(map(alive, processes)), what="the end of the server")


def test_observation_bounds_may_differ_only_when_asked():
    env_fns = [
        functools.partial(Generated, spaces.Box(0, high, (2,)), spaces.Discrete(2), "numbers")
        for high in (1, 5)
    ]
    with pytest.raises(RuntimeError, match="observation_mode='different'"):
        envloom.VectorEnv(env_fns)
    theirs = SyncVectorEnv(env_fns, observation_mode="different")
    with envloom.VectorEnv(env_fns, observation_mode="different", max_concurrency=1) as ours:
        assert ours.observation_space == theirs.observation_space
        assert len(ours.pool.worker_pids) == 1
        both(ours, theirs, "reset", seed=0)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"worker": print}, ValueError, "worker"),
        ({"observation_mode": "some"}, ValueError, "observation_mode"),
        ({"observation_mode": (1, 2)}, TypeError, "two spaces"),
        ({"max_concurrency": 0}, ValueError, "max_concurrency"),
        ({"autoreset_mode": "SameStep", "autoreset": "disabled"}, TypeError, "both"),
        ({"num_wrokers": 2}, TypeError, "num_workers"),
        ({"batch_size": 1}, ValueError, "send and recv"),
        ({"on_fault": "retire"}, ValueError, "cannot leave a row out"),
    ],
)
def test_what_has_no_faithful_mapping_is_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        envloom.VectorEnv([Counter] * 2, **arguments)


@pytest.mark.parametrize("env", ["CartPole-v1", gymnasium.spec("CartPole-v1")], ids=["id", "spec"])
def test_make_vec_can_run_a_vector_entry_point(env):
    with envloom.make_vec(env, 4, "vector_entry_point", num_workers=2) as envs:
        assert envs.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
        obs, _ = envs.reset(seed=0)
        pushed = envs.step(np.ones(4, np.int64))[0]
        assert pushed in envs.observation_space and (pushed[:, 1] > obs[:, 1]).all()


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Pendulum", "gymnasium.envs:Pendulum-v1"])
def test_a_spec_builds_the_same_envs_again_in_either_library(env_id):
    def described(envs):
        with closing(envs):
            limits = [spec.max_episode_steps for spec in envs.get_attr("spec")]
            return envs.get_attr("g"), limits, envs.observation_space, envs.autoreset_mode

    given = {
        "g": 1.5,
        "max_episode_steps": 7,
        "wrappers": [gymnasium.wrappers.TimeAwareObservation],
    }
    given["vector_kwargs"] = {"autoreset_mode": AutoresetMode.SAME_STEP}
    theirs = gymnasium.make_vec(env_id, 2, "sync", **given)
    ours = envloom.make_vec(env_id, 2, "sync", start_method="inline", **given)
    assert ours.spec.kwargs["vector_kwargs"].pop("start_method") and ours.spec == theirs.spec
    expected, spec = described(theirs), ours.spec
    assert described(ours) == described(envloom.make_vec(spec, start_method="inline")) == expected


def test_a_spec_keeps_each_envs_arguments_and_a_vector_entry_point():
    each = [{"g": 1.0}, {"g": 2.0}]
    with envloom.make_vec("Pendulum-v1", 2, env_kwargs=each, start_method="inline") as envs:
        spec = envs.spec
    with envloom.make_vec(spec) as again:
        assert again.get_attr("g") == (1.0, 2.0) and again.spec == spec
    native = gymnasium.make_vec("CartPole-v1", 3, max_episode_steps=2)
    with envloom.make_vec(native.spec, start_method="inline") as envs:
        envs.reset(), envs.step(np.zeros(3, int))
        assert envs.step(np.ones(3, int))[3].tolist() == [True] * 3


def test_the_halves_of_a_subclass_run_in_reset_step_and_call():
    ran = []

    class Noting(envloom.VectorEnv):
        def reset_wait(self):
            return ran.append("reset") or super().reset_wait()

        def step_async(self, actions):
            return ran.append("step") or super().step_async(actions)

        def call_wait(self):
            return ran.append("call") or super().call_wait()

    with Noting([Counter], context="inline") as envs:
        envs.reset()
        assert envs.step(np.array([GO]))[0].item() == 1 and envs.get_attr("render_mode") == (None,)
    assert ran == ["reset", "step", "call"]
