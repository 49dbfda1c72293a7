"""Describing a fault: its message, its stack, and the signature that it shares with its bug."""

import itertools
import linecache
import os
import re
import traceback

import gymnasium

from envloom import server, shared
from envloom.server import envs
from envloom.shared import system
from envloom.shared.faults.panic import Cause
from envloom.shared.memory.mailbox import dumps
from envloom.shared.text import clip

MAX_MESSAGE = 4_000
MAX_TRACEBACK = 16_000
MAX_EXCEPTION = 1 << 16
DUMP_SIGNAL = system.SPARE_SIGNAL  # makes a worker write its stack and die

_BUNDLED = os.path.join(envs.__path__[0], "")
_WORKER = os.path.join(server.__path__[0], "worker", "")
_PLUMBING = (
    *(os.path.join(package.__path__[0], "") for package in (server, shared)),
    gymnasium.core.__file__,
    gymnasium.wrappers.common.__file__,
)
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')


def remember_sources(sources: dict[str, str]) -> None:
    """Have tracebacks show pickled code as it was. Its file may be changed, gone or a notebook."""
    for file, text in sources.items():
        pairs = itertools.zip_longest(text.split("\n"), linecache.getlines(file))
        lines = [f"{sent}\n" if sent else local or "\n" for sent, local in pairs]
        linecache.cache[file] = (len(text), None, lines, file)  # with no time, it never expires


def cause_of_exception(error: BaseException) -> Cause:
    own = list(filter(is_own, traceback.extract_tb(error.__traceback__)))
    identity = [type(error).__qualname__, *_frame_names(own, with_source=True)]
    message = _headline(error)
    if not own:  # the pool's own checks, which only their words tell apart
        identity.append(re.split(r"[\d(]| but received", message)[0])
    try:
        exception = dumps(error) if len(message) < MAX_MESSAGE else None
    except BaseException:
        exception = None
    if exception and len(exception) > MAX_EXCEPTION:
        exception = None
    return Cause(message, format_exception(error), identity, exception=exception)


def format_exception(error: BaseException) -> str:
    """The traceback with its chain of causes, bounded even if a message is huge or raises."""
    parts: list[str] = []
    link: BaseException | None = error
    while link is not None and len(parts) < 4:
        frames = _after_plumbing(traceback.extract_tb(link.__traceback__))
        parts.append(_format_stack(frames) + _headline(link))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return clip("\n\nThat led to:\n\n".join(reversed(parts)), MAX_TRACEBACK)


def cause_of_death(message: str, dump: str, number: int | None, *, hung: bool) -> Cause:
    """From what faulthandler wrote as the worker died, which may be nothing."""
    threads = dump.split("\n\n")
    main = [text for text in threads if _WORKER in text]
    chosen = main or [text for text in threads if "Current thread" in text] or [""]
    frames = [
        traceback.FrameSummary(file, int(line) if line.isdigit() else 0, name)
        for file, line, name in reversed(_DUMPED_FRAME.findall(chosen[0]))
    ]
    start = next((k for k, frame in enumerate(frames) if frame.filename.startswith(_WORKER)), 0)
    own = list(filter(is_own, frames[start:]))  # how its process was started is no part of a bug
    if hung:
        # A spin is caught on any of its lines and callees, so only the way in identifies it.
        entries = [k for k, frame in enumerate(own) if frame.name in ("step", "reset")]
        own = own[: entries[-1] + 1 if entries else 1]
    identity = ["hang" if hung else message, *_frame_names(own, with_source=not hung)]
    text = clip(_format_stack(_after_plumbing(frames)) + message, MAX_TRACEBACK) if frames else ""
    return Cause(message, text, identity, signal=number)


def cause_of_passing_the_cap(cap: object, stack: str) -> Cause:
    """The last allocation may come on any line, so all such faults have one signature."""
    message = f"the process passed memory_cap ({cap:,} bytes)"
    return Cause(message, stack and f"{stack.rstrip()}\n{message}", ["memory_cap"])


def _headline(error: BaseException) -> str:
    try:
        text = clip(str(error), MAX_MESSAGE)
    except BaseException:
        text = "(its __str__ raised)"
    return f"{type(error).__qualname__}: {text}" if text else type(error).__qualname__


def is_own(frame: traceback.FrameSummary) -> bool:
    bundled = frame.filename.startswith(_BUNDLED)
    booting = frame.filename == "<string>" and frame.name == "<module>"
    return bundled or not (booting or frame.filename.startswith(_PLUMBING))


def _after_plumbing(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return frames[next((k for k, frame in enumerate(frames) if is_own(frame)), len(frames)) :]


def _frame_names(frames: list[traceback.FrameSummary], *, with_source: bool) -> list[str]:
    """With no folders, line numbers or repeats: they change while the bug stays the same."""
    names = [f"{os.path.basename(frame.filename)}:{frame.name}" for frame in frames]
    if len(set(names)) < len(names) - 20:  # runaway recursion, which stops at any frame
        return sorted({name for name in names if names.count(name) > 2})
    if with_source and frames:
        last = frames[-1]
        source = linecache.getline(last.filename, last.lineno or 0).strip()
        names.append(source or f"line {last.lineno}")
    return list(dict.fromkeys(names))


def _format_stack(frames: list[traceback.FrameSummary]) -> str:
    heading = "Traceback (most recent call last):\n" if frames else ""
    return heading + "".join(traceback.format_list(frames))
