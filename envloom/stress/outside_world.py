"""The files and sockets that the envs of ``outside_envs`` hold, read from the learner's side."""

import contextlib
import os
import socket
import sqlite3
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from envloom.stress.ledger import Discrepancy
from envloom.stress.outside_envs import open_database

MAX_STEPS = 4096  # of one pool, for whose tickets a memmap has room


class World:
    """Raises Discrepancy if a file is damaged, or a ticket was handed in twice or not at all."""

    def __init__(self, folder: str, holds: list[str], closing: contextlib.ExitStack) -> None:
        self._folder, self._closing, self.holds = Path(folder), closing, holds
        self.env_kwargs = [{"holds": x, "path": f"{folder}/{k}"} for k, x in enumerate(holds)]
        readers = {
            "files": self._log,
            "database": self._database,
            "memmap": self._memmap,
            "socket": self._socket,
        }
        self._readers = {k: readers[x](str(k)) for k, x in enumerate(holds) if x in readers}
        self._given: list[set[int]] = [set() for _ in holds]
        self._owed: list[set[int]] = [set() for _ in holds]
        self._episodes: dict[str, tuple[int, int, int]] = {}
        self._own, self._looks = self._open("learner"), 0

    def note(self, env: int, ticket: int, *, stepped: bool) -> None:
        """The env was given this ticket. If its row is valid, it must have handed it in."""
        self._given[env].add(ticket)
        if stepped:
            self._owed[env].add(ticket)

    def look(self) -> None:
        """Call it while no env is stepping."""
        try:
            for env, read in self._readers.items():
                self._judge(env, Counter(read()))
            if (rows := len(_tickets_in(self._own))) != self._looks:
                raise Discrepancy(f"the learner's database had {self._looks} rows, and has {rows}")
            self._looks += self._own.execute("insert into tickets values (0)").rowcount
        except (sqlite3.Error, OSError, ValueError) as error:
            raise Discrepancy(f"a file that an env holds was damaged: {error!r}") from None
        self._look_at_episodes()

    def _judge(self, env: int, counts: Counter[int]) -> None:
        wrongs = {
            "took effect twice": {ticket for ticket, count in counts.items() if count > 1},
            "took effect, though the learner never asked for it": counts.keys() - self._given[env],
            "has lost its effect": self._owed[env] - counts.keys(),
        }
        for wrong, tickets in wrongs.items():
            if tickets:
                raise Discrepancy(f"env {env} ({self.holds[env]}): step {min(tickets)} {wrong}")
        self._owed[env].update(counts)

    def _look_at_episodes(self) -> None:
        now = {}
        for path in self._folder.glob("*.episode"):
            env, ticket = map(int, path.stem.split("."))
            if ticket not in self._given[env]:
                raise Discrepancy(f"{path.name} was written, though the learner never asked for it")
            now[path.name] = (stat := path.stat()).st_ino, stat.st_size, stat.st_mtime_ns
        for name, _ in self._episodes.items() - now.items():
            raise Discrepancy(f"the finished file {name} was removed or written again")
        self._episodes = now

    def _open(self, name: str) -> sqlite3.Connection:
        database = open_database(f"{self._folder / name}.db")
        return self._closing.enter_context(contextlib.closing(database))

    def _log(self, name: str) -> Callable[[], list[int]]:
        path = self._folder / f"{name}.log"
        return lambda: list(map(int, path.read_bytes().split()))

    def _database(self, name: str) -> Callable[[], list[int]]:
        return partial(_tickets_in, self._open(name))

    def _memmap(self, name: str) -> Callable[[], list[int]]:
        path = self._folder / f"{name}.counts"
        path.touch()
        os.truncate(path, MAX_STEPS * len(self.holds) + 1)

        def read() -> list[int]:
            counts = np.fromfile(path, np.uint8)
            tickets = np.flatnonzero(counts != 0)
            return np.repeat(tickets, counts[tickets]).tolist()

        return read

    def _socket(self, name: str) -> Callable[[], list[int]]:
        address, heard = f"{self._folder / name}.socket", bytearray()
        listener = self._closing.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        listener.setblocking(False)
        peers: list[socket.socket] = []

        def read() -> list[int]:
            with contextlib.suppress(BlockingIOError):
                while True:
                    peers.append(self._closing.enter_context(listener.accept()[0]))
            for peer in list(peers):
                with contextlib.suppress(BlockingIOError):
                    while data := peer.recv(1 << 16, socket.MSG_DONTWAIT):
                        heard.extend(data)
                    peers.remove(peer)
                    peer.close()
            return list(map(int, heard.split()))

        return read


def _tickets_in(database: sqlite3.Connection) -> list[int]:
    return [ticket for (ticket,) in database.execute("select ticket from tickets")]
