"""The two ways to get a pool: a private server, or a named one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from typing_extensions import Unpack

from envloom.client.core.connection import Connection
from envloom.client.core.lease import LeasedTransport
from envloom.client.core.local import LocalTransport
from envloom.client.core.pool_core import PoolCore
from envloom.client.pool import Pool, core_of
from envloom.shared.checks import Integer, boolean, integer, optional, wrong
from envloom.shared.options import ENVPOOL, MAX_ENVS, MakeOptions, Options
from envloom.shared.protocol.launch import Launch
from envloom.shared.recipe import Recipe, is_list
from envloom.shared.system import LINUX, allowed_cores


def make(env: Any, num_envs: Integer | None = None, **options: Unpack[MakeOptions]) -> Pool:
    """Start a private server for some envs, and return its pool.

    Args:
        env: A Gymnasium id, ``"module:name"``, a callable, or a list with one of these per env.
        num_envs: How many envs. It may be left out with a list. A list that has an id is
            repeated to make up a multiple of its length.
        **options: See :doc:`options`. The usual ones are ``seed``, ``env_kwargs``,
            ``wrappers``, ``num_workers``, ``autoreset`` and ``on_fault``.

    Returns:
        A :class:`Pool`, whose envs are built and wait for a ``reset``.

    Raises:
        TypeError, ValueError: An option is wrong or unknown, or ``env`` names no env.
        SpecMismatch: The envs have different spaces.
        EnvloomError: An env's constructor failed, or the machine lacks room for the pool.
    """
    return open_private(describe_launch(env, num_envs, options))


def connect(
    name: str,
    num_envs: Integer | None = None,
    *,
    spec_hash: Integer | None = None,
    batch_size: Integer | None = None,
    copy: bool | None = None,
) -> Pool:
    """Attach to a server that ``envloom serve`` started. It lives on when this learner goes.

    The pool has its own statistics and panics, and its seeds count from its own first env.

    Args:
        name: The server's name.
        num_envs: Lease only this many envs, which must make up whole workers.
        spec_hash: Raise :class:`SpecMismatch` unless the pool's is this.
        batch_size: As for ``make``; by default the server's.
        copy: As for ``make``; by default the server's.

    Returns:
        A :class:`Pool`. Closing it hands the envs back to the server.

    Raises:
        ServerGone: No server has that name.
        SpecMismatch: The server has another ``spec_hash``, or runs another release.
        ValueError: The free workers do not make up ``num_envs``. The error lists what they do.
    """
    num_envs = optional(integer(1, MAX_ENVS))("num_envs", num_envs)
    spec_hash = optional(integer(0, (1 << 64) - 1))("spec_hash", spec_hash)
    copy = optional(boolean)("copy", copy)
    connection = Connection.to_named(name, "learner", num_envs=num_envs, spec_hash=spec_hash)
    return _open(connection, LeasedTransport, batch_size, copy)


def describe_launch(env: Any, num_envs: Integer | None, keywords: Mapping[str, object]) -> Launch:
    if (listed := is_list(env)) and num_envs not in (None, len(env)):
        env = _repeated(env, integer(1, MAX_ENVS)("num_envs", num_envs))
    if not listed and num_envs is None:
        raise TypeError("num_envs: expected how many envs to run but received none")
    if any(isinstance(x, str) and x.startswith(ENVPOOL) for x in (env if listed else [env])):
        keywords = {"restore_timeout": 0, **keywords, "batched": True}  # it has no state to take
    options = Options.of({**keywords, "num_envs": max(len(env), 1) if listed else num_envs})
    if options.pin and not LINUX:
        raise ValueError(wrong("pin", "False, since only Linux can pin a process,", options.pin))
    if options.memory_cap and not LINUX:
        raise ValueError(wrong("memory_cap", "None, since it needs Linux,", options.memory_cap))
    if isinstance(options.pin, list) and not set(options.pin) <= set(cores := allowed_cores()):
        raise ValueError(wrong("pin", f"some of this process's cores, {cores},", options.pin))
    return Launch(Recipe.of(env, options, inherited=options.inherits), options)


def _repeated(tasks: Any, num_envs: int) -> list[Any]:
    """Callables alone are not repeated: each may hold its env's own seed or log file."""
    if not any(isinstance(task, str) for task in tasks):
        raise ValueError(wrong("env", f"{num_envs} callables, one per env,", len(tasks)))
    if num_envs % len(tasks):
        raise ValueError(wrong("num_envs", f"a multiple of the {len(tasks)} tasks", num_envs))
    return list(tasks) * (num_envs // len(tasks))


def open_private(launch: Launch) -> Pool:
    def reopen(workers: int) -> PoolCore:
        options = dataclasses.replace(launch.options, num_workers=workers)
        return core_of(_start(dataclasses.replace(launch, options=options)))

    pool = _start(launch)
    core_of(pool).reopen = reopen
    return pool


def _start(launch: Launch) -> Pool:
    if launch.options.start_method == "inline":
        from envloom.client.core.inline import InlineTransport  # it loads the server's code

        options = launch.options
        return Pool(InlineTransport(launch), batch_size=options.batch_size, copy=options.copy)
    return _open(Connection.to_private(launch), LocalTransport, None, None)


def _open(
    connection: Connection,
    kind: type[LocalTransport],
    batch_size: Integer | None,
    copy: bool | None,
) -> Pool:
    try:
        transport = kind(connection)
        served = transport.layout.options
        if batch_size is None and served.batch_size is not None:
            batch_size = min(served.batch_size, len(transport.env_ids))
        transport.take_alerts()  # of a step that the learner before left in flight
        return Pool(transport, batch_size=batch_size, copy=served.copy if copy is None else copy)
    except BaseException:
        connection.close()
        raise
