"""The limits that this process's cgroups put on it, under cgroup v1 and v2 alike."""

from pathlib import Path

from envloom.shared.system.kernel import read

ROOT = Path("/sys/fs/cgroup")


def core_quotas() -> list[float]:
    """How many cores' worth of time each cgroup with a quota allows."""
    quotas = []
    for folder in _folders("cpu"):
        of_v1 = (read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        words = (read(folder / "cpu.max") or " ".join(of_v1)).split()
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return quotas


def memory_left() -> list[int]:
    """The bytes that each cgroup with a limit has left. Cached files count as free."""
    left = []
    for folder in _folders("memory"):
        limit = (read(folder / "memory.max") or read(folder / "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            used = numbers_of(read(folder / "memory.stat"))
            names = ("anon", "shmem") if "anon" in used else ("total_rss", "total_shmem")
            left.append(int(limit) - sum(used.get(name, 0) for name in names))
    return left


def numbers_of(table: str) -> dict[str, int]:
    """Read a file of the kernel's that has a name and a number on each line."""
    return {name: int(value) for name, value, *_ in map(str.split, table.splitlines())}


def _folders(controller: str) -> list[Path]:
    """The folder of this process's cgroup, and those above it, whose limits hold too.

    A container may see only its own cgroup, as the topmost, though it is told the host's path.
    """
    folders = []
    for line in read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = ROOT / controller if controllers else ROOT  # v2 names no controllers
            own = Path(path.lstrip("/"))
            folders += [mount / each for each in (own, *own.parents)]
    return folders
