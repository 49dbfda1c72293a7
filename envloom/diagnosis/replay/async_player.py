"""Plays the report of an async env: the journalled requests go to a new env, in an async pool."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from envloom.client.asynchronous.env import repeat
from envloom.client.asynchronous.journal import in_order
from envloom.client.asynchronous.pool import AsyncPool, open_recorded
from envloom.diagnosis.replay.anchors import Loading
from envloom.diagnosis.replay.player import (
    EpisodePlayer,
    Playback,
    episode_of,
    local_recipe,
    options_of,
)
from envloom.shared.errors import Refused, ServerGone, UsageError
from envloom.shared.faults.episode import Episode
from envloom.shared.faults.reports import Report
from envloom.shared.faults.shown_actions import shown_action
from envloom.shared.protocol.launch import Launch
from envloom.shared.text import one_line


class AsyncPlayer:
    lacked = None  # such a report holds no state, so it cannot lack a part of one

    def __init__(self, report: Report, launch: Launch) -> None:
        self._report, self._launch = report, launch

    def play(self, episode: Episode) -> Playback:
        """Plays up to the first fault, in a thread, since the caller's may be running a loop."""
        try:
            build, *requests = msgspec.msgpack.decode(episode.anchor, type=list[bytes])
        except (ValueError, TypeError, msgspec.DecodeError) as error:
            raise Refused(f"cannot read the report's anchor: {one_line(repr(error))}") from None
        with ThreadPoolExecutor(1) as thread:
            playing = self._play(build, requests, episode)
            return thread.submit(asyncio.run, playing).result()

    async def _play(self, build: bytes, opening: list[bytes], episode: Episode) -> Playback:
        playback, steps, then = Playback(), list(episode.actions[0]), self._report.panic
        is_step = set(map(id, steps))
        async with AsyncPool(self._launch) as pool:
            env = await open_recorded(pool, build)
            for request in opening + in_order(steps, episode.calls):
                try:
                    await repeat(env, request)
                except ServerGone:
                    raise
                except UsageError:  # the episode has ended early
                    continue
                except Exception as error:  # the env's own, of any type
                    playback.refused += [] if pool.panics() else [one_line(repr(error))]
                playback.steps += id(request) in is_step
                for panic in pool.panics():  # the journal may have left out early episodes
                    playback.panic = dataclasses.replace(panic, episode_index=then.episode_index)
                    return playback
        return playback

    def plain_actions(self, episode: Episode) -> list[Any]:
        return [shown_action(pickle.loads(request)[1]) for request in episode.actions[0]]


@contextlib.contextmanager
def open_player(
    report: Report, timeout: float | None, loading: Loading
) -> Iterator[EpisodePlayer | AsyncPlayer]:
    """Opens the kind of player that a report needs."""
    if not report.recipe.is_async:
        with EpisodePlayer.open(report, timeout, loading) as player:
            yield player
        return
    episode_of(report)
    options, env_id = options_of(report, timeout), report.panic.env_id
    with local_recipe(report.recipe) as recipe:
        yield AsyncPlayer(report, Launch(recipe, options, first_env_id=env_id, write_reports=False))
