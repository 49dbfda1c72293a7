"""The machine and the software that a run's figures belong to."""

import importlib.metadata
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from envloom.shared.system import usable_cores

_PACKAGES = ("envloom", "numpy", "gymnasium", "stable-baselines3", "pufferlib", "envpool", "ale-py")


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int
    system: str
    python: str
    packages: dict[str, str]


def this_machine() -> Machine:
    packages = {}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    return Machine(_cpu(), usable_cores(), platform.system(), platform.python_version(), packages)


def _cpu() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
