"""The pool's panics, their reports and the learners' alerts, all in bounded room."""

from __future__ import annotations

import dataclasses
import logging
import os
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from envloom.server.tracebacks import Cause
from envloom.shared.faults.panic import Panic, explain, is_round, panic_to_plain
from envloom.shared.faults.reports import Report, write_report
from envloom.shared.protocol.channel import Message
from envloom.shared.protocol.endpoints import reports_folder
from envloom.shared.protocol.launch import Launch
from envloom.shared.text import one_line

logger = logging.getLogger("envloom.server")

MAX_SIGNATURES = 1000
MAX_RECENT = 10_000
MAX_RECENT_CHARACTERS = 32 << 20
REPORTS_PER_SIGNATURE = 10


@dataclass
class Bug:
    serial: int
    first: Panic
    latest: Panic
    count: int = 0


class PanicLog:
    def __init__(self, launch: Launch, alert: Callable[[int | None, Message], None]) -> None:
        """``alert`` passes news to the learner of a worker, or of every worker for None."""
        self._alert = alert
        self._writes_reports = launch.write_reports
        run = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self.folder = Path(launch.options.report_dir or reports_folder() / run)
        self.total = 0
        self.bugs: dict[str, Bug] = {}
        self.by_status: Counter[str] = Counter()
        self.by_worker: Counter[int] = Counter()
        self._recent: deque[tuple[int, int, Panic]] = deque()  # with serial and worker
        self._firsts: list[tuple[int, int, Panic]] = []
        self._characters = 0
        self._warnings: Counter[str] = Counter()

    def add(
        self, worker: int, panic: Panic, report: Callable[[], Report], cause: Cause, streak: int = 0
    ) -> None:
        """``streak`` is given when the panic is the one that spends its env's budget."""
        self.total += 1
        self.by_status[panic.code.name] += 1
        self.by_worker[worker] += 1
        bug = self.bugs.get(panic.signature)
        has_room = bug.count < REPORTS_PER_SIGNATURE if bug else len(self.bugs) < MAX_SIGNATURES
        if has_room and self._writes_reports:
            panic = self._write(worker, panic, report)
        if bug and bug.latest.traceback == panic.traceback:  # share the text
            panic = dataclasses.replace(panic, traceback=bug.latest.traceback)
        if bug is None and has_room:
            bug = self.bugs[panic.signature] = Bug(self.total, panic, panic)
            self._firsts.append((self.total, worker, panic))
        if bug:
            bug.count, bug.latest = bug.count + 1, panic
        self._remember(worker, panic)
        if bug and bug.count == 1:
            logger.warning("%s", explain(panic), extra={"panic": panic})
        elif bug and is_round(bug.count):
            logger.warning("signature %s has now fired %s times", panic.signature, f"{bug.count:,}")
        news = {"panic": panic_to_plain(panic), "exception": cause.exception, "streak": streak}
        self._alert(worker, news)

    def _write(self, worker: int, panic: Panic, report: Callable[[], Report]) -> Panic:
        path = self.folder / f"{panic.signature}-{panic.fingerprint:016x}.json"
        try:
            write_report(report(), path)
        except OSError as error:
            self.warn(worker, f"cannot write panic reports to {self.folder}: {error.strerror}")
            return panic
        return dataclasses.replace(panic, report_path=path)

    def _remember(self, worker: int, panic: Panic) -> None:
        self._recent.append((self.total, worker, panic))
        self._characters += _size(panic)
        while len(self._recent) > MAX_RECENT or self._characters > MAX_RECENT_CHARACTERS:
            self._characters -= _size(self._recent.popleft()[2])

    def since(self, serial: int, workers: range) -> list[Panic]:
        """The first panic of each signature and the latest ones, oldest first."""
        oldest = self._recent[0][0] if self._recent else 0
        kept = [entry for entry in self._firsts if entry[0] < oldest] + list(self._recent)
        return [panic for number, worker, panic in kept if number > serial and worker in workers]

    def warn(self, worker: int | None, text: str) -> None:
        self._warnings[text] += 1
        count = self._warnings[text]
        if is_round(count):
            text = one_line(text, 1000) + (f" ({count:,} times so far)" if count > 1 else "")
            logger.warning("%s", text)
            self._alert(worker, {"warning": text})


def _size(panic: Panic) -> int:
    return len(panic.message) + len(panic.traceback) + len(str(panic.last_action))
