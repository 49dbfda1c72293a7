"""Whether an env is true to its spaces, deterministic and replayable, and what to change if not.

    first run    seeded reset, random steps, onward reset, random steps
    second run   the same seeds and actions, in other processes with other neighbours
    third run    new envs, which begin at the onward reset from its anchors, as a replay does
    fourth run   the first again, with its worker killed on the way

The onward reset takes no seed, so it begins a later episode even of an env that never ends one.
"""

import dataclasses
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from envloom.client.batch import Batch, frame_of
from envloom.client.core.local import LocalTransport
from envloom.client.learning.sampling import RandomPolicy
from envloom.client.make import open_private
from envloom.client.pool import Pool, core_of
from envloom.diagnosis.check import probes
from envloom.diagnosis.check.recovery import Killing, Recovery
from envloom.diagnosis.check.traces import Divergence, Stretch, first_divergence, moment_of
from envloom.diagnosis.replay.anchors import lacks, recordings_in
from envloom.diagnosis.replay.player import local_recipe
from envloom.server.instances.builder import WEISS
from envloom.server.slots.journal import Journal
from envloom.server.slots.recordings import recordings_of
from envloom.server.slots.rows import Rows
from envloom.shared.errors import ServerGone
from envloom.shared.faults.panic import Panic, explain
from envloom.shared.faults.status import DEATHS, Status
from envloom.shared.memory.control import Start
from envloom.shared.protocol.launch import Launch
from envloom.shared.spaces.leaves import assemble
from envloom.shared.state.recording import NotRecorded
from envloom.shared.text import one_line

_MOST_WORKERS = 8

_USE_NP_RANDOM = (
    "Call super().reset(seed=seed) first in reset(), and draw every random number from "
    "self.np_random."
)
_OTHER_SOURCES = (
    "Look for an unseeded generator, the clock, threads, the order of a set of strings, or state "
    "that envs share in a class or a module."
)
_OUTLIVES = (
    "Something outlives an episode where a captured state does not reach: in a module or a class, "
    "in C, in another process, or in an attribute that is left out. Keep it in a plain attribute, "
    "set it anew in reset(), or give that layer snapshot() -> bytes and restore(bytes)."
)
_LOST = (
    "Until then its faults may not replay, and without a standby it is COLLATERAL when its worker "
    "dies."
)


@dataclass(frozen=True)
class Finding:
    """The answer to one question. ``ok`` is None if an earlier trouble kept it from being asked."""

    ok: bool | None
    detail: str
    advice: str | None = None
    divergence: Divergence | None = None


@dataclass(frozen=True)
class Checkup:
    findings: dict[str, Finding]  # runs, spaces, deterministic, replayable
    warnings: list[str]  # Gymnasium's, which fail nothing
    recovery: Recovery | None  # which fails nothing either; None if a fault came first

    @property
    def ok(self) -> bool:
        return all(finding.ok for finding in self.findings.values())


def check(launch: Launch, steps: int) -> Checkup:
    """Run the four runs, with ``steps`` steps after each reset. With no seed it uses 0."""
    launch = _with(launch, fingerprint_every=1, on_fault="restart", fault_budget=0, copy=False)
    with open_private(_with(launch, num_workers=launch.options.num_workers or 1)) as pool:
        first = _FirstRun(pool, launch, steps)
    deterministic = _check_determinism(launch, first)
    findings = {
        "runs": first.runs,
        "spaces": first.spaces,
        "deterministic": deterministic,
        "replayable": _check_replay(launch, first, deterministic),
    }
    return Checkup(findings, first.warnings, _check_recovery(launch, first, deterministic))


def _with(launch: Launch, **options: Any) -> Launch:
    return dataclasses.replace(launch, options=dataclasses.replace(launch.options, **options))


def _is_batched(launch: Launch) -> bool:
    return launch.options.batched or (launch.recipe.name == WEISS and not launch.recipe.makers)


