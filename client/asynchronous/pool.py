"""``make_async``, and the pool that it returns."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import os
import time
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from typing_extensions import Unpack

from envloom.client.asynchronous.env import AsyncEnv, Commons, open_env
from envloom.client.asynchronous.faults import Faults
from envloom.client.asynchronous.server import Server
from envloom.shared import limits, system
from envloom.shared.checks import Flag, Integer, Number, boolean, integer, optional, wrong
from envloom.shared.errors import StartError, UsageError
from envloom.shared.faults.panic import Panic
from envloom.shared.options import Options, Seeding, Wrappers
from envloom.shared.protocol.launch import Launch
from envloom.shared.protocol.stats import Stats
from envloom.shared.recipe import Recipe, is_list

MAX_LIMIT = 1 << 16
_SPARE_DESCRIPTORS = 1024  # for the learner's own files


class AsyncOptions(TypedDict, total=False):
    """These are the options of ``make`` that mean something to an async pool."""

    env_kwargs: Mapping[str, Any] | None
    wrappers: Wrappers
    start_method: Literal["template", "spawn"]
    seed: Integer | None
    seeding: Seeding
    on_fault: Literal["restart", "raise"]
    fault_reward: Number
    step_timeout: Number | None
    reset_timeout: Number | None
    start_timeout: Number | None
    close_timeout: Number | None
    memory_cap: Number | str | None
    journal_size: Integer | None
    report_dir: str | os.PathLike[str] | None


def make_async(
    env: Any,
    *,
    limit: Integer = 4096,
    workdir: Flag = False,
    metrics_port: Integer | None = None,
    **options: Unpack[AsyncOptions],
) -> AsyncPool:
    """Return a pool whose envs are opened, stepped and forked one by one, from asyncio.

    Args:
        env: A Gymnasium id, ``"module:name"`` or a callable. The env needs no spaces, and its
            ``reset`` and ``step`` may be ``async def``.
        limit: The most envs that are open at once.
        workdir: Run each env in a new folder of its own.
        metrics_port: Serve Prometheus metrics on this port of 127.0.0.1.
        **options: See :doc:`async`. The usual ones are ``step_timeout`` and ``memory_cap``.

    Returns:
        An :class:`AsyncPool`, whose server starts when it is first used.

    Raises:
        TypeError, ValueError: An option is wrong, or means nothing to an async pool.
    """
    if not system.FORKS_SIBLINGS:
        raise StartError("make_async needs 64-bit Linux. Use make() here, or a Linux container.")
    if is_list(env):
        raise TypeError(
            "env: expected one id or callable. Choose tasks by the arguments of open()."
        )
    limit = integer(1, MAX_LIMIT)("limit", limit)
    port = optional(integer(1, 65_535))("metrics_port", metrics_port)
    checked = Options.of({**options, "num_envs": limit})
    for name in options.keys() - AsyncOptions.__annotations__.keys():
        raise TypeError(f"the option {name!r} means nothing to an async pool")
    checked.refuse_inheriting("make_async")
    if checked.on_fault == "retire":
        raise ValueError(wrong("on_fault", "'restart' or 'raise'", checked.on_fault))
    if isinstance(checked.env_kwargs, list):
        raise TypeError("env_kwargs: expected one dict. Give each env its own in open().")
    recipe = Recipe.of(env, checked)
    recipe = dataclasses.replace(recipe, is_async=True, workdir=boolean("workdir", workdir))
    return AsyncPool(Launch(recipe, checked, metrics_address=("127.0.0.1", port) if port else None))


class AsyncPool:
    """Envs for asyncio, each in a process of its own. Get one from :func:`make_async`.

    It is an async context manager. Its server starts on entry, or at the first ``open``.
    """

    def __init__(self, launch: Launch) -> None:
        self._launch = launch.resolved()
        self._faults = Faults(self._launch)
        self._commons: Commons | None = None
        self._closing: asyncio.Task[None] | None = None

    async def _started(self) -> Commons:
        if self._closing:
            raise UsageError("the pool is closed")
        if self._commons is None:
            limit, free = self._launch.options.num_envs, asyncio.PriorityQueue[int]()
            limits.raise_descriptor_limit(limit + _SPARE_DESCRIPTORS)
            for worker in range(limit):
                free.put_nowait(worker)
            env_ids = itertools.count(self._launch.first_env_id).__next__
            self._faults.log.began = time.monotonic()
            self._commons = Commons(Server(self._launch), self._faults, set(), free, env_ids)
        server = self._commons.server
        if asyncio.get_running_loop() is not server.loop:
            raise UsageError("an async pool works only in the event loop that first used it")
        if not server.started.done():
            await asyncio.shield(server.started)
        server.require_alive()
        return self._commons

    async def open(self, /, **env_kwargs: Any) -> AsyncEnv:
        """Build a new env. At the pool's ``limit``, wait for another to close first.

        Args:
            **env_kwargs: Its constructor's arguments, on top of the pool's ``env_kwargs``.

        Returns:
            An :class:`AsyncEnv`.

        Raises:
            EnvloomError: The constructor failed.
        """
        return await self._open(env_kwargs, None)

    async def _open(self, env_kwargs: dict[str, Any], recorded: bytes | None) -> AsyncEnv:
        commons = await self._started()
        worker = await commons.free_workers.get()
        if self._closing:
            commons.free_workers.put_nowait(worker)  # for the next that waits
            raise UsageError("the pool is closed")
        return await open_env(commons, worker, env_kwargs, recorded)

    def panics(self) -> list[Panic]:
        """Return the first panic of each signature and the latest ones, oldest first."""
        return self._faults.log.since(0)

    def stats(self) -> Stats:
        """Return the counters of :meth:`Pool.stats`. Each env with a process is a worker."""
        if self._commons is None or not hasattr(server := self._commons.server, "table"):
            raise UsageError("the pool has not started: enter it, or open an env")
        return server.table.stats(self._faults.log, server.pid)

    async def close(self) -> None:
        """Close every env, and stop the server."""
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        if self._commons:
            await asyncio.gather(*(env.close() for env in list(self._commons.envs)))
            await self._commons.server.stop()

    async def __aenter__(self) -> AsyncPool:
        try:
            await self._started()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def open_recorded(pool: AsyncPool, request: bytes) -> AsyncEnv:
    """Opens a report's env, whose faults are then not logged."""
    pool._faults.policy.collect()  # noqa: SLF001
    return await pool._open({}, request)  # noqa: SLF001
