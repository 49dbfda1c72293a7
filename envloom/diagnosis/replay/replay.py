"""Making a reported fault happen again."""

import operator
import os
import signal
from dataclasses import dataclass

from envloom.diagnosis.replay.player import EpisodePlayer, Playback, episode_of
from envloom.shared.faults.reports import Report, current_versions, read_report
from envloom.shared.faults.status import Status


@dataclass(frozen=True)
class Replay:
    """A report, and what came of playing its episode again."""

    report: Report
    playback: Playback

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
    with EpisodePlayer.open(report, timeout) as player:
        return Replay(report, player.play(episode_of(report)))
