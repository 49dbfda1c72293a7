import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import envloom
from envloom import Status
from envloom.shared import system
from tests.client.asynchronous.envs import Awaiting, Echo, Repl
from tests.client.asynchronous.steps import DAEMON, SLEEP, are_gone, fault_of, say, until

# Each would stop by itself at 1 GB, were the cap not to hold.
GROW = "x = [b'x' * 1_000_000 for _ in range(1000)]"
SHARED = (
    "import mmap, time; x = mmap.mmap(-1, 300_000_000)\nfor _ in range(300): x.write(b'x' * 10**6)"
)
CHILDREN = """
import subprocess, sys
code = "import time; x = b'x' * 90_000_000; time.sleep(600)"
for child in [subprocess.Popen([sys.executable, "-S", "-c", code]) for _ in range(3)]: child.wait()
"""
IN_C = """
import ctypes, os
malloc = ctypes.CDLL(None).malloc; malloc.restype = ctypes.c_void_p
for _ in range(1000): ctypes.memset(malloc(1 << 20) or os.abort(), 1, 1 << 20)
"""
FAULTS = {
    "raise": ("1 / 0", Status.PANIC, "ZeroDivisionError"),
    "assert": ("assert False", Status.INVARIANT_VIOLATION, "AssertionError"),
    "exit": ("exit(2)", Status.PANIC, "SystemExit: 2"),
    "_exit": ("import os; os._exit(0)", Status.CRASH, "exited with code 0"),
    "segfault": ("import ctypes; ctypes.string_at(0)", Status.CRASH, "SIGSEGV"),
    "own group": ("import os; os.killpg(0, 15)", Status.CRASH, "SIGTERM"),
    "grow": (GROW, Status.OUT_OF_MEMORY, "memory_cap"),
    "at once": ("x = b'x' * 10**9", Status.OUT_OF_MEMORY, "memory_cap"),
    "in C": (IN_C, Status.OUT_OF_MEMORY, "memory_cap"),
    "shared": (SHARED + "\ntime.sleep(600)", Status.OUT_OF_MEMORY, "memory_cap"),
    "children": (CHILDREN, Status.OUT_OF_MEMORY, "memory_cap"),
}


@pytest.mark.parametrize("name", FAULTS)
async def test_a_fault_costs_its_episode_and_ends_all_that_it_started(pool, env, name):
    action, status, text = FAULTS[name]
    started = await say(env, "x = 1" + DAEMON)
    pid, folder = env.pid, env.workdir
    obs, reward, terminated, truncated, info = await env.step(action)
    fault, panic = info["envloom_fault"], pool.panics()[-1]
    assert (obs, reward, terminated, truncated) == (started, -1, False, True)
    assert fault == {"status": status, "panic": panic, "valid": False}
    assert text in panic.message and panic.last_action == action
    assert (panic.env_id, panic.episode_seed, panic.decision_id) == (env.env_id, 1, 1)
    assert are_gone(pid, *map(int, started.split())) and not folder.exists()
    await env.reset()
    assert await say(env, "print('x' in globals())") == "False"