class _FirstRun:
    """Random legal play, up to the first fault after each of the two resets."""

    def __init__(self, pool: Pool, launch: Launch, steps: int) -> None:
        self._pool, self._steps = pool, steps
        self._panics = core_of(pool).scheduler.faults.collect()
        self.seed = launch.options.seed or 0
        self._policy = RandomPolicy(pool.single_action_space, self.seed)
        self._stray: str | None = None
        self._stuck: str | None = None
        self._seen = 0
        self.later: Stretch | None = None
        self.starts: dict[int, Start] = {}
        self.unjournalled: str | None = None

        before = self._ask(probes.global_generators) or {}
        self.early = self._play(pool.reset(seed=self.seed))
        if not self._worker_died():
            batch = pool.reset()
            if not batch.engine_status.any():
                self._take_anchors(batched=_is_batched(launch))
                self.later = self._play(batch)
        after = {} if self._worker_died() else self._ask(probes.global_generators) or {}
        self.global_generators = [name for name in after if before.get(name) != after[name]]
        self.runs, self.spaces = self._judge_running(), self._judge_spaces()
        self.warnings: list[str] = []
        self.ignored_its_seed = False
        if self.early.moments and not self._worker_died():
            self.ignored_its_seed = bool(self._ask(probes.ignored_its_seed, self.seed))
            actions = self._first_action()
            self.warnings = self._ask(probes.gymnasium_warnings, self.seed, actions) or []

    def _ask(self, probe: Callable[..., object], *args: object) -> Any:
        """Of the first env. A probe only explains a finding, so its failure is not one."""
        try:
            return core_of(self._pool).call_each("query", probe.__name__, (probe, args), [0])[0]
        except ServerGone:
            raise
        except Exception:
            return None

    def _worker_died(self) -> bool:
        return any(panic.code in DEATHS for panic in self._panics)

    def _first_action(self) -> list[Any]:
        """The first env's first action, if it took one without a fault."""
        spec = core_of(self._pool).layout.spec
        if self._panics or not self.early.actions:
            return []
        rows = (leaf.pick(self.early.actions[0], "actions") for leaf in spec.action_leaves)
        return [assemble(spec.action_space, [row[0] for row in rows])]

    def _play(self, batch: Batch) -> Stretch:
        stretch = Stretch()
        # A death's effect on the other envs depends on the sharding, so it ends the comparison.
        while not self._worker_died():
            stretch.moments.append(moment_of(frame_of(batch)))
            if batch.engine_status.any():
                break
            self._look_for_strays(batch, len(stretch.actions))
            if len(stretch.actions) == self._steps:
                break
            try:
                stretch.actions.append(self._policy(batch))
            except ValueError as error:
                self._stuck = f"no action could be drawn for step {len(stretch.moments)}: {error}"
                break
            batch = self._pool.step(stretch.actions[-1])
        return stretch

    def _look_for_strays(self, batch: Batch, step: int) -> None:
        frame, spec = frame_of(batch), core_of(self._pool).layout.spec
        present = np.ones(len(batch), bool) if batch.needs_action is None else batch.needs_action
        shown = {"obs": present}
        if frame.layout.same_step and not spec.agents:
            shown["final_obs"] = batch.terminated | batch.truncated
        self._seen += sum(int(rows.sum()) for rows in shown.values())
        for name, rows in shown.items():
            for k, leaf in enumerate(spec.obs_leaves):
                space = leaf.pick(spec.observation_space, "space")
                for row in np.flatnonzero(rows).tolist() if self._stray is None else ():
                    value = frame.per_row(f"{name}.{k}")[row]
                    value = pickle.loads(value) if leaf.opaque else value
                    if not _holds(space, value, allow_nan=frame.layout.options.allow_nan):
                        self._stray = (
                            f"env {batch.env_id[row]}, step {step}, field {leaf.label(name)}: "
                            f"{one_line(str(value))} is outside {one_line(str(space))}"
                        )
                        return

    def _take_anchors(self, *, batched: bool) -> None:
        transport = cast(LocalTransport, core_of(self._pool).transport)
        try:
            for worker, shard in enumerate(transport.shards):
                rows = Rows(transport.buffers, transport.slot(worker), worker)
                reader = recordings_of(Journal(transport.buffers, worker), transport.buffers.layout)
                whole = reader.report_of_shard(rows, [], False) if batched else None
                for i, env in enumerate(shard):
                    anchor = (whole or reader.report(rows, i, [], False)).anchor
                    resume = anchor, rows.episode_index[i], rows.episode_seed[i]
                    self.starts[env] = Start(base=self.seed, resume=resume)
        except NotRecorded as error:
            self.unjournalled = str(error)

    def _judge_running(self) -> Finding:
        if panic := self._first_panic(bad_output=False):
            return Finding(False, explain(panic))
        if self._stuck:
            advice = "End the episode, or allow an action such as a pass."
            return Finding(False, self._stuck, advice)
        steps = len(self.early.actions) + len(self.later.actions if self.later else ())
        return Finding(True, f"{steps:,} random steps of {self._pool.num_envs} env(s)")

    def _judge_spaces(self) -> Finding:
        if panic := self._first_panic(bad_output=True):
            advice = "Return what the spaces declare, and a finite reward."
            return Finding(False, explain(panic), advice)
        if self._stray:
            advice = "Clip the observation, or widen observation_space."
            return Finding(False, self._stray, advice)
        if not self._seen:
            return Finding(None, "the env gave no observation")
        return Finding(True, f"{self._seen:,} observations were within observation_space")

    def _first_panic(self, *, bad_output: bool) -> Panic | None:
        return next((x for x in self._panics if (x.code == Status.BAD_OUTPUT) == bad_output), None)


