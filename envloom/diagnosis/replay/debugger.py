"""Playing a report's episode in this process, and stopping the debugger where it goes wrong."""

import contextlib
import os
import pdb
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any

from envloom.diagnosis.replay.anchors import Loading, recordings_in
from envloom.diagnosis.replay.player import episode_of, is_of_a_shard, local_recipe
from envloom.server.instances.builder import Builder
from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.player import Deadline, lead_up
from envloom.server.tracebacks import format_exception, is_own
from envloom.shared.errors import Refused
from envloom.shared.faults.panic import Panic
from envloom.shared.faults.reports import Report
from envloom.shared.faults.status import DEATHS, Status
from envloom.shared.state.recording import Stretch
from envloom.shared.text import printable

_FRAME = re.compile(r'^  File "(.*)", line (\d+), in ', re.MULTILINE)
ExcInfo = tuple[type[BaseException], BaseException, TracebackType]
_RAISED = (Status.PANIC, Status.INVARIANT_VIOLATION, Status.RESET_ERROR)


@contextlib.contextmanager
def built_here(report: Report, flag: str) -> Iterator[tuple[Builder, EnvHandle]]:
    """The report's env in this process, in the run's working directory, for the option ``flag``."""
    home, argv = os.getcwd(), sys.argv
    with local_recipe(report.recipe) as recipe:
        os.chdir(recipe.cwd)
        sys.argv = list(recipe.argv) or argv
        try:
            builder = Builder(recipe)
            if builder.is_weiss or is_of_a_shard(report):
                raise Refused(f"{flag}: expected a fault of one Python env but received a shard's")
            with contextlib.closing(EnvHandle.of(builder.build(0))) as handle:
                handle.prepare_captures(1)  # notes what was built, for a state to be loaded over
                yield builder, handle
        finally:
            os.chdir(home)
            sys.argv = argv


def debug(report: Report, seen: Panic, say: Callable[[str], None], loading: Loading) -> None:
    """Run pdb on the call that fails. ``seen`` is the panic as it recurred on this machine."""
    with built_here(report, "--pdb") as (_, handle):
        try:
            last_call = _play_up_to_the_fault(report, handle, loading)
            if seen.code in _RAISED:
                last_call()
                say("In this process the env did not raise, so there is no frame to stop in.")
                return
            say(_what_to_expect(seen))
            debugger = _RunToFault(seen)
            debugger.runcall(last_call)
            if not debugger.arrived:
                say("In this process the env did not reach that place.")
        except (Exception, SystemExit) as error:
            say(printable(format_exception(error)))
            pdb.post_mortem(error.__traceback__)


def _play_up_to_the_fault(
    report: Report, handle: EnvHandle, loading: Loading
) -> Callable[[], object]:
    """Return the call that is to fail, not yet made."""
    episode, panic = episode_of(report), report.panic
    (recording,) = recordings_in(episode.anchor, loading)
    *earlier, last = recording.stretches
    stretches = [*earlier, last.followed_by(Stretch(None, episode.steps, episode.actions))]
    place = {"episode": panic.episode_index, "skipped": 0, "calls": episode.calls}
    recording = recording.but(stretches=stretches, **place)
    move = lead_up(
        handle, recording, panic.episode_seed, Deadline(memoryview(bytearray(8)).cast("Q"))
    )
    return move.make if move else lambda: None


def _what_to_expect(panic: Panic) -> str:
    if panic.code == Status.BAD_OUTPUT:
        return "Stopping where the env returns its bad output: `retval` shows it."
    if _last_line(panic) is None:
        return "Stopping where the env is given its last action."
    what = "hang" if panic.code == Status.TIMEOUT else "end"
    return f"Stopping before the line that failed. Going on from there will {what} this process."


def _last_line(panic: Panic) -> tuple[str, int] | None:
    """Of a crash or a hang: the innermost line outside the standard library."""
    if panic.code not in DEATHS:
        return None
    library = os.path.join(sysconfig.get_path("stdlib"), "")
    lines = [
        (file, int(line))
        for file, line in _FRAME.findall(panic.traceback)
        if "-packages" in file or not file.startswith((library, "<frozen"))
    ]
    return lines[-1] if lines else None


class _RunToFault(pdb.Pdb):
    """Steps in silence until it is at the place. A dead process leaves no frame to go back to."""

    def __init__(self, panic: Panic) -> None:
        super().__init__()
        self.arrived = False
        self._line = _last_line(panic)
        self._at_return = panic.code == Status.BAD_OUTPUT
        self._entry: FrameType | None = None
        self._stage = panic.stage

    def user_call(self, frame: FrameType, argument_list: None) -> None:
        if self.arrived:
            super().user_call(frame, argument_list)

    def user_line(self, frame: FrameType) -> None:
        code = frame.f_code
        place = traceback.FrameSummary(code.co_filename, 0, code.co_name, lookup_line=False)
        if self._entry is None and code.co_name == self._stage and is_own(place):
            self._entry = frame
        if self._line:
            self.arrived |= self._line == (code.co_filename, frame.f_lineno)
        else:
            self.arrived |= frame is self._entry and not self._at_return
        if self.arrived:
            super().user_line(frame)

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        if frame is self._entry:
            self._entry = None
            self.arrived |= self._at_return
        if self.arrived:
            super().user_return(frame, return_value)

    def user_exception(self, frame: FrameType, exc_info: ExcInfo) -> None:
        if self.arrived:
            super().user_exception(frame, exc_info)
