"""A store that is driven at random holds the transitions that a plain model of the run holds."""

import functools
import os
import pickle
import signal
import zlib

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import FrameStackObservation

import envloom

ENVS, GAMMA = 4, 0.5
EVERYONE = list(range(ENVS))


def following(state, action):
    return zlib.crc32(b"%d %d" % (state, action))


class Chain(gymnasium.Env):
    """Its state is a hash of its start and its actions, so no wrong pair looks right."""

    observation_space, action_space = Box(0, 2**32, (1,), np.int64), Discrete(1000)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = int(self.np_random.integers(2**32)), 0
        if seed is None and self.state % 23 == 0:
            raise RuntimeError("no start")
        return np.array([self.state]), {}

    def step(self, action):
        self.state, self.steps = following(self.state, action), self.steps + 1
        if self.state % 29 == 0:
            raise RuntimeError("fell over")
        return np.array([self.state]), self.state % 8, self.state % 11 == 0, self.steps == 6, {}


class Model:
    """What a store should hold. It is told of every batch, also of those that the store misses."""

    def __init__(self):
        self.transitions = []
        self.shown = [None] * ENVS
        self.is_known = [False] * ENVS  # the store has seen what the env shows
        self.led_there = [None] * ENVS

    def step(self, env, obs, action, reward, next_obs, terminated, truncated):
        assert next_obs[-1, 0] == following(obs[-1, 0], action)
        step = {"obs": obs.copy(), "actions": action, "rewards": reward}
        step |= {"next_obs": next_obs.copy(), "terminated": terminated, "truncated": truncated}
        if self.led_there[env]:
            self.led_there[env]["then"] = step
        self.transitions.append(step)
        self.led_there[env] = None if terminated or truncated else step

    def forget(self, envs):
        for env in envs:
            self.is_known[env], self.led_there[env] = False, None

    def hear(self, batch, actions, *, is_added):
        for row, env in enumerate(batch.env_id.tolist()):
            flags = batch.terminated[row], batch.truncated[row]
            if batch.valid[row] and is_added and self.is_known[env]:
                last = batch.final_obs if any(flags) and batch.final_obs is not None else batch.obs
                self.step(env, self.shown[env], actions[env], batch.rewards[row], last[row], *flags)
            elif not np.array_equal(self.shown[env], batch.obs[row]):
                self.forget([env])
            self.shown[env] = batch.obs[row].copy()
            self.is_known[env] |= is_added

    def hear_rollout(self, rollout, *, is_added):
        names = "obs", "actions", "rewards", "next_obs", "terminated", "truncated"
        for at in np.ndindex(rollout.valid.shape):
            if is_added and rollout.valid[at]:
                self.step(at[1], *(getattr(rollout, name)[at] for name in names))
            else:
                self.forget([at[1]])
        self.shown, self.is_known = list(rollout.batch.obs.copy()), [is_added] * ENVS

    def export(self, capacity, n_step):
        rows = []
        for index, first in list(enumerate(self.transitions))[-capacity:]:
            steps = [first]
            while len(steps) < n_step and "then" in steps[-1]:
                steps.append(steps[-1]["then"])
            row = {name: steps[-1][name] for name in ("next_obs", "terminated", "truncated")}
            row["rewards"] = sum(GAMMA**k * step["rewards"] for k, step in enumerate(steps))
            row["discount"] = 0 if row["terminated"] else GAMMA ** len(steps)
            rows.append(row | {"obs": first["obs"], "actions": first["actions"], "index": index})
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}


