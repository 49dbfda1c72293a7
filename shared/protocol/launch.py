"""What a new server is told, and the command line that starts it."""

from __future__ import annotations

import dataclasses
import json
import os
import secrets
import sys
from dataclasses import dataclass

import envloom
from envloom.shared import system
from envloom.shared.options import Options
from envloom.shared.protocol import channel
from envloom.shared.protocol.recipe import Recipe

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# The learner's path goes in first, so that the server runs the same envloom as the learner.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from envloom.server.main import main; main(int(sys.argv[2]))"
)


@dataclass(frozen=True)
class Launch:
    recipe: Recipe
    options: Options
    name: str | None = None  # None for a private server, which ends with its owner
    first_env_id: int = 0  # of a pool that is one part of a larger one
    same_bounds: bool = True  # False lets the envs' observation bounds differ
    write_reports: bool = True
    prints_to_stderr: bool = False  # for a private server: its envs' standard output
    log_format: str = "text"
    metrics_address: tuple[str, int] | None = None
    owner: tuple[int, int] | None = None  # a private server's learner: its pid and socket

    def resolved(self) -> Launch:
        """With the seed drawn and the workers counted."""
        options = self.options
        seed = secrets.randbits(31) if options.seed is None else options.seed
        workers = min(options.num_workers or system.usable_cores(), options.num_envs)
        options = dataclasses.replace(options, seed=seed, num_workers=workers)
        return dataclasses.replace(self, options=options)

    def write(self) -> int:
        """Return the descriptor of a nameless file for ``read``."""
        plain = {**vars(self), "recipe": self.recipe.plain(), "options": self.options.plain()}
        descriptor = system.scratch_file("envloom-launch")
        with open(descriptor, "wb", closefd=False) as file:
            file.write(channel.pack(plain))
        return descriptor

    @classmethod
    def read(cls, descriptor: int) -> Launch:
        with open(descriptor, "rb") as file:
            file.seek(0)
            plain = channel.unpack(file.read())
        recipe, options = Recipe(**plain.pop("recipe")), Options(**plain.pop("options"))
        return cls(recipe, options, **plain)


def server_command(launch_descriptor: int) -> list[str]:
    path = [entry for entry in sys.path if isinstance(entry, str)]
    path.append(os.path.dirname(os.path.abspath(envloom.__path__[0])))
    return [sys.executable, "-c", _BOOT, json.dumps(path), str(launch_descriptor)]


def server_environment() -> dict[str, str]:
    """The learner's, with one thread per math library unless the user has chosen otherwise."""
    threads = os.environ.get("OMP_NUM_THREADS", "1")
    return {**dict.fromkeys(_THREAD_VARIABLES, threads), **os.environ}
