"""Getting real reports out of real pools."""

import numpy as np

import envloom
from envloom.client.pool import core_of
from envloom.shared.faults.reports import read_report
from tests.diagnosis.envs import Lock

OPENING = [0, 1, 2, 0, 1, 1, 0, 2, 1, 2]  # its last three open the lock


def first_report(pool, act, limit=3000):
    """Step with `act(batch, step)` up to the first fault, and read its report."""
    batch = pool.reset()
    for step in range(limit):
        if batch.engine_status.any():
            return read_report(pool.panics()[0].report_path)
        batch = pool.step(act(batch, step))
        ended = np.flatnonzero((batch.terminated | batch.truncated) & (batch.engine_status == 0))
        if (
            core_of(pool).layout.options.autoreset == "disabled"
            and len(ended)
            and not pool.panics()
        ):
            batch = pool.reset(env_ids=ended)
    raise AssertionError("no fault came")


def lock_report(folder, *, env=Lock, episode=2, prepare=None, env_kwargs=(), **options):
    """Of env 1, which plays OPENING in `episode`. `prepare(pool, batch)` precedes each step."""
    options = {"num_workers": 1, "seed": 5, "report_dir": folder, **options}
    with envloom.make(env, 2, env_kwargs={"length": 12, **dict(env_kwargs)}, **options) as pool:

        def act(batch, _):
            step = batch.decision_id[1]
            opens = batch.episode_index[1] == episode and step < len(OPENING)
            if prepare:
                prepare(pool, batch)
            return [0, OPENING[step] if opens else 0]

        return first_report(pool, act)
