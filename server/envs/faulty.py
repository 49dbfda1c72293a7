"""The env of ``envloom stress``: deterministic, and it fails in every way that an env can."""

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

from envloom.shared.faults.status import Status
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
    obs[-1] = np.nan
    return obs


def _wrong_shape(obs: np.ndarray) -> np.ndarray:
    return obs[:1]


class Fault(NamedTuple):
    """One way to fail, and the status that a pool must give it."""

    strike: Callable[[np.ndarray], np.ndarray | None]  # may return a spoilt observation
    in_step: Status
    in_reset: Status
    weight: int  # hangs are rare, since each costs a timeout


FAULTS = {
    "exception": Fault(_exception, Status.PANIC, Status.RESET_ERROR, 14),
    "system_exit": Fault(_system_exit, Status.PANIC, Status.RESET_ERROR, 13),
    "unpicklable": Fault(_unpicklable, Status.PANIC, Status.RESET_ERROR, 13),
    "assertion": Fault(_assertion, Status.INVARIANT_VIOLATION, Status.RESET_ERROR, 14),
    "nan": Fault(_nan, Status.BAD_OUTPUT, Status.BAD_OUTPUT, 14),
    "wrong_shape": Fault(_wrong_shape, Status.BAD_OUTPUT, Status.BAD_OUTPUT, 14),
    "segfault": Fault(_segfault, Status.CRASH, Status.RESET_PANIC, 5),
    "abort": Fault(_abort, Status.CRASH, Status.RESET_PANIC, 5),
    "exit": Fault(_exit, Status.CRASH, Status.RESET_PANIC, 5),
    "sleep": Fault(_sleep, Status.TIMEOUT, Status.TIMEOUT, 1),
    "spin": Fault(_spin, Status.TIMEOUT, Status.TIMEOUT, 1),
    "spin_in_c": Fault(_spin_in_c, Status.TIMEOUT, Status.TIMEOUT, 1),
}
_LOTS = [name for name, fault in FAULTS.items() for _ in range(fault.weight)]


class FaultyEnv(gymnasium.Env):
    """Its state is a hash of its random stream and its actions, and decides everything else.

    So one wrong action, seed or restore changes every later value, and a fault recurs only in a
    faithful replay.

    Args:
        step_faults: The chance that a step fails.
        reset_faults: The chance that a reset fails.
        armed: If false, it only names in ``due`` the fault that the last call would have had.
        roll: An existing file to which each process that builds the env adds its pid.
    """

    observation_space = gymnasium.spaces.Box(0, 1, (_OBS_SIZE,), np.float32)
    action_space = gymnasium.spaces.Discrete(5)

    def __init__(
        self,
        step_faults: float = 0.03,
        reset_faults: float = 0.2,
        armed: bool = True,
        roll: str | None = None,
    ) -> None:
        self._step_faults, self._reset_faults, self._armed = step_faults, reset_faults, armed
        self._state = 0
        self.due: str | None = None
        if roll is not None:
            with contextlib.suppress(OSError):  # a replay comes after the file has gone
                descriptor = os.open(roll, os.O_WRONLY | os.O_APPEND)
                os.write(descriptor, b"%d\n" % os.getpid())
                os.close(descriptor)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._state = hash_bytes(self.np_random.bytes(8))
        return self._observe(self._reset_faults), {"state": self._state}

    def step(self, action: Any) -> Any:
        noise = int(self.np_random.integers(1 << 30))
        self._state = state = hash_bytes(b"%d %d %d" % (self._state, action, noise))
        obs = self._observe(self._step_faults)
        return obs, state % 17 / 4 - 2, state % 23 == 0, state % 59 == 0, {"state": state}

    def _observe(self, chance: float) -> Any:
        spread = _SPREAD * np.uint64(self._state) >> np.uint64(40)
        obs = spread.astype(np.float32) / np.float32(1 << 24)
        self.due = _LOTS[self._state % len(_LOTS)] if self._state < chance * 2**64 else None
        return FAULTS[self.due].strike(obs) if self.due and self._armed else obs
