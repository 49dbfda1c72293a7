"""The machine and the software that a run's figures belong to."""

import importlib.metadata
import platform
from contextlib import suppress
from dataclasses import dataclass

from envloom.shared.system import cpu_name, usable_cores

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
    return Machine(
        cpu_name(), usable_cores(), platform.system(), platform.python_version(), packages
    )
