"""The server of ``start_method="inline"``: the shards and the fault recorder, in the learner."""

import contextlib
import functools
import gc
import os
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from envloom.server.coordinator.blame import Blame
from envloom.server.coordinator.fault_recorder import FaultRecorder
from envloom.server.coordinator.stats import Counters
from envloom.server.held_signals import held_signals
from envloom.server.instances.builder import Builder
from envloom.server.recovery.saving import Saver
from envloom.server.shards import unbuilt_envs
from envloom.server.shards.base import Shard, ShardContext
from envloom.server.worker.loop import carry_out
from envloom.server.worker.rollouts import Rollouts
from envloom.server.worker.start import build_all, seed_generators, start_error
from envloom.shared import system
from envloom.shared.errors import ServerGone
from envloom.shared.faults.panic import Alert
from envloom.shared.faults.panic_log import PanicLog
from envloom.shared.memory import control
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import BEAT, BUSY_NS, MARKER, Control
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.memory.rollout import RolloutMemory
from envloom.shared.memory.segment import create_sparse_segment
from envloom.shared.own_generators import OwnGenerators, SetAside
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.messages import Error, Fault
from envloom.shared.protocol.stats import Stats

_OPERATION_AND_MORE = control.OPERATION_BITS | control.GOES_ON


@dataclass
class _Worker:
    """This is what a worker's process would have to itself."""

    generators: OwnGenerators
    shard: Shard
    saver: Saver
    rollouts: Rollouts
    steps: int = 0


class InlineServer:
    """This carries out the workers' commands in turn, as the learner gives them."""

    def __init__(self, launch: ResolvedLaunch) -> None:
        self.launch, options = launch, launch.options
        self.workers: list[_Worker] = []
        descriptor = Control.regions(options.num_workers).create(create_sparse_segment)
        self.control = Control.map(descriptor, options.num_workers)
        os.close(descriptor)
        self.control.notices[:, control.PID] = os.getpid()
        self._commands, self._step_ns = self.control.commands.data, self.control.step_ns.data
        self._progress = [words.data for words in self.control.progress]
        self.log = PanicLog(options, self._alert, launch.write_reports)
        self._alerts: list[Alert] = []
        self._cut_short = False
        self._closing, self._learners_generators = contextlib.ExitStack(), SetAside()
        try:
            with held_signals:
                self._apart_from_learner(self._build)
        except BaseException:
            self.close()
            raise

    def _build(self) -> None:
        launch, built = self.launch, []
        try:
            builder = Builder(launch.recipe)
        except Exception as error:
            raise start_error(error, f"loading {launch.recipe.name!r}") from None
        whole = launch.pool_spec()
        for index, own in enumerate(launch.options.shards()):
            generators = OwnGenerators(launch.options.seed + own.start, is_alone=False)
            words = self.control.progress[index]
            marker, beat, busy = (words[x:][:1].data for x in (MARKER, BEAT, BUSY_NS))
            record = functools.partial(self._record_fault, index)
            context = ShardContext(launch, builder, index, own, marker, beat, busy, record)
            generators.call(seed_generators, context, 0)
            kind, envs = unbuilt_envs(context)
            for i in reversed(range(len(envs.handles))):
                self._closing.callback(envs.discard, i)
            if isinstance(answer := generators.call(build_all, context, kind, envs), Error):
                if held_signals.interrupts:
                    raise KeyboardInterrupt
                raise answer.exception()
            whole.add(own, pickle.loads(answer.spec))
            built.append((generators, functools.partial(kind, context, envs)))
        builder.pad_to(spec := whole.spec())
        self.buffers = Buffers.scratch(MemoryLayout(spec, launch.options, launch.first_env_id))
        self.recorder = FaultRecorder(launch, self.buffers, self.control, self.log)
        self.rollout_memory = RolloutMemory(file := system.scratch_file("envloom-rollouts"))
        os.close(file)
        for generators, make_shard in built:
            shard = make_shard(self.buffers)
            shard.take_stock(shard.episodes.committed[0])
            rollouts = Rollouts(shard, self.control, self.rollout_memory)
            self.workers.append(_Worker(generators, shard, Saver(shard), rollouts))

    def _apart_from_learner(self, work: Callable[..., object], *args: object) -> None:
        """The envs draw from global generators as in their workers, and not from the learner's."""
        self._learners_generators.save()
        try:
            if self.launch.prints_to_stderr:
                with contextlib.redirect_stdout(sys.stderr):
                    work(*args)
            else:
                work(*args)
        finally:
            self._learners_generators.put_back()

    def carry_out(self, workers: Sequence[int]) -> None:
        """Each of these shards' commands to its commit, or their rollouts to the end."""
        if self._cut_short:
            raise ServerGone("a command of this inline pool was cut short: make a new pool")
        with held_signals:
            self._apart_from_learner(self._carry_out_each, workers)

    def _carry_out_each(self, workers: Sequence[int]) -> None:
        self._cut_short = True
        for index in workers:
            self.workers[index].generators.call(self._carry_out, index)
        self._cut_short = False

    def _carry_out(self, index: int) -> None:
        if (word := self._commands[index]) != self._progress[index][control.DONE]:
            self._commit(index, word)
            if word & _OPERATION_AND_MORE == control.STEP:  # the usual way, which nothing follows
                return
        while self._rolls_on(index):
            self._commit(index, self._commands[index])

    def _rolls_on(self, index: int) -> bool:
        last, rollouts = self._progress[index][control.DONE], self.workers[index].rollouts
        if last & control.GOES_ON:
            rollouts.chunks.go_on(last)
            return True
        if not rollouts.are_due():
            return False
        if held_signals.interrupts:
            self.control.halt(range(len(self.workers)))
        return rollouts.go_on(last)

    def _commit(self, index: int, word: int) -> None:
        worker, progress = self.workers[index], self._progress[index]
        began = time.perf_counter_ns()
        if is_step := word & control.OPERATION_BITS == control.STEP:
            worker.shard.carry_out(word, {})
        elif calls := carry_out(worker.shard, worker.saver, word):
            self.recorder.plans[index].calls.propose(word, calls)
        progress[BUSY_NS] += (took := time.perf_counter_ns() - began)
        if is_step:
            self._step_ns[index, worker.steps % control.TIMED_STEPS] = took
            worker.steps += 1
        progress[control.DONE], progress[control.MARKER] = word, control.IDLE_MARK

    def _record_fault(self, index: int, fault: Fault) -> bool:
        """It is no fault of the env's that the user wants out."""
        if held_signals.interrupts > 1:
            raise KeyboardInterrupt
        if fault.cause.identity[0] == "BdbQuit":
            raise sys.modules["bdb"].BdbQuit
        if fault.cause.identity[0] == "SystemExit" and "in do_quit" in fault.cause.traceback:
            raise SystemExit(1)  # which is how pdb quits from Python 3.14 on
        return self.recorder.record(index, Blame(fault.code, fault.stage, fault.index), fault.cause)

    def _alert(self, _: int | None, alert: Alert) -> None:
        self._alerts.append(alert)
        self.control.alerts[0] += 1

    def take_alerts(self) -> list[Alert]:
        alerts, self._alerts = self._alerts, []
        return alerts

    def stats(self) -> Stats:
        stats = Counters(self.recorder).stats([os.getpid()])
        for each in stats["workers"]:
            each["no_standby"] = "start_method='inline'"
        return stats

    def close(self) -> None:
        """The envs are let go of too, so that their files are flushed and their finalizers run."""
        self._apart_from_learner(self._closing.close)
        self.workers = []
        gc.collect()
