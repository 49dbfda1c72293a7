"""``Pool.evaluate``, and what it returns."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from envloom.client.batch import IfAny
from envloom.client.learning.episode_player import (
    MAX_EPISODES,
    EpisodePlayer,
    Policy,
    Schedule,
    asking,
    check_pool,
)
from envloom.client.learning.episode_recorder import EpisodeRecorder, RecordedEpisode
from envloom.client.learning.episode_videos import EpisodeVideos
from envloom.client.learning.intervals import interval_of
from envloom.client.per_env import pickled_options
from envloom.client.pool import Pool, core_of
from envloom.shared.checks import Integer, boolean, integer, wrong
from envloom.shared.errors import Refused, UsageError
from envloom.shared.memory.mailbox import dumps_by_value
from envloom.shared.options import MAX_SEED


class TaskSummary(TypedDict):
    mean: float | Any
    interval: tuple[float | Any, float | Any]
    episodes: int


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """What ``Pool.evaluate`` found. Entry ``k`` is of the episode with the seed ``seed + k``.

    Attributes:
        returns: ``[episodes]``, or ``[episodes, k]`` for rewards that are vectors. In a turn-based
            game, the first seat's.
        lengths: Steps.
        faulted: A fault ended the episode, whose return and length go only that far.
        seat_returns: ``[episodes, seats]`` in a turn-based game, or else None.
        agent_returns: ``[episodes, agents]`` for simultaneous agents, or else None.
        videos: Each episode's file, or None where it has none. Empty unless asked for.
        infos: Each episode's last info; after a fault, the last before it.
        tasks: Each episode's task, by its name in ``stats()``.
        episodes: Each episode's observations, actions and rewards. Empty unless recorded.
    """

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    faulted: NDArray[np.bool_]
    seat_returns: IfAny[np.float64] = None
    agent_returns: IfAny[np.float64] = None
    videos: tuple[Path | None, ...] = ()
    infos: tuple[dict[Any, Any], ...] = ()
    tasks: tuple[str, ...] = ()
    episodes: tuple[RecordedEpisode, ...] = ()
    _spaces: tuple[Space, Space] | None = None

    @property
    def mean(self) -> float | Any:
        """The mean return, per component. Every episode counts as far as it went."""
        return _number_or_array(self.returns.mean(axis=0))

    @property
    def interval(self) -> tuple[float | Any, float | Any]:
        """The ends of the 95% interval for ``mean``, with what faulted episodes might have got."""
        return summary_of(self.returns, self.faulted)["interval"]

    def summary(self, key: Any = None) -> dict[str, TaskSummary]:
        """Sum up the returns, or a key of the last infos, by task.

        Args:
            key: The key, such as ``"success"``. Booleans get Wilson's interval. An episode that
                faulted before it gave the key has 0 or false.

        Returns:
            ``{task: {"mean": ..., "interval": (low, high), "episodes": ...}}``.

        Raises:
            ValueError: The last info of a whole episode lacks the key.
        """
        values = self.returns if key is None else values_of(self, key)
        tasks = np.array(self.tasks, object)
        rows = {task: tasks == task for task in dict.fromkeys(self.tasks)}
        return {task: summary_of(values[own], self.faulted[own]) for task, own in rows.items()}

    def to_minari(self, dataset_id: str, **metadata: Any) -> Any:
        """Write the recorded episodes as a local Minari dataset. Images are stored exactly.

        Faulted episodes are left out. A warning counts them, and so does ``faulted_episodes`` in
        the dataset's metadata.

        Args:
            dataset_id: Such as ``"cartpole/expert-v0"``.
            **metadata: For ``minari.create_dataset_from_buffers``, such as ``author`` and ``env``.

        Returns:
            The ``MinariDataset``.

        Raises:
            UsageError: The evaluation was made without ``record=True``.
            ValueError: The id is taken, or the env has simultaneous agents.
        """
        if not self.episodes:
            raise UsageError("to_minari needs the episodes' steps: pass record=True to evaluate")
        if self.agent_returns is not None:
            raise Refused("to_minari: a Minari episode has one agent, and these have several")
        writer = importlib.import_module("envloom.client.learning.minari_dataset")
        return writer.write_dataset(dataset_id, self.episodes, self.faulted, self._spaces, metadata)

    def __repr__(self) -> str:
        mean, low, high = (np.round(x, 3) for x in (self.mean, *self.interval))
        seats = self.seat_returns
        by_seat = "" if seats is None else f"; by seat {np.round(seats.mean(axis=0), 3).tolist()}"
        return (
            f"<Evaluation of {len(self.faulted)} episodes, {self.faulted.sum()} faulted: "
            f"mean {mean}, 95% interval {low} to {high}{by_seat}>"
        )


def summary_of(values: np.ndarray, faulted: np.ndarray) -> TaskSummary:
    low, high = map(_number_or_array, interval_of(values, faulted))
    mean = _number_or_array(values.mean(axis=0))
    return {"mean": mean, "interval": (low, high), "episodes": len(values)}


def values_of(result: Evaluation, key: Any) -> np.ndarray:
    """Each episode's value of an info's key. One that faulted before it gave any has 0 or False."""
    given = np.array([key in info for info in result.infos])
    if len(lacking := np.flatnonzero(~given & ~result.faulted)):
        keys = list(result.infos[lacking[0]])
        has = f"It has {keys!r:.200}." if keys else "It is empty, as under infos=False."
        if given.any():
            has = (
                "Other episodes have it, so give it at every episode's end, as False for a failure."
            )
        raise Refused(f"the last info of episode {lacking[0]} has no key {key!r:.80}. {has}")
    found = [info[key] for info in result.infos if key in info] or [False]
    if len({np.shape(x) for x in found}) > 1 or np.array(found).dtype.kind not in "biuf":
        raise Refused(wrong(f"info[{key!r:.80}]", "numbers or booleans of one shape", found[:5]))
    known = np.array(found)
    values = np.zeros((len(given), *known.shape[1:]), bool if known.dtype == bool else float)
    values[given] = known[: given.sum()]
    return values


def evaluate(
    pool: Pool,
    policy: Policy,
    episodes: Integer,
    *,
    seed: Integer,
    options: Any,
    record: bool,
    video: str | os.PathLike[str] | None,
) -> Evaluation:
    check_pool(pool, "evaluate")
    count = integer(1, MAX_EPISODES)("episodes", episodes)
    first = integer(0, MAX_SEED - count + 1)("seed", seed)
    act, layout = asking(pool, policy, first), core_of(pool).layout
    schedule = Schedule(count, first, options=_pickled_options(pool, options, count))
    recorder = EpisodeRecorder(layout) if boolean("record", record) else None
    with contextlib.ExitStack() as stack:
        videos = None
        if video is not None:
            videos = stack.enter_context(contextlib.closing(EpisodeVideos(pool, video, count)))
        player = EpisodePlayer(pool, schedule, videos, recorder)
        player.play(act)
    seats, agents = map(player.shares.get, ("seat_rewards", "agent.rewards64"))
    tasks = _tasks_of(pool)
    return Evaluation(
        player.returns if seats is None or layout.spec.reward_shape else seats[:, 0].copy(),
        player.lengths,
        player.faulted,
        seats,
        agents,
        videos=tuple(videos.paths) if videos else (),
        infos=tuple(player.infos[k] for k in range(count)),
        tasks=tuple(tasks[env] for env in player.envs.tolist()),
        episodes=tuple(recorder.episodes[k] for k in range(count)) if recorder else (),
        _spaces=(pool.single_observation_space, pool.single_action_space),
    )


def _pickled_options(pool: Pool, options: Any, count: int) -> Callable[[int, int], bytes | None]:
    core, expected = core_of(pool), f"a dict, or a list of {count:,}, one per episode,"
    is_one = options is None or isinstance(options, Mapping)
    if is_one:
        each = pickled_options(options, pool.num_envs)
    elif not isinstance(options, Sequence) or not all(
        x is None or isinstance(x, Mapping) for x in options
    ):
        raise TypeError(wrong("options", expected, options))
    elif len(options) != count:
        raise ValueError(wrong("options", expected, len(options)))
    else:
        each = [None if own is None else dumps_by_value(own) for own in options]
    if core.layout.is_batched and len(set(each)) > 1 and max(map(len, core.transport.shards)) > 1:
        raise Refused("options: a batched env takes one value for all its shard's envs")
    return lambda episode, env: each[env if is_one else episode]


def _tasks_of(pool: Pool) -> list[str]:
    """Each env's task. A lease has no recipe, so its server says."""
    workers = pool.stats()["workers"]
    return [x for each in workers for x in each["tasks"] * (each["num_envs"] // len(each["tasks"]))]


def _number_or_array(values: np.ndarray) -> Any:
    return values if np.ndim(values) else float(values)
