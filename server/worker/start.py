"""A new worker's way to its loop: setting up the process, then building or restoring its envs."""

import contextlib
import dataclasses
import faulthandler
import gc
import io
import os
import pickle
import signal

from setproctitle import setproctitle

from envloom.server import exiting, terminating
from envloom.server.instances import capping, muting
from envloom.server.instances.builder import Builder, install_hint
from envloom.server.instances.live_envs import LiveEnvs
from envloom.server.logs import announce_records
from envloom.server.recovery.catch_up import Answer
from envloom.server.recovery.restoring import restore
from envloom.server.recovery.standby import Promoted, Standby
from envloom.server.recovery.writes import Writes
from envloom.server.shards import unbuilt_envs
from envloom.server.shards.base import Shard, ShardContext
from envloom.server.slots.rows import Rows
from envloom.server.tracebacks import DUMP_SIGNAL, format_exception
from envloom.server.worker.loop import Worker
from envloom.server.worker.rehearser import run_rehearser
from envloom.server.worker.reward_space import RewardSpaces
from envloom.server.worker.rollouts import Rollouts
from envloom.server.worker.upkeep import Upkeep
from envloom.shared import errors, generators, system
from envloom.shared.fingerprints import episode_seed
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import (
    BEAT,
    BUSY_NS,
    IDLE_MARK,
    LEAVE,
    MARKER,
    PID,
    WHOLE_SHARD,
    Control,
    Stage,
)
from envloom.shared.memory.mailbox import dumps
from envloom.shared.memory.rollout import RolloutMemory
from envloom.shared.protocol.channel import Channel
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.messages import (
    REHEARSER,
    Assign,
    Attach,
    Built,
    Error,
    Fault,
    PassedCap,
    Ready,
    Recorded,
    Recovery,
)
from envloom.shared.text import printable

_INHERIT = "\nIf it needs what this program has set up as it ran, pass start_method='fork'."


def start_error(error: BaseException, doing: str, hint: str = "") -> errors.EnvloomError:
    if isinstance(error, (errors.Refused, errors.SpecMismatch)):
        return error
    return errors.StartError(
        install_hint(error) or f"{doing} failed:\n{printable(format_exception(error))}{hint}"
    )


def load_builder(launch: ResolvedLaunch, link: Channel) -> Builder | None:
    """Import the env's modules, or tell the coordinator why not."""
    try:
        builder = Builder(launch.recipe)
    except BaseException as error:
        link.send(Error.of(start_error(error, f"loading {launch.recipe.name!r}")))
        return None
    # Here and not in each fork, which would copy every page that this touches.
    signal.signal(DUMP_SIGNAL, signal.SIG_DFL)
    if not launch.recipe.is_async:
        system.keep_freed_memory()
    return builder


def run_worker(
    launch: ResolvedLaunch, builder: Builder, index: int, link: Channel, files: list[io.IOBase]
) -> None:
    """``files`` are those that the template's imports opened."""
    if index == REHEARSER:
        capping.begin(launch.options.memory_cap, lambda _: None)
        run_rehearser(launch, builder, link)
        return
    process = _WorkerProcess(launch, builder, index, link)
    words, beat = process.control, process.beat
    try:
        process.run()
    finally:
        process.close_envs()
    if not words.notices[index, LEAVE]:  # it is recycled, and its envs go on in the next worker
        exiting.flush([*files, *exiting.written_files()])
        return
    words.progress[index, MARKER] = Stage.CLOSE.mark(WHOLE_SHARD)
    beat[0] += 1  # which gives each stage of the exit another `close_timeout`
    exiting.join_threads(launch.options.close_timeout, beat)
    exiting.run_handlers()
    beat[0] += 1
    own = exiting.written_files()
    del process  # and the envs with it
    gc.collect()
    exiting.flush([*files, *own])
    exiting.close(own)


