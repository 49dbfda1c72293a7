"""Finds what a fork of a worker would lack, or would share with it."""

import gc
import subprocess

from envloom.server.recovery.held_files import HeldFile, Obstacle, held_files
from envloom.server.recovery.threads import needed_threads
from envloom.shared import system
from envloom.shared.system.mappings import SharedMapping, shared_mappings


def files_to_reopen(
    ours: set[int], inherited: set[int], mappings: set[SharedMapping]
) -> dict[int, HeldFile]:
    """Returns the files that the env is reading. Raises ``Obstacle`` if no fork can be exact.

    ``inherited`` and ``mappings`` are the template's, which all envs share anyway.
    """
    if threads := needed_threads():
        raise Obstacle(f"it holds a thread ({threads[0]})")
    if children := system.own_children():
        if living := [pid for pid in children if not system.has_ended(pid)]:
            raise Obstacle(f"it has a child process ({system.title_of(living[0])[:200]})")
        for each in gc.get_objects():
            if type(each) is subprocess.Popen:
                each.poll()  # a branch could not ask how it ended
    if shared := set(shared_mappings()) - mappings:
        raise Obstacle(f"it holds shared memory or a file mapped for writing ({shared.pop().name})")
    files = held_files(system.open_descriptors() - ours - inherited, inherited, "it holds")
    for file in files.values():
        if file.is_log or file.lock:
            kind = "a file open for writing" if file.is_log else "a lock on a file"
            raise Obstacle(f"it holds {kind} ({file.path})")
    return files
