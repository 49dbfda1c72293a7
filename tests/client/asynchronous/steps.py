import asyncio
import time

from envloom.shared import system


async def say(env, code):
    obs, _, _, _, info = await env.step(code)
    assert "envloom_fault" not in info, info["envloom_fault"]["panic"].traceback
    return obs


async def fault_of(env, action):
    _, _, terminated, truncated, info = await env.step(action)
    assert (terminated, truncated) == (False, True)
    return info["envloom_fault"]["panic"]


async def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)


def are_gone(*pids):
    return all(map(system.has_ended, pids))


SLEEP = "import time; open('began', 'w').close(); time.sleep(600)"
DAEMON = """
import subprocess
shell = "setsid sleep 600 >/dev/null 2>&1 & echo $!"
print(subprocess.Popen(["sleep", "600"]).pid, int(subprocess.check_output(shell, shell=True)))
"""
