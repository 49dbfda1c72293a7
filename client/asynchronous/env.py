"""One env of an async pool."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from envloom.client.asynchronous.faults import Faults
from envloom.client.asynchronous.journal import Journal
from envloom.client.asynchronous.link import Answer, Link, own_cause
from envloom.client.asynchronous.server import Server
from envloom.client.core.fault_policy import remote_error
from envloom.shared.asynchronous.frames import MAX_PICKLE, Reply, too_large
from envloom.shared.asynchronous.table import STEPS
from envloom.shared.checks import Integer, integer, optional
from envloom.shared.errors import EnvloomError, EnvPanic, StartError, StateError, UsageError
from envloom.shared.faults.status import FAULT_KEY, Status
from envloom.shared.fingerprints import episode_seed, seed_after_a_fault
from envloom.shared.memory.mailbox import dumps_by_value
from envloom.shared.text import printable

Step = tuple[Any, float, bool, bool, dict[str, Any]]
_CHECK_FORK = pickle.dumps(("check_fork",))
_PLAIN = (str, int, float, bytes)


class Commons(NamedTuple):
    """This is what the envs of one pool share."""

    server: Server
    faults: Faults
    envs: set[AsyncEnv]  # those that are open
    free_workers: asyncio.PriorityQueue[int]
    next_env_id: Callable[[], int]


class AsyncEnv:
    """An env in a process of its own, from :meth:`AsyncPool.open`. Its calls are taken in turn.

    It is an async context manager. A fault or a cancelled call ends its episode and its process,
    and the next ``reset`` builds the env anew.

    Attributes:
        env_id: Its number in the pool, which counts up as envs are opened and forked.
        workdir: Its working folder under ``workdir=True``, and otherwise None.
    """

    def __init__(self, commons: Commons, worker: int, kwargs: dict[str, Any]) -> None:
        self._commons, self._server, self._worker = commons, commons.server, worker
        self._options, self._kwargs = commons.server.launch.options, kwargs
        self.env_id = commons.next_env_id()
        self.workdir: Path | None = None
        self._turn = asyncio.Lock()
        self._link: Link | None = None
        self._closing: asyncio.Task[None] | None = None
        self._forking: asyncio.Task[list[AsyncEnv]] | None = None
        self._journal = Journal(b"", 0)
        self._has_env = False  # in a process that is not known to have ended
        self._needs_seed = True
        self._why_no_step: str | None = "it has not been reset"
        self._episode, self._seed, self._length, self._return = -1, 0, 0, 0.0
        self._last_obs: Any = None
        commons.envs.add(self)

    @property
    def pid(self) -> int | None:
        """The id of its process, if it has one now."""
        is_alive = self._link and self._link.is_open
        return int(self._server.table.pids[self._worker]) if is_alive else None

    async def reset(
        self, *, seed: Integer | None = None, options: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begin an episode.

        Args:
            seed: Passed to the env's ``reset``. By default, as the pool's ``seeding`` says.
            options: Passed on too, as keywords if that has no parameter named ``options``.

        Returns:
            ``(obs, info)``.

        Raises:
            EnvPanic: The env faulted. It can be reset again.
        """
        seed = optional(integer(0, (1 << 64) - 1))("seed", seed)
        async with self._turn:
            self._require_open()
            if self._has_env and self._link and not self._link.is_open:
                await self._fail("idle", await self._death())
            spare = self._spare_seed() if seed is None else None
            request = _pickled("options", "reset", seed, options, spare)
            if not self._has_env:
                await self._build(self._build_request())
            return await self._reset(request, spare if seed is None else seed)

    def _spare_seed(self) -> int | None:
        """A new process gets one, so that its episode can be played again."""
        base = self._options.seed
        if self._episode < 0:
            return base + self.env_id
        if self._options.seeding == "episode":
            return episode_seed(base, self.env_id, self._episode + 1)
        if self._needs_seed or not self._has_env:
            return seed_after_a_fault(base, self.env_id, self._episode + 1)
        return None

    async def _reset(self, request: bytes, seed: int | None) -> Any:
        kind, value = await self._ask(request, "options")
        self._journal.add_reset(request)
        self._episode, self._seed = self._episode + 1, seed or 0
        self._length, self._return, self._needs_seed = 0, 0.0, False
        if kind == Reply.FAULT:
            raise await self._fail("reset", value)
        self._why_no_step, self._last_obs = None, value[0]
        return value

    async def step(self, action: Any) -> Step:
        """Take one action, which may be anything that pickles.

        Returns:
            ``(obs, reward, terminated, truncated, info)``. A fault is a truncated step with the
            last good observation and ``info["envloom_fault"]``.

        Raises:
            UsageError: The env has no episode, and needs a ``reset``.
            EnvPanic: The env faulted under ``on_fault="raise"``.
        """
        if (
            type(action) not in _PLAIN
            or len(request := pickle.dumps(("step", action))) > MAX_PICKLE
        ):
            request = _pickled("action", "step", action)
        await self._turn.acquire()
        try:
            if self._why_no_step or self._closing:
                self._require_open()
                why = self._why_no_step
                raise UsageError(f"env {self.env_id} cannot step, since {why}: reset it")
            link = self._link
            assert link is not None
            was_open = link.is_open
            try:  # `_ask`, with one coroutine less
                reply = await link.ask(request)
            except asyncio.CancelledError:
                self._abandon()
                raise
            value: Any
            kind, value = self._read(reply, "action") if reply else (Reply.FAULT, None)
            self._journal.add_step(request)
            self._server.table.sums[STEPS] += 1
            if kind:
                return await self._fail_in_step("step" if was_open else "idle", value, action)
            self._last_obs = value[0]
            self._length += 1
            self._return += float(value[1])
            if value[2] or value[3]:
                self._server.table.count_episode(self._return, self._length)
                self._why_no_step = "its episode has ended"
            return value
        finally:
            self._turn.release()

    async def _fail_in_step(self, stage: str, fault: Any, action: Any) -> Step:
        error = await self._fail(stage, fault or await self._death(), action)
        reward = self._options.fault_reward
        self._server.table.count_episode(self._return + reward, self._length + 1)
        if self._options.on_fault == "raise":
            raise error
        info = {FAULT_KEY: {"status": error.panic.code, "panic": error.panic, "valid": False}}
        return self._last_obs, reward, False, True, info

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the env with these arguments, or read an attribute, and return that.

        Raises:
            EnvPanic: The env crashed, hung or exited.
            Exception: What the method raised. The env goes on.
        """
        if not isinstance(name, str):
            raise TypeError(f"name: expected a string but received {name!r:.80}")
        if name in ("reset", "step", "close"):
            raise ValueError(f"name: the pool must know of a {name}, so use env.{name}()")
        return await self._call(name, _pickled("arguments", "call", name, args, kwargs))

    async def _call(self, name: str, request: bytes) -> Any:
        async with self._turn:
            stage = self._stage_of_a_call()
            kind, value = await self._ask(request, "arguments")
            self._journal.add_call(name, request)
        if kind == Reply.FAULT:
            raise await self._fail(stage, value)
        if kind == Reply.RAISED:
            error = remote_error(value.exception, value.traceback)
            raise error or EnvloomError(printable(value.traceback))
        return value

    def _stage_of_a_call(self) -> str:
        self._require_open()
        if not self._has_env:
            raise UsageError(
                f"env {self.env_id} has no process, since {self._why_no_step}: reset it"
            )
        return "call" if self._link and self._link.is_open else "idle"

    async def fork(self, n: Integer = 1) -> list[AsyncEnv]:
        """Make new envs that go on as this one would, each with a copy of its folder.

        Args:
            n: How many.

        Returns:
            A list of :class:`AsyncEnv`.

        Raises:
            StateError: They could not be exact. This env is as it was.
            UsageError: They would take the pool past its ``limit``.
        """
        count = integer(0, 1 << 62)("n", n)
        await self._turn.acquire()
        forking = self._forking = self._server.loop.create_task(self._fork(count))
        forking.add_done_callback(lambda _: self._turn.release())
        try:
            return await asyncio.shield(forking)  # so that cancelling costs this env nothing
        except asyncio.CancelledError:
            forking.add_done_callback(_close_unwanted)
            raise

    async def _fork(self, count: int) -> list[AsyncEnv]:
        stage, free = self._stage_of_a_call(), self._commons.free_workers
        if count > free.qsize():
            raise UsageError(
                f"cannot fork {count:,} envs: limit={self._options.num_envs} leaves room for "
                f"{free.qsize():,}. Close some, or raise it."
            )
        branches = [AsyncEnv(self._commons, free.get_nowait(), self._kwargs) for _ in range(count)]
        arrivals: list[Answer] = []
        try:
            try:
                await self._ask_to_fork(stage, _CHECK_FORK)
                for branch in branches:
                    self._require_open()
                    link = branch._link = Link(self._server, branch._worker, branch.env_id)
                    command, arrival = link.expect()
                    arrivals.append(arrival)
                    request = pickle.dumps(("fork", link.worker, link.process, command))
                    with link.theirs:
                        await self._ask_to_fork(stage, request, link.theirs.fileno())
            finally:  # only a branch that has spoken or died is known to the server
                replies = [await arrival for arrival in arrivals]
            for branch, reply in zip(branches, replies, strict=True):
                if reply is None:
                    raise StateError(f"cannot fork env {self.env_id}: a branch died as it began")
                kind, value = pickle.loads(reply)
                if kind != Reply.VALUE:
                    reason = value if kind == Reply.REFUSED else value[1].message
                    raise StateError(printable(f"cannot fork env {self.env_id}: {reason}"))
                vars(branch).update({name: vars(self)[name] for name in _INHERITED})
                branch._journal, branch.workdir = self._journal.copy(), value and Path(value)
        except BaseException:
            await asyncio.gather(*(branch._begin_closing(closes=False) for branch in branches))
            raise
        return branches

    async def _ask_to_fork(self, stage: str, request: bytes, *descriptors: int) -> None:
        kind, value = await self._ask(request, None, descriptors)
        if kind == Reply.REFUSED:
            raise StateError(printable(f"cannot fork env {self.env_id}: {value}"))
        if kind == Reply.FAULT:
            raise await self._fail(stage, value)

    async def close(self) -> None:
        """Close the env, end all that it has started, and remove its folder."""
        await asyncio.shield(self._begin_closing(closes=True))

    def _begin_closing(self, *, closes: bool) -> asyncio.Task[None]:
        async def finish(ending: Awaitable[None] | None) -> None:
            if ending:
                await ending
            self._commons.envs.discard(self)
            self._commons.free_workers.put_nowait(self._worker)

        if self._closing is None:
            ending = self._link.end(closes=closes) if self._link else None
            self._closing = self._server.loop.create_task(finish(ending))
        return self._closing

    async def __aenter__(self) -> AsyncEnv:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __reduce__(self) -> Any:
        raise TypeError("an AsyncEnv cannot be pickled or copied: use its fork()")

    def _require_open(self) -> None:
        if self._closing:
            raise UsageError(f"env {self.env_id} is closed")
        self._server.require_alive()
        if asyncio.get_running_loop() is not self._server.loop:
            raise UsageError("an async pool works only in the event loop that first used it")

    def _build_request(self) -> bytes:
        seed = episode_seed(self._options.seed, self.env_id, 0xFFFF_FFFE - self._episode - 1)
        return _pickled("env_kwargs", "build", self._kwargs, seed)

    async def _build(self, request: bytes) -> None:
        if self._link:
            await self._link.end(closes=False)
        try:
            async with self._server.spawns:
                self._require_open()
                self._link = Link(self._server, self._worker, self.env_id)
                await self._link.spawn()
            kind, value = await self._ask(request, "env_kwargs")
            if kind == Reply.FAULT:
                details = value[1].traceback or value[1].message
                raise StartError(printable(f"building env {self.env_id} failed:\n{details}"))
        except BaseException:
            if self._link:
                self._link.end(closes=False)
            raise
        self._journal = Journal(request, self._options.journal_size)
        self._has_env, self._needs_seed, self.workdir = True, True, value and Path(value)

    async def _ask(
        self, request: bytes, what: str | None, descriptors: tuple[int, ...] = ()
    ) -> tuple[int, Any]:
        """Returns the kind of reply and its value. ``what`` names what the env may refuse."""
        assert self._link is not None
        try:
            reply = await self._link.ask(request, descriptors)
        except asyncio.CancelledError:
            self._abandon()
            raise
        return self._read(reply, what) if reply else (Reply.FAULT, await self._death())

    def _abandon(self) -> None:
        """The call may hang, and nobody will see what comes of it."""
        assert self._link is not None
        self._has_env, self._why_no_step = False, "a call of it was cancelled"
        self._link.end(closes=False)

    def _read(self, reply: bytes | bytearray, what: str | None) -> tuple[int, Any]:
        try:
            kind, value = pickle.loads(reply)
        except Exception as error:
            text = f"the learner cannot unpickle the env's result: {error!r:.200}"
            return Reply.FAULT, (Status.BAD_OUTPUT, own_cause(text))
        if kind == Reply.REFUSED and what:
            raise TypeError(printable(f"{what}: {value}"))
        return kind, value

    async def _death(self) -> Any:
        assert self._link is not None
        self._has_env, self._why_no_step = False, "its process has ended"
        await self._link.end(closes=False)
        self._require_open()
        return self._link.death or (Status.CRASH, own_cause("the process ended as it started"))

    async def _fail(self, stage: str, fault: Any, action: Any = None) -> EnvPanic:
        """Records a fault, and returns its error once the env's processes have gone."""
        assert self._link is not None
        self._has_env, self._why_no_step = False, "a fault has ended its episode"
        ending = self._link.end(closes=fault[0] != Status.OUT_OF_MEMORY)
        place = self.env_id, max(self._episode, 0), self._seed, self._length
        faults = self._commons.faults
        error = faults.record(self._server, place, stage, fault, action, self._journal)
        await ending
        return error


