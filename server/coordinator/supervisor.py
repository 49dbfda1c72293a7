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
import logging
import os
import pickle
import signal
import socket
import time

import numpy as np

from envloom.server.coordinator import blame
from envloom.server.coordinator.base_supervisor import IF_SLOW, BaseSupervisor, Services
from envloom.server.coordinator.events import Link
from envloom.server.coordinator.fault_recorder import FaultRecorder
from envloom.server.coordinator.sessions import Session, lease
from envloom.server.coordinator.shard_state import ShardState
from envloom.server.coordinator.stats import Counters
from envloom.server.coordinator.waiting import Waiting
from envloom.server.coordinator.watchdog import MAX_DUMP
from envloom.shared import errors, system
from envloom.shared.faults.panic import Cause
from envloom.shared.faults.status import Status
from envloom.shared.memory import control
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import Control, Stage
from envloom.shared.memory.doorbell import ring
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.memory.mailbox import dumps
from envloom.shared.protocol import messages
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.stats import Stats
from envloom.shared.text import printable

logger = logging.getLogger("envloom.server")

_NEAR = 0.8  # of `memory_cap`
_IF_FORKED = "If its library does not survive a fork, pass start_method='spawn'."
_IF_LOST = "`envloom check ENV` says what an env needs to recover."


