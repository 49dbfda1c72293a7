"""Whether an env is true to its spaces, deterministic and replayable, and what to change if not.

    first run    seeded reset, random steps, onward reset, random steps
    second run   the same seeds and actions, in other processes with other neighbours
    third run    new envs, which begin at the onward reset from its anchors, as a replay does
    fourth run   the first again, with its worker killed on the way
    then         states go from one pool to another, as the options are and by replay

The onward reset takes no seed, so it begins a later episode even of an env that never ends one.
"""

import dataclasses
import functools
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
from envloom.diagnosis.check.outside import Outside, touches
from envloom.diagnosis.check.recovery import Killing, Recovery
from envloom.diagnosis.check.states import States, check_states
from envloom.diagnosis.check.traces import Finding, Stopped, Stretch, follow, moment_of, play
from envloom.diagnosis.replay.anchors import lacks, recordings_in
from envloom.diagnosis.replay.player import local_recipe
from envloom.server.instances.builder import WEISS
from envloom.server.slots.journal import Journal
from envloom.server.slots.recordings import recordings_of
from envloom.server.slots.rows import Rows
from envloom.shared.errors import ServerGone
from envloom.shared.faults.episode import NotRecorded
from envloom.shared.faults.panic import Panic, explain
from envloom.shared.faults.status import DEATHS, Status
from envloom.shared.memory.control import Start
from envloom.shared.protocol.launch import Launch
from envloom.shared.spaces.leaves import assemble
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
_ISOLATE = (
    "Its envs disturb each other in one process, through what they share in a class, a module or "
    "a library. Pass isolate=True, under which two runs were identical."
)
_ALONE = (
    "under isolate=True it needs no standby: a worker's death can cost only its own env's episode"
)
_LOST = (
    "Until then its faults may not replay, and without a standby it is COLLATERAL when its worker "
    "dies."
)


@dataclass(frozen=True)
class Checkup:
    findings: dict[str, Finding]  # runs, spaces, deterministic, replayable
    warnings: list[str]  # Gymnasium's, which fail nothing
    recovery: Recovery | None  # which fails nothing either; None if a fault came first
    outside: Outside | None  # nor do these
    states: States | None
    options: dict[str, Any]  # to pass to `make`, beyond those that were given
    takes_snapshots: bool

    @property
    def ok(self) -> bool:
        return all(finding.ok for finding in self.findings.values())


def check(launch: Launch, steps: int) -> Checkup:
    """Make all the runs, with ``steps`` steps after each reset. With no seed it uses 0."""
    launch = _with(launch, fingerprint_every=1, on_fault="restart", fault_budget=0, copy=False)
    first = _first_run(launch, steps)
    deterministic = _check_determinism(launch, first)
    findings = {"runs": first.runs, "spaces": first.spaces, "deterministic": deterministic}
    recovery, states = _check_recovery(launch, first, deterministic), None
    options: dict[str, Any] = {}
    is_unsound = first.runs.ok is False or deterministic.ok is False
    if is_unsound and _is_sound_alone(launch, steps):
        options["isolate"] = True
        name = "deterministic" if first.runs.ok else "runs"
        findings[name] = dataclasses.replace(findings[name], advice=_ISOLATE)
    if options or (first.runs.ok and first.later):
        opener = functools.partial(_open_alike, _with(launch, **options))
        states = check_states(opener, steps, seeding=launch.options.seeding)
        options |= states.options
    may_touch = not (first.outside and first.outside.is_harmless)
    is_doubted = may_touch and not (launch.options.repeatable or (states and states.given.ok))
    if (is_doubted or "state_by" in options) and deterministic.ok and first.later:
        findings["replayable"] = _check_replay_of_actions(launch, steps, options)
    else:
        findings["replayable"] = _check_replay(launch, first, deterministic)
    is_lost = may_touch and recovery and recovery.exact is False and not launch.options.repeatable
    if is_lost and findings["replayable"].ok and not (options or launch.options.isolate):
        options["repeatable"] = True
    return Checkup(
        findings, first.warnings, recovery, first.outside, states, options, first.takes_snapshots
    )


def _first_run(launch: Launch, steps: int) -> "_FirstRun":
    with open_private(_with(launch, num_workers=launch.options.num_workers or 1)) as pool:
        return _FirstRun(pool, launch, steps)


def _with(launch: Launch, **options: Any) -> Launch:
    return dataclasses.replace(launch, options=dataclasses.replace(launch.options, **options))


def _is_weiss(launch: Launch) -> bool:
    return launch.recipe.name == WEISS and not launch.recipe.makers


