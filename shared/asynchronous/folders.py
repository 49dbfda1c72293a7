"""An async pool's temporary folder.

    stacks/WORKER         where a worker writes its stack as it dies
    envs/N/work, tmp      the working and the temporary folder of process N
    branches/M/N/...      the copy that process M has, if it descends from N

A branch mounts its ``branches/M`` on ``envs``, so its source's paths lead to the copy.
"""

import contextlib
import os
import shutil
import stat
import tempfile
from typing import NamedTuple


class Folders(NamedTuple):
    root: str

    @classmethod
    def create(cls) -> "Folders":
        root = os.path.realpath(tempfile.mkdtemp(prefix="envloom-async-"))
        for name in "stacks", "envs", "branches":
            os.mkdir(f"{root}/{name}")
        return cls(root)

    @property
    def envs(self) -> str:
        return f"{self.root}/envs"

    def stack(self, worker: int) -> str:
        return f"{self.root}/stacks/{worker}"

    def of_env(self, process: int) -> str:
        return f"{self.envs}/{process}"

    def of_branch(self, process: int) -> str:
        return f"{self.root}/branches/{process}"

    def remove_those_of(self, process: int) -> None:
        remove(self.of_env(process))
        remove(self.of_branch(process))


def remove(folder: str) -> None:
    """Removes a folder, also where an env has taken away the right to. It follows no link."""
    shutil.rmtree(folder, ignore_errors=True)
    if not os.path.lexists(folder) or os.path.islink(folder):
        return
    with contextlib.suppress(OSError):
        os.chmod(folder, stat.S_IRWXU)
        for parent, names, _ in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                if not os.path.islink(path):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
