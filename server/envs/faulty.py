"""The envs of ``envloom stress``: deterministic, and they fail in every way that an env can."""

import contextlib
import ctypes
import itertools
import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from envloom.shared.faults.status import DEATHS, Status
from envloom.shared.fingerprints import hash_bytes

_OBS_SIZE = 96  # several cache lines, so that a torn row would show
_SPREAD = np.arange(1, 2 * _OBS_SIZE, 2, dtype=np.uint64)


def _exception(obs: np.ndarray) -> None:
    raise RuntimeError("a planted exception")


def _system_exit(obs: np.ndarray) -> None:
    sys.exit(3)


def _unpicklable(obs: np.ndarray) -> None:
    error = RuntimeError("a planted exception that holds a lock")
    vars(error)["lock"] = threading.Lock()
    raise error


def _assertion(obs: np.ndarray) -> None:
    raise AssertionError("a planted assertion")


def _segfault(obs: np.ndarray) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def _abort(obs: np.ndarray) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def _exit(obs: np.ndarray) -> None:
    os._exit(7)


def _sleep(obs: np.ndarray) -> None:
    time.sleep(1e6)


def _spin(obs: np.ndarray) -> None:
    while True:
        pass


def _spin_in_c(obs: np.ndarray) -> None:
    sum(itertools.repeat(0))  # holds the GIL, and runs no signal handler


def _nan(obs: np.ndarray) -> np.ndarray:
    obs.flat[-1] = np.nan
    return obs


def _wrong_shape(obs: np.ndarray) -> np.ndarray:
    return obs[..., :1]


class Fault(NamedTuple):
    """One way to fail, and the status that a pool must give it."""

    strike: Callable[[np.ndarray], np.ndarray | None]  # may return a spoilt observation
    in_step: Status
    in_reset: Status
    weight: int  # hangs are rare, since each costs a timeout


FAULTS = {
    "exception": Fault(_exception, Status.PANIC, Status.RESET_ERROR, 315),
    "system_exit": Fault(_system_exit, Status.PANIC, Status.RESET_ERROR, 315),
    "unpicklable": Fault(_unpicklable, Status.PANIC, Status.RESET_ERROR, 315),
    "assertion": Fault(_assertion, Status.INVARIANT_VIOLATION, Status.RESET_ERROR, 315),
    "nan": Fault(_nan, Status.BAD_OUTPUT, Status.BAD_OUTPUT, 315),
    "wrong_shape": Fault(_wrong_shape, Status.BAD_OUTPUT, Status.BAD_OUTPUT, 315),
    "segfault": Fault(_segfault, Status.CRASH, Status.RESET_PANIC, 30),
    "abort": Fault(_abort, Status.CRASH, Status.RESET_PANIC, 30),
    "exit": Fault(_exit, Status.CRASH, Status.RESET_PANIC, 30),
    "sleep": Fault(_sleep, Status.TIMEOUT, Status.TIMEOUT, 1),
    "spin": Fault(_spin, Status.TIMEOUT, Status.TIMEOUT, 1),
    "spin_in_c": Fault(_spin_in_c, Status.TIMEOUT, Status.TIMEOUT, 1),
}
_LOTS = [name for name, fault in FAULTS.items() for _ in range(fault.weight)]


OBSERVATIONS = gymnasium.spaces.Box(0, 1, (_OBS_SIZE,), np.float32)
ACTIONS = gymnasium.spaces.Discrete(5)


def _spread(state: Any) -> np.ndarray:
    return (_SPREAD * np.uint64(state) >> np.uint64(40)).astype(np.float32) / np.float32(1 << 24)


def _payoff(state: Any) -> tuple[Any, Any, Any]:
    return state % 17 / 4 - 2, state % 23 == 0, state % 59 == 0


