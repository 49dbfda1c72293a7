"""The baseline: the bare loops behind a barrier, with no infos, checks or recovery.

The limit adds up cores that never wait, which no synchronous pool can match. This is what one can
reach in Python. Whoever waits polls a counter and yields its core, and sleeps only after a while.
It is only a yardstick: it has no fences, so on weak memory it may read a stale row.
"""

import mmap
import multiprocessing
import os
import select
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import cycle
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from envloom.bench.actions import draw_actions
from envloom.bench.contestants.bare_loop import unchecked_env
from envloom.bench.timing import Play, timed
from envloom.bench.workloads import Workload
from envloom.shared import system
from envloom.shared.memory.doorbell import RING
from envloom.shared.spaces.leaves import assemble, leaves_of

_POLL_SECONDS = 200e-6

# The one value of no fixed size in any workload's env is MiniGrid's mission.
_TEXT = "U128"


class _Counter:
    """A number that one process raises and another waits for."""

    def __init__(self) -> None:
        self._word = _shared((1,), np.int64).data  # A page each, so no cache line is shared.
        self._doorbell, self._button = system.counter_pair()

    def raise_to(self, number: int) -> None:
        self._word[0] = number
        os.write(self._button, RING)

    def wait_for(self, number: int, other_side: int) -> None:
        """``other_side`` is a descriptor that turns readable when the raising process ends."""
        word, sleep_at = self._word, perf_counter() + _POLL_SECONDS
        while word[0] != number and perf_counter() < sleep_at:
            os.sched_yield()
        while word[0] != number:
            if other_side in select.select([self._doorbell, other_side], [], [])[0]:
                raise ChildProcessError("a process of the polling baseline died")
            os.read(self._doorbell, 8)

    def close(self) -> None:
        os.close(self._doorbell)
        os.close(self._button)


class PollingBarrier:
    """Steps a workload in forked workers. An env that ends is reset in the same step."""

    def __init__(self, workload: Workload, workers: int) -> None:
        with closing(workload.make_env()) as env:
            self.action_space, space = env.action_space, env.observation_space
        count, action = workload.num_envs, np.asarray(self.action_space.sample())
        self._actions = _shared((count, *action.shape), action.dtype)
        self._leaves = leaves_of(space)
        self._arrays = [
            _shared((count, *leaf.shape), _TEXT if leaf.opaque else leaf.dtype)
            for leaf in self._leaves
        ]
        self.obs = assemble(space, self._arrays)
        self.rewards = _shared((count,), np.float64)
        #: The number of the step in which each env last ended.
        self.ended_at = _shared((count,), np.int64)
        self.steps = 0
        self._workers = []
        for ids in np.array_split(range(count), workers):
            asked, done = _Counter(), _Counter()
            process = multiprocessing.get_context("fork").Process(
                target=self._work, args=(workload, range(ids[0], ids[-1] + 1), asked, done)
            )
            process.start()
            self._workers.append((asked, done, process.sentinel, process))

    def step(self, actions: np.ndarray) -> None:
        self._actions[:] = actions
        self.steps = number = self.steps + 1
        for asked, _, _, _ in self._workers:
            asked.raise_to(number)
        for _, done, sentinel, _ in self._workers:
            done.wait_for(number, sentinel)

    def close(self) -> None:
        for asked, done, _, process in self._workers:
            process.kill()
            process.join()
            asked.close()
            done.close()

    def _work(self, workload: Workload, ids: range, asked: _Counter, done: _Counter) -> None:
        learner = multiprocessing.parent_process()
        assert learner is not None
        envs = [unchecked_env(workload) for _ in ids]
        for env_id, env in zip(ids, envs, strict=True):
            env.reset(seed=env_id)
        rows = [
            (env_id, env.step, env.reset, self._writer(env_id))
            for env_id, env in zip(ids, envs, strict=True)
        ]
        actions, sentinel = self._actions[ids.start : ids.stop], learner.sentinel
        rewards, ended_at = self.rewards.data, self.ended_at.data
        for number in range(1, 1 << 62):
            asked.wait_for(number, sentinel)
            # A copy, since an env may keep the action that it was given.
            for (env_id, step, reset, write), action in zip(rows, actions.copy()):  # noqa: B905
                obs, rewards[env_id], terminated, truncated, _ = step(action)  # type: ignore[call-overload]
                if terminated or truncated:
                    obs, ended_at[env_id] = reset()[0], number
                write(obs)
            done.raise_to(number)

    def _writer(self, env_id: int) -> Callable[[Any], None]:
        rows = [array[env_id, ...] for array in self._arrays]
        if isinstance(self.obs, np.ndarray):
            return partial(rows[0].__setitem__, ...)

        def write(obs: Any) -> None:
            for leaf, row in zip(self._leaves, rows, strict=True):
                row[...] = leaf.pick(obs, "obs")

        return write


def _shared(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, mmap.mmap(-1, size))


@contextmanager
def polling(workload: Workload, workers: int) -> Iterator[Play]:
    with closing(PollingBarrier(workload, workers)) as barrier:
        count = workload.num_envs
        actions = cycle(draw_actions(barrier.action_space, count))

        def step() -> int:
            barrier.step(next(actions))
            return count

        step()  # Returns once the workers have built their envs.
        yield partial(timed, step)
