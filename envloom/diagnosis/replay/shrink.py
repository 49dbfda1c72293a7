"""Looking for a shorter list of actions that ends in the same bug."""

import bisect
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from envloom.diagnosis.replay.anchors import Loading
from envloom.diagnosis.replay.async_player import AsyncPlayer, open_player
from envloom.diagnosis.replay.player import EpisodePlayer, Playback, episode_of, is_of_a_shard
from envloom.shared.errors import Refused
from envloom.shared.faults.episode import Episode
from envloom.shared.faults.reports import Report


@dataclass(frozen=True)
class Shrunk:
    report: Report  # of the shorter episode, or the original if none was found
    actions: list[Any]  # its actions, as plain data
    runs: int
    finished: bool  # false if the time ran out first


def shrink(
    report: Report,
    first: Playback,
    *,
    seconds: float,
    timeout: float | None = None,
    loading: Loading = Loading.CHANGED,
) -> Shrunk:
    """Leave out actions while the signature stays that of ``first``, the report's own replay."""
    if is_of_a_shard(report):
        raise Refused("--shrink: expected a fault of one env but received one of a batched shard")
    assert first.panic is not None
    episode, signature = episode_of(report), first.panic.signature
    deadline, runs = time.monotonic() + seconds, 0

    def strikes(player: EpisodePlayer | AsyncPlayer, kept: list[int]) -> Playback | None:
        nonlocal runs
        runs += 1
        playback = player.play(_only(episode, kept))
        return playback if playback.panic and playback.panic.signature == signature else None

    def on_a_new_env(kept: list[int]) -> Playback | None:
        with open_player(report, timeout, loading) as player:
            return strikes(player, kept)

    def search(test: Callable[[list[int]], Playback | None]) -> tuple[list[int], bool]:
        everything = list(range(episode.steps))
        return reduce(everything, lambda x: found.steps if (found := test(x)) else None, deadline)

    # One env for all runs is far quicker, but what it remembers of them can mislead.
    with open_player(report, timeout, loading) as player:
        kept, finished = search(lambda kept: strikes(player, kept))
        actions = player.plain_actions(episode)
    playback = on_a_new_env(kept) if len(kept) < episode.steps else None
    if len(kept) < episode.steps and playback is None:
        kept, finished = search(on_a_new_env)
        playback = on_a_new_env(kept) if len(kept) < episode.steps else None
    if playback is None or playback.panic is None:
        return Shrunk(report, actions, runs, finished)
    digests = [
        np.array([step[leaf] for step in playback.digests], recorded.dtype)
        for leaf, recorded in enumerate(episode.digests)
    ]
    kept = kept[: playback.steps]
    shorter = dataclasses.replace(_only(episode, kept), digests=digests)
    report = dataclasses.replace(report, panic=playback.panic, episode=shorter)
    return Shrunk(report, [actions[k] for k in kept], runs, finished)


def reduce(
    kept: list[int], test: Callable[[list[int]], int | None], deadline: float
) -> tuple[list[int], bool]:
    """Delta debugging: drop ever smaller runs of items, until no one item can go.

    ``test`` returns how many of the items it took to fail, or None. Also returns whether the
    search ended before the deadline.
    """
    size = max(len(kept) - 1, 1)
    while len(kept) > 1:
        start, length = 0, len(kept)
        while start < len(kept) and len(kept) > 1:
            if time.monotonic() >= deadline:
                return kept, False
            candidate = kept[:start] + kept[start + size :]
            used = test(candidate) if candidate else None
            if used is None:
                start += size
            else:
                kept = candidate[:used]
        if size == 1 and len(kept) == length:
            break
        size = max(min(size, len(kept)) // 2, 1)
    return kept, True


def _only(episode: Episode, kept: list[int]) -> Episode:
    """The episode with only these steps. A call stays in front of the steps that followed it."""
    actions = [[x[k] for k in kept] if isinstance(x, list) else x[kept] for x in episode.actions]
    calls = [call._replace(step=bisect.bisect_left(kept, call.step)) for call in episode.calls]
    return Episode(episode.anchor, len(kept), actions, [], calls)
