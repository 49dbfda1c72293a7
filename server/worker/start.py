"""A new worker's way to its loop: setting up the process, then building or restoring its envs."""

import contextlib
import dataclasses
import faulthandler
import gc
import io
import os
import pickle
import signal
import socket
from collections.abc import Callable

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
from envloom.shared.memory.layout import MemoryLayout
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


def run_spawned_worker(launch: ResolvedLaunch, index: int, link: int) -> None:
    setproctitle(f"envloom worker {index} [{launch.name}]")
    os.set_inheritable(link, False)
    system.own_descendants()
    channel = Channel(socket.socket(fileno=link))
    if builder := load_builder(launch, channel):
        run_worker(launch, builder, index, channel, [])


def run_worker(
    launch: ResolvedLaunch, builder: Builder, index: int, link: Channel, files: list[io.IOBase]
) -> None:
    """``files`` are those that the template's imports opened."""
    if index == REHEARSER:
        capping.begin(launch.options.memory_cap, lambda _: None)
        run_rehearser(launch, builder, link)
        return
    process = _WorkerProcess(launch, builder, index, link)
    try:
        process.run()
    finally:
        process.close_envs()
    if not process.is_dismissed():  # it is recycled, and its envs' state goes on in the next worker
        exiting.flush([*files, *exiting.written_files()])
        return
    beat = process.begin_exit()
    exiting.join_threads(launch.options.close_timeout, beat)
    exiting.run_handlers()
    beat()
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
        self._link, self._control = link, Control.map(control_file, options.num_workers)
        os.close(control_file)
        marker, beat = (self._control.progress[index, x : x + 1].data for x in (MARKER, BEAT))
        marker[0] = IDLE_MARK
        announce_records(self._control)
        terminating.outlive_the_jobs(self._control, index)
        own = options.shards()[index]
        self._context = context = ShardContext(
            launch, builder, index, own, marker, beat, self._record_fault
        )
        _prepare_process(context, stack_file, assignment.generation)
        capping.begin(options.memory_cap, self._tell_of_cap)
        writes = Writes()
        self._standby = Standby(self._control, index, link, wake, inherited)
        self._upkeep = Upkeep(options, link, self._standby, writes)
        self._kind, self._envs = unbuilt_envs(context)

    def run(self) -> None:
        begin: Callable[[], Worker | None] = self.start
        while True:
            try:
                if worker := begin():
                    worker.serve(*self._bells)
                return
            except Promoted:
                begin = self.take_over

    def _tell_of_cap(self, traceback: str) -> None:
        if os.getpid() == self._control.notices[self._context.worker, PID]:  # and not its fork
            self._link.send(PassedCap(traceback))

    def _record_fault(self, fault: Fault) -> bool:
        self._link.send(fault)
        i = self._shard.mates(fault.index).start
        was_stale = self._envs.stale.get(i) == self._committed().episode_index[i]
        if was_stale and fault.stage == Stage.RESET:  # its core may name files that have gone
            self._envs.crashed.add(i)
        retire = isinstance(answer := self._link.receive(), Recorded) and answer.retire
        self._upkeep.log(Answer(fault.index, retire))
        return retire

    def start(self) -> Worker | None:
        if self._is_first:
            with muting.Constructing(again=False):
                built = build_all(self._context, self._kind, self._envs)
            self._link.send(built)
        if not isinstance(attach := self._link.receive(), Attach):
            return None
        launch, index = self._context.launch, self._context.worker
        layout = MemoryLayout(pickle.loads(attach.spec), launch.options, launch.first_env_id)
        self._context.builder.pad_to(layout.spec)
        self._buffers = Buffers(layout, *attach.fds)
        self._shard = self._kind(self._context, self._envs, self._buffers)
        self._rollouts = Rollouts(self._control, index, self._buffers, self._rollout_memory)
        return self._go_on(attach)

    def take_over(self) -> Worker | None:
        return self._go_on(x) if isinstance(x := self._link.receive(), Attach) else None

    def _go_on(self, attach: Attach) -> Worker:
        index, upkeep, words = self._context.worker, self._upkeep, self._control
        self._standby.close_own(attach.fds)
        recovery, log_ends = Recovery(), None
        if plan := pickle.loads(attach.plan):
            restored = restore(self._shard, self._buffers, words, plan, self._standby.point)
            self._shard, recovery, log_ends = restored
            self._rollouts.take_over(plan.doomed_rollout)
        self._shard.take_stock(self._committed())
        busy_ns = int(words.progress[index, BUSY_NS])
        upkeep.take_charge(self._shard, words.done(index), busy_ns, plan, log_ends)
        capping.forget_peak()
        self._link.send(Ready(recovery, upkeep.fix_memory_limit(), os.getppid()))
        return Worker(self._shard, self._buffers, words, self._link, upkeep, self._rollouts)

    def _committed(self) -> Rows:
        return self._shard.episodes.committed[self._control.done(self._context.worker) & 1]

    def close_envs(self) -> None:
        self._standby.drop()
        for i in range(len(self._envs.handles)):
            self._context.marker[0] = Stage.CLOSE.mark(WHOLE_SHARD if self._kind.batched else i)
            self._envs.discard(i)

    def is_dismissed(self) -> bool:
        return bool(self._control.notices[self._context.worker, LEAVE])

    def begin_exit(self) -> Callable[[], None]:
        """Returns a call that gives the exit another ``close_timeout``."""
        self._context.marker[0], word = Stage.CLOSE.mark(WHOLE_SHARD), self._context.beat

        def beat() -> None:
            word[0] += 1

        beat()
        return beat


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
