"""What a new server is told, and the command line that starts it."""

from __future__ import annotations

import json
import mmap
import os
import secrets
import signal
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import envloom
from envloom.shared import limits, system
from envloom.shared.errors import Clash, Refused, StartError
from envloom.shared.options import MAX_WORKERS, Options, ResolvedOptions
from envloom.shared.protocol import channel
from envloom.shared.protocol.log_records import LogSettings
from envloom.shared.recipe import Recipe
from envloom.shared.spaces.pool_spec import PoolSpec
from envloom.shared.spaces.spec import Spec

_LIBRARIES = ("OMP", "OPENBLAS", "MKL", "NUMEXPR")
_THREAD_VARIABLES = (
    *(f"{name}_NUM_THREADS" for name in _LIBRARIES),
    *("OPENCV_FOR_THREADS_NUM", "VECLIB_MAXIMUM_THREADS"),
)
# The learner's path goes in first, so that the server runs the same envloom as the learner.
# Imports leave next to no garbage, and collecting during them would only slow the start.
_BOOT = (
    "import gc, json, sys; sys.path[:] = json.loads(sys.argv[1]); gc.disable(); "
    "from envloom.server.main import {0}; gc.freeze(); gc.enable(); "
    "{0}(*map(int, sys.argv[2:]))"
)
# What a scheduler sends to every process of a job, as a warning that is the learner's to heed.
JOB_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
# A private server ignores those, and writes to its terminal though it is not in the foreground.
IGNORED_SIGNALS = (*JOB_SIGNALS, signal.SIGTTOU, signal.SIGTTIN)
# Ctrl-C is for the learner alone. But the server stays in its session: the kernel schedules each
# session as a group, and a process that polls gives way only to its own.
_OWN_GROUP = "import os; os.setpgid(0, 0); "
_IGNORE = "import signal; [signal.signal(number, signal.SIG_IGN) for number in {}]; "


@dataclass(frozen=True)
class Launch:
    recipe: Recipe
    options: Options
    name: str | None = None  # None for a private server, which ends with its owner
    first_env_id: int = 0  # of a pool that is one part of a larger one
    same_bounds: bool = True  # False lets the envs' observation bounds differ
    may_isolate: bool = True  # by itself, if its envs turn out to need that
    write_reports: bool = True
    hands_over_reports: bool = False  # to its learner, with the panics, in place of writing them
    prints_to_stderr: bool = False  # for a private server: its envs' standard output
    log_format: str = "text"
    metrics_address: tuple[str, int] | None = None
    checkpoint: str | None = None  # a served pool's file
    checkpoint_every: float | None = None
    owner: tuple[int, int] | None = None  # a private server's learner: its pid and socket
    log_settings: LogSettings | None = None  # its learner's, which then gets the envs' records

    def resolved(self) -> ResolvedLaunch:
        options = self.options
        seed = secrets.randbits(31) if options.seed is None else options.seed
        pinned = options.pin if isinstance(options.pin, list) else []
        # Each group has workers of its own: as many as there are cores, unless the user says.
        asked = -(-(options.num_workers or 0) // options.groups)
        most = min(options.num_envs, MAX_WORKERS) // options.groups
        workers = options.groups * min(asked or len(pinned) or system.usable_cores(), most)
        chosen: dict[str, Any] = {"seed": seed, "num_workers": workers}
        if options.isolate:  # a standby is for an env's neighbours, and would double the memory
            chosen |= {"num_workers": options.num_envs, "standby": False}
        resolved = ResolvedOptions(**options.plain() | chosen)
        return ResolvedLaunch(**{**vars(self), "options": resolved})

    def isolated(self, clash: Clash) -> ResolvedLaunch:
        """The same with a process for each env, because of this clash. Raises it if it must not."""
        if not self.may_isolate:
            raise clash
        if self.options.num_envs > MAX_WORKERS:
            raise Refused(f"{clash}. That takes at most {MAX_WORKERS:,} envs: use fewer.")
        return replace(self, options=replace(self.options, isolate=True)).resolved()

    def write(self) -> int:
        """Return the descriptor of a nameless file for ``read``."""
        plain = {**vars(self), "options": self.options.plain()}
        descriptor = system.scratch_file("envloom-launch")
        try:
            with open(descriptor, "wb", closefd=False) as file:
                file.write(channel.pack(plain))
        except OSError as error:
            os.close(descriptor)
            raise StartError(f"cannot send the env to a server: {limits.describe(error)}") from None
        return descriptor

    @classmethod
    def read(cls, descriptor: int) -> Launch:
        # Mapped, since spawned workers share the file's offset.
        with open(descriptor, "rb"), mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as data:
            plain = channel.unpack(data[:])
        recipe, options = Recipe(**plain.pop("recipe")), Options(**plain.pop("options"))
        settings = plain.pop("log_settings")
        return cls(recipe, options, log_settings=settings and LogSettings(*settings), **plain)


@dataclass(frozen=True)
class ResolvedLaunch(Launch):
    options: ResolvedOptions

    def pool_spec(self) -> PoolSpec:
        pad, first = self.options.pad, self.first_env_id
        return PoolSpec(pad=pad, same_bounds=self.same_bounds, first_env_id=first)

    def join(self, parts: Iterable[tuple[range, Spec]]) -> Spec:
        """The spec of all these envs. Raises SpecMismatch if they cannot share a pool."""
        whole = self.pool_spec()
        for envs, spec in parts:
            whole.add(envs, spec)
        return whole.spec()


def server_command(launch_descriptor: int, *, private: bool = False) -> list[str]:
    ignored = IGNORED_SIGNALS if private else (signal.SIGUSR1, signal.SIGUSR2)
    code = _IGNORE.format(list(map(int, ignored))) + _OWN_GROUP * private + _BOOT.format("main")
    return _command(code, launch_descriptor)


def worker_command(launch_descriptor: int) -> list[str]:
    """The numbers that the worker's entry point takes go after this."""
    return _command(_BOOT.format("spawned_worker"), launch_descriptor)


def _command(code: str, launch_descriptor: int) -> list[str]:
    path = [entry for entry in sys.path if isinstance(entry, str)]
    path.append(os.path.dirname(os.path.abspath(envloom.__path__[0])))
    return [sys.executable, "-c", code, json.dumps(path), str(launch_descriptor)]


def server_environment() -> dict[str, str]:
    """Returns the learner's, with one thread per math library and a fixed hash seed by default."""
    threads = os.environ.get("OMP_NUM_THREADS", "1")
    return {**dict.fromkeys(_THREAD_VARIABLES, threads), "PYTHONHASHSEED": "0", **os.environ}
