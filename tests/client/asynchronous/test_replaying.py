import json

import pytest

import envloom
from envloom.diagnosis.replay.replay import replay
from tests.client.asynchronous.envs import Repl
from tests.client.asynchronous.steps import fault_of, say
from tests.support.watched import invoke


async def test_a_branchs_fault_replays_with_its_arguments_files_calls_and_earlier_episodes(pool):
    async with await pool.open(setup="parts = [1]") as env:
        await env.reset()
        await say(env, "open('kept', 'w').write(str(random.random()))")
        await env.reset()
        await say(env, "print('needless')")
        await env.call("evaluate", "parts.append(random.random())")
        [branch] = await env.fork(1)
    async with branch:
        panic = await fault_of(branch, "raise KeyError(parts[1], open('kept').read())")
    result = invoke("replay", str(panic.report_path), "--shrink", "--json")
    summary = json.loads(result.stdout)
    assert summary["recurred"] and summary["observed"]["message"] == panic.message
    assert summary["shrunk"]["actions"] == [panic.last_action]
    assert "async env" in invoke("replay", str(panic.report_path), "--emit-test").output


@pytest.mark.parametrize(
    "action", ["import ctypes; ctypes.string_at(0)", "x = [b'x' * 10**6 for _ in range(1000)]"]
)
async def test_a_death_replays(env, action):
    panic = await fault_of(env, action)
    assert replay(panic.report_path).recurred


async def test_a_hang_replays_unless_the_episode_outgrew_the_journal():
    async with envloom.make_async(Repl, step_timeout=0.2, journal_size=1) as pool:
        await (env := await pool.open()).reset()
        await env.step("")
        too_long = await fault_of(env, "1 / 0")
        await env.reset()
        hang = await fault_of(env, "while True: pass")
    assert replay(hang.report_path).recurred
    with pytest.raises(envloom.EnvloomError, match="longer than the journal"):
        replay(too_long.report_path)