async def test_an_env_that_hides_the_refusal_of_memory_is_stopped_near_the_cap(pool, tmp_path):
    note = f"open({str(tmp_path / 'status')!r}, 'w').write(open('/proc/self/status').read())"
    deaf = "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMAX])"
    async with await pool.open(setup=deaf) as env:  # or the coordinator might come first
        await env.reset()
        panic = await fault_of(env, f"try: {GROW}\nexcept MemoryError: pass\n{note}")
    assert panic.code == Status.OUT_OF_MEMORY
    if (tmp_path / "status").exists():  # on a busy machine, SIGKILL has come first after all
        peak = int((tmp_path / "status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        assert 200e6 < peak <= 1.25 * 200e6


async def test_memory_within_the_cap_is_no_fault_and_forks_count_it_once(env):
    await say(env, "import os, time; x = b'x' * 100_000_000")
    code = "pids = [os.fork() or (time.sleep(0.2), os._exit(0)) for _ in range(3)]"
    await say(env, f"{code}\nfor pid in pids: os.waitpid(pid, 0)")


@pytest.mark.parametrize(
    "result",
    [
        (0, 0, False, {}),
        (0, float("nan"), False, False, {}),
        (0, "1", False, False, {}),
        (0, 0, False, False, None),
        lambda: ((x for x in ()), 0, False, False, {}),
    ],
)
async def test_a_malformed_result_is_a_bad_output(pool, result):
    async with await pool.open(kind=Echo) as env:
        await env.reset()
        assert (await fault_of(env, result)).code == Status.BAD_OUTPUT


async def test_an_env_that_forks_or_writes_to_stray_descriptors_wedges_nothing(env):
    await say(env, "import os; child = os.fork()")
    assert await say(env, "print(os.waitpid(child, 0)[1])") == "0"
    sockets = "[k for k in range(3, 30) if 'socket' in os.path.realpath(f'/proc/self/fd/{k}')]"
    code = f"import socket\nfor k in {sockets}:\n s = socket.socket(fileno=os.dup(k))\n"
    panic = await fault_of(env, code + " if s.type == socket.SOCK_SEQPACKET: s.send(b'stray')")
    assert panic.code == Status.BAD_OUTPUT


async def test_a_fault_in_a_reset_or_a_call_is_raised(env):
    with pytest.raises(envloom.EnvPanic) as caught:
        await env.reset(options="1 / 0")
    assert caught.value.panic.code == Status.RESET_ERROR
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    await env.reset()
    with pytest.raises(envloom.EnvPanic, match="CRASH in call"):
        await env.call("evaluate", "__import__('os')._exit(1)")
    assert (await env.reset())[0] == "ready"


async def test_a_death_between_calls_shows_in_the_next(pool, env):
    for call in lambda: env.step(""), env.reset:
        await env.reset()
        count = pool.stats()["panics"]
        os.kill(env.pid, signal.SIGKILL)
        await until(lambda: env.pid is None)
        await call()
        assert (pool.panics()[-1].stage, pool.stats()["panics"]) == ("idle", count + 1)
    assert await say(env, "print(1)") == "1"


async def test_hangs_of_every_kind_are_ended_and_can_be_raised():
    def build(kind):
        return kind()

    hangs = [
        (Repl, "while True: pass"),
        (Repl, "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)"),
        (Repl, "import signal; signal.pthread_sigmask(0, signal.valid_signals()); signal.pause()"),
        (Awaiting, "hang"),
    ]

    async def hang(kind, action):
        env = await pool.open(kind=kind)
        await env.reset()
        with pytest.raises(envloom.EnvPanic, match="TIMEOUT in step") as caught:
            await env.step(action)
        await env.reset()
        return caught.value.panic

    async with envloom.make_async(build, step_timeout=0.3, on_fault="raise") as pool:
        panics = await asyncio.gather(*(hang(*each) for each in hangs))
    assert "no answer within step_timeout" in panics[0].message


async def test_among_faults_every_other_episode_is_as_it_would_be_alone(pool):
    faults = [FAULTS[name][0] for name in ("raise", "exit", "segfault", "at once")]
    action = "print(random.random())"

    async def play(seed):
        async with await pool.open() as env:
            await env.reset(seed=seed)
            seen = [await env.step(action)]
            if seed % 3 == 0:
                await fault_of(env, faults[seed % 4])
                await env.reset(seed=seed)
                seen = [await env.step(action)]
            return [*seen, await env.step(action)]

    for seed, seen in enumerate(await asyncio.gather(*map(play, range(24)))):
        (alone := Repl()).reset(seed=seed)
        assert seen == [alone.step(action), alone.step(action)]


async def test_the_pool_outlives_its_template(pool, env):
    os.kill(system.parent_of(env.pid), signal.SIGKILL)
    assert (await fault_of(env, SLEEP)).code == Status.CRASH
    await env.reset()
    assert await say(env, "print(1)") == "1"


async def test_a_killed_coordinator_is_an_error_and_leaves_nothing():
    async with envloom.make_async(Repl, workdir=True) as pool:
        await (env := await pool.open()).reset()
        pids = [env.pid, *map(int, (await say(env, DAEMON)).split())]
        os.kill(pool.stats()["pid"], signal.SIGKILL)
        with pytest.raises(envloom.ServerGone):
            await env.step(SLEEP)
        await until(lambda: are_gone(*pids) and not env.workdir.parents[2].exists())


async def test_a_jobs_sigterm_stops_the_pool_and_blames_no_agent():
    async with envloom.make_async(Repl, workdir=True) as pool:
        await (env := await pool.open()).reset()
        stepping, pids = asyncio.ensure_future(env.step(SLEEP)), [pool.stats()["pid"], env.pid]
        await until((env.workdir / "began").exists)
        for pid in system.parent_of(env.pid), pids[0]:
            os.kill(pid, signal.SIGTERM)
        with pytest.raises(envloom.ServerGone, match="stopped"):
            await stepping
        await until(lambda: are_gone(*pids))
        assert not pool.panics() and not env.workdir.exists()


LEARNER = f"""
import asyncio, json, envloom
from tests.client.asynchronous.envs import Repl

async def main():
    pool = envloom.make_async(Repl, workdir=True)
    await (env := await pool.open()).reset()
    [branch] = await env.fork(1)
    pids = [int(x) for x in (await branch.step({DAEMON!r}))[0].split()]
    pids += env.pid, branch.pid, pool.stats()["pid"]
    print(json.dumps([str(env.workdir), *pids]), flush=True)
    await branch.step("while True: pass")

asyncio.run(main())
"""


async def test_nothing_is_left_after_the_learner_is_killed():
    root = Path(__file__).parents[3]
    with subprocess.Popen([sys.executable, "-c", LEARNER], stdout=subprocess.PIPE, cwd=root) as run:
        folder, *pids = json.loads(run.stdout.readline())
        run.kill()
    await until(lambda: are_gone(*pids))
    assert not Path(folder).parents[2].exists()
    assert not list(Path(os.environ["ENVLOOM_RUNTIME_DIR"]).iterdir())
