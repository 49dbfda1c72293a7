"""Playing an exact number of seeded episodes.

Each round resets the envs that are due, asks the policy, and steps the envs that have an episode.
Nothing in it depends on timing, and what an autoreset begins is never played.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envloom.client.batch import Batch, IfAny, frame_of
from envloom.client.core.rollouts.draws import Draws
from envloom.client.core.rollouts.outputs import actions_and_extras
from envloom.client.frames import Frame
from envloom.client.learning.episode_videos import MOST_AT_ONCE, EpisodeVideos
from envloom.client.learning.intervals import mean_and_margin
from envloom.client.pool import Pool, core_of
from envloom.shared.checks import Integer, integer, wrong
from envloom.shared.errors import Refused, UsageError
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import Start
from envloom.shared.memory.fields import Lifetime, Phase
from envloom.shared.options import MAX_SEED
from envloom.shared.spaces.actions import read_actions
from envloom.shared.spaces.leaves import assemble

Policy = Callable[[Batch, np.random.Generator], Any]
_MAX_EPISODES = 10**8
_SECONDS_PER_DRAW = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """What ``Pool.evaluate`` found. Entry ``k`` is of the episode with the seed ``seed + k``.

    Attributes:
        returns: ``[episodes]``, or ``[episodes, k]`` for rewards that are vectors.
        lengths: Steps.
        faulted: A fault ended the episode, whose return and length go only that far.
        seat_returns: ``[episodes, seats]`` in a turn-based game, or else None.
        agent_returns: ``[episodes, agents]`` for simultaneous agents, or else None.
        videos: Each episode's file, or None where it has none. Empty unless asked for.
    """

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    faulted: NDArray[np.bool_]
    seat_returns: IfAny[np.float64] = None
    agent_returns: IfAny[np.float64] = None
    videos: tuple[Path | None, ...] = ()

    @property
    def mean(self) -> float | Any:
        """The mean return of the whole episodes, per component; NaN if there are none."""
        return _number_or_array(mean_and_margin(self.returns[~self.faulted])[0])

    @property
    def interval(self) -> tuple[float | Any, float | Any]:
        """The low and high ends of Student's 95% interval for ``mean``."""
        mean, margin = mean_and_margin(self.returns[~self.faulted])
        return _number_or_array(mean - margin), _number_or_array(mean + margin)

    def __repr__(self) -> str:
        mean, low, high = (np.round(x, 3) for x in (self.mean, *self.interval))
        return (
            f"<Evaluation of {len(self.faulted)} episodes, {self.faulted.sum()} faulted: "
            f"mean {mean}, 95% interval {low} to {high}>"
        )


def evaluate(
    pool: Pool,
    policy: Policy,
    episodes: Integer,
    *,
    seed: Integer = 0,
    video: str | os.PathLike[str] | None = None,
) -> Evaluation:
    core = core_of(pool)
    core.check_open()
    if not callable(policy):
        raise TypeError(wrong("policy", "a callable that takes (batch, rng)", policy))
    count = integer(1, _MAX_EPISODES)("episodes", episodes)
    first = integer(0, MAX_SEED - count + 1)("seed", seed)
    if core.layout.spec.autoreset and max(map(len, core.transport.shards)) > 1:
        raise Refused(
            "evaluate needs each episode to depend on its own seed alone, and the envs of a "
            "Gymnasium vector env may share a generator. Make the pool without batched=True."
        )
    with contextlib.ExitStack() as stack:
        videos = None
        if video is not None:
            videos = stack.enter_context(contextlib.closing(EpisodeVideos(pool, video, count)))
        stack.enter_context(core.scheduler.faults.contained())
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.no_grad())
        show = stack.enter_context(_progress(count))
        run = _Run(pool, count, first, videos)
        while run.finished < count:
            run.play_round(policy)
            show(run.finished)
    return run.result()


