import asyncio
import logging
import os
import threading

import gymnasium
import numpy as np
import pytest

import envloom
from envloom.shared.asynchronous.frames import MAX_PICKLE
from envloom.shared.errors import StartError
from tests.client.asynchronous.envs import Awaiting, Echo, Repl
from tests.client.asynchronous.steps import SLEEP, are_gone, say, until


async def test_a_gymnasium_env_plays_as_it_does_alone():
    alone = gymnasium.make("CartPole-v1")
    async with envloom.make_async("CartPole-v1", seed=5) as pool, await pool.open() as env:
        for seed in 5, None:
            np.testing.assert_equal(await env.reset(), alone.reset(seed=seed))
            while True:
                np.testing.assert_equal(result := await env.step(np.int64(1)), alone.step(1))
                if result[2]:
                    break
        stats = pool.stats()
    assert (stats["episodes"], stats["num_envs"], stats["workers"][0]["env_id"]) == (2, 1, 0)
    assert stats["env_steps"] == 2 * stats["mean_return"] == stats["workers"][0]["env_steps"]


async def test_each_env_has_its_own_process_folder_and_first_seed(pool):
    envs = await asyncio.gather(pool.open(), pool.open())
    assert [(await env.reset())[1]["seed"] - env.env_id for env in envs] == [100, 100]
    for env in envs:
        code = "import os, tempfile; print(os.listdir(), os.getpid(), os.getcwd()); open('a', 'w')"
        assert await say(env, code) == f"[] {env.pid} {env.workdir}"
        temporary, pid = await say(env, "print(tempfile.mkdtemp())"), env.pid
        await env.close()
        assert are_gone(pid) and not env.workdir.exists() and not os.path.exists(temporary)


async def test_a_slow_env_holds_up_no_other(pool, env):
    async with await pool.open() as slow:
        await slow.reset()
        waiting = asyncio.ensure_future(slow.step(SLEEP))
        await until((slow.workdir / "began").exists)
        assert await say(env, "print(1)") == "1"
    with pytest.raises(envloom.UsageError, match="is closed"):
        await waiting


async def test_calls_of_one_env_are_taken_in_turn(env):
    assert await asyncio.gather(*(say(env, f"print({k})") for k in range(5))) == list("01234")


async def test_async_methods_share_one_loop(pool):
    async with await pool.open(kind=Awaiting) as env:
        await env.reset()
        assert [await say(env, action) for action in (1, 2, "thread")] == [2, 6, 7]


async def test_large_values_and_local_classes_travel_both_ways(pool):
    class Local:
        data = None

    (sent := Local()).data = os.urandom(3 << 20)
    async with await pool.open(kind=Echo) as env:
        await env.reset()
        obs = await say(env, (sent, 0, False, False, {}))
    assert type(obs) is Local and obs.data == sent.data


async def test_call_returns_results_and_attributes_and_raises_the_envs_errors(env):
    assert (await env.call("evaluate", source="6 * 7"), await env.call("catches")) == (42, False)
    with pytest.raises(ZeroDivisionError):
        await env.call("evaluate", "1 / 0")
    with pytest.raises(ValueError, match=r"use env\.step"):
        await env.call("step", "")
    assert await say(env, "print(1)") == "1"


async def test_an_action_that_cannot_be_sent_costs_nothing(env):
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    await say(env, "x = 1")
    for action, error, text in (
        (threading.Lock(), TypeError, "cannot be sent"),
        (Unloadable(), TypeError, "cannot unpickle"),
        (bytes(MAX_PICKLE), ValueError, "at most 67,108,864 bytes"),
    ):
        with pytest.raises(error, match=text):
            await env.step(action)
    assert await say(env, "print(x)") == "1"


async def test_a_step_needs_an_episode(pool):
    async with await pool.open() as env:
        with pytest.raises(envloom.UsageError, match="has not been reset"):
            await env.step("")
        await env.reset()
        await env.step("'done'")
        with pytest.raises(envloom.UsageError, match="episode has ended"):
            await env.step("")
    with pytest.raises(envloom.UsageError, match="is closed"):
        await env.reset()


