"""An async pool beside a bare one, which forks a process per env and contains nothing.

The bare pool has no timeouts, limits, statistics or reports, so it shows what the method can reach.
"""

import argparse
import asyncio
import gc
import os
import pickle
import signal
import socket
import statistics
import time
from collections import defaultdict

import gymnasium
import psutil

import envloom
from envloom.shared.limits import raise_descriptor_limit

ACTION = "x" * 200


class Talker(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        self.turns = 0
        return "ready", {}

    def step(self, action):
        if isinstance(action, float):
            time.sleep(action)
        self.turns += 1
        return f"{self.turns} {action}", 0.0, False, False, {}


def answer_requests(line: socket.socket) -> None:
    """The life of a bare template, and of each fork. A descriptor asks for a fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    env = None
    while (request := socket.recv_fds(line, 65_536, 1))[0]:
        if not request[1]:
            method, arguments = pickle.loads(request[0])
            result = getattr(env, method)(*arguments)
        elif os.fork() == 0:
            os.dup2(request[1][0], line.fileno())
            os.close(request[1][0])
            env, result = env or Talker(), os.getpid()
        else:
            os.close(request[1][0])
            continue
        line.send(pickle.dumps(result))
    os._exit(0)


class Bare:
    def __init__(self, line: socket.socket) -> None:
        self._line, self._loop = line, asyncio.get_running_loop()
        self._loop.add_reader(line, self._read)

    def _read(self) -> None:
        self._reply.set_result(pickle.loads(self._line.recv(65_536)))

    def _ask(self, method: str, *arguments: object) -> asyncio.Future:
        self._line.send(pickle.dumps((method, arguments)))
        self._reply = self._loop.create_future()
        return self._reply

    def reset(self) -> asyncio.Future:
        return self._ask("reset")

    def step(self, action: object) -> asyncio.Future:
        return self._ask("step", action)

    async def open(self) -> "Bare":
        near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        socket.send_fds(self._line, [b"."], [far.fileno()])
        far.close()
        child = Bare(near)
        child._reply = self._loop.create_future()
        child.pid = await child._reply
        return child

    async def fork(self, count: int) -> list["Bare"]:
        return [await self.open() for _ in range(count)]

    async def close(self) -> None:
        self._loop.remove_reader(self._line)
        self._line.close()


async def timed(work) -> tuple[float, object]:
    began = time.perf_counter()
    result = await work
    return time.perf_counter() - began, result


async def opened(pool, count: int) -> list:
    envs = [await pool.open() for _ in range(count)]
    await asyncio.gather(*(env.reset() for env in envs))
    return envs


async def stepping(envs: list, steps: int, action: object = ACTION) -> None:
    async def play(env) -> None:
        for _ in range(steps):
            await env.step(action)

    await asyncio.gather(*map(play, envs))


async def compare(template: socket.socket, count: int, rounds: int) -> None:
    """The two take turns, and each figure is the median of the rounds."""
    figures = defaultdict(lambda: defaultdict(list))
    async with envloom.make_async(Talker) as ours:
        pools, envs = {"envloom": ours, "bare": Bare(template)}, defaultdict(list)
        for _ in range(rounds):
            for name, pool in pools.items():
                seconds, more = await timed(opened(pool, count // rounds))
                figures["ms to open and reset an env"][name].append(1e3 * seconds / len(more))
                envs[name] += more
        for _ in range(rounds):
            for size, steps in (1, 5000), (64, 300), (count, 20):
                for name in pools:
                    seconds, _ = await timed(stepping(some := envs[name][:size], steps))
                    figures[f"steps a second on {size:,}"][name].append(len(some) * steps / seconds)
            for name in pools:
                seconds, branches = await timed(envs[name][-1].fork(8))
                figures["ms a branch"][name].append(1e3 * seconds / 8)
                await asyncio.gather(*(branch.close() for branch in branches))
        for name in pools:
            sizes = [psutil.Process(env.pid).memory_full_info().pss for env in envs[name][::10]]
            figures["MB an env (PSS)"][name].append(statistics.mean(sizes) / 1e6)
        await asyncio.gather(*(env.close() for env in envs["bare"]))
    for what, values in figures.items():
        own, bare = (statistics.median(values[name]) for name in pools)
        print(f"{what:30} envloom {own:9,.1f}   bare {bare:9,.1f}   ratio {own / bare:.2f}")


async def wait_together(count: int) -> None:
    async with envloom.make_async(Talker) as pool:
        envs = await asyncio.gather(*(pool.open() for _ in range(count)))
        await asyncio.gather(*(env.reset() for env in envs))
        seconds, _ = await timed(stepping(envs, 1, 1.0))
        print(f"{count:,} envs that wait 1 s all stepped in {seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=1000)
    parser.add_argument("--waiting", type=int, default=2000, help="envs that wait a second, or 0")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    raise_descriptor_limit(2 * args.envs + 1024)
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    gc.freeze()
    if os.fork() == 0:
        near.close()
        answer_requests(far)
    asyncio.run(compare(near, args.envs, args.rounds))
    if args.waiting:
        asyncio.run(wait_together(args.waiting))


if __name__ == "__main__":
    main()