class _WorkerProcess:
    """This is all that a worker keeps from its start on, and so all that its standby has."""

    def __init__(self, launch: ResolvedLaunch, builder: Builder, index: int, link: Channel) -> None:
        options, inherited = launch.options, system.open_descriptors() - {link.fileno()}
        assignment = link.receive()
        assert isinstance(assignment, Assign)
        control_file, go_bell, done_bell, stack_file, wake, rollout_file = assignment.fds
        self._rollout_memory = RolloutMemory(rollout_file)
        os.close(rollout_file)
        self._bells, self._is_first = (go_bell, done_bell), not assignment.generation
        self._link, self.control = link, Control.map(control_file, options.num_workers)
        os.close(control_file)
        words, own = self.control.progress[index], options.shards()[index]
        marker, self.beat, busy = (words[x:][:1].data for x in (MARKER, BEAT, BUSY_NS))
        marker[0] = IDLE_MARK
        announce_records(self.control)
        terminating.outlive_the_jobs(self.control, index)
        self._context = context = ShardContext(
            launch, builder, index, own, marker, self.beat, busy, self._record_fault
        )
        _prepare_process(context, stack_file, assignment.generation)
        capping.begin(options.memory_cap, self._tell_of_cap)
        writes = Writes()
        self._standby = Standby(self.control, index, link, wake, inherited)
        self._upkeep = Upkeep(options, link, self._standby, writes)
        self._kind, self._envs = unbuilt_envs(context)

    def run(self) -> None:
        """Returns when the worker is to leave. A standby comes back to its loop as it wakes."""
        if self._is_first:
            with muting.Constructing(again=False):
                built = build_all(self._context, self._kind, self._envs)
            self._link.send(built)
        if isinstance(attach := self._link.receive(), Attach):
            buffers = Buffers(pickle.loads(attach.buffers), *attach.fds)
            self._context.builder.pad_to(buffers.layout.spec)
            self._shard = self._kind(self._context, self._envs, buffers)
        while isinstance(attach, Attach):
            with contextlib.suppress(Promoted):
                return self._go_on(attach).serve(*self._bells)
            attach = self._link.receive()

    def _go_on(self, attach: Attach) -> Worker:
        index, upkeep, words = self._context.worker, self._upkeep, self.control
        self._standby.close_own(attach.fds)
        recovery, log_ends, doomed = Recovery(), None, (0, "")
        if plan := pickle.loads(attach.plan):
            self._shard, recovery, log_ends = restore(self._shard, words, plan, self._standby.point)
            doomed = plan.doomed_rollout
        self._shard.take_stock(self._committed())
        busy_ns = int(words.progress[index, BUSY_NS])
        upkeep.take_charge(self._shard, words.done(index), busy_ns, plan, log_ends)
        capping.forget_peak()
        self._link.send(Ready(recovery, upkeep.fix_memory_limit(), os.getppid()))
        rollouts = Rollouts(self._shard, words, self._rollout_memory, doomed)
        return Worker(self._shard, words, self._link, upkeep, rollouts)

    def _committed(self) -> Rows:
        return self._shard.episodes.committed[self.control.done(self._context.worker) & 1]

    def close_envs(self) -> None:
        self._standby.drop()
        for i in range(len(self._envs.handles)):
            self._context.marker[0] = Stage.CLOSE.mark(WHOLE_SHARD if self._kind.batched else i)
            self._envs.discard(i)

    def _tell_of_cap(self, traceback: str) -> None:
        if os.getpid() == self.control.notices[self._context.worker, PID]:  # and not its fork
            self._link.send(PassedCap(traceback))

    def _record_fault(self, fault: Fault) -> bool:
        self._link.send(fault)
        i = self._shard.mates(fault.index).start
        core, episode = self._envs.cores[i], self._committed().episode_index[i]
        if fault.stage == Stage.RESET and core.stale_in == episode:
            core.has_crashed = True  # it may name files that have gone
        retire = isinstance(answer := self._link.receive(), Recorded) and answer.retire
        self._upkeep.log(Answer(fault.index, retire))
        return retire


def seed_generators(context: ShardContext, generation: int) -> None:
    """Forks share their parent's global random state, and would repeat each other."""
    seed = episode_seed(context.launch.options.seed, context.env_id(0), 0xFFFF_FFFF - generation)
    generators.seed_all(seed)


def _prepare_process(context: ShardContext, stack_file: int, generation: int) -> None:
    launch, first, last = context.launch, context.env_id(0), context.env_id(len(context.envs) - 1)
    setproctitle(f"envloom worker {context.worker} [{launch.name}] envs {first}-{last}")
    system.own_descendants()
    faulthandler.disable()  # in a fork of the learner, a library may have taken its signals
    faulthandler.enable(stack_file, all_threads=True)
    faulthandler.register(DUMP_SIGNAL, stack_file, all_threads=True, chain=True)
    seed_generators(context, generation)


def build_all(context: ShardContext, kind: type[Shard], envs: LiveEnvs) -> Built | Error:
    whole, size = context.launch.pool_spec(), len(context.envs) if kind.batched else 1
    rewards, options = RewardSpaces(context.beat), context.launch.options
    is_inline = options.start_method == "inline"
    is_alone = (options.num_envs if is_inline else len(envs.handles)) == 1
    mind = contextlib.nullcontext if is_alone else context.builder.neighbours.minding_clashes
    try:
        for i in range(len(envs.handles)):
            context.marker[0] = Stage.BUILD.mark(WHOLE_SHARD if kind.batched else i)
            with mind(is_inline):
                spec = kind.describe(context, envs[i])
            if (space := rewards.of(envs[i], batched=kind.batched)) is not None:
                spec = dataclasses.replace(spec, reward_space=space)
            capping.check()
            whole.add(context.envs[i : i + size], spec)
        context.marker[0] = IDLE_MARK
        return Built(dumps(whole.spec()))
    except BaseException as error:
        is_copied = context.launch.recipe.makers and not options.inherits
        doing = f"building env {context.env_id(i)}"
        return Error.of(start_error(error, doing, _INHERIT if is_copied else ""))
