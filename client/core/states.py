"""Taking the states of a pool's envs, and giving them: all are checked before any is loaded."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from envloom.client.batch import Batch, frame_of
from envloom.client.core.pool_core import PoolCore
from envloom.shared.errors import StateError, UsageError
from envloom.shared.memory.control import LOAD
from envloom.shared.memory.mailbox import MAX_MESSAGE
from envloom.shared.saving.checkpoint import Checkpoint
from envloom.shared.saving.saved_env import Put, SavedEnv, Shown, Take, Unfit
from envloom.shared.text import printable


def get_states(core: PoolCore, envs: list[int], *, whole_pool: bool = False) -> list[bytes]:
    """It leaves the scheduler alone, so that a signal handler may call it at any moment."""
    core.check_open()
    if not core.has_begun():
        raise UsageError("call reset() first")
    answers, states = _ask(core, dict.fromkeys(envs, Take(whole_pool))), []
    for answer in map(answers.get, envs):
        if not isinstance(answer, bytes):
            raise StateError(printable(answer.why if answer else "no state came"))
        states.append(answer)
    return states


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
    _refuse(core, unfit)
    return _load(core, puts, saved)


def checkpoint_of(core: PoolCore) -> Checkpoint:
    states = get_states(core, list(range(len(core.env_ids))), whole_pool=True)
    return Checkpoint.of_pool(core.layout, states, core.draws)


def load_checkpoint(core: PoolCore, checkpoint: Checkpoint, *, strict: bool) -> Batch:
    core.begin()
    remarks = checkpoint.differences(core.layout, len(core.env_ids))
    if remarks and strict:
        raise StateError(f"the checkpoint does not fit: {'; '.join(remarks)}")
    states = checkpoint.envs[: len(core.env_ids)]
    puts = {env: Put(state, Shown.AS_IT_WAS) for env, state in enumerate(states)}
    saved, unfit = _check(core, puts)
    if unfit and not remarks and all(x.is_bond for x in unfit.values()):
        workers = sum(bool(x.bond and x.bond.place == 0) for x in saved.values())
        if core.reopen and workers != len(core.layout.shards) and core.scheduler.synchronous:
            return _load_with_its_shards(core, checkpoint, workers, next(iter(unfit.values())).why)
    loads = not core.layout.is_batched  # though not exactly
    left = {env for env, x in unfit.items() if not (x.is_bond and loads)}
    if strict or len(left) == len(puts):
        _refuse(core, unfit)
    remarks += _describe(core, unfit, left)
    if len(puts) - len(left) < len(core.env_ids) and not core.has_begun():
        core.reset(list(range(len(core.env_ids))), None, [None] * len(core.env_ids))
    batch = _load(core, {env: x for env, x in puts.items() if env not in left}, saved)
    core.draws = checkpoint.draws
    if remarks:
        warnings.warn(f"the checkpoint was loaded in part: {'; '.join(remarks)}", stacklevel=3)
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


def _ask(core: PoolCore, parts: dict[int, Any]) -> dict[int, bytes | Unfit | None]:
    answers = core.transport.aside(core.addresses.by_worker(parts, everyone=False)) if parts else []
    return dict(zip(sorted(parts), answers, strict=True))


def _check(core: PoolCore, puts: dict[int, Put]) -> tuple[dict[int, SavedEnv], dict[int, Unfit]]:
    saved, unfit, sizes = {}, {}, [0] * len(core.transport.shards)
    for env, put in puts.items():
        if not isinstance(put.state, bytes):
            raise TypeError(f"states: expected bytes from get_state but received {put.state!r:.80}")
        try:
            saved[env] = SavedEnv.unpack(put.state)
        except StateError as error:
            unfit[env] = Unfit(str(error))
        sizes[core.addresses.worker_of[env]] += len(put.state) + 64
    if max(sizes) > MAX_MESSAGE:
        raise StateError(
            f"expected at most {MAX_MESSAGE:,} bytes of states for one worker but received "
            f"{max(sizes):,}. Use more workers."
        )
    answers = _ask(core, _with_neighbours(core, {env: puts[env] for env in saved}))
    return saved, unfit | {k: x for k, x in answers.items() if isinstance(x, Unfit) and k in puts}


def _with_neighbours(core: PoolCore, puts: dict[int, Put]) -> dict[int, Put]:
    """An engine plays all its games again at once, so the others are given their own states."""
    if not (core.layout.spec.engine_hash and core.has_begun()):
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
    for env in puts:
        if episodes[core.env_ids[env]] != saved[env].episode_index:
            raise StateError(
                f"env {core.env_ids[env]} failed as it took its state, and has begun a new "
                "episode: see panics(). The other envs have theirs."
            )
    return batch


def _refuse(core: PoolCore, unfit: dict[int, Unfit]) -> None:
    for env in sorted(unfit):
        why = printable(unfit[env].why)
        raise StateError(f"the state for env {core.env_ids[env]} does not fit: {why}")


def _describe(core: PoolCore, unfit: dict[int, Unfit], left: set[int]) -> list[str]:
    alike: dict[tuple[bool, str], list[int]] = {}
    for env in sorted(unfit):
        alike.setdefault((env in left, unfit[env].why), []).append(core.env_ids[env])
    return [
        f"envs {ids!r:.200} {'were not loaded' if is_left else 'may go another way'}: "
        + printable(why)
        for (is_left, why), ids in alike.items()
    ]
