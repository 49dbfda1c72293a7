"""A served pool's checkpoints, for which the coordinator asks the workers what a learner would.

A learner gives asides between its own commands. To come between them too, the coordinator pauses a
lease's workers, lets those that are behind catch up, and has each save its envs. Every lease is
saved by itself, and the file has the latest states of each.
"""

import logging
import math
import os
import pickle
import time
from collections.abc import Callable, Sequence

from envloom.server.coordinator.supervisor import Supervisor
from envloom.shared.errors import StateError
from envloom.shared.memory import control
from envloom.shared.memory.control import ASIDE, DONE, LOAD, NEXT_COMMAND, PAUSE, Pause, Requests
from envloom.shared.memory.doorbell import fence
from envloom.shared.protocol import messages
from envloom.shared.saving.checkpoint import Checkpoint
from envloom.shared.saving.protocol import Answer, Envs, not_whole, states_in
from envloom.shared.text import one_line, printable

logger = logging.getLogger("envloom.server")

_ROLLOUT_SECONDS = 10.0  # for one that is under way when the server is to stop


class Checkpoints:
    def __init__(self, supervisor: Supervisor) -> None:
        path, every = supervisor.launch.checkpoint or "", supervisor.launch.checkpoint_every
        self._supervisor, self._control = supervisor, supervisor.control
        self._buffers, self._layout = supervisor.recorder.buffers, supervisor.recorder.layout
        self._path, self._name, self._every = path, one_line(path, 4096), every or math.inf
        self._due, self._cut_at = time.monotonic() + self._every, math.inf
        self._answers: list[Answer] = [b""] * self._layout.options.num_envs
        self._draws = [0] * len(self._answers)
        self._seeds: list[int | None] = [None] * len(self._answers)
        self._saved_at = [0] * len(supervisor.shards)  # each worker's command
        self._warned: set[str] = set()
        self._leases: list[range] | None = None  # as they were when it last looked
        self._awaited: list[int] = []  # of each lease, a worker that had yet to pause then
        self.is_last = self.has_failed = False

    def resume(self, wait_until: Callable[[Callable[[], bool]], None]) -> None:
        """Load the file, before any learner comes. Raises StateError if it does not fit."""

        def command(word: int) -> None:
            fence()
            self._control.commands[:] = word
            self._supervisor.call_attention()
            wait_until(lambda: bool((self._control.progress[:, DONE] == word).all()))

        def aside(requests: Requests) -> list[Answer]:
            cells = {k: control.aside_cell(k, ASIDE) for k in range(len(shards))}
            for worker, cell in cells.items():
                self._buffers["asides"][cell] = pickle.dumps(requests.get(worker, {}), 5)
            command(ASIDE)
            return [x for k in cells.values() for x in pickle.loads(self._buffers["asides"][k + 1])]

        if not os.path.exists(self._path):
            return
        checkpoint, shards = Checkpoint.read(self._path), self._layout.shards
        envs, puts = Envs(range(len(self._answers)), shards, aside), checkpoint.puts()
        try:
            checkpoint.require_fit(self._layout, len(envs.ids))
            saved, unfit = envs.check(puts)
            self._warn(envs.begin_anew(puts, unfit))
            envs.refuse(unfit)
            for worker, request in envs.requests(puts).items():
                self._buffers["requests"][worker] = pickle.dumps(request)
            command(NEXT_COMMAND | LOAD | 1)
            envs.confirm(puts, saved, dict(enumerate(self._buffers["1/episode_index"].tolist())))
        except StateError as error:
            raise StateError(f"cannot resume from {self._name}: {error}") from None
        self._answers, self._saved_at = list(checkpoint.envs), self._control.commands.tolist()
        self._draws = checkpoint.draws_by_env or [checkpoint.draws] * len(envs.ids)
        self._control.progress[:, control.DRAWS] = [max(self._draws[k] for k in x) for x in shards]
        self._seeds = checkpoint.next_seeds()
        for worker, seed in enumerate(self._seeds[x.start] for x in shards):
            self._control.progress[worker, control.NEXT_SEED] = 0 if seed is None else seed + 1
        logger.info("resumed from %s", self._name)

    def _warn(self, texts: list[str]) -> None:
        for text in sorted({*texts} - self._warned):
            logger.warning("%s", text)
        self._warned.update(texts)

    def begin_last(self) -> None:
        """The workers then stay paused, so that no learner gets a step that the file lacks."""
        self.is_last, self._due, self._cut_at = True, math.inf, time.monotonic() + _ROLLOUT_SECONDS
        self._pause(Pause.BETWEEN_COMMANDS)

    def _pause(self, when: Pause) -> None:
        self._control.notices[:, PAUSE], self._leases = when, None
        self._supervisor.call_attention()

    def attend(self, leases: list[range]) -> bool:
        """Call it after every wait. True once the last checkpoint has all that it will get."""
        if (now := time.monotonic()) >= self._due:
            self._due = now + self._every
            self._pause(Pause.BETWEEN_COMMANDS)
        if now >= self._cut_at:
            self._cut_at = math.inf
            self._pause(Pause.AT_ONCE)
        shards = self._supervisor.shards
        if leases == self._leases and not any(shards[k].paused for k in self._awaited):
            return False
        before, self._leases, self._awaited = list(self._saved_at), leases, []
        for group in self._groups(leases):
            if self._control.notices[group, PAUSE].any():
                self._advance(group)
        is_complete = self.is_last and not self._awaited
        if self._saved_at != before or (is_complete and self.has_failed):
            self._write()
            self._due = max(self._due, time.monotonic() + self._every)
        return is_complete

    def _groups(self, leases: list[range]) -> list[Sequence[int]]:
        """The workers that step together. Those whose learner has left share its last command."""
        free, leased = dict[int, list[int]](), {worker for lease in leases for worker in lease}
        for worker, command in enumerate(self._control.commands.tolist()):
            if worker not in leased:
                free.setdefault(command // NEXT_COMMAND, []).append(worker)
        return [*filter(None, leases), *free.values()]

    def _advance(self, lease: Sequence[int]) -> None:
        """Takes the next step towards having these workers' states."""
        words, shards = self._control, self._supervisor.shards
        if not all(words.notices[lease, PAUSE]):  # it was leased after some of them were saved
            self._pause(Pause.BETWEEN_COMMANDS)
        if self._awaits_one_of(lease):
            return
        behind = words.behind(lease)
        changed = [] if behind else [k for k in lease if words.done(k) != self._saved_at[k]]
        for worker in behind:
            shards[worker].answer_pause(messages.Done())
        for worker in changed:
            if (paused := shards[worker].paused) and paused.answers is None:
                shards[worker].answer_pause(messages.Save())
        if self._awaits_one_of(lease):
            return
        for worker in changed:
            self._keep(worker)
        if not self.is_last:
            words.notices[lease, PAUSE] = 0
            for worker in lease:
                shards[worker].answer_pause(messages.Done())

    def _awaits_one_of(self, lease: Sequence[int]) -> bool:
        """It notes the last that has yet to pause, since the first will likely be sooner."""
        self._awaited += (late := [k for k in lease if not self._supervisor.shards[k].paused][-1:])
        return bool(late)

    def _keep(self, worker: int) -> None:
        shard = self._supervisor.shards[worker]
        assert shard.paused and shard.paused.answers
        for i, answer in enumerate(pickle.loads(shard.paused.answers)):
            self._answers[shard.envs[i]] = answer
            self._draws[shard.envs[i]] = int(self._control.progress[worker, control.DRAWS])
            word = int(self._control.progress[worker, control.NEXT_SEED])
            self._seeds[shard.envs[i]] = word - 1 + i if word else None
        self._saved_at[worker] = self._control.done(worker)

    def _write(self) -> None:
        if not any(self._answers):  # no learner has reset an env yet
            return
        try:
            states = states_in(self._answers)
            checkpoint = Checkpoint.of_pool(self._layout, states, self._draws)
            checkpoint.next_seed, checkpoint.next_seed_by_env = self._seeds[0], self._seeds
            checkpoint.write(self._path)
            self._warn(not_whole(states))
        except (StateError, OSError) as error:
            self.has_failed = True
            logger.error("%s was not saved: %s", self._name, printable(str(error)))
        else:
            self.has_failed = False
            logger.info("saved %s", self._name)
