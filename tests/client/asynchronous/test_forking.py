import asyncio
import tempfile

import pytest

import envloom
from envloom.server.asynchronous.workdir import MAX_COPY_BYTES
from envloom.shared.system.mounts import can_mount_privately
from tests.client.asynchronous.envs import Awaiting
from tests.client.asynchronous.steps import fault_of, say

SETUP = """
import numpy, os, pathlib
os.mkdir("sub"); os.chdir("sub")
pathlib.Path("notes").write_text("one\\ntwo\\n")
os.link("notes", "alias"); os.symlink("notes", "link")
reader = open("notes", "rb", buffering=0); reader.read(4)
numbers = (k for k in range(9)); next(numbers)
"""
GO_ON = """
with open("notes", "a") as file: file.write("{}")
draws = random.random(), numpy.random.random(), next(numbers)
print(*draws, reader.read(), open("alias").read()[8:])
"""
# What a system without user namespaces finds when the template starts.
WITHOUT_MOUNTS = """
import gc
from envloom.server.asynchronous.workdir import Workdir
for each in gc.get_objects():
    if type(each) is Workdir: each._can_mount = False
del each
"""


@pytest.mark.parametrize("setup", ["", WITHOUT_MOUNTS], ids=["as found", "without mounts"])
async def test_eight_forks_go_on_as_their_source_would_each_with_its_own_files(pool, setup):
    env = await pool.open(setup=setup)
    await env.reset(seed=3)
    await say(env, SETUP)
    branches = await env.fork(7)
    envs = [*branches, *await branches[0].fork(1), env]
    said = await asyncio.gather(*(say(x, GO_ON.format(k)) for k, x in enumerate(envs)))
    draws = said[-1].rsplit(maxsplit=2)[0]
    assert said == [f"{draws} b'two\\n{k}' {k}" for k in range(9)]
    await env.close()
    for k, branch in enumerate(envs[:-1]):
        assert (branch.workdir / "sub" / "link").read_text() == f"one\ntwo\n{k}"
        assert await say(branch, "print(open('notes').read()[8:])") == str(k)
        await branch.close()
        assert not branch.workdir.exists()


FULL_PATHS = """
import os, pathlib, tempfile
files = [pathlib.Path(os.getcwd(), "a"), pathlib.Path(tempfile.mkdtemp(), "b")]
"""


async def test_a_full_path_leads_each_branch_to_its_own_copy(env):
    if not can_mount_privately(tempfile.gettempdir()):
        pytest.skip("this system allows no user namespaces")
    await say(env, FULL_PATHS)
    [branch] = await env.fork(1)
    [twig] = await branch.fork(1)
    for k, each in enumerate([env, branch, twig]):
        await say(each, f"for file in files: file.write_text('{k}')")
    for k, each in enumerate([env, branch, twig]):
        assert await say(each, "print(*(file.read_text() for file in files))") == f"{k} {k}"
        await each.close()


@pytest.mark.parametrize("code", [FULL_PATHS, "import os; env.options = {'home': os.getcwd()}"])
async def test_without_mounts_an_env_that_holds_a_full_path_is_not_forked(env, code):
    await say(env, WITHOUT_MOUNTS + code)
    with pytest.raises(envloom.StateError, match="holds its folder's full path"):
        await env.fork(1)


OBSTACLES = {  # how to get each, and how to be rid of it
    "a thread": (
        "from threading import *; stop = Event(); x = Thread(target=stop.wait); x.start()",
        "stop.set()\nwhile len(os.listdir('/proc/self/task')) > 1: pass",
    ),
    "a child process": ("x = subprocess.Popen(['sleep', '600'])", "x.kill(); x.wait()"),
    "a connection": ("import socket; x = socket.socketpair()", "del x"),
    "a file open for writing": ("x = open('log', 'w')", "x.close()"),
    "read and written": ("import sqlite3; x = sqlite3.connect('db')", "x.close()"),
    "shared memory": ("import mmap; x = mmap.mmap(-1, 4096)", "x.close()"),
    "a pipe": ("os.mkfifo('x')", "os.remove('x')"),
    "most that is copied": (f"open('x', 'w').truncate({MAX_COPY_BYTES + 1})", "os.remove('x')"),
}


@pytest.mark.parametrize("reason", OBSTACLES)
async def test_a_fork_that_cannot_be_exact_is_refused_until_it_can(pool, env, reason):
    take, let_go = OBSTACLES[reason]
    await say(env, f"import os, subprocess\n{take}")
    free = pool._commons.free_workers.qsize()
    with pytest.raises(envloom.StateError, match=reason):
        await env.fork(2)
    assert pool._commons.free_workers.qsize() == free
    await say(env, let_go)
    await (await env.fork(1))[0].close()


async def test_no_action_runs_again_for_a_branch_and_its_fault_is_its_own(env, tmp_path):
    last = await say(env, f"open({str(tmp_path / 'runs')!r}, 'a').write('x'); print('ran')")
    first, second = await env.fork(2)
    assert (await first.step("import os; os.abort()"))[0] == last
    await fault_of(env, "exit()")
    assert await say(second, "print(1)") == "1"
    assert (tmp_path / "runs").read_text() == "x"
    await asyncio.gather(first.close(), second.close())


async def test_a_branch_has_its_sources_loop_and_tasks(pool):
    async with await pool.open(kind=Awaiting) as env:
        await env.reset()
        await env.step(1)
        envs = [env, *await env.fork(2)]
        assert await asyncio.gather(*(say(x, k) for k, x in enumerate(envs))) == [2, 4, 6]
        assert await asyncio.gather(*(say(x, "thread") for x in envs)) == [7, 7, 7]
        await asyncio.gather(*(x.close() for x in envs))