def _holds(space: Any, value: Any, *, allow_nan: bool) -> bool:
    if isinstance(value, np.generic):
        value = np.asarray(value)
    if allow_nan and isinstance(value, np.ndarray) and value.dtype.kind == "f":
        value = np.where(np.isnan(value), space.low, value)
    return bool(space.contains(value))


def _open_again(launch: Launch, run: int) -> Pool:
    """The pool's seed sets the global generators, which must not agree just because of it."""
    options = launch.options
    workers = 1 if _is_batched(launch) else min(options.num_envs, _MOST_WORKERS)
    seed = (options.seed or 0) ^ run
    launch = _with(launch, num_workers=options.num_workers or workers, seed=seed)
    pool = open_private(dataclasses.replace(launch, write_reports=False))
    core_of(pool).scheduler.faults.collect()
    return pool


def _follow(pool: Pool, batch: Batch, stretch: Stretch, first_step: int = 0) -> Divergence | None:
    for step, moment in enumerate(stretch.moments):
        if step:
            batch = pool.step(stretch.actions[step - 1])
        if found := first_divergence(moment, moment_of(frame_of(batch)), first_step + step):
            return found
    return None


def _check_determinism(launch: Launch, first: _FirstRun) -> Finding:
    if not first.early.actions and not first.later:
        return Finding(None, "the env took no step")
    with _open_again(launch, 1) as pool:
        found = _follow(pool, pool.reset(seed=first.seed), first.early)
        if found is None and first.later:
            found = _follow(pool, pool.reset(), first.later, len(first.early.moments))
    if found is None:
        return Finding(True, "a second run with the same seeds and actions was identical")
    if first.global_generators:
        cause = f"It draws from the global {' and '.join(first.global_generators)}."
    elif first.ignored_its_seed:
        cause = "Its reset() does not seed np_random."
    else:
        cause = _OTHER_SOURCES
    detail = f"two runs with the same seeds and actions first differ at {found}"
    return Finding(False, detail, f"{cause} {_USE_NP_RANDOM} {_LOST}", found)


def _check_replay(launch: Launch, first: _FirstRun, deterministic: Finding) -> Finding:
    if deterministic.ok is False:
        return Finding(False, "it is not deterministic")
    if first.later is None:
        return Finding(None, "a fault came before a later episode could be tried")
    if first.unjournalled:
        return Finding(False, first.unjournalled)
    with _open_again(launch, 2) as pool:
        found = _follow(pool, core_of(pool).start_episodes(first.starts), first.later)
    if found is None:
        return Finding(True, "new envs repeated a later episode from the journal")
    detail = f"new envs that begin a later episode from the journal first differ at {found}"
    return Finding(False, detail, f"{_OUTLIVES} {_LOST}", found)


def _check_recovery(launch: Launch, first: _FirstRun, deterministic: Finding) -> Recovery | None:
    """With the first run's seed and workers, so that even the global generators agree."""
    if first.later is None:
        return None
    lacked = None
    if not first.unjournalled and (resume := first.starts[0].resume):
        with local_recipe(launch.recipe):
            lacked = lacks(recordings_in(resume[0])[0])
    launch = _with(launch, num_workers=launch.options.num_workers or 1)
    with open_private(dataclasses.replace(launch, write_reports=False)) as pool:
        core_of(pool).scheduler.faults.collect()
        killing = Killing(pool, first.seed, bool(deterministic.ok))
        return killing.run([first.early, first.later], lacked)
