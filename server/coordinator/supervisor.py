"""The workers of one pool, as the coordinator runs them.

                     spawn                fork            fork
    coordinator ──────────────► template ──────► worker ──────► standby
         ▲  ▲   spawned, died      │               │               ▲
         │  └──────────────────────┘               │               │ a new link,
         ├─────────────────────────────────────────┘               │ when the worker has died
         │   built, ready, fault, called, recycling                │
         └─────────────────────────────────────────────────────────┘

A death is judged by `blame`, recorded by the `FaultRecorder`, and answered with a new worker. That
one finishes the command in flight, so the learner sees only a slower step.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable

from envloom.server import processes
from envloom.server.coordinator import blame
from envloom.server.coordinator.fault_recorder import FaultRecorder
from envloom.server.coordinator.memory_watch import MemoryWatch
from envloom.server.coordinator.shard_state import Process, ShardState, ending
from envloom.server.coordinator.template_process import TemplateProcess
from envloom.server.coordinator.waiting import Waiting
from envloom.server.coordinator.watchdog import Watchdog
from envloom.server.tracebacks import DUMP_SIGNAL
from envloom.shared import errors, system
from envloom.shared.faults.panic import Cause
from envloom.shared.faults.panic_log import PanicLog
from envloom.shared.memory import control
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import Control, Stage
from envloom.shared.memory.doorbell import ring
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.memory.mailbox import dumps
from envloom.shared.protocol import messages
from envloom.shared.protocol.channel import Channel
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.text import printable

logger = logging.getLogger("envloom.server")

_MEMORY_SECONDS = 0.02  # between two looks, under `memory_cap`
_NEAR = 0.8  # of that cap
_DUMP_SECONDS = 0.25  # for a hung worker to write its stack before SIGKILL

TemplateMain = Callable[[ResolvedLaunch, Control, socket.socket], None]

_IF_SLOW = "If it is too slow, raise start_timeout."
_IF_FORKED = "If its library does not survive a fork, pass start_method='spawn'."
_IF_LOST = "`envloom check ENV` says what an env needs to recover."


class Supervisor:
    def __init__(self, launch: ResolvedLaunch, log: PanicLog, run_template: TemplateMain) -> None:
        self.launch, self.log = launch, log
        options = launch.options
        shards = options.shards()
        self.control_file = Control.regions(len(shards)).create()
        self.control = Control.map(self.control_file, len(shards))
        self.rollout_file = system.scratch_file("envloom-rollouts")
        self.shards = [ShardState(index, envs) for index, envs in enumerate(shards)]
        self.watchdog = Watchdog(options, self.control)
        self._memory_watch = MemoryWatch(int(options.memory_cap or 0))
        if options.memory_cap:
            self.watchdog.interval = min(self.watchdog.interval, _MEMORY_SECONDS)
        self.buffers: Buffers | None = None
        self.buffer_files: list[int] = []
        self.started = False
        self._dismissed = False
        self._constructed: dict[str, tuple[int, int]] = {}
        self._bystanders = system.own_children()  # such as the metrics exporter
        self._template, self._run_template = TemplateProcess(), run_template
        self._start_method = options.start_method
        self._waiting = Waiting(self.control, shards)

    def start(self) -> None:
        self._start_template()
        for shard in self.shards:
            self._spawn(shard)

    def _start_template(self) -> None:
        options = dataclasses.replace(self.launch.options, start_method=self._start_method)
        launch = dataclasses.replace(self.launch, options=options)
        self._template.start(functools.partial(self._run_template, launch, self.control))

    def _turn_to_spawning(self) -> None:
        logger.info("importing the env started threads, so the workers are spawned")
        self._start_method = "spawn"
        self._template.dismiss(self.launch.options.close_timeout)
        self._template.end()
        self._start_template()
        for shard in self.shards:
            if shard.process and not shard.process.pid:
                if shard.process.link:
                    shard.process.link.close()
                self._spawn(shard)

    @property
    def gone(self) -> bool:
        return not any(shard.process for shard in self.shards)

    def channels(self) -> dict[Channel, Callable[[], None]]:
        """What to wait on, and what to do when each has input."""
        found: dict[Channel, Callable[[], None]] = {}
        for shard in self.shards:
            if shard.process and shard.process.link:
                found[shard.process.link] = functools.partial(self._read_link, shard)
        if self._template.link:
            found[self._template.link] = self._read_template
        return found

    def _new_process(self, shard: ShardState, pid: int | None) -> socket.socket:
        self.control.progress[shard.index, control.MARKER] = control.IDLE_MARK
        self.watchdog.forget(shard.index)
        return shard.new_process(pid)

    def _spawn(self, shard: ShardState) -> None:
        assert self._template.link is not None
        with self._new_process(shard, None) as theirs:
            self._template.link.send(messages.Spawn(shard.index, fds=[theirs.fileno()]))

    def _standby_of(self, shard: ShardState) -> int | None:
        pid = int(self.control.progress[shard.index, control.STANDBY])
        return pid if pid and system.parent_of(pid) in (self._template.pid, os.getpid()) else None

    def _replace(self, shard: ShardState, *, by_standby: bool) -> None:
        shard.generation += 1
        shard.wake.clear()
        standby = self._standby_of(shard)
        if standby:
            with contextlib.suppress(ProcessLookupError):
                os.kill(standby, signal.SIGCONT if by_standby else signal.SIGKILL)
        if not (standby and by_standby):
            self.control.progress[shard.index, control.STANDBY] = 0
            self._spawn(shard)
            return
        with self._new_process(shard, standby) as theirs:
            shard.wake.send(theirs)
        self._attach(shard)

    def _read_template(self) -> None:
        with contextlib.suppress(EOFError):
            while (link := self._template.link) and link.fill():
                while message := link.take():
                    self._hear_template(message)
            return
        self._replace_template()  # not in a handler, whose exception its forks would inherit

    def _hear_template(self, message: messages.Message) -> None:
        match message:
            case messages.Spawned(worker, pid):
                self._assign(self.shards[worker], pid)
            case messages.Died():
                self._died(message)
            case messages.Unforkable():
                self._turn_to_spawning()
            case messages.Error():
                raise message.exception()

    def reap(self) -> None:
        """The children of a template that has died are the coordinator's."""
        self._read_template()
        spared = {*self._bystanders, self._template.pid}
        for death in processes.reap(self.control, spared):
            # A worker that it had just forked holds its link open for a moment longer.
            if self._template.pid and system.has_ended(self._template.pid):
                self._replace_template()
                spared.add(self._template.pid)
            self._died(death)

    def _died(self, death: messages.Died) -> None:
        pid, cap = death.pid, int(self.launch.options.memory_cap or 0)
        for shard in self.shards:
            if shard.process and shard.process.pid == pid:
                if cap and death.peak_memory - self._own_memory() > cap:  # and was refused more
                    shard.process.passed_cap = shard.process.passed_cap or ""
                self._bury(shard, death.code)
            elif self.control.progress[shard.index, control.STANDBY] == pid:
                self.control.notices[shard.index, control.LOST_STANDBY] = pid
                self._call_attention(shard)

    def call_attention(self) -> None:
        for shard in self.shards:
            self._call_attention(shard)

    def _call_attention(self, shard: ShardState) -> None:
        self.control.notices[shard.index, control.ATTENTION] = time.perf_counter_ns()
        ring(shard.bells.go_ring)

    def _assign(self, shard: ShardState, pid: int) -> None:
        assert shard.process is not None
        shard.process.pid = pid
        bells = shard.bells.go_wait, shard.bells.done_ring
        files = [self.control_file, *bells, shard.stack_file, shard.wake.theirs.fileno()]
        shard.tell(messages.Assign(shard.generation, fds=[*files, self.rollout_file]))
        if self._dismissed:
            shard.tell(messages.Leave())
        elif shard.generation:
            self._attach(shard)

    def _attach(self, shard: ShardState) -> None:
        plan = self.recorder.recovery_plan(shard.index) if shard.generation else None
        if plan:
            plan.last_states, plan.doomed_rollout = shard.last_states, shard.doomed_rollout
            plan.kept, plan.constructed = shard.kept, self._constructed
        spec, files = self.shards[0].spec, self.buffer_files
        shard.tell(messages.Attach(spec, pickle.dumps(plan, 5), fds=files))

    def _read_link(self, shard: ShardState) -> None:
        process = shard.process
        if not (process and process.link):
            return
        try:
            more = True
            while more:
                more = process.link.fill()
                while message := process.link.take():
                    self.watchdog.forget(shard.index)
                    self._hear(shard, process, message)
        except EOFError:  # the template will say how it ended
            process.link.close()
            process.link = None

    def _hear(self, shard: ShardState, process: Process, message: messages.Message) -> None:
        match message:
            case messages.Fault(index, code, stage, cause):
                retire = self.recorder.record(shard.index, blame.Blame(code, stage, index), cause)
                shard.tell(messages.Recorded(retire))
            case messages.PassedCap(traceback):
                process.passed_cap = traceback
            case messages.Called(command, calls):
                by_env = [(shard.envs[i], call) for i, call in pickle.loads(calls)]
                self.recorder.calls.propose(shard.index, command, by_env)
            case messages.Built(spec):
                shard.spec = spec
                if all(each.spec for each in self.shards) and not self._dismissed:
                    self._lay_out()
            case messages.Ready():
                self._welcome(shard, process, message)
            case messages.Paused():
                process.paused = message
                if self._dismissed:
                    shard.answer_pause(messages.Leave())
            case messages.Keep(data):
                states, files = pickle.loads(data)
                shard.kept |= states
                self._constructed |= files
            case messages.Spawn():
                if self._template.link:
                    self._template.link.send(message)
                os.close(message.fds[0])
            case messages.NoStandby(reason):
                shard.no_standby = reason
            case messages.Recycling():
                process.leaving, shard.last_states = True, message.states
                self.log.count(shard.index, recycles=1)
                self.log.warn(shard.index, "a worker passed memory_limit and is being recycled")
            case messages.Error():
                raise message.exception()

    def _lay_out(self) -> None:
        launch = self.launch
        spec = launch.join((shard.envs, pickle.loads(shard.spec)) for shard in self.shards)
        self.shards[0].spec = dumps(spec)  # which workers and learners are told
        layout = MemoryLayout(spec, launch.options, launch.first_env_id)
        self.buffers, self.buffer_files = Buffers.create(layout)
        self.recorder = FaultRecorder(launch, self.buffers, self.control, self.log)
        for shard in self.shards:
            self._attach(shard)

    def _welcome(self, shard: ShardState, process: Process, message: messages.Ready) -> None:
        process.ready, shard.deaths_unready, shard.last_states = True, 0, []
        process.adopted = message.parent == os.getpid()
        process.innocent &= not process.adopted
        process.began_near_cap = message.memory > _NEAR * int(self.launch.options.memory_cap or 0)
        limit = self.launch.options.memory_limit
        if limit is not None and message.memory > int(limit):
            if not self.started:
                raise errors.Refused(
                    f"memory_limit: expected more than the {message.memory:,} bytes that a new "
                    f"worker uses but received {limit:,}"
                )
            self.log.warn(shard.index, "restoring its envs took a new worker past memory_limit")
        self._count(shard, message.recovery)
        self.started = self.started or all(x.process and x.process.ready for x in self.shards)

    def _count(self, shard: ShardState, recovery: messages.Recovery) -> None:
        newly = shard.newly_lost(recovery, self.recorder.committed(shard.index).episode_index)
        self.log.count(
            shard.index,
            restored=recovery.restored,
            state_lost=len(newly),
            collateral=len(newly & recovery.collateral),
        )
        for i in sorted(newly):
            what = (
                "its episode with its worker (COLLATERAL)"
                if i in recovery.collateral
                else "its state with its worker"
            )
            self.log.warn(
                shard.index, f"an env lost {what}: {recovery.lost[i].rstrip('.')}. {_IF_LOST}"
            )
        for remark in recovery.remarks:
            self.log.warn(shard.index, remark)

    def _bury(self, shard: ShardState, code: int) -> None:
        self._read_link(shard)  # it may have reported a fault, or calls, just before
        process, shard.process = shard.process, None
        assert process is not None
        if process.link:
            process.link.close()
        ring(shard.bells.done_ring)  # it may have died between publishing and ringing
        marker = int(self.control.progress[shard.index, control.MARKER])
        cause = shard.cause_of_death(process, code, self.launch.options.memory_cap)
        passed_cap = process.passed_cap is not None
        if self._dismissed:
            if code and self._is_closing(shard):
                text = printable(cause.traceback or cause.message)
                logger.error("worker %d did not finish closing: %s", shard.index, text)
            return
        if not self.started:
            raise self._start_error(shard, marker, cause)
        self.recorder.worker_ended(shard.index, marker)
        innocent = process.innocent and code == -signal.SIGKILL
        if not (process.leaving or innocent):
            outside = process.stopped or (code == -signal.SIGKILL and process.hung_at is None)
            self.recorder.judge_death(
                shard.index, marker, process.hung_at, cause, outside=outside, passed_cap=passed_cap
            )
            self.log.count(shard.index, restarts=1)
            if process.ready and control.read_mark(marker)[0] in (Stage.POLICY, Stage.IMPORT):
                rollout = int(self.control.notices[shard.index, control.ROLLOUT])
                shard.died_in_policy(rollout, self.control.done(shard.index), cause, outside)
        shard.deaths_unready += not process.ready
        if shard.deaths_unready > blame.DEATHS_WITHOUT_PROGRESS + len(shard.envs):
            raise errors.ServerGone(
                f"worker {shard.index} cannot be started again: {cause.message}. {errors.RESUME}"
            )
        if self.control.progress[shard.index, control.STANDBY] == process.pid:
            self.control.progress[shard.index, control.STANDBY] = 0
        distrusted = process.leaving or self.recorder.distrusts_standby(shard.index)
        distrusted |= passed_cap and process.began_near_cap  # a copy would keep what leaks
        self._replace(shard, by_standby=not distrusted)

    def _start_error(self, shard: ShardState, marker: int, cause: Cause) -> errors.StartError:
        stage, i = control.read_mark(marker)
        env = self.launch.first_env_id + shard.envs[0 if i == control.WHOLE_SHARD else i]
        where = f"building env {env}" if stage == Stage.BUILD else f"starting worker {shard.index}"
        why = (cause.traceback or cause.message).rstrip()
        return errors.StartError(printable(f"{where} failed: {why}\n{_IF_SLOW} {_IF_FORKED}"))

    def _replace_template(self) -> None:
        """Its workers die with it. The coordinator adopts them and their standbys."""
        code = self._template.end()
        if not (self.started or self._dismissed):
            name = self.launch.recipe.name
            cure = "Import its modules in `python -X faulthandler` to see where."
            raise errors.StartError(f"loading {name!r} failed: {ending(code)}. {cure}")
        if not self._dismissed:
            self.log.warn(
                None, f"the workers were restarted, since their template died: {ending(code)}"
            )
            self._start_template()
        children = system.own_children()
        for shard in self.shards:
            if shard.process and not shard.process.adopted:
                shard.process.innocent = True
                if shard.process.pid not in children:
                    if shard.process.pid:
                        system.end_orphan(shard.process.pid)
                    self._bury(shard, -signal.SIGKILL)

    def tick(self, seconds: float) -> None:
        """Look for hangs, ``seconds`` after the last look."""
        now = time.monotonic()
        limit = self.launch.options.start_timeout
        awaited = any(x.process and not x.process.pid for x in self.shards)
        if self._template.seconds_waited(owes_a_worker=awaited) > (limit or math.inf):
            text = f"importing the env took longer than start_timeout={limit:g}. {_IF_SLOW}"
            if not self.started:
                raise errors.StartError(text)
            raise errors.ServerGone(f"no new worker came: {text}")
        self._template.continue_if_stopped()
        if self.launch.options.memory_cap and now >= self._memory_watch.due:
            self._check_memory()
        if advice := self._waiting.look():
            self.log.warn(None, advice)
        for shard in self.shards:
            process = shard.process
            if process is None or process.pid is None:
                continue
            if process.kill_at is None:
                self._check_progress(shard, process, process.pid, seconds)
            elif now >= process.kill_at:
                with contextlib.suppress(ProcessLookupError):  # its reaper ends its group
                    os.kill(process.pid, signal.SIGKILL)

    def _check_memory(self) -> None:
        """A worker sees only its private memory, and only once a call has returned."""
        markers, pids = self.control.progress[:, control.MARKER].tolist(), {}
        for shard in self.shards:
            if (process := shard.process) and process.pid and process.kill_at is None:
                stage = control.read_mark(markers[shard.index])[0]
                rests = process.ready and not self.control.in_flight(shard.index)
                if stage <= Stage.BUILD or (rests and stage == Stage.IDLE):  # in no rehearsal
                    pids[shard.index] = process.pid
        for worker in self._memory_watch.look(pids, self._own_memory()):
            process = self.shards[worker].process
            assert process is not None
            process.hung_at, process.passed_cap = markers[worker], process.passed_cap or ""
            process.kill_at = time.monotonic() + _DUMP_SECONDS
            with contextlib.suppress(ProcessLookupError):
                os.kill(pids[worker], DUMP_SIGNAL)

    def _own_memory(self) -> int:
        """Returns the pool's shared memory, which does not count against a worker's cap."""
        files = *self.buffer_files, self.control_file, self.rollout_file
        return sum(os.fstat(file).st_blocks * 512 for file in files)

    def _check_progress(
        self, shard: ShardState, process: Process, pid: int, seconds: float
    ) -> None:
        owes_work = self._dismissed or process.leaving or (self.started and not process.ready)
        if process.paused:
            return
        owes_work = owes_work or bool(self.control.notices[shard.index, control.PAUSE])
        hang = self.watchdog.look(shard.index, pid, seconds, owes_work=owes_work)
        if hang:
            process.hung_at, process.hang, process.stopped = hang
            process.kill_at = time.monotonic() + _DUMP_SECONDS
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if process.stopped else DUMP_SIGNAL)

    def dismiss(self) -> None:
        """Have each worker finish its command, close its envs and exit."""
        if self._dismissed:
            return
        self._dismissed = True
        self.control.notices[:, control.LEAVE] = 1
        for shard in self.shards:
            shard.answer_pause(messages.Leave())
            self._call_attention(shard)
            if self.buffers is None and shard.process and shard.process.pid:
                shard.tell(messages.Leave())

    def _is_closing(self, shard: ShardState) -> bool:
        marker = int(self.control.progress[shard.index, control.MARKER])
        return control.read_mark(marker)[0] == Stage.CLOSE

    def kill_stragglers(self) -> None:
        """Those that were dismissed, and have not come to closing their envs."""
        for shard in self.shards:
            if shard.process and shard.process.pid and not self._is_closing(shard):
                processes.kill_group(shard.process.pid)

    def kill(self, *, for_another: bool = False) -> None:
        """``for_another`` supervisor's sake, it spares the processes that are not the pool's."""
        if self._dismissed and self.gone:
            self._template.dismiss(self.launch.options.close_timeout)
        for shard in self.shards:
            if shard.process and shard.process.pid:
                processes.kill_group(shard.process.pid)
        self._template.end()
        processes.end_children(self._bystanders.__contains__ if for_another else lambda _: False)
