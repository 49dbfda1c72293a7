"""Playing an exact number of seeded episodes.

Each round resets the envs that are due, asks the policy, and steps the envs that have an episode.
Nothing in it depends on timing, and what an autoreset begins is never played.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from envloom.client.batch import Batch, frame_of
from envloom.client.core.rollouts.draws import Draws
from envloom.client.core.rollouts.outputs import actions_and_extras
from envloom.client.frames import Frame
from envloom.client.learning.episode_recorder import EpisodeRecorder
from envloom.client.learning.episode_videos import MOST_AT_ONCE, EpisodeVideos
from envloom.client.pool import Pool, core_of
from envloom.shared.checks import wrong
from envloom.shared.errors import Refused, UsageError
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import Start
from envloom.shared.memory.fields import Lifetime, Phase
from envloom.shared.spaces.actions import read_actions
from envloom.shared.spaces.leaves import assemble

Policy = Callable[[Batch, np.random.Generator], Any]
MAX_EPISODES = 10**8
_MOST_LOSSES = 5  # of one episode while no other finishes; then it counts as faulted
_SECONDS_PER_DRAW = 0.1


@dataclass(frozen=True)
class Schedule:
    """The episodes to play. ``repeats`` of them in a row have the same seed."""

    count: int
    first_seed: int
    repeats: int = 1
    options: Callable[[int, int], bytes | None] = lambda episode, env: None  # pickled

    def start(self, episode: int, env: int) -> Start:
        seed = self.first_seed + episode // self.repeats
        return Start(seed, seed, self.options(episode, env))


def check_pool(pool: Pool, method: str) -> None:
    core = core_of(pool)
    core.check_open()
    if core.layout.spec.saves_as_one and max(map(len, core.transport.shards)) > 1:
        raise Refused(
            f"{method} needs each episode to depend on its own seed alone, and the envs of a "
            "Gymnasium vector env may share a generator. Make the pool without batched=True."
        )


def asking(pool: Pool, policy: Policy, seed: int, number: int = 0) -> Callable[[Batch], Any]:
    """A function from each round's batch to the policy's actions, with draws that repeat."""
    if not callable(policy):
        raise TypeError(wrong("policy", "a callable that takes (batch, rng)", policy))
    draws, rounds, space = Draws(seed, number), itertools.count(), pool.single_action_space
    return lambda batch: actions_and_extras(space, draws.call(policy, batch, next(rounds)))[0]


class EpisodePlayer:
    """Plays a schedule, and keeps what each episode came to. Envs are positions in the pool.

    Episode ``k`` is for env ``k % num_envs``. Giving it to the first that is free would favour
    the envs with short episodes, in a pool whose envs differ.
    """

    def __init__(
        self,
        pool: Pool,
        schedule: Schedule,
        videos: EpisodeVideos | None = None,
        recorder: EpisodeRecorder | None = None,
    ) -> None:
        self._pool, self._core, self._schedule = pool, core_of(pool), schedule
        self._videos, self._recorder = videos, recorder
        layout, size, count = self._core.layout, pool.num_envs, schedule.count
        self._steps_all = layout.is_batched and not layout.spec.saves_as_one
        self._queues = {env: deque(range(env, count, size)) for env in range(size)}
        self._orphans: deque[int] = deque()  # the episodes of envs that have retired
        self._waiting = deque(range(size))  # envs that may have an episode to begin
        self._losses: Counter[int] = Counter()  # by episode, since any episode last finished
        self._batch: Batch | None = None
        self._finished = 0
        self.playing: dict[int, int] = {}  # each env's episode

        self.returns = np.zeros((count, *layout.spec.reward_shape))
        self.lengths, self.faulted = np.zeros(count, np.int64), np.zeros(count, bool)
        self.envs = np.zeros(count, np.intp)
        self.infos: dict[int, dict[Any, Any]] = {}
        self.shares: dict[str, np.ndarray] = {}  # of each episode's return, by the rewards' field
        if layout.spec.seats:
            self.shares["seat_rewards"] = np.zeros((count, layout.spec.seats))
        if layout.spec.agents:
            self.shares["agent.rewards64"] = np.zeros((count, len(layout.spec.agents)))

    def play(self, act: Callable[[Batch], Any]) -> None:
        self._core.set_next_seed_aside()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._core.scheduler.faults.contained())
            if torch := sys.modules.get("torch"):
                stack.enter_context(torch.no_grad())
            show = stack.enter_context(_progress(self._schedule.count))
            while self._finished < self._schedule.count:
                self._play_round(act)
                show(self._finished)

    def _play_round(self, act: Callable[[Batch], Any]) -> None:
        batch = self._batch = self._begin_episodes()
        if not self.playing:
            return
        if self._videos:
            self._videos.add_frames(self.playing)
        self._batch = self._step(act(batch), frame_of(batch))
        self._count_step(frame_of(batch), frame_of(self._batch))

    def _begin_episodes(self) -> Batch:
        before, begun = self._batch, self._deal()
        starts = {env: self._schedule.start(k, env) for env, k in begun.items()}
        core = self._core
        if before is None:  # of all envs, which also drops a step that is under way
            idle = (env for env in range(self._pool.num_envs) if env not in starts)
            starts = {env: self._schedule.start(0, env) for env in idle} | starts
        elif self._steps_all and core.layout.options.autoreset == "disabled":
            resting = np.isin(frame_of(before).per_env("phase"), (Phase.ENDED, Phase.BROKEN))
            starts = dict.fromkeys(np.flatnonzero(resting).tolist(), Start()) | starts
        if before is not None and not starts:
            return before
        # Every worker is asked, so that a ready-first pool gives all rows too.
        requests = core.addresses.by_worker(starts, everyone=True)
        batch = core.begin().reset(requests, whole=before is None)
        frame = frame_of(batch)
        self.playing |= begun
        if self._recorder:
            self._recorder.begin(frame, begun)
        statuses, phases = frame.per_env("engine_status"), frame.per_env("phase")
        for env in [env for env in self.playing if statuses[env] or phases[env] > Phase.FRESH]:
            if statuses[env] == Status.RETIRED:  # already, so this episode was not tried
                self._queues[env].appendleft(self.playing.pop(env))
                self._retire(env)
            else:  # the pool has gone on with another seed, if at all
                self._end(env, frame, {}, whole=False)
        return batch if before is None else _with_last_step(frame, frame_of(before), list(starts))

    def _deal(self) -> dict[int, int]:
        room = MOST_AT_ONCE - len(self.playing) if self._videos else self._pool.num_envs
        begun: dict[int, int] = {}
        while self._waiting and len(begun) < room:
            env = self._waiting.popleft()
            if queue := self._queues[env] or self._orphans:
                begun[env] = queue.popleft()
        if not (begun or self.playing):
            raise UsageError(
                f"every env has retired, with {len(self._orphans):,} of {len(self.faulted):,} "
                "episodes still to play. Evaluate on a pool with on_fault='restart'."
            )
        return begun

    def _step(self, actions: Any, frame: Frame) -> Batch:
        pool, spec, synchronous = self._pool, frame.layout.spec, self._core.scheduler.synchronous
        if self._steps_all or len(self.playing) == pool.num_envs:
            return pool.step(actions, None if synchronous else pool.env_ids)
        envs, width = sorted(self.playing), len(spec.agents) or 1
        rows = (np.array(envs)[:, None] * width + np.arange(width)).ravel()
        needed = np.zeros(frame.num_rows, bool)
        needed[rows] = frame.per_row("needs_action")[rows] if spec.agents else True
        columns = read_actions(spec, actions, pool.env_ids, needed)
        parts = (
            [column[row] for row in rows] if leaf.opaque else column[rows]
            for leaf, column in zip(spec.action_leaves, columns, strict=True)
        )
        return pool.step(assemble(spec.action_space, parts), [pool.env_ids[env] for env in envs])

    def _count_step(self, before: Frame, frame: Frame) -> None:
        field = frame.per_env
        envs, episodes = np.array(list(self.playing)), np.array(list(self.playing.values()))
        prefix = "vector." if frame.layout.spec.reward_shape else ""
        self.returns[episodes] = field(f"{prefix}episode_return")[envs]
        self.lengths[episodes] = field("episode_length")[envs]
        for name, totals in self.shares.items():
            totals[episodes] += field(name)[envs]
        # Not the status: a fault in the autoreset after a last step spoils no episode of ours.
        valid = field("valid")
        ended = envs[(field("terminated") | field("truncated") | ~valid)[envs]].tolist()
        if self._recorder:
            self._recorder.add_step(frame, {x: k for x, k in self.playing.items() if valid[x]})
        if self._videos:
            self._videos.check_frames(~valid)
            shown = [env for env in ended if field("phase")[env] == Phase.ENDED]
            self._videos.add_last_frames({env: self.playing[env] for env in shown})
        for env in ended:
            last = frame if valid[env] else before
            is_fresh = last is before and before.per_env("phase")[env] == Phase.FRESH
            infos = last.env_infos("reset_infos" if is_fresh else "step_infos")
            self._end(env, frame, infos.get(env, {}), whole=bool(valid[env]))

    def _end(self, env: int, frame: Frame, info: dict[Any, Any], *, whole: bool) -> None:
        episode = self.playing.pop(env)
        is_lost = not whole and frame.per_env("engine_status")[env] == Status.COLLATERAL
        if is_lost and self._losses[episode] < _MOST_LOSSES:
            self._play_again(episode, env)
        else:
            agents = self._pool.agents
            self.infos[episode] = {agents[k]: x for k, x in info.items()} if agents else info
            self.faulted[episode], self.envs[episode] = not whole, env
            self._finished += 1
            if not is_lost:
                self._losses.clear()
            if self._videos:
                self._videos.finish(episode)
            if self._recorder:
                self._recorder.finish(episode, self._schedule.start(episode, env).seed or 0)
        if self._has_retired(env, frame):
            self._retire(env)
        else:
            self._waiting.append(env)

    def _play_again(self, episode: int, env: int) -> None:
        """It was lost to a death that was none of its doing."""
        self._losses[episode] += 1
        self._queues[env].append(episode)
        for totals in self.returns, self.lengths, *self.shares.values():
            totals[episode] = 0
        if self._videos:
            self._videos.discard(episode)

    def _has_retired(self, env: int, frame: Frame) -> bool:
        """For good. One that is past its fault budget comes back with its next reset."""
        retires = frame.layout.options.on_fault == "retire"
        return retires and frame.per_env("phase")[env] == Phase.RETIRED

    def _retire(self, env: int) -> None:
        self._orphans += self._queues.pop(env)
        busy = {*self.playing, *self._waiting}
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
