"""Bringing a new env to the point where a dead worker's env stood, or saying why not."""

import logging
import pickle
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.slots.journal import Journal, NotJournalled
from envloom.server.slots.obs_writer import ObsWriter
from envloom.server.slots.rows import Rows
from envloom.shared.faults.episode import RecordedCall, Reset
from envloom.shared.memory.fields import Phase
from envloom.shared.spaces.spec import Spec
from envloom.shared.text import one_line

logger = logging.getLogger("envloom.worker")

DIVERGED = "it did not repeat itself when replayed; `envloom check` says why"
ABANDONED = "a worker died or hung over rebuilding it"
OUT_OF_TIME = "restore_timeout ran out"


class NotRestored(Exception):
    """The message says why, in words that are the same for every env with that trouble."""


def why_not_restored(error: BaseException) -> str:
    if isinstance(error, (NotRestored, NotJournalled)):
        return str(error).partition(" (")[0]
    return f"its replay raised {type(error).__name__}"


def apply_calls(handle: EnvHandle, calls: Iterable[RecordedCall]) -> None:
    for recorded in calls:
        try:
            handle.invoke(recorded.call)
        except Exception as error:
            if recorded.persistent:
                logger.warning(
                    "a rebuilt env refused the earlier setting %r: %s",
                    recorded.name,
                    one_line(repr(error)),
                )


class Restorer:
    def __init__(self, spec: Spec, journal: Journal, beat: memoryview, deadline: float) -> None:
        self._spec = spec
        self._journal = journal
        self._beat = beat
        self._deadline = deadline
        self._writer = ObsWriter(spec)
        self._scratch = self._writer.scratch()
        self._digests = journal.digesters(self._scratch)

    def restore(self, handle: EnvHandle, rows: Rows, i: int, calls: deque[RecordedCall]) -> None:
        """Replay env ``i``'s episode, taking from ``calls`` those that it gets to."""
        episode = self._journal.episode(rows, i, list(calls))
        total, ended = 0.0, False
        for item in episode.script(self._spec.action_space, rows.episode_index[i]):
            self._check_time()
            if isinstance(item, RecordedCall):
                apply_calls(handle, [calls.popleft()])
                continue
            if isinstance(item, Reset):
                obs, _ = handle.reset_from(item.anchor, rows.episode_seed[i])
            else:
                digests = zip(self._digests, episode.digests, strict=True)
                if ended or any(dot(by)[0] != then[item.number] for (dot, by), then in digests):
                    raise NotRestored(DIVERGED)
                obs, reward, terminated, truncated, _ = handle.env.step(item.action)
                total, ended = total + float(reward), bool(terminated or truncated)
            self._writer.store(self._scratch, 0, obs)
            handle.latest_events = handle.drain_events()[0]
        same = all(_same(new[0], old[i]) for new, old in zip(self._scratch, rows.obs, strict=True))
        same = same and (not episode.steps or total == rows.episode_return[i])
        if not same or ended != (rows.phase[i] == Phase.ENDED):
            raise NotRestored(DIVERGED)

    def _check_time(self) -> None:
        self._beat[0] += 1
        if time.monotonic() >= self._deadline:
            raise NotRestored(OUT_OF_TIME)


def _same(new: np.ndarray | bytes, old: Any) -> bool:
    if isinstance(new, np.ndarray | np.generic):
        return new.tobytes() == old.tobytes()
    return new == old or data_equivalence(pickle.loads(new), pickle.loads(old), exact=True)
