"""Bringing a new env to the point where a dead worker's env stood, or saying why not."""

from __future__ import annotations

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
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.memory.layout import Phase
from envloom.shared.spaces.spec import Spec
from envloom.shared.text import one_line

logger = logging.getLogger("envloom.worker")

DIVERGED = "it did not repeat itself when replayed; `envloom check` says why"
OUT_OF_TIME = "restore_timeout ran out"


class NotRestored(Exception):
    """The message says why, in words that are the same for every env with that trouble."""


def apply_calls(handle: EnvHandle, notes: Iterable[RecordedCall]) -> None:
    for note in notes:
        try:
            handle.invoke(note.call)
        except Exception as error:
            if note.persistent:
                logger.warning(
                    "a rebuilt env refused the earlier setting %r: %s",
                    note.name,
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

    def restore(self, handle: EnvHandle, rows: Rows, i: int, notes: deque[RecordedCall]) -> None:
        """Replay env ``i``'s episode, taking from ``notes`` those that it gets to."""
        try:
            episode = self._journal.episode(rows, i, [])
        except NotJournalled as error:
            raise NotRestored(str(error).partition(" (")[0]) from None
        self._check_time()
        obs, _ = handle.reset_from(episode.anchor, rows.episode_seed[i])
        total, ended = 0.0, False
        for step in range(episode.steps + 1):
            self._writer.store(self._scratch, 0, obs)
            handle.latest_events = handle.drain_events()[0]
            while notes and notes[0].step <= step:
                apply_calls(handle, [notes.popleft()])
            if step == episode.steps:
                break
            digests = zip(self._digests, episode.digests, strict=True)
            if ended or any(dot(weights)[0] != then[step] for (dot, weights), then in digests):
                raise NotRestored(DIVERGED)
            self._check_time()
            obs, reward, terminated, truncated, _ = handle.env.step(
                episode.action(self._spec.action_space, step)
            )
            total += float(reward)
            ended = bool(terminated or truncated)
        if (
            ended != (rows.phase[i] == Phase.ENDED)
            or (episode.steps and total != rows.episode_return[i])
            or not all(
                _same(new[0], old[i]) for new, old in zip(self._scratch, rows.obs, strict=True)
            )
        ):
            raise NotRestored(DIVERGED)

    def _check_time(self) -> None:
        self._beat[0] += 1
        if time.monotonic() >= self._deadline:
            raise NotRestored(OUT_OF_TIME)


def _same(new: Any, old: Any) -> bool:
    if isinstance(new, np.ndarray | np.generic):
        return new.tobytes() == old.tobytes()
    return new == old or data_equivalence(pickle.loads(new), pickle.loads(old), exact=True)