class _Run:
    """Envs are named by their positions in the pool.

    Episode ``k`` is for env ``k % num_envs``. Giving it to the first that is free would favour
    the envs with short episodes, in a pool whose envs differ.
    """

    def __init__(self, pool: Pool, count: int, seed: int, videos: EpisodeVideos | None) -> None:
        self._pool, self._core, self._seed, self._videos = pool, core_of(pool), seed, videos
        layout, size = self._core.layout, pool.num_envs
        self._steps_all = layout.is_batched and not layout.spec.autoreset  # an engine's games
        self._queues = {env: deque(range(env, count, size)) for env in range(size)}
        self._orphans: deque[int] = deque()  # the episodes of envs that have retired
        self._waiting = deque(range(size))  # envs that may have an episode to begin
        self._playing: dict[int, int] = {}  # each env's episode
        self._batch: Batch | None = None
        self._draws, self._rounds = Draws(seed, 0), itertools.count()
        self.finished = 0

        fields = layout.slot_fields
        self._returns = np.zeros((count, *layout.spec.reward_shape))
        self._lengths, self._faulted = np.zeros(count, np.int64), np.zeros(count, bool)
        self._shares: dict[str, np.ndarray] = {}  # of each episode's return, by the rewards' field
        if layout.spec.seats:
            self._shares["seat_rewards"] = np.zeros((count, *fields["seat_rewards"].shape))
        if layout.spec.agents:
            shape = count, len(layout.spec.agents)
            self._shares["agent.rewards64"] = np.zeros(shape)

    def result(self) -> Evaluation:
        seats, agents = map(self._shares.get, ("seat_rewards", "agent.rewards64"))
        videos = tuple(self._videos.paths) if self._videos else ()
        return Evaluation(self._returns, self._lengths, self._faulted, seats, agents, videos)

    def play_round(self, policy: Policy) -> None:
        batch = self._batch = self._begin_episodes()
        if not self._playing:
            return
        if self._videos:
            self._videos.add_frames(self._playing)
        given = self._draws.call(policy, batch, next(self._rounds))
        actions, _ = actions_and_extras(self._pool.single_action_space, given)
        self._batch = self._step(actions, frame_of(batch))
        self._count_step(frame_of(self._batch))

    def _begin_episodes(self) -> Batch:
        before, begun = self._batch, self._deal()
        starts = {env: Start(self._seed + k, self._seed + k) for env, k in begun.items()}
        core = self._core
        if before is None:  # of all envs, which also drops a step that is under way
            starts = dict.fromkeys(range(self._pool.num_envs), Start(self._seed)) | starts
        elif self._steps_all and core.layout.options.autoreset == "disabled":
            resting = np.isin(frame_of(before).per_env("phase"), (Phase.ENDED, Phase.BROKEN))
            starts = dict.fromkeys(np.flatnonzero(resting).tolist(), Start()) | starts
        if before is not None and not starts:
            return before
        # Every worker is asked, so that a ready-first pool gives all rows too.
        requests = core.addresses.by_worker(starts, everyone=True)
        batch = core.begin().reset(requests, whole=before is None)
        frame = frame_of(batch)
        self._playing |= begun
        statuses, phases = frame.per_env("engine_status"), frame.per_env("phase")
        for env in [env for env in self._playing if statuses[env] or phases[env] > Phase.FRESH]:
            if statuses[env] == Status.RETIRED:  # already, so this episode was not tried
                self._queues[env].appendleft(self._playing.pop(env))
                self._retire(env)
            else:  # the pool has gone on with another seed, if at all
                self._end(env, frame, whole=False)
        return batch if before is None else _with_last_step(frame, frame_of(before), list(starts))

    def _deal(self) -> dict[int, int]:
        room = MOST_AT_ONCE - len(self._playing) if self._videos else self._pool.num_envs
        begun: dict[int, int] = {}
        while self._waiting and len(begun) < room:
            env = self._waiting.popleft()
            if queue := self._queues[env] or self._orphans:
                begun[env] = queue.popleft()
        if not (begun or self._playing):
            raise UsageError(
                f"every env has retired, with {len(self._orphans):,} of {len(self._faulted):,} "
                "episodes still to play. Evaluate on a pool with on_fault='restart'."
            )
        return begun

    def _step(self, actions: Any, frame: Frame) -> Batch:
        pool, spec, synchronous = self._pool, frame.layout.spec, self._core.scheduler.synchronous
        if self._steps_all or len(self._playing) == pool.num_envs:
            return pool.step(actions, None if synchronous else pool.env_ids)
        envs, width = sorted(self._playing), len(spec.agents) or 1
        rows = (np.array(envs)[:, None] * width + np.arange(width)).ravel()
        needed = np.zeros(frame.num_rows, bool)
        needed[rows] = frame.per_row("needs_action")[rows] if spec.agents else True
        columns = read_actions(spec, actions, pool.env_ids, needed)
        parts = (
            [column[row] for row in rows] if leaf.opaque else column[rows]
            for leaf, column in zip(spec.action_leaves, columns, strict=True)
        )
        return pool.step(assemble(spec.action_space, parts), [pool.env_ids[env] for env in envs])

    def _count_step(self, frame: Frame) -> None:
        field = frame.per_env
        envs, episodes = np.array(list(self._playing)), np.array(list(self._playing.values()))
        prefix = "vector." if frame.layout.spec.reward_shape else ""
        self._returns[episodes] = field(f"{prefix}episode_return")[envs]
        self._lengths[episodes] = field("episode_length")[envs]
        for name, totals in self._shares.items():
            totals[episodes] += field(name)[envs]
        # Not the status: a fault in the autoreset after a last step spoils no episode of ours.
        valid = field("valid")
        ended = envs[(field("terminated") | field("truncated") | ~valid)[envs]].tolist()
        if self._videos:
            self._videos.check_frames(~valid)
            shown = [env for env in ended if field("phase")[env] == Phase.ENDED]
            self._videos.add_last_frames({env: self._playing[env] for env in shown})
        for env in ended:
            self._end(env, frame, whole=bool(valid[env]))

    def _end(self, env: int, frame: Frame, *, whole: bool) -> None:
        episode = self._playing.pop(env)
        self._faulted[episode] = not whole
        self.finished += 1
        if self._videos:
            self._videos.finish(episode)
        if self._has_retired(env, frame):
            self._retire(env)
        else:
            self._waiting.append(env)

    def _has_retired(self, env: int, frame: Frame) -> bool:
        """For good. One that is past its fault budget comes back with its next reset."""
        retires = frame.layout.options.on_fault == "retire"
        return retires and frame.per_env("phase")[env] == Phase.RETIRED

    def _retire(self, env: int) -> None:
        self._orphans += self._queues.pop(env)
        busy = {*self._playing, *self._waiting}
        self._waiting += [other for other in self._queues if other not in busy]