_INHERITED = (  # by a branch
    *("_has_env", "_needs_seed", "_why_no_step", "_last_obs"),
    *("_episode", "_seed", "_length", "_return"),
)


def _pickled(what: str, *request: Any) -> bytes:
    try:
        data = dumps_by_value(request)
    except TypeError as error:
        raise TypeError(f"{what} cannot be sent to the env: {error.__cause__}") from error.__cause__
    if len(data) > MAX_PICKLE:
        raise ValueError(too_large(what, len(data)))
    return data


# What the pool and a replay need of an env, and a user does not.
# ruff: noqa: SLF001


def _close_unwanted(forking: asyncio.Task[list[AsyncEnv]]) -> None:
    for branch in [] if forking.cancelled() or forking.exception() else forking.result():
        branch._begin_closing(closes=False)


async def open_env(
    commons: Commons, worker: int, kwargs: dict[str, Any], recorded: bytes | None = None
) -> AsyncEnv:
    """``recorded`` is the request by which a report's env was built."""
    env = AsyncEnv(commons, worker, kwargs)
    try:
        await env._build(recorded or env._build_request())
    except BaseException:
        env._begin_closing(closes=False)
        raise
    return env


async def repeat(env: AsyncEnv, request: bytes) -> None:
    """Makes a request of a journal again."""
    name, *arguments = pickle.loads(request)
    if name == "reset":
        await env._reset(request, arguments[2] if arguments[0] is None else arguments[0])
    elif name == "step":
        await env.step(arguments[0])
    else:
        await env._call(arguments[0], request)