async def test_closing_runs_the_envs_close_and_writes_out_its_files(env, tmp_path):
    await say(env, f"log = open({str(tmp_path / 'log')!r}, 'w'); on_close = lambda: log.write('x')")
    await env.close()
    assert (tmp_path / "log").read_text() == "x"


async def test_an_envs_log_records_reach_the_learner(env, caplog):
    await say(env, "import logging; logging.getLogger('sim').warning('low fuel')")
    await until(lambda: ("sim", logging.WARNING, "low fuel") in caplog.record_tuples)


async def test_cancelling_a_step_ends_the_episode_and_the_env_can_be_reset(pool, env):
    panics, pid, waiting = pool.stats()["panics"], env.pid, asyncio.ensure_future(env.step(SLEEP))
    await until((env.workdir / "began").exists)
    waiting.cancel()
    with pytest.raises(envloom.UsageError, match="cancelled: reset it"):
        await env.step("")
    await env.reset()
    assert await say(env, "print(1)") == "1"
    assert are_gone(pid) and pool.stats()["panics"] == panics


@pytest.mark.parametrize("call", ["open", "reset", "fork", "fault", "close"])
async def test_a_call_cancelled_at_any_turn_of_the_loop_leaves_nothing_behind(pool, call):
    before = pool.stats()["num_envs"]
    for pause in 0, 1e-4, 1e-3, 3e-3, 1e-2:
        async with await pool.open() as env:
            await env.reset()
            begin = {
                "open": pool.open,
                "fork": lambda env=env: env.fork(2),
                "fault": lambda env=env: env.step("import os; os._exit(1)"),
            }.get(call) or getattr(env, call)
            task = asyncio.ensure_future(begin())
            await asyncio.sleep(pause)
            if not task.cancel() and call in ("open", "fork"):
                for each in np.ravel(task.result()):
                    await each.close()
            await asyncio.wait([task])
            if call not in ("open", "fork", "close"):
                await env.reset()
            assert call == "close" or await say(env, "print(1)") == "1"
    await until(lambda: len(pool._commons.envs) == pool.stats()["num_envs"] == before)


async def test_at_the_limit_open_waits_and_fork_refuses():
    async with envloom.make_async(Repl, limit=2) as pool:
        first, second = await pool.open(), await pool.open()
        third, fourth = (asyncio.ensure_future(pool.open()) for _ in range(2))
        with pytest.raises(envloom.UsageError, match="limit=2 leaves room for 0"):
            await second.fork(1)
        assert not third.done()
        await first.close()
        assert (await (await third).reset())[0] == "ready"
    with pytest.raises(envloom.UsageError, match="closed"):
        await fourth


async def test_a_constructor_that_fails_costs_only_its_open(pool):
    with pytest.raises(StartError, match="ZeroDivisionError"):
        await pool.open(setup="1 / 0")
    with pytest.raises(StartError, match="exited with code 3"):
        await pool.open(setup="import os; os._exit(3)")
    with pytest.raises(StartError, match="expected an env"):
        await pool.open(kind=dict)
    await (await pool.open()).close()


async def test_an_unknown_env_is_refused_on_entry():
    with pytest.raises(ValueError, match="unknown env id"):
        async with envloom.make_async("CartPol-v1"):
            pass


async def test_a_module_that_starts_a_thread_is_imported_by_each_worker(tmp_path, monkeypatch):
    (tmp_path / "threaded.py").write_text(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "helper = ThreadPoolExecutor(1); helper.submit(int).result()\n"
        "class Env:\n"
        "    def reset(self): return helper.submit(int, '7').result(), {}\n"
        "    step = reset\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    async with envloom.make_async("threaded:Env") as pool:
        assert await (await pool.open()).reset() == (7, {})


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"limit": 0}, "limit: expected"),
        ({"num_workers": 2}, "means nothing to an async pool"),
        ({"step_timeuot": 2}, "step_timeout"),
        ({"start_method": "fork"}, "expected 'template' or 'spawn'"),
        ({"on_fault": "retire"}, "'restart' or 'raise'"),
        ({"memory_cap": "much"}, "memory_cap: expected"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        envloom.make_async(Repl, **options)