def _with_last_step(frame: Frame, before: Frame, reset: list[int]) -> Batch:
    """A partial reset does not repeat the others' infos and events, which a policy may read."""
    whole = frame.copy()
    whole.infos["step_infos"] = before.info_blobs("step_infos")
    others = np.setdiff1d(np.arange(frame.size), reset)
    for name, field in frame.layout.slot_fields.items():
        if field.lifetime is Lifetime.BATCH:
            source, target = before.per_env(name), whole.arrays[name]
            for rows in others.tolist() if isinstance(target, list) else (others,):
                target[rows] = source[rows]
    return Batch(whole)


@contextlib.contextmanager
def _progress(episodes: int) -> Iterator[Callable[[int], None]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda finished: None
        return
    from rich import console, progress

    columns = "evaluating", progress.BarColumn(), progress.MofNCompleteColumn(), "episodes"
    with progress.Progress(
        *columns,
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,  # a thread would make a later fork unsafe
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task, drawn = bar.add_task("", total=episodes), time.monotonic()

        def show(finished: int) -> None:
            nonlocal drawn
            if finished == episodes or time.monotonic() - drawn >= _SECONDS_PER_DRAW:
                drawn = time.monotonic()
                bar.update(task, completed=finished, refresh=True)

        yield show


def _number_or_array(values: np.ndarray) -> Any:
    return values if np.ndim(values) else float(values)
