"""Envs that hold files, a database, a memmap, a socket or a handle, and leave a trace of each step.

An action is a ticket, which the learner gives out once, and the fault to have. A step hands its
ticket in to whatever the env holds, so a step that is taken twice shows there.
"""

import itertools
import os
import socket
import sqlite3
from typing import Any

import gymnasium
import numpy as np

from envloom.server.envs.faulty import FAULTS
from envloom.shared.fingerprints import hash_bytes

FAULT_CODES = {name: 1000 + k for k, name in enumerate(FAULTS)}  # which no random action is
_EPISODE_STEPS = 12  # on average

_handles = itertools.count()
_behind_handles: dict[int, int] = {}  # as a simulator in C keeps its worlds


def following(state: int, ticket: int) -> int:
    return hash_bytes(b"%d %d" % (state, ticket)) >> 24


class Plain(gymnasium.Env):
    """This env holds nothing. Its state is a hash of its tickets, and is its observation."""

    observation_space = gymnasium.spaces.Box(0, 1 << 40, (1,), np.float64)
    action_space = gymnasium.spaces.Box(0, 1 << 40, (2,), np.int64)
    state = 0

    def __init__(self, path: str) -> None:
        """``path`` begins the names of the env's own files."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(1 << 40))
        return np.array([self.state], float), {}

    def step(self, action: Any) -> Any:
        ticket, code = action.tolist()
        self.state = following(self.state, ticket)
        self.hand_in(ticket)
        obs: Any = np.array([self.state], float)
        for name in (name for name, its in FAULT_CODES.items() if its == code):
            obs = FAULTS[name].strike(obs)
        return obs, 1.0, self.state % _EPISODE_STEPS == 0, False, {}

    def hand_in(self, ticket: int) -> None:
        pass


class Files(Plain):
    """This env appends to a log, and now and then writes a whole file, as a recorder of videos."""

    def __init__(self, path: str) -> None:
        self._path, self._log = path, open(f"{path}.log", "a")  # noqa: SIM115

    def hand_in(self, ticket: int) -> None:
        print(ticket, file=self._log, flush=True)
        if self.state % _EPISODE_STEPS == 0:
            with open(f"{self._path}.{ticket}.episode", "w") as file:
                print(self.state, file=file)

    def close(self) -> None:
        self._log.close()


class Database(Plain):
    """This env commits each ticket."""

    def __init__(self, path: str) -> None:
        self._database = open_database(f"{path}.db")

    def hand_in(self, ticket: int) -> None:
        self._database.execute("insert into tickets values (?)", (ticket,))

    def close(self) -> None:
        self._database.close()


class Reader(Database):
    """This env only has a database open, to which the learner writes."""

    def __init__(self, path: str) -> None:
        super().__init__(os.path.join(os.path.dirname(path), "learner"))

    def hand_in(self, ticket: int) -> None:
        pass


class Memmap(Plain):
    """This env counts each ticket in a file that it maps."""

    def __init__(self, path: str) -> None:
        self._counts = np.memmap(f"{path}.counts", np.uint8, "r+")

    def hand_in(self, ticket: int) -> None:
        self._counts[ticket % len(self._counts)] += 1


class Socket(Plain):
    """This env sends each ticket to the learner."""

    def __init__(self, path: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(f"{path}.socket")

    def hand_in(self, ticket: int) -> None:
        self._socket.sendall(b"%d\n" % ticket)

    def close(self) -> None:
        self._socket.close()


class Handle(Plain):
    """This env's one attribute is a number, and its state lies behind that, in the process."""

    def __init__(self, path: str) -> None:
        self._handle = next(_handles)

    @property
    def state(self) -> int:
        return _behind_handles.get(self._handle, 0)

    @state.setter
    def state(self, value: int) -> None:
        _behind_handles[self._handle] = value


HOLDERS = {x.__name__.lower(): x for x in (Plain, Files, Database, Reader, Memmap, Socket, Handle)}


def holder(holds: str, path: str) -> Plain:
    return HOLDERS[holds](path)


def open_database(path: str) -> sqlite3.Connection:
    database = sqlite3.connect(path, isolation_level=None)
    database.execute("pragma synchronous = off")
    database.execute("create table if not exists tickets (ticket)")
    return database
