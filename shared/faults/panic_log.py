"""A pool's panics and their reports, in bounded room."""

import contextlib
import fcntl
import itertools
import os
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

from envloom.shared.faults.panic import MAX_SIGNATURES, Alert, Panic, is_round, replay_command
from envloom.shared.faults.reports import Report, encode_report
from envloom.shared.file_writer import write_new_file
from envloom.shared.options import Options
from envloom.shared.text import one_line

MAX_RECENT = 10_000
MAX_RECENT_CHARACTERS = 32 << 20
REPORTS_PER_SIGNATURE = 10
LARGE_BYTES, LARGE_ENTRIES = 1 << 30, 10_000  # of the default folder; no more entries are read
_Tell = Callable[[int | None, Alert], None]


def reports_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state).absolute() / "envloom" / "reports"


def _sizes(folder: Path | str, depth: int) -> Iterator[int]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            yield entry.stat(follow_symlinks=False).st_size
            if depth > 1 and entry.is_dir(follow_symlinks=False):
                yield from _sizes(entry.path, depth - 1)


class SignatureSummary(TypedDict):
    signature: str
    count: int
    status: str
    message: str
    last_time: float
    replay: str | None


@dataclass
class SignatureStats:
    first: Panic
    latest: Panic
    count: int = 0


class PanicTally:
    """The panics of a whole pool or of one lease, and the counts of what came of them."""

    def __init__(self) -> None:
        self.total, self.began = 0, time.monotonic()
        self.signatures: dict[str, SignatureStats] = {}
        self.by_status: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()  # by key of the statistics, such as "restarts"
        self.warnings: Counter[str] = Counter()
        self._recent: deque[tuple[int, Panic]] = deque()  # each with its serial number
        self._firsts: list[tuple[int, Panic]] = []
        self._characters = 0

    def has_room(self, signature: str, reports: int) -> bool:
        known = self.signatures.get(signature)
        return known.count < reports if known else len(self.signatures) < MAX_SIGNATURES

    def keep(self, panic: Panic) -> None:
        self.total += 1
        self.by_status[panic.code.name] += 1
        if self.has_room(panic.signature, 0):
            self.signatures[panic.signature] = SignatureStats(panic, panic)
            self._firsts.append((self.total, panic))
        if known := self.signatures.get(panic.signature):
            known.count, known.latest = known.count + 1, panic
        self._recent.append((self.total, panic))
        self._characters += _size(panic)
        while len(self._recent) > MAX_RECENT or self._characters > MAX_RECENT_CHARACTERS:
            self._characters -= _size(self._recent.popleft()[1])

    def since(self, serial: int) -> list[Panic]:
        """The first panic of each signature and the latest ones, oldest first."""
        oldest = self._recent[0][0] if self._recent else 0
        kept = [entry for entry in self._firsts if entry[0] < oldest] + list(self._recent)
        return [panic for number, panic in kept if number > serial]

    def summaries(self) -> list[SignatureSummary]:
        return [
            {
                "signature": signature,
                "count": known.count,
                "status": known.first.code.name,
                "message": known.first.message[:200],
                "last_time": known.latest.time,
                "replay": replay_command(known.first),
            }
            for signature, known in self.signatures.items()
        ]


class PanicLog(PanicTally):
    """A pool's tally, which also writes the reports and tells the learners."""

    def __init__(self, options: Options, alert: _Tell, writes_reports: bool = True) -> None:
        """``alert`` tells the learner of a worker, or of every worker for None."""
        super().__init__()
        self.alert = alert
        self._writes_reports = writes_reports
        run = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self.folder = Path(options.report_dir or reports_folder() / run)
        self._claims_folder = not options.report_dir
        self.of_leases: dict[int, PanicTally] = {}  # by worker
        self.unwritten: dict[Path, Report] | None = None  # if set, reports wait here for a reader

    def _tallies(self, worker: int | None) -> list[PanicTally]:
        return [self, self.of_leases[worker]] if worker in self.of_leases else [self]

    def count(self, worker: int, **amounts: int) -> None:
        for tally in self._tallies(worker):
            tally.counts.update(amounts)

    def add(self, worker: int, panic: Panic, report: Callable[[], Report | None]) -> Panic:
        """Returns the panic with the path of its report, if one was written."""
        tallies, known = self._tallies(worker), self.signatures.get(panic.signature)
        # A learner gets a report of each of its bugs, however many the others have had.
        room = self.has_room(panic.signature, REPORTS_PER_SIGNATURE)
        room = room or tallies[-1].has_room(panic.signature, 1)
        path = self._write(worker, panic, report()) if room and self._writes_reports else None
        same = known.latest if known and known.latest.traceback == panic.traceback else panic
        panic = replace(panic, report_path=path, traceback=same.traceback)  # one copy
        for tally in tallies:
            tally.keep(panic)
        return panic

    def _write(self, worker: int, panic: Panic, report: Report | None) -> Path | None:
        path = self.folder / f"{panic.signature}-{panic.fingerprint:016x}.json"
        if report and self.unwritten is not None:
            self.unwritten[path := path.with_stem(str(self.total))] = report
            return path
        try:
            if report:
                contents = [encode_report(report)]
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                path = write_new_file(path, contents, private=True, number_at=len(panic.signature))
                if self._claims_folder:
                    self._claim_folder(worker)
                return path
        except OSError as error:
            self.warn(worker, f"cannot write panic reports to {self.folder}: {error.strerror}")
        return None

    def _claim_folder(self, worker: int) -> None:
        """Lock it against ``envloom clean``, and say if that has work to do."""
        self._claims_folder = False
        with contextlib.suppress(OSError):  # some file systems have no locks
            descriptor = os.open(self.folder, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        root = self.folder.parent
        sizes = list(itertools.islice(_sizes(root, 2), LARGE_ENTRIES + 1))
        if sum(sizes) > LARGE_BYTES or len(sizes) > LARGE_ENTRIES:
            amount = f"{LARGE_ENTRIES:,} files" if sizes[LARGE_ENTRIES:] else "1 GiB"
            self.warn(worker, f"{root} holds over {amount}: `envloom clean` removes old reports")

    def take_unwritten(self) -> dict[Path, Report]:
        reports = self.unwritten or {}
        if reports:
            self.unwritten = {}
        return reports

    def warn(self, worker: int | None, text: str) -> None:
        warnings = self._tallies(worker)[-1].warnings
        count = warnings[text] = warnings[text] + 1
        if is_round(count):
            text = one_line(text, 1000) + (f" ({count:,} times so far)" if count > 1 else "")
            self.alert(worker, Alert(warning=text))


def _size(panic: Panic) -> int:
    return len(panic.message) + len(panic.traceback) + len(str(panic.last_action))
