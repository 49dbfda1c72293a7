"""An async pool's supervisor. The learner asks for each worker, and is told why each has ended."""

import contextlib
import functools
import os
import signal
from pathlib import Path

from envloom.server.coordinator.base_supervisor import BaseSupervisor, Services
from envloom.server.coordinator.sessions import Session
from envloom.server.coordinator.watchdog import MAX_DUMP
from envloom.shared import errors
from envloom.shared.asynchronous.folders import Folders, remove
from envloom.shared.asynchronous.table import Table
from envloom.shared.protocol import messages
from envloom.shared.protocol.launch import ResolvedLaunch


class AsyncSupervisor(BaseSupervisor):
    memory_pauses = 0.01, 0.5
    patience = 0  # a learner closes its envs before it stops the server

    def __init__(self, launch: ResolvedLaunch, services: Services) -> None:
        self._files = Table.create(launch.options.num_envs)
        self._table = Table(launch, self._files)
        super().__init__(launch, services, self._files[0], self._table.pids)
        self._report_dir = ""  # the learner writes the reports
        self._ending: dict[int, int | None] = {}  # by worker: the id of the request to end it
        self._folders = Folders.create()
        self._run_template = functools.partial(services.run_template, folders=self._folders)

    def answer(self, session: Session, request: messages.Message) -> messages.Message | None:
        match request:
            case messages.Hello():
                welcome = self._welcome(b"", range(0), self._files[1:] * session.owner)
                welcome.folder = self._folders.root
                return welcome
            case messages.GetStats():
                stats = self._table.stats(self.log, os.getpid())
                return messages.Snapshot({**stats, "report_dir": self._report_dir})
            case _ if not session.owner:
                raise errors.Refused("this async pool is private to the learner that made it")
            case messages.Spawn():
                self._spawn(request)
                os.close(request.fds[0])
            case messages.End(worker) if pid := int(self._pids[worker]):
                self._ending[worker] = request.id
                with contextlib.suppress(ProcessLookupError):  # the template ends what it started
                    os.kill(pid, signal.SIGKILL)
            case messages.End():
                return messages.Done()
            case messages.Panics([panic]):
                self.log.keep(panic)
                if panic.report_path:
                    self._report_dir = str(Path(panic.report_path).parent)
        return None

    def _spawned(self, request: messages.Spawn, answer: messages.Spawned | messages.Error) -> None:
        answer.id = request.id
        self._tell_owner(answer)

    def _lost_template(self, how: str | None, unanswered: list[messages.Spawn]) -> None:
        error = errors.StartError(f"the template was replaced: {how}. Open the env again.")
        for request in unanswered:
            self._spawned(request, messages.Error.of(error))

    def _bury(self, worker: int, died: messages.Died) -> None:
        self._pids[worker], dump = 0, b""
        if died.code:
            with contextlib.suppress(OSError), open(self._folders.stack(worker), "rb") as file:
                dump = file.read(MAX_DUMP)
        death = self.watchdog.judge(worker, died, dump, 0)
        self._tell_owner(messages.Ended(worker, death.code, death.cause))
        if worker in self._ending:
            self._tell_owner(messages.Done(id=self._ending.pop(worker)))

    def kill(self, *, for_another: bool = False) -> None:
        if self._dismissed and not self._asked:
            self._dismiss_template()  # which ends the workers that are left
        super().kill()
        remove(self._folders.root)
