"""What the Gymnasium and Stable-Baselines3 adapters both need from a pool and its batches."""

import dataclasses
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any, cast, get_args

import numpy as np
from gymnasium import spaces

from envloom.client.batch import Batch, frame_of
from envloom.client.make import open_private
from envloom.client.pool import Pool, core_of
from envloom.shared.checks import wrong
from envloom.shared.errors import EnvPanic
from envloom.shared.faults.status import FAULT_KEY, Status
from envloom.shared.options import StartMethod
from envloom.shared.protocol.launch import Launch
from envloom.shared.spaces.leaves import Leaf, assemble


def open_for_adapter(launch: Launch, attach: Callable[[Pool], None], *, same_bounds: bool) -> None:
    """Start a private pool for ``attach``, and close it again if that refuses it."""
    recipe = dataclasses.replace(launch.recipe, drop_in=True)
    pool = open_private(dataclasses.replace(launch, recipe=recipe, same_bounds=same_bounds))
    try:
        attach(pool)
    except BaseException:
        pool.close()
        raise


def start_method_of(name: str, given: object) -> StartMethod:
    """Ours, for one of ``multiprocessing``'s names or contexts, or one of our own names."""
    method = given.get_start_method() if isinstance(given, BaseContext) else given
    if method not in (known := (*get_args(StartMethod), "forkserver")):
        raise ValueError(wrong(name, f"one of {', '.join(map(repr, known))}", given))
    return "template" if method == "forkserver" else cast(StartMethod, method)


def refuse_options(given: object) -> None:
    if given:
        raise TypeError(f"an open pool has its options already, but received {given!r:.80}")


def refuse_misfits(pool: Pool, library: str, *, takes_agents: bool = False) -> None:
    """Both libraries take every row of every step for one env's transition."""
    core = core_of(pool)
    core.check_open()
    if pool.agents and not takes_agents:
        raise ValueError(
            f"{library} has a row per env: expected one agent at a time but received "
            f"{len(pool.agents)} simultaneous agents. Step this pool directly."
        )
    if core.scheduler.groups:
        raise ValueError(f"{library} steps all envs together: leave groups out")
    if not core.scheduler.synchronous:
        raise ValueError(
            f"{library} steps all envs together: expected batch_size={pool.num_envs} but received "
            f"{core.scheduler.batch_size}. Use the pool's send and recv for ready-first stepping."
        )
    if core.layout.options.on_fault == "retire":
        raise ValueError(
            f"{library} cannot leave a row out: expected on_fault='restart' or 'raise' but "
            "received 'retire'"
        )


def raising_env_errors(command: Callable[..., Batch], *args: object) -> Batch:
    """Run a pool's command. Under ``on_fault="raise"``, the env's own exception comes out."""
    try:
        return command(*args)
    except EnvPanic as panic:
        if not isinstance(panic.__cause__, Exception):  # a crash or a hang has none
            raise
        original = panic.__cause__
    raise original


def observations(batch: Batch, *, copy: bool, final: bool = False) -> Any:
    """In the space's own dtypes, even where the layout narrows them."""
    frame = frame_of(batch)
    if frame.layout.plain_obs:
        name = "final_obs.0" if final else "obs.0"
        return frame.copy_of(name) if copy else frame.per_row(name)
    return frame.observations(final=final, narrow=False, copy=copy)


def single_observations(batch: Batch, rows: Iterable[int], *, final: bool) -> list[Any]:
    """A copy of each of these rows, shaped as one env returns it."""
    spec, batched = frame_of(batch).layout.spec, observations(batch, copy=False, final=final)
    if isinstance(spec.observation_space, spaces.Box) and spec.observation_space.shape:
        return [batched[row].copy() for row in rows]
    parts = [(leaf, leaf.pick(batched, "obs")) for leaf in spec.obs_leaves]
    return [assemble(spec.observation_space, [_entry(*x, row) for x in parts]) for row in rows]


def _entry(leaf: Leaf, column: Any, row: int) -> Any:
    is_scalar = leaf.opaque or isinstance(leaf.space, spaces.Discrete)
    return column[row] if is_scalar else column[row, ...].copy()


def fault_infos(pool: Pool, batch: Batch) -> dict[int, dict[str, Any]]:
    """What to add to the info of each row whose status is not OK."""
    codes = batch.engine_status
    if not np.count_nonzero(codes):
        return {}
    panics = {
        (panic.env_id, panic.code): panic
        for panic in reversed(core_of(pool).scheduler.faults.latest)
    }
    faults, env_ids = {}, batch.env_id
    for row in np.flatnonzero(codes).tolist():
        status = Status(codes[row])
        panic = panics.get((int(env_ids[row]), status))
        fault = {"status": status, "panic": panic, "valid": bool(batch.valid[row])}
        faults[row] = {FAULT_KEY: fault}
    return faults


def has_own_halves(adapter: object, ours: type, kind: str) -> bool:
    """Whether a subclass has its own ``step_async`` or ``step_wait``, say, for ``step`` to run."""
    names = f"{kind}_async", f"{kind}_wait"
    return any(getattr(type(adapter), name) is not getattr(ours, name) for name in names)
