"""A report's env in a private pool of its own, so that a fault comes back the way it first came."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from envloom.client.batch import frame_of
from envloom.client.frames import Frame
from envloom.client.make import open_private
from envloom.client.pool import Pool, core_of
from envloom.diagnosis.replay.anchors import Loading, lacks, recordings_in
from envloom.shared.errors import Refused, ServerGone, SpecMismatch, StartError
from envloom.shared.faults.episode import Episode, Opening, RecordedCall, digest_of
from envloom.shared.faults.panic import Panic
from envloom.shared.faults.reports import Report
from envloom.shared.faults.shown_actions import shown_leaves
from envloom.shared.memory.control import Start
from envloom.shared.memory.layout import digest_dtype
from envloom.shared.options import Options
from envloom.shared.protocol.launch import Launch
from envloom.shared.recipe import Recipe
from envloom.shared.spaces.leaves import assemble
from envloom.shared.state.recording import pack
from envloom.shared.text import one_line


@dataclass(frozen=True)
class Difference:
    """The observation after ``step`` steps (0: the reset's) is not the recorded one."""

    env_id: int
    step: int
    field: str


@dataclass
class Playback:
    """What came of playing an episode once."""

    panic: Panic | None = None
    steps: int = 0  # with the one that faulted
    difference: Difference | None = None
    digests: list[list[int]] = field(default_factory=list)  # [step][leaf], first env
    refused: list[str] = field(default_factory=list)  # recorded calls that the env turned down


def episode_of(report: Report) -> Episode:
    """The report's episode, or the reason why it has none as an error."""
    if report.episode is None:
        raise Refused(f"this report cannot be replayed: {report.cannot_replay}")
    return report.episode


def is_of_a_shard(report: Report) -> bool:
    """Whether the fault was in a call into a batched simulator, with no one env to blame."""
    options, digests = report.options, episode_of(report).digests
    several = options.get("batched") or options.get("num_envs", 1) > 1
    return bool(several or any(each.ndim == 2 for each in digests))


@contextlib.contextmanager
def local_recipe(recipe: Recipe) -> Iterator[Recipe]:
    """The recipe for this machine, with its modules importable here for the while.

    This Python's own path comes first: the report's may lead into another installation.
    """
    original = sys.path[:]
    folders = [*original, *filter(os.path.exists, recipe.path), os.getcwd()]
    sys.path[:] = dict.fromkeys(map(os.path.abspath, folders))
    try:
        cwd = recipe.cwd if os.path.isdir(recipe.cwd) else os.getcwd()
        yield dataclasses.replace(recipe, path=sys.path[:], cwd=cwd)
    finally:
        sys.path[:] = original


def options_of(report: Report, timeout: float | None) -> Options:
    """The run's options, for one worker that stops at a fault. ``timeout`` replaces the run's."""
    known = {field.name for field in dataclasses.fields(Options)}
    options = {name: value for name, value in report.options.items() if name in known}
    options.update(
        num_workers=1, groups=1, batch_size=None, copy=False, memory_limit=None, report_dir=None
    )
    options.update(pin=False)
    # With no budget, a fault is not retried, and its env rests until the next playback.
    options.update(on_fault="restart", fault_budget=0, restore_timeout=0)
    if timeout is not None:
        options.update(step_timeout=timeout, reset_timeout=timeout)
    try:
        return Options(**options)
    except (TypeError, ValueError) as error:
        raise Refused(f"cannot replay with these options: {error}") from None


class EpisodePlayer:
    """Plays episodes from the start that a report records."""

    def __init__(self, report: Report, pool: Pool, loading: Loading) -> None:
        self._report, self._pool, self._core = report, pool, core_of(pool)
        self._panics = self._core.scheduler.faults.collect()
        self._spec = spec = self._core.layout.spec
        self.metadata = spec.metadata
        self._rows = pool.num_envs * (len(spec.agents) or 1)
        self._arrays = [(k, leaf) for k, leaf in enumerate(spec.obs_leaves) if not leaf.opaque]
        self._refuse_other_spaces(episode := episode_of(report))
        try:
            recordings = recordings_in(episode.anchor, loading)
            self.lacked, self._anchor = lacks(recordings_in(episode.anchor)[0]), pack(recordings)
        except Exception as error:  # unpickling raises any type
            raise Refused(f"cannot read the report's anchor: {one_line(repr(error))}") from None

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, report: Report, timeout: float | None, loading: Loading
    ) -> Iterator[EpisodePlayer]:
        """Build the report's env, which runs its code."""
        episode_of(report)
        options = options_of(report, timeout)
        with local_recipe(report.recipe) as recipe:
            launch = Launch(recipe, options, first_env_id=report.panic.env_id, write_reports=False)
            try:
                pool = open_private(launch)
            except (Refused, StartError) as error:
                raise StartError(
                    f"cannot build the report's env {one_line(recipe.name)!r}: {error}\n"
                    "It needs the env's modules: run this in their folder, or set PYTHONPATH."
                ) from None
            with pool:
                yield cls(report, pool, loading)

    def play(self, episode: Episode, watch: Callable[[Pool, int], bool] | None = None) -> Playback:
        """Play up to the first fault, or to the end of the episode or of its actions.

        ``watch`` is called before each step with the count so far, and says whether to take it.
        """
        pool, panic, playback = self._pool, self._report.panic, Playback()
        self._panics.clear()
        one_env = not is_of_a_shard(self._report)
        for item in episode.script(self._spec.action_space, panic.episode_index):
            if isinstance(item, RecordedCall):
                self._apply(item, playback)
            elif isinstance(item, Opening):
                start = Start(resume=(self._anchor, panic.episode_index, panic.episode_seed))
                starts = dict.fromkeys(range(pool.num_envs), start)
                frame = frame_of(self._core.start_episodes(starts))
            else:
                self._compare(frame, episode, playback)
                if watch and not watch(pool, playback.steps):
                    break
                frame = frame_of(pool.step(self._batch_of(item.action)))
                playback.steps += 1
                if one_env and (frame.per_env("terminated")[0] or frame.per_env("truncated")[0]):
                    break
            if self._panics:
                break
        playback.panic = next(iter(self._panics), None)
        return playback

    def plain_actions(self, episode: Episode) -> list[Any]:
        """One env's actions as lists and numbers, in the form of ``Panic.last_action``."""
        each = ([leaf[step] for leaf in episode.actions] for step in range(episode.steps))
        return [shown_leaves(self._spec.action_space, leaves, sys.maxsize) for leaves in each]

    def _apply(self, recorded: RecordedCall, playback: Playback) -> None:
        try:
            self._core.call(dict.fromkeys(range(self._pool.num_envs), recorded.call))
        except ServerGone:
            raise
        except Exception as error:  # the env's own, of any type
            playback.refused.append(f"{recorded.name}: {one_line(repr(error))}")

    def _batch_of(self, action: Any) -> Any:
        """A journalled action as ``Pool.step`` takes it."""
        rows = (
            [value] if leaf.opaque else np.reshape(value, (self._rows, *leaf.shape))
            for leaf in self._spec.action_leaves
            for value in [leaf.pick(action, "action")]
        )
        return assemble(self._spec.action_space, rows)

    def _compare(self, frame: Frame, episode: Episode, playback: Playback) -> None:
        playback.digests.append([])
        for position, (k, leaf) in enumerate(self._arrays):
            rows, dtype = frame.per_env(f"obs.{k}"), digest_dtype(leaf, len(self._spec.agents))
            playback.digests[-1].append(digest_of(rows[0], dtype))
            if playback.difference or position >= len(episode.digests):
                continue
            for env, recorded in enumerate(np.ravel(episode.digests[position][playback.steps])):
                if digest_of(rows[env], dtype) != int(recorded):
                    env_id = self._report.panic.env_id + env
                    playback.difference = Difference(env_id, playback.steps, leaf.label("obs"))
                    break

    def _refuse_other_spaces(self, episode: Episode) -> None:
        def size(values: np.ndarray | list[bytes]) -> tuple[str, int] | None:
            if isinstance(values, list):
                return None
            return values.dtype.name, int(np.prod(values.shape[1:]))

        wanted = [
            None if leaf.opaque else (leaf.dtype.name, self._rows * int(np.prod(leaf.shape)))
            for leaf in self._spec.action_leaves
        ]
        if episode.steps and wanted != list(map(size, episode.actions)):
            raise SpecMismatch(
                "the report's actions do not fit the env's action space, which is now "
                f"{self._spec.action_space}"
            )
