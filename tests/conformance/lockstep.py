"""A pool and the reference loop, given the same calls and compared after each."""

import os
import signal
from functools import partial

import numpy as np
import pytest

import envloom
from tests.conformance.envs import ACTIONS, DOOMED
from tests.conformance.reference import Reference, padded, with_objectives
from tests.conformance.table import SEED
from tests.support import alive, wait_until

CORE = (
    "obs", "rewards", "terminated", "truncated", "valid", "engine_status", "episode_index",
    "episode_seed", "decision_id", "episode_return", "episode_length", "final_obs", "infos",
    "final_infos", "env_id", "panics", "stats",
)  # fmt: skip
NOBODY = 0xFFFF_FFFF


class Lockstep:
    """It notes each field's first disagreement and goes on, so that one does not hide another."""

    def __init__(self, pool, case, is_new, fields, overwrites):
        self.pool, self.case, self.kind = pool, case, case.kind
        self.fields = [name for name in fields if name not in case.kind.lacks]
        self.overwrites, self.disagreements, self.calls = overwrites, {}, 0
        self.rng = np.random.default_rng(0)
        self.reference = Reference(case, self.own_seed)
        self.envs = self.reference.envs
        self.old_totals, self.old_panics = self.totals(), len(pool.panics())
        # A new pool has the seed as an option. A used one numbers its episodes on.
        self.batch = pool.reset() if is_new else pool.reset(seed=SEED)
        for i, env in enumerate(self.envs):
            env.index = -1 if is_new else int(self.shown("episode_index", i)) - 1
        self.seeds = set()
        self.reference.reset({i: SEED + i for i in range(case.num_envs)}, None)
        self.compare("the first reset")

    def shown(self, name, env):
        return getattr(self.batch, name)[env * self.kind.rows_per_env]

    def own_seed(self, env):
        seed = int(self.shown("episode_seed", env))
        if seed in self.seeds:
            self.note("episode_seed", f"env {env} should have a new seed, but has {seed} again")
        self.seeds.add(seed)
        return seed

    def reset(self, seed=None, env_ids=None, options=None):
        self.batch = self.pool.reset(seed=seed, env_ids=env_ids, options=options)
        ids = range(self.case.num_envs) if env_ids is None else env_ids
        if seed is not None:
            self.seeds = set()
        seeds = seed if isinstance(seed, list) else [seed and seed + i for i in ids]
        self.reference.reset(dict(zip(ids, seeds, strict=True)), options)
        self.compare(f"reset(seed={seed}, env_ids={env_ids})")

    def send(self, actions):
        return self.pool.step(np.repeat(actions, self.kind.rows_per_env))

    def take(self, actions, lost=(), over_budget=False):
        if over_budget:
            with pytest.raises(envloom.FaultBudgetError) as raised:
                self.send(actions)
            self.batch = raised.value.batch
        else:
            self.batch = self.send(actions)
        self.reference.step(actions, lost, over_budget)
        names = [ACTIONS[x] if self.kind.scripted else int(x) for x in actions]
        self.compare(f"step({names})")

    def step(self, others="play", over_budget=False, **named):
        """`step(e1="crash")` crashes env 1 while the others play."""
        names = [named.get(f"e{i}", others) for i in range(self.case.num_envs)]
        if any("crash" in name for name in names):
            self.need_workers()
        self.take([ACTIONS.index(name) for name in names], over_budget=over_budget)

    def draw(self):
        return [env.env.choose(self.rng, env.decision["masks"]) for env in self.envs]

    @property
    def ended(self):
        return [i for i, env in enumerate(self.envs) if not (env.playing or env.retired)]

    def play(self, steps):
        """Take harmless random actions. The last step's ended envs are left as they are."""
        for _ in range(steps):
            if self.case.mode == "disabled" and self.ended:
                self.reset(env_ids=self.ended)
            self.take(self.draw())

    def play_until(self, condition):
        for _ in range(200):
            self.play(1)
            if condition():
                return
        pytest.fail("the reference loop never came to the state that the test needs")

    def begin_ended(self):
        """Begin the next episodes in the way of the autoreset mode."""
        if self.ended and self.case.mode == "disabled":
            self.reset(env_ids=self.ended)
        elif self.ended:
            self.step()

    def need_workers(self):
        if not self.case.transport.has_workers:
            pytest.skip("the death would be the learner's own")

    def kill_worker(self):
        self.need_workers()
        pid = self.pool.worker_pids[0]
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not alive(pid))

    def lose_node(self):
        pid = self.pool.worker_pids[1]
        os.kill(self.pool.stats()["nodes"][1]["server_pid"], signal.SIGKILL)
        wait_until(lambda: not alive(pid))
        self.take(self.draw(), lost=self.case.shards[1])

    def note(self, name, text):
        self.disagreements.setdefault(name, f"{name}: {text}")

    def expect(self, name, actual, expected, where):
        if not isinstance(expected, dict) and np.array_equal(actual, expected):
            return  # much the quicker test
        try:
            np.testing.assert_equal(actual, expected)
        except AssertionError:
            self.note(name, f"{where} has {actual!s:.150} but should have {expected!s:.150}")

    def read(self, name, row):
        batch = self.batch
        if name == "events":  # whether a fault's own row shows its events is left open
            names = [event.name for event in batch.events(row)]
            return [x for x in names if x != DOOMED or not batch.engine_status[row]]
        if name == "columns":
            return batch.columns["score"][row]
        values = getattr(batch, name)
        if name in ("masks", "final_masks") and values is None:
            return np.ones(self.pool.single_action_space.n, bool)
        if name == "reward_components":  # it is as wide as the most that was given so far
            return np.pad(values[row], (0, 2 - values.shape[1]))
        return values[row]

    def promised(self, row):
        env = row // self.kind.rows_per_env
        fields = {**self.envs[env].row, "env_id": env}
        fields = with_objectives(fields) if self.kind.has_objectives else fields
        return padded(fields, partial(self.kind.is_wide, row)) if self.kind.is_wide else fields

    def compare(self, call):
        self.calls += 1
        self.seeds.update(env.seed for env in self.envs)
        assert len(self.batch) == len(self.envs) * self.kind.rows_per_env
        for row in range(len(self.batch)):
            env = row // self.kind.rows_per_env
            promised = self.promised(row)
            for name in filter(promised.__contains__, self.fields):
                pair = self.read(name, row), promised[name]
                if name.endswith("infos"):
                    added = self.kind.adds_to_infos
                    pair = [{k: v for k, v in (x or {}).items() if k not in added} for x in pair]
                self.expect(name, *pair, f"after call {self.calls}, {call}, env {env}")
        for name in self.overwrites:
            overwrite(getattr(self.batch, name))

    def totals(self):
        stats = self.pool.stats()
        means = [1, stats["mean_return"] or 0, stats["mean_length"] or 0]
        return stats["episodes"] * np.array(means, float)

    def finish(self):
        """The disagreements in the fields that the test is about."""
        finished = self.reference.finished
        returns = sum(total for total, _ in finished) * self.kind.rows_per_env
        expected = [len(finished), returns, sum(length for _, length in finished)]
        counted = self.totals() - self.old_totals
        if not np.allclose(counted, expected, atol=1e-4):
            self.note("stats", f"episodes, returns and lengths are {counted}, not {expected}")
        panics = self.pool.panics()[self.old_panics :]
        blamed = sorted((x.env_id, x.code) for x in panics if x.env_id != NOBODY)
        self.expect("panics", blamed, sorted(self.reference.panics), "the pool")
        return [text for name, text in self.disagreements.items() if name in self.fields]


def overwrite(array):
    """Change every value, as a careless learner might. A read-only array is safe from that."""
    if array is not None and array.flags.writeable:
        array[...] = ~array if array.dtype == bool else array // 2 + 3
