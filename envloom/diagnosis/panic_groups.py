"""Panics grouped by signature, from a live server or from report files. Nothing is unpickled."""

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
class PanicGroup:
    """The known occurrences of one signature, oldest first. ``count`` may know of more."""

    count: int
    panics: list[Panic]
    replay: str | None  # the command for the latest one that can be replayed
    cannot_replay: str | None = None


def groups_of_server(name: str) -> list[PanicGroup]:
    """Most frequent first. The counts are exact, though the server keeps only some panics."""
    try:
        with Connection.to_named(name, "watcher", _ANSWER_SECONDS) as connection:
            panics = connection.panics(timeout=_ANSWER_SECONDS).panics
            stats = connection.stats(_ANSWER_SECONDS)
    except TimeoutError:
        raise ServerGone(f"server {name!r} gave no answer in {_ANSWER_SECONDS:g} s") from None
    counts = {each["signature"]: each["count"] for each in stats["signatures"]}
    return _group(panics, counts, {})


def groups_of_reports(place: Path) -> tuple[list[PanicGroup], list[str]]:
    """The groups in one report or under a folder, and what is wrong with each unreadable file."""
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
) -> list[PanicGroup]:
    by_signature = defaultdict(list)
    for panic in sorted(panics, key=lambda panic: panic.time):
        by_signature[panic.signature].append(panic)
    groups = []
    for signature, alike in by_signature.items():
        commands = (replay_command(x) for x in reversed(alike) if x.report_path not in reasons)
        command = next(filter(None, commands), None)
        reason = None if command else reasons.get(alike[-1].report_path)
        groups.append(PanicGroup(counts.get(signature, len(alike)), alike, command, reason))
    return sorted(groups, key=lambda group: -group.count)
