"""Which core a worker runs on. Nothing is pinned unless the user asks."""

import functools
import sys

from envloom.shared import system
from envloom.shared.memory.control import CORE, DONE, LEARNER_CORE, Control
from envloom.shared.options import ResolvedOptions

_READERS = 8
_STARTS = {"os.fork", "os.posix_spawn", "os.system", "subprocess.Popen", "_thread.start_new_thread"}


class Placement:
    """The kernel takes a polling learner for as busy as a worker. So it is content with two
    workers on one core and the learner on another, which doubles the time of a step.
    """

    def __init__(self, options: ResolvedOptions, words: Control, index: int) -> None:
        self._words, self._own_core = words, None
        self._has_a_core = options.num_workers <= len(system.allowed_cores())
        self._cores, self._place = words.places[:, CORE], words.places[index].data
        # Those that step together. Two groups may well share their cores.
        size = len(self._cores) // options.groups
        self._group = self._cores[index - index % size :][:size]
        self._earlier = index % size
        # They take turns at reading all the others' words, or that would grow with their square.
        self._turns = -(-size // _READERS)
        self._turn = index // _READERS
        if options.pin:
            usable = _usable_cores()
            cores = usable if options.pin is True else list(options.pin)
            self._own_core = cores[index % len(cores)]

    def look(self) -> None:
        """Between two commands, so that no process of an env's inherits the narrow mask."""
        if self._own_core is not None:
            system.run_on([self._own_core])
        here = self._place[CORE] = system.current_core()
        self._turn = (self._turn + 1) % self._turns
        if self._turn or self._own_core is not None:
            return
        if here not in (cores := self._group.tolist())[: self._earlier]:
            return
        # Only to a core that the pool has already, since another may be some busy process's.
        there = min((self._place[LEARNER_CORE], *set(self._cores.tolist())), key=cores.count)
        is_crowded = cores.count(there) + 1 < cores.count(here)
        if is_crowded and there in (allowed := system.allowed_cores()):
            self._place[CORE] = there
            system.run_on([there])
            system.run_on(allowed)

    def waits_for_others(self) -> bool:
        """Whether another worker is still at a command, while each has a core of its own."""
        words = self._words
        return self._has_a_core and bool((words.commands != words.progress[:, DONE]).any())


@functools.cache
def _usable_cores() -> list[int]:
    """Those from before the pin. Whatever an env starts from now on gets them all again."""
    cores = system.allowed_cores()

    def widen(event: str, _: object) -> None:
        if event in _STARTS:
            system.run_on(cores)  # until the next `look`

    sys.addaudithook(widen)
    return cores
