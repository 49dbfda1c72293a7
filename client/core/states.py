"""Taking the states of a pool's envs, and giving them: all are checked before any is loaded."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from envloom.client.batch import Batch, frame_of
from envloom.client.core.pool_core import PoolCore
from envloom.shared.errors import UsageError
from envloom.shared.memory.control import LOAD
from envloom.shared.saving.checkpoint import Checkpoint
from envloom.shared.saving.protocol import Envs, not_whole, states_in
from envloom.shared.saving.saved_env import Misfit, Purpose, Put, SavedEnv, Shown, Take, Unfit


def get_states(core: PoolCore, envs: list[int], purpose: Purpose = Purpose.BRANCH) -> list[bytes]:
    """It leaves the scheduler alone, so that a signal handler may call it at any moment."""
    core.free_transport()
    if not core.has_begun():
        raise UsageError("call reset() first")
    answers = _envs(core).ask(dict.fromkeys(envs, Take(purpose)))
    return states_in([answers[env] for env in envs])


def set_states(core: PoolCore, states: Any, envs: list[int]) -> Batch:
    if not isinstance(states, Sequence) or isinstance(states, (str, bytes)):
        raise TypeError(f"states: expected a list from get_state but received {states!r:.80}")
    if len(states) != len(envs):
        raise ValueError(f"states: expected {len(envs)}, one per env, but received {len(states)}")
    core.begin()
    if len(envs) < len(core.env_ids) and not core.has_begun():
        raise UsageError("call reset() first, or give all envs a state")
    puts = {env: Put(state, Shown.AS_RESET) for env, state in zip(envs, states, strict=True)}
    saved, unfit = _check(core, puts)
    _envs(core).refuse(unfit)
    return _load(core, puts, saved)


def checkpoint_of(core: PoolCore) -> Checkpoint:
    states = get_states(core, list(range(len(core.env_ids))), Purpose.CHECKPOINT)
    _warn(not_whole(states))
    checkpoint = Checkpoint.of_pool(core.layout, states, [core.transport.draws])
    checkpoint.next_seed = core.transport.next_seed
    return checkpoint


def load_checkpoint(core: PoolCore, checkpoint: Checkpoint, *, strict: bool) -> Batch:
    core.begin()
    if strict:
        checkpoint.require_fit(core.layout, len(core.env_ids))
    remarks = checkpoint.differences(core.layout, len(core.env_ids))
    puts = {env: put for env, put in checkpoint.puts().items() if env < len(core.env_ids)}
    saved, unfit = _check(core, puts)
    envs = _envs(core)
    anew = envs.begin_anew(puts, unfit)
    if unfit and not remarks and all(x.misfit is Misfit.APART for x in unfit.values()):
        workers = sum(bool(x.group and x.group.place == 0) for x in saved.values())
        if core.reopen and workers != len(core.layout.shards) and core.scheduler.synchronous:
            return _load_with_its_shards(core, checkpoint, workers, next(iter(unfit.values())).why)
    loads = not core.layout.is_batched  # though not exactly
    left = {env: x for env, x in unfit.items() if not (x.misfit is Misfit.APART and loads)}
    if strict or len(left) == len(puts):
        envs.refuse(unfit)
    remarks += envs.describe(left, "were not loaded")
    remarks += envs.describe({k: unfit[k] for k in unfit.keys() - left}, "may go another way")
    if len(puts) - len(left) < len(core.env_ids) and not core.has_begun():
        core.reset(list(range(len(core.env_ids))), None, [None] * len(core.env_ids))
    batch = _load(core, {env: x for env, x in puts.items() if env not in left}, saved)
    core.transport.draws, core.transport.next_seed = checkpoint.draws, checkpoint.next_seed
    _warn(anew + [f"the checkpoint was loaded in part: {'; '.join(remarks)}"] * bool(remarks))
    return batch


def _load_with_its_shards(core: PoolCore, checkpoint: Checkpoint, workers: int, why: str) -> Batch:
    assert core.reopen is not None
    other = core.reopen(workers)
    try:
        other.reopen = None
        batch = load_checkpoint(other, checkpoint, strict=True)
    except BaseException:
        other.close()
        raise
    core.become(other)
    reason = why.partition(". ")[0]
    warnings.warn(
        f"the pool now has the checkpoint's num_workers={workers}: {reason}", stacklevel=4
    )
    return batch


def _warn(texts: list[str]) -> None:
    for text in texts:
        warnings.warn(text, stacklevel=4)


def _envs(core: PoolCore) -> Envs:
    return Envs(core.env_ids, core.transport.shards, core.transport.aside, core.fitting)


def _check(core: PoolCore, puts: dict[int, Put]) -> tuple[dict[int, SavedEnv], dict[int, Unfit]]:
    return _envs(core).check(puts, functools.partial(_with_neighbours, core))


def _with_neighbours(core: PoolCore, puts: dict[int, Put]) -> dict[int, Put]:
    """An engine plays all its games again at once, so the others are given their own states."""
    if core.layout.spec.saves_as_one or not (core.layout.is_batched and core.has_begun()):
        return puts
    shards = {core.transport.shards[core.addresses.worker_of[env]] for env in puts}
    others = [env for shard in shards for env in shard if env not in puts]
    own = zip(others, get_states(core, others), strict=True)
    return puts | {env: Put(state, Shown.UNTOUCHED) for env, state in own}


def _load(core: PoolCore, puts: dict[int, Put], saved: dict[int, SavedEnv]) -> Batch:
    scheduler = core.scheduler
    everyone = scheduler.synchronous or not puts
    requests = core.addresses.by_worker(_with_neighbours(core, puts), everyone=everyone)
    batch = scheduler.reset(requests, whole=len(puts) == len(core.env_ids), operation=LOAD)
    field = frame_of(batch).per_env
    episodes = dict(zip(field("env_id").tolist(), field("episode_index").tolist(), strict=True))
    _envs(core).confirm(puts, saved, episodes)
    return batch