class Run:
    SETTINGS = (3, 1, 3), (37, 3, 3), (37, 2, None), (10_000, 4, 3)  # capacity, n_step, frame_stack

    def __init__(self, pool, rng, folder):
        self.pool, self.rng, self.folder, self.model = pool, rng, folder, Model()
        self.stores = [
            envloom.TransitionStore(capacity, n_step=n_step, gamma=GAMMA, frame_stack=stack)
            for capacity, n_step, stack in self.SETTINGS
        ]
        self.actions = np.zeros(ENVS, int)
        self.show(pool.reset(seed=0))
        self.saved, self.states = pool.state_dict(), pool.get_state()

    def show(self, batch, moved=()):
        """The stores get a batch once, mostly; or never, or twice."""
        times = self.rng.choice([0, 1, 2], p=[0.15, 0.75, 0.1])
        self.model.forget(moved)
        self.model.hear(batch, self.actions, is_added=bool(times))
        for store in self.stores * times:
            store.add(batch)

    def some(self):
        return self.rng.permutation(ENVS)[: self.rng.integers(1, ENVS)].tolist()

    def choose(self, envs):
        self.actions[envs] = self.rng.integers(1000, size=len(envs))
        return self.actions[envs]

    def send_and_recv(self):
        self.pool.send(self.choose(EVERYONE), EVERYONE)
        stepping, rounds = ENVS, self.rng.integers(5)
        while stepping:
            self.show(batch := self.pool.recv())
            if (rounds := rounds - 1) >= 0:
                self.pool.send(self.choose(batch.env_id.tolist()), batch.env_id)
            else:
                stepping -= len(batch)

    def step(self):
        for _ in range(3):
            self.show(self.pool.step(self.choose(EVERYONE)))

    def step_some(self):
        envs = self.some()
        self.show(self.pool.step(self.choose(envs), envs))

    def reset(self):
        self.show(self.pool.reset(seed=int(self.rng.integers(2))), moved=EVERYONE)

    def reset_some(self):
        envs = self.some()
        self.show(self.pool.reset(env_ids=envs), moved=envs)

    def save(self):
        self.saved = self.pool.state_dict()

    def load(self):
        self.show(self.pool.load_state_dict(self.saved), moved=EVERYONE)

    def set_state(self):
        envs = self.some()
        self.show(self.pool.set_state(self.states[: len(envs)], envs), moved=envs)

    def evaluate(self):
        self.pool.evaluate(lambda batch, rng: np.zeros(len(batch), int), 2)
        self.model.forget(EVERYONE)
        self.reset()

    def kill(self):
        os.kill(self.pool.worker_pids[self.rng.integers(2)], signal.SIGKILL)
        self.send_and_recv()

    def rollout(self):
        steps, is_added = self.rng.integers(1, 9), self.rng.random() < 0.8
        rollout = self.pool.rollout(self.rng.integers(1000, size=(steps, ENVS)), steps)
        self.model.hear_rollout(rollout, is_added=is_added)
        for store in self.stores * is_added:
            store.add(rollout)

    def pickle_stores(self):
        self.stores = pickle.loads(pickle.dumps(self.stores))

    def reopen_stores(self):
        for k, store in enumerate(self.stores):
            store.save(self.folder / "store")
            self.stores[k] = envloom.TransitionStore.load(self.folder / "store")
        self.model.forget(EVERYONE)

    def check(self):
        for store, (capacity, n_step, _) in zip(self.stores, self.SETTINGS, strict=True):
            assert len(store) == min(capacity, len(self.model.transitions))
            if len(store):
                expected = self.model.export(capacity, n_step)
                for rows in store.export(), store.sample(8, self.rng):
                    for name, values in expected.items():
                        wanted = values[rows.index - expected["index"][0]]
                        assert np.array_equal(getattr(rows, name), wanted), name


@pytest.mark.parametrize(
    ("seed", "autoreset", "batch_size"),
    [(0, "same_step", None), (1, "next_step", None), (2, "same_step", 2), (3, "next_step", 2)],
)
def test_a_store_holds_the_transitions_that_happened_and_no_others(
    tmp_path, seed, autoreset, batch_size
):
    stack = functools.partial(FrameStackObservation, stack_size=3)
    options = {"autoreset": autoreset, "batch_size": batch_size, "fault_budget": None}
    options["state_by"] = "capture"  # its faults would end a rehearsal, and loads would not go back
    with envloom.make(
        Chain, ENVS, num_workers=2, wrappers=[stack], start_method="fork", **options
    ) as pool:
        run = Run(pool, np.random.default_rng(seed), tmp_path)
        moves = [run.send_and_recv] * 20 + [run.rollout, run.reset_some] * 8
        moves += [run.reset, run.save, run.load, run.set_state, run.evaluate, run.kill] * 3
        moves += [run.pickle_stores, run.reopen_stores] * 2
        moves += [] if batch_size else [run.step_some] * 20
        for move in run.rng.permutation(moves):
            move()
            if not batch_size and run.rng.random() < 0.3:
                run.step()
            run.check()
    assert len(run.model.transitions) > 100