class Chain:
    """A core whose state is a hash of its random stream and its actions, and decides all else.

    So one wrong action, seed or restore changes every later value, and a fault recurs only in a
    faithful replay.

    Args:
        step_faults: The chance that a step fails.
        reset_faults: The chance that a reset fails.
        armed: If false, it only names in ``due`` the fault that the last call would have had.
        roll: A folder in which a process enters its pid before the env ends or hangs it.
    """

    np_random: np.random.Generator

    def __init__(
        self,
        step_faults: float = 0.03,
        reset_faults: float = 0.2,
        armed: bool = True,
        roll: str | None = None,
    ) -> None:
        self._step_faults, self._reset_faults = step_faults, reset_faults
        self._armed, self._roll = armed, roll
        self._state = 0
        self.level = 0  # a setting, which goes into every step
        self.age = 0  # the resets that worked, which tell a fresh core from an old one
        self.due: str | None = None

    def raise_level(self, by: int) -> int:
        self.level += by
        return self.level

    def end_process(self) -> None:
        self._strike("exit", np.empty(0))

    def _begin(self, seed: int | None) -> Any:
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        # Settings have no say in it: a rebuilt env repeats an old seed under today's settings.
        self._state = self.np_random.bit_generator.random_raw()
        obs = self._outcome(self._reset_faults)
        self.age += self.due is None
        return obs

    def _advance(self, action: int) -> tuple[Any, Any, Any, Any]:
        noise = self.np_random.bit_generator.random_raw()
        self._state = hash_bytes(b"%d %d %d %d" % (self._state, action, noise, self.level))
        return self._outcome(self._step_faults), *_payoff(self._state)

    def _outcome(self, chance: float) -> Any:
        self.due = _LOTS[self._state % len(_LOTS)] if self._state < chance * 2**64 else None
        obs = self._observe()
        return self._strike(self.due, obs) if self.due and self._armed else obs

    def _observe(self) -> np.ndarray:
        return _spread(self._state)

    def _info(self) -> dict[str, int]:
        return {"state": self._state, "age": self.age}

    def _strike(self, name: str, obs: np.ndarray) -> np.ndarray | None:
        is_worker = os.getpgrp() == os.getpid()  # in a rehearsal, the entry would be an effect
        if self._roll is not None and FAULTS[name].in_step in DEATHS and is_worker:
            with contextlib.suppress(OSError):  # a replay comes after the folder has gone
                os.mkdir(f"{self._roll}/{os.getpid()}")  # a recovery may mute what is written
        return FAULTS[name].strike(obs)


class Tally:
    """A wrapper's statistic of all that it has seen, which steers actions and shows in ``obs``.

    It changes only after the inner call has returned a sound observation, so that it is the same
    whether or not a call that faulted is made again.
    """

    tally = 0
    bonus = 0  # a setting

    def stir(self, amount: int) -> int:
        self.tally = (self.tally * 31 + amount + self.bonus) % 1_000_003
        return self.tally

    def _steer(self, action: Any) -> Any:
        return (action + self.tally) % 5

    def _note(self, obs: np.ndarray) -> None:
        if obs.shape[-1] == _OBS_SIZE and (last := obs.item(-1)) == last:
            self.stir(int(last * (1 << 24)))

    def _show(self, obs: np.ndarray) -> np.ndarray:
        obs = obs.copy()
        obs[..., 0] = self.tally / (1 << 20)
        return obs


class FaultyEnv(Chain, gymnasium.Env):
    observation_space, action_space = OBSERVATIONS, ACTIONS

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._begin(seed), self._info()

    def step(self, action: Any) -> Any:
        return *self._advance(action), self._info()


class Tallied(Tally, gymnasium.Wrapper):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        obs, info = self.env.reset(seed=seed)
        self._note(obs)
        return self._show(obs), info

    def step(self, action: Any) -> Any:
        obs, *rest = self.env.step(self._steer(action))
        self._note(obs)
        return self._show(obs), *rest


class FaultyVector(Chain, VectorEnv):
    """One chain for all its rows, which fails as a whole. Only NaN is the last row's alone."""

    single_observation_space, single_action_space = OBSERVATIONS, ACTIONS

    def __init__(self, num_envs: int, autoreset: str, **chain: Any) -> None:
        super().__init__(**chain)
        self.num_envs, self._autoreset = num_envs, autoreset
        self.metadata = {"autoreset_mode": AutoresetMode[autoreset.upper()]}
        self.observation_space = batch_space(OBSERVATIONS, num_envs)
        self.action_space = batch_space(ACTIONS, num_envs)
        self._rows = np.zeros(num_envs, np.uint64)
        self._moving, self._ended = np.ones(num_envs, bool), np.zeros(num_envs, bool)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self._moving = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        self._ended = self._ended & ~self._moving
        return self._begin(seed), {"age": np.full(self.num_envs, self.age)}

    def step(self, actions: Any) -> Any:
        self._moving = np.ones(self.num_envs, bool)
        obs = self._advance(hash_bytes(bytes(actions.tolist())))[0]
        rewards, terminated, truncated = (x * ~self._ended for x in _payoff(self._rows))
        info: dict[str, Any] = {"age": np.full(self.num_envs, self.age)}
        if self._autoreset == "same_step":
            info |= {"final_obs": _spread(~self._rows[:, None]), "final_info": dict(info)}
        else:
            self._ended = terminated | truncated
        return obs, rewards, terminated, truncated, info

    def _observe(self) -> np.ndarray:
        rows = [hash_bytes(b"%d %d" % (self._state, i)) for i in range(self.num_envs)]
        self._rows = np.where(self._moving, np.array(rows, np.uint64), self._rows)
        return _spread(self._rows[:, None])


class TalliedVector(Tally, VectorWrapper):
    """It takes no note of a reset, which must leave the rows outside its mask as they are."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._show(obs), info

    def step(self, actions: Any) -> Any:
        obs, *rest = self.env.step(self._steer(actions))
        self._note(obs)
        return self._show(obs), *rest


def single(**chain: Any) -> Tallied:
    return Tallied(FaultyEnv(**chain))


def vector(num_envs: int, **keywords: Any) -> TalliedVector:
    return TalliedVector(FaultyVector(num_envs, **keywords))
