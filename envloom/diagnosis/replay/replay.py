"""Making a reported fault happen again."""

import dataclasses
import operator
import os
import signal
from dataclasses import dataclass

from envloom.diagnosis.replay.anchors import Loading
from envloom.diagnosis.replay.async_player import open_player
from envloom.diagnosis.replay.player import Playback, episode_of
from envloom.shared.errors import StateError
from envloom.shared.faults.reports import Report, current_versions, read_report
from envloom.shared.faults.status import Status


@dataclass(frozen=True)
class Replay:
    """A report, and what came of playing its episode again."""

    report: Report
    playback: Playback
    loading: Loading = Loading.CHANGED
    lost: dict[str, str] | None = None  # what the report's state lacks; None if it has none
    misfit: str | None = None  # why the state was not loaded

    @property
    def recurred(self) -> bool:
        """Whether the same bug struck at the same point, and so with the same fingerprint."""
        then, now = self.report.panic, self.playback.panic
        place = operator.attrgetter("fingerprint", "code", "stage", "signal")
        if now is None or place(now) != place(then):
            return False
        hung = then.code == Status.TIMEOUT  # its message has the limit, and its stack may be lost
        # A signature takes in a line of source, which may have been edited or be missing here.
        return hung or then.signature == now.signature or then.message == now.message

    @property
    def came_from_outside(self) -> bool:
        """Whether the fault was a kill or a stop, which the env most likely did not cause."""
        return self.report.panic.signal in (signal.SIGKILL, signal.SIGSTOP)

    @property
    def other_versions(self) -> list[str]:
        """The software that the report was made with, where it is not this machine's."""
        then = self.report.versions
        pairs = current_versions().items()
        return [
            f"{name} {then[name]}, not {now}" for name, now in pairs if then.get(name, now) != now
        ]


def replay(report: Report | str | os.PathLike[str], *, timeout: float | None = None) -> Replay:
    """Rebuild a report's env and feed it the journalled actions. This runs the env's code.

    ``timeout`` replaces the run's step and reset timeouts. Raises an ``EnvloomError`` if the
    report cannot be read or holds no episode, or if its env cannot be built.
    """
    if not isinstance(report, Report):
        report = read_report(report)
    first = _play(report, timeout, Loading.CHANGED)
    panic = first.playback.panic
    if first.recurred or first.lost is None:
        return first
    if panic and panic.stage == "reset" and panic.message.startswith(f"{StateError.__name__}: "):
        bare = _play(report, timeout, Loading.NOTHING)
        return dataclasses.replace(bare, misfit=panic.message.partition(": ")[2])
    if first.playback.difference:
        second = _play(report, timeout, Loading.ALL)
        return second if second.recurred else first
    return first


def _play(report: Report, timeout: float | None, loading: Loading) -> Replay:
    with open_player(report, timeout, loading) as player:
        return Replay(report, player.play(episode_of(report)), loading, player.lacked)