def _is_batched(launch: Launch) -> bool:
    return launch.options.batched or _is_weiss(launch)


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

        self.takes_snapshots = bool(self._ask(probes.takes_snapshots))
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
        self.outside: Outside | None = None
        if self.early.moments and not self._worker_died():
            self.outside = self._look_outside(launch)
            self.ignored_its_seed = bool(self._ask(probes.ignored_its_seed, self.seed))
            actions = [] if self._panics else self._actions_of(0)[:1]
            self.warnings = self._ask(probes.gymnasium_warnings, self.seed, actions) or []

    def _ask(self, probe: Callable[..., object], *args: object, env: int = 0) -> Any:
        """A probe only explains a finding, so its failure is not one."""
        try:
            return core_of(self._pool).call_each("query", probe.__name__, (probe, args), [env])[0]
        except ServerGone:
            raise
        except Exception:
            return None

    def _worker_died(self) -> bool:
        return any(panic.code in DEATHS for panic in self._panics)

    def _actions_of(self, env: int) -> list[Any]:
        """The first stretch's actions, as that env, or its batched shard, got them."""
        layout = core_of(self._pool).layout
        spec, size = layout.spec, len(layout.shards[0] if layout.is_batched else layout.spec.agents)
        rows = slice(env * size, (env + 1) * size) if size else env
        return [
            assemble(spec.action_space, [x.pick(each, "actions")[rows] for x in spec.action_leaves])
            for each in self.early.actions
        ]

    def _look_outside(self, launch: Launch) -> Outside:
        if _is_weiss(launch):  # which only computes
            return Outside([], [], None)
        envs = range(1 if launch.options.batched else min(self._pool.num_envs, _MOST_WORKERS))
        return Outside.of_all(
            [self._ask(touches, self.seed + env, self._actions_of(env), env=env) for env in envs]
        )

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


def _open_alike(launch: Launch, run: int, **options: Any) -> Pool:
    """With the first run's workers, since some states go only into shards of their own size."""
    return _open_again(_with(launch, num_workers=launch.options.num_workers or 1, **options), run)


def _check_determinism(launch: Launch, first: _FirstRun) -> Finding:
    if not first.early.actions and not first.later:
        return Finding(None, "the env took no step")
    with _open_again(launch, 1) as pool:
        found = follow(pool, pool.reset(seed=first.seed), first.early)
        if found is None and first.later:
            found = follow(pool, pool.reset(), first.later, len(first.early.moments))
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


def _is_sound_alone(launch: Launch, steps: int) -> bool:
    """Whether two runs agree, with no fault, when each env has a process to itself."""
    if launch.options.isolate or _is_batched(launch) or launch.options.num_envs == 1:
        return False
    launch = _with(launch, isolate=True, num_workers=launch.options.num_envs)
    try:
        with _open_again(launch, 1) as pool:
            policy = RandomPolicy(pool.single_action_space, 0)
            stretch, _ = play(pool, pool.reset(seed=0), policy, steps)
    except Stopped:
        return False
    with _open_again(launch, 2) as pool:
        return follow(pool, pool.reset(seed=0), stretch) is None


def _check_replay(launch: Launch, first: _FirstRun, deterministic: Finding) -> Finding:
    if deterministic.ok is False:
        return Finding(False, "it is not deterministic")
    if first.later is None:
        return Finding(None, "a fault came before a later episode could be tried")
    if first.unjournalled:
        return Finding(False, first.unjournalled)
    with _open_again(launch, 2) as pool:
        found = follow(pool, core_of(pool).start_episodes(first.starts), first.later)
    if found is None:
        return Finding(True, "new envs repeated a later episode from the journal")
    detail = f"new envs that begin a later episode from the journal first differ at {found}"
    return Finding(False, detail, f"{_OUTLIVES} {_LOST}", found)


def _check_replay_of_actions(launch: Launch, steps: int, options: dict[str, Any]) -> Finding:
    """For a capture that may hold a descriptor, a pid or a path, which no other env must use."""
    if "state_by" not in options:
        detail = "its capture is not shown to be whole, and its actions alone do not replay it"
        advice = "Pass --state-by capture if its attributes, or its snapshot(), are all of it."
        return Finding(None, detail, advice)
    launch = _with(launch, **options)
    found = _check_replay(launch, _first_run(launch, steps), Finding(True, ""))
    return dataclasses.replace(found, detail=f"with the options below, {found.detail}")


def _check_recovery(launch: Launch, first: _FirstRun, deterministic: Finding) -> Recovery | None:
    """With the first run's seed and workers, so that even the global generators agree."""
    if first.later is None:
        return None
    lacked = None
    if not first.unjournalled and (resume := first.starts[0].resume):
        with local_recipe(launch.recipe):
            lacked = lacks(recordings_in(resume[0])[0])
    with _open_alike(launch, 0) as pool:
        killing = Killing(pool, first.seed, bool(deterministic.ok))
        recovery = killing.run([first.early, first.later], lacked)
    if recovery and recovery.way != "standby" and launch.options.state_by == "replay":
        recovery = dataclasses.replace(recovery, way="replay")
    if recovery and launch.options.isolate:
        recovery = dataclasses.replace(recovery, why=_ALONE)
    return recovery
