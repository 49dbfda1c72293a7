"""Panics grouped by signature, from a live server or from report files. Nothing is unpickled."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from envloom.client.core.connection import Connection
from envloom.shared.errors import Refused, ServerGone
from envloom.shared.faults.panic import Panic, replay_command
from envloom.shared.faults.reports import read_report

_ANSWER_SECONDS = 10.0


@dataclass(frozen=True)
class Bug:
    """The known occurrences of one signature, oldest first. ``count`` may know of more."""

    count: int
    panics: list[Panic]
    replay: str | None  # the command for the latest one that can be replayed
    cannot_replay: str | None = None


def bugs_of_server(name: str) -> list[Bug]:
    """Most frequent first. The counts are exact, though the server keeps only some panics."""
    try:
        with Connection.to_named(name, "watcher", _ANSWER_SECONDS) as connection:
            panics, _ = connection.panics(timeout=_ANSWER_SECONDS)
            stats = connection.stats(_ANSWER_SECONDS)
    except TimeoutError:
        raise ServerGone(f"server {name!r} gave no answer in {_ANSWER_SECONDS:g} s") from None
    counts = {bug["signature"]: bug["count"] for bug in stats["signatures"]}
    return _group(panics, counts, {})


def bugs_of_reports(place: Path) -> tuple[list[Bug], list[str]]:
    """The bugs in one report or under a folder, and what is wrong with each unreadable file."""
    panics: list[Panic] = []
    problems: list[str] = []
    reasons: dict[Path | None, str] = {}
    is_folder = place.is_dir()
    for path in _files_under(place, problems) if is_folder else [place]:
        try:
            report = read_report(path)
        except Refused as error:
            if not is_folder:
                raise
            problems.append(str(error))
            continue
        panics.append(report.panic)
        if report.cannot_replay is not None:
            reasons[path] = report.cannot_replay
    return _group(panics, {}, reasons), problems


def _files_under(folder: Path, problems: list[str]) -> Iterator[Path]:
    def complain(error: OSError) -> None:
        problems.append(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=complain):
        folders.sort()
        for path in (Path(parent, name) for name in sorted(names)):
            if path.suffix.lower() != ".json":
                continue
            if os.path.isfile(path):
                yield path
            else:  # opening a pipe would wait for ever
                problems.append(f"{path} is not a regular file")


def _group(
    panics: Iterable[Panic], counts: dict[str, int], reasons: dict[Path | None, str]
) -> list[Bug]:
    groups = defaultdict(list)
    for panic in sorted(panics, key=lambda panic: panic.time):
        groups[panic.signature].append(panic)
    bugs = []
    for signature, group in groups.items():
        commands = (replay_command(x) for x in reversed(group) if x.report_path not in reasons)
        command = next(filter(None, commands), None)
        reason = None if command else reasons.get(group[-1].report_path)
        bugs.append(Bug(counts.get(signature, len(group)), group, command, reason))
    return sorted(bugs, key=lambda bug: -bug.count)