class Supervisor(BaseSupervisor):
    memory_pauses = 0.02, 0.02

    def __init__(self, launch: ResolvedLaunch, services: Services) -> None:
        shards = launch.options.shards()
        control_file = Control.regions(len(shards)).create()
        super().__init__(launch, services, control_file, np.zeros(len(shards), int))
        self.shards = [ShardState(index, envs) for index, envs in enumerate(shards)]
        self._rollout_file = system.scratch_file("envloom-rollouts")
        self._buffer_files: list[int] = []
        self._specs: dict[int, bytes] = {}  # of each shard, until they are joined
        self._unstarted = set(range(len(shards)))
        self._constructed: dict[str, tuple[int, int]] = {}
        self._waiting = Waiting(self.control, shards)

    @property
    def started(self) -> bool:
        return not self._unstarted

    def start(self) -> None:
        super().start()
        for shard in self.shards:
            self._new_worker(shard)

    def answer(self, session: Session, request: messages.Message) -> messages.Message:
        match request:
            case messages.Hello():
                return self._greet(session, request)
            case messages.GetStats():
                return messages.Snapshot(self._stats(session))
            case messages.BeginLease() if session.workers:
                session.scope = Counters(self.recorder).begin_lease(session.workers, session.pid)
            case messages.Release():
                session.workers, session.scope = range(0), None
            case _:
                raise errors.Refused(f"unknown request {request.__struct_config__.tag!r}")
        return messages.Done()

    def _greet(self, session: Session, hello: messages.Hello) -> messages.Welcome:
        layout = self.recorder.layout
        if hello.spec_hash not in (None, layout.spec_hash):
            raise errors.SpecMismatch(
                f"expected spec_hash {hello.spec_hash} ({hello.spec_hash:#x}) but the server's is "
                f"{layout.spec_hash} ({layout.spec_hash:#x})"
            )
        if hello.role != "learner":
            return self._welcome(self._spec, range(0), [])
        taken = {worker for each in self._sessions for worker in each.workers}
        session.workers = lease(layout.shards, taken, hello.num_envs)
        logger.info("learner %s leased %d workers", session.pid, len(session.workers))
        bells = [self.shards[worker].bells for worker in session.workers]
        ends = [x.go_ring for x in bells] + [x.done_wait for x in bells]
        files = [self._rollout_file, *self._buffer_files, *ends]
        return self._welcome(self._spec, session.workers, files)

    def _stats(self, session: Session) -> Stats:
        sessions = self._sessions
        learners = [each.pid for each in sessions if each.workers]
        leases = [x.scope for x in ([session] if session.scope else sessions) if x.scope]
        stats = Counters(self.recorder).stats(learners, leases, session.scope)
        for each in stats["workers"]:
            if why := self.shards[each["worker"]].no_standby:  # one that stays only spares a build
                each["no_standby"], each["standby_pid"] = why, None
        return stats

    def _new_process(self, shard: ShardState, parent: int) -> socket.socket:
        """Returns its end of its link."""
        self.control.progress[shard.index, control.MARKER] = control.IDLE_MARK
        os.ftruncate(shard.stack_file, 0)
        os.lseek(shard.stack_file, 0, os.SEEK_SET)
        ours, theirs = socket.socketpair()
        shard.take_process(Link(self._events, ours, lambda: self._read_link(shard)), parent)
        return theirs

    def _new_worker(self, shard: ShardState) -> None:
        with self._new_process(shard, self._template_pid) as theirs:
            self._spawn(messages.Spawn(shard.index, fds=[theirs.fileno()]))

    def _replace(self, shard: ShardState, *, by_standby: bool) -> None:
        shard.generation += 1
        with contextlib.suppress(BlockingIOError):  # a standby may die before it takes its link
            shard.sleeper.recv(1, socket.MSG_DONTWAIT)
        standby = int(self.control.progress[shard.index, control.STANDBY])
        parent = (standby and system.parent_of(standby)) or -1
        if lives := parent in (self._template_pid, os.getpid()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(standby, signal.SIGCONT if by_standby else signal.SIGKILL)
        if not (lives and by_standby):
            self.control.progress[shard.index, control.STANDBY] = 0
            self._new_worker(shard)
            return
        self._pids[shard.index] = standby
        with self._new_process(shard, parent) as theirs:
            socket.send_fds(shard.waker, [b"!"], [theirs.fileno()])
        self._attach(shard)

    def _died(self, died: messages.Died) -> None:
        had_it = self.control.progress[:, control.STANDBY] == died.pid
        for worker in np.flatnonzero(had_it & (self._pids != died.pid)).tolist():
            self.control.notices[worker, control.LOST_STANDBY] = died.pid
            self._call_attention(self.shards[worker])
        super()._died(died)

    def call_attention(self) -> None:
        for shard in self.shards:
            self._call_attention(shard)

    def _call_attention(self, shard: ShardState) -> None:
        self.control.notices[shard.index, control.ATTENTION] = time.perf_counter_ns()
        ring(shard.bells.go_ring)

    def _spawned(self, request: messages.Spawn, answer: messages.Spawned | messages.Error) -> None:
        if isinstance(answer, messages.Error):
            raise answer.exception()
        shard, self._pids[request.worker] = self.shards[request.worker], answer.pid
        bells = shard.bells.go_wait, shard.bells.done_ring
        files = [self.control_file, *bells, shard.stack_file, shard.sleeper.fileno()]
        shard.link.send(messages.Assign(shard.generation, fds=[*files, self._rollout_file]))
        if self._dismissed:
            shard.link.send(messages.Leave())
        elif shard.generation:
            self._attach(shard)

    def _attach(self, shard: ShardState) -> None:
        if plan := self.recorder.plan(shard.index) if shard.generation else None:
            plan.constructed = self._constructed
        shard.link.send(
            messages.Attach(self._layout, pickle.dumps(plan, 5), fds=self._buffer_files)
        )

    def _read_link(self, shard: ShardState) -> None:
        """If the link ends, the template will say how the worker did."""
        for message in shard.link.arrived():
            self.watchdog.forget(shard.index)
            self._hear(shard, message)

    def _hear(self, shard: ShardState, message: messages.Message) -> None:
        match message:
            case messages.Fault(index, code, stage, cause):
                retire = self.recorder.record(shard.index, blame.Blame(code, stage, index), cause)
                shard.link.send(messages.Recorded(retire))
            case messages.PassedCap(traceback):
                self.watchdog.passed_cap[shard.index] = traceback
            case messages.Called(command, calls):
                self.recorder.plans[shard.index].calls.propose(command, pickle.loads(calls))
            case messages.Built(spec):
                self._specs[shard.index] = spec
                if len(self._specs) == len(self.shards) and not self._dismissed:
                    self._lay_out()
            case messages.Ready():
                self._admit(shard, message)
            case messages.Paused():
                shard.paused = message
                if self._dismissed:
                    shard.answer_pause(messages.Leave())
            case messages.Constructed(files):
                self._constructed |= pickle.loads(files)
            case messages.Spawn():
                self._template.send(message)  # for a rehearser, of which it sends no word
                os.close(message.fds[0])
            case messages.NoStandby(reason):
                shard.no_standby = reason
            case messages.Recycling():
                shard.leaving, self.recorder.plans[shard.index].last_states = True, message.states
                self.log.count(shard.index, recycles=1)
                self.log.warn(shard.index, "a worker passed memory_limit and is being recycled")
            case messages.Error():
                raise message.exception()

    def _lay_out(self) -> None:
        launch = self.launch
        spec = launch.join((x.envs, pickle.loads(self._specs.pop(x.index))) for x in self.shards)
        layout = MemoryLayout(spec, launch.options, launch.first_env_id)
        buffers, self._buffer_files = Buffers.create(layout)
        self._spec, self._layout = dumps(spec), dumps(buffers.plan)  # for learners and for workers
        self.recorder = FaultRecorder(launch, buffers, self.control, self.log)
        for shard in self.shards:
            self._attach(shard)

    def _admit(self, shard: ShardState, message: messages.Ready) -> None:
        shard.ready, shard.parent, shard.deaths_unready = True, message.parent, 0
        self.recorder.plans[shard.index].last_states = []
        shard.began_near_cap = message.memory > _NEAR * int(self.launch.options.memory_cap or 0)
        limit = self.launch.options.memory_limit
        if limit is not None and message.memory > int(limit):
            if not self.started:
                raise errors.Refused(
                    f"memory_limit: expected more than the {message.memory:,} bytes that a new "
                    f"worker uses but received {limit:,}"
                )
            self.log.warn(shard.index, "restoring its envs took a new worker past memory_limit")
        self._count(shard, message.recovery)
        self._unstarted.discard(shard.index)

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

    def _bury(self, worker: int, died: messages.Died) -> None:
        self._read_link(shard := self.shards[worker])  # it may have just reported a fault, or calls
        shard.link.close()
        self._pids[worker] = 0
        ring(shard.bells.done_ring)  # it may have died between publishing and ringing
        marker = int(self.control.progress[worker, control.MARKER])
        dump = os.pread(shard.stack_file, MAX_DUMP, 0)
        death = self.watchdog.judge(worker, died, dump, self._own_memory())
        cause = death.cause
        if self._dismissed:
            if died.code and control.read_mark(marker)[0] == Stage.CLOSE:
                text = printable(cause.traceback or cause.message)
                logger.error("worker %d did not finish closing: %s", worker, text)
            return
        if not self.started:
            raise self._start_error(shard, marker, cause)
        self.recorder.worker_ended(shard.index, marker)
        lost_its_template = shard.parent not in (self._template_pid, os.getpid())
        if not (shard.leaving or (lost_its_template and died.code == -signal.SIGKILL)):
            self.recorder.judge_death(worker, marker, death, was_ready=shard.ready)
            self.log.count(worker, restarts=1)
        shard.deaths_unready += not shard.ready
        if shard.deaths_unready > blame.DEATHS_WITHOUT_PROGRESS + len(shard.envs):
            raise errors.ServerGone(
                f"worker {shard.index} cannot be started again: {cause.message}. {errors.RESUME}"
            )
        if self.control.progress[shard.index, control.STANDBY] == died.pid:
            self.control.progress[shard.index, control.STANDBY] = 0
        distrusted = shard.leaving or self.recorder.plans[worker].distrusts_standby
        if death.code == Status.OUT_OF_MEMORY:
            distrusted |= shard.began_near_cap  # a copy would keep what leaks
        self._replace(shard, by_standby=not distrusted)

    def _start_error(self, shard: ShardState, marker: int, cause: Cause) -> errors.StartError:
        stage, i = control.read_mark(marker)
        env = self.launch.first_env_id + shard.envs[0 if i == control.WHOLE_SHARD else i]
        where = f"building env {env}" if stage == Stage.BUILD else f"starting worker {shard.index}"
        why = (cause.traceback or cause.message).rstrip()
        return errors.StartError(printable(f"{where} failed: {why}\n{IF_SLOW} {_IF_FORKED}"))

    def _lost_template(self, how: str | None, unanswered: list[messages.Spawn]) -> None:
        if how and not self._dismissed:
            self.log.warn(None, f"the workers were restarted, since their template died: {how}")
        for shard in (self.shards[request.worker] for request in unanswered):
            shard.link.close()
            if not self._dismissed:
                self._new_worker(shard)

    def _tick(self) -> None:
        super()._tick()
        if advice := self._waiting.look():
            self.log.warn(None, advice)

    def _owe_work(self, workers: np.ndarray) -> np.ndarray:
        owe = super()._owe_work(workers) | self._dismissed
        owe |= self.control.notices[workers, control.PAUSE] != 0
        for k, worker in enumerate(workers.tolist()):
            shard = self.shards[worker]
            is_changing = shard.leaving or (self.started and not shard.ready)
            owe[k] = (owe[k] or is_changing) and not shard.paused
        return owe

    def _orphans(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        known = {*self._pids.tolist(), *self.control.progress[:, control.STANDBY].tolist()}
        for pid in set(system.children_of(self._template_pid)) - known:
            if not system.title_of(pid).startswith("envloom standby"):  # which was just replaced
                found.setdefault(system.owner_of(pid) or 0, []).append(pid)
        return found

    def _own_memory(self) -> int:
        files = *self._buffer_files, self.control_file, self._rollout_file
        return sum(os.fstat(file).st_blocks * 512 for file in files)

    def dismiss(self) -> None:
        if self._dismissed:
            return
        super().dismiss()
        self.control.notices[:, control.LEAVE] = 1
        for shard in self.shards:
            shard.answer_pause(messages.Leave())
            self._call_attention(shard)
            if self._pids[shard.index] and not self._buffer_files:
                shard.link.send(messages.Leave())
