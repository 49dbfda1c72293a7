"""The workers of one pool, as the coordinator runs them.

                     spawn                fork
    coordinator ──────────────► template ──────► worker
         ▲  ▲   spawned, died      │               │
         │  └──────────────────────┘               │ built, ready, fault, notes, recycling
         └─────────────────────────────────────────┘

A death is judged by `recovery`, recorded by the `Inquest`, and answered with a new worker. That
one finishes the command in flight, so the learner sees only a slower step.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from envloom.server.coordinator import blame
from envloom.server.coordinator.fault_recorder import FaultRecorder
from envloom.server.coordinator.watchdog import Watchdog
from envloom.server.shards.base import different_spaces
from envloom.server.tracebacks import DUMP_SIGNAL, Cause, cause_of_death
from envloom.server.worker import template
from envloom.shared import errors, system
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.faults.panic_log import PanicLog
from envloom.shared.faults.status import Status
from envloom.shared.memory import control
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import Control, Stage
from envloom.shared.memory.doorbell import Doorbells, ring
from envloom.shared.memory.layout import MemoryLayout, shard_ranges
from envloom.shared.protocol.channel import Channel, Message
from envloom.shared.protocol.launch import Launch
from envloom.shared.text import printable

logger = logging.getLogger("envloom.server")

_DUMP_SECONDS = 0.25  # for a hung worker to write its stack before SIGKILL
_MAX_DUMP = 1 << 18


@dataclass
class Process:
    link: Channel | None
    pid: int | None = None
    ready: bool = False
    leaving: bool = False
    hung_at: int | None = None  # the marker for which it is being killed
    hang: str = ""
    stopped: bool = False
    kill_at: float | None = None


@dataclass
class ShardState:
    """One shard's place in the pool, which outlives the processes that fill it."""

    index: int
    envs: range
    bells: Doorbells = field(default_factory=Doorbells.create)
    stack_file: int = field(default_factory=lambda: system.scratch_file("envloom-stack"))
    process: Process | None = None
    generation: int = 0
    deaths_unready: int = 0
    spec: bytes | None = None
    lost: set[tuple[int, int]] = field(default_factory=set)  # envs and episodes, counted already


class Supervisor:
    def __init__(self, launch: Launch, log: PanicLog) -> None:
        self._launch, self._log = launch, log
        options = launch.options
        shards = shard_ranges(options.num_envs, options.num_workers or 1)
        self.control_file = Control.regions(len(shards)).create()
        self.control = Control.map(self.control_file, len(shards))
        self.posts = [ShardState(index, envs) for index, envs in enumerate(shards)]
        self.watchdog = Watchdog(options, self.control)
        self.counts: Counter[str] = Counter()
        self.buffers: Buffers | None = None
        self.buffer_files: list[int] = []
        self.started = False
        self._dismissed = False
        self._bystanders = system.own_children()  # such as the metrics exporter
        self._template: Channel | None = None
        self._template_pid = 0
        self._template_began = 0.0

    def start(self) -> None:
        self._start_template()
        for post in self.posts:
            self._spawn(post)

    @property
    def gone(self) -> bool:
        return not any(post.process for post in self.posts)

    def channels(self) -> dict[Channel, Callable[[], None]]:
        """What to wait on, and what to do when each has input."""
        found: dict[Channel, Callable[[], None]] = {}
        for post in self.posts:
            if post.process and post.process.link:
                found[post.process.link] = lambda post=post: self._read_link(post)  # type: ignore[misc]
        if self._template:
            found[self._template] = self._read_template
        return found

    def _start_template(self) -> None:
        ours, theirs = socket.socketpair()
        self._template_pid = template.fork(lambda: template.run_template(self._launch, theirs))
        theirs.close()
        ours.setblocking(False)
        self._template = Channel(ours)
        self._template_began = time.monotonic()

    def _spawn(self, post: ShardState) -> None:
        assert self._template is not None
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        post.process = Process(Channel(ours))
        self.control.progress[post.index, control.MARKER] = control.IDLE_MARK
        os.ftruncate(post.stack_file, 0)
        os.lseek(post.stack_file, 0, os.SEEK_SET)
        with theirs:
            self._template.send({"type": "spawn", "worker": post.index}, [theirs.fileno()])

    def _read_template(self) -> None:
        assert self._template is not None
        try:
            self._template.fill()
        except EOFError:
            self._replace_template()
            return
        while message := self._template.take():
            if message["type"] == "error":
                raise errors.from_message(message)
            post = self.posts[message["worker"]]
            if message["type"] == "spawned":
                self._assign(post, message["pid"])
            else:
                self._bury(post, message["code"])

    def _assign(self, post: ShardState, pid: int) -> None:
        assert post.process is not None
        post.process.pid = pid
        self.control.notices[post.index, control.PID] = pid
        self.watchdog.forget(post.index)
        descriptors = [self.control_file, post.bells.go_wait, post.bells.done_ring, post.stack_file]
        self._tell(post, {"type": "assign", "generation": post.generation}, descriptors)
        if self._dismissed:
            self._tell(post, {"type": "leave"})
        elif post.generation:
            self._attach(post, self.recorder.briefing(post.index))

    def _attach(self, post: ShardState, briefing: Message) -> None:
        message = {"type": "attach", "spec": self.posts[0].spec, **briefing}
        self._tell(post, message, self.buffer_files)
        ring(post.bells.go_ring)  # the worker before may have taken the learner's ring

    def _tell(self, post: ShardState, message: Message, descriptors: Any = ()) -> None:
        if post.process and post.process.link:
            post.process.link.send(message, descriptors)

    def _read_link(self, post: ShardState) -> None:
        process = post.process
        if not (process and process.link):
            return
        try:
            more = True
            while more:
                more = process.link.fill()
                while message := process.link.take():
                    self.watchdog.forget(post.index)
                    self._hear(post, process, message)
        except EOFError:  # the template will say how it ended
            process.link.close()
            process.link = None

    def _hear(self, post: ShardState, process: Process, message: Message) -> None:
        kind = message["type"]
        if kind == "fault":
            fault = blame.Blame(Status(message["code"]), Stage(message["stage"]), message["index"])
            retire = self.recorder.record(post.index, fault, Cause(**message["cause"]))
            self._tell(post, {"type": "recorded", "retire": retire})
        elif kind == "notes":
            notes = [(post.envs[i], RecordedCall(*note)) for i, note in message["notes"]]
            self.recorder.notes.propose(post.index, message["command"], notes)
        elif kind == "built":
            post.spec = message["spec"]
            if all(each.spec for each in self.posts) and not self._dismissed:
                self._lay_out()
        elif kind == "ready":
            self._welcome(post, process, message)
        elif kind == "recycling":
            process.leaving = True
            self.counts["recycles"] += 1
            self._log.warn(post.index, "a worker passed memory_limit and is being recycled")
        else:
            raise errors.from_message(message)

    def _lay_out(self) -> None:
        launch = self._launch
        specs = [pickle.loads(post.spec or b"") for post in self.posts]
        identities = [spec.identity(bounds=launch.same_bounds) for spec in specs]
        for post, spec, identity in zip(self.posts, specs, identities, strict=True):
            if identity != identities[0]:
                names = (f"env {launch.first_env_id + env}" for env in (post.envs.start, 0))
                raise different_spaces(next(names), spec, next(names), specs[0])
        layout = MemoryLayout(specs[0], launch.options, launch.first_env_id)
        self.buffers, self.buffer_files = Buffers.create(layout)
        self.recorder = FaultRecorder(launch, self.buffers, self.control, self._log)
        for post in self.posts:
            self._attach(post, {})

    def _welcome(self, post: ShardState, process: Process, message: Message) -> None:
        process.ready, post.deaths_unready = True, 0
        limit = self._launch.options.memory_limit
        if limit is not None and message["memory"] > int(limit):
            if not self.started:
                raise errors.Refused(
                    f"memory_limit: expected more than the {message['memory']:,} bytes that a new "
                    f"worker uses but received {limit:,}"
                )
            self._log.warn(post.index, "restoring its envs took a new worker past memory_limit")
        lost = {(i, episode): why for i, episode, why in message["lost"]}
        newly, post.lost = lost.keys() - post.lost, set(lost)
        self.counts["collateral"] += len(newly)
        for why in sorted({lost[key] for key in newly}):
            self._log.warn(
                post.index, f"an env lost its episode with its worker (COLLATERAL): {why}"
            )
        self.started = self.started or all(x.process and x.process.ready for x in self.posts)

    def _bury(self, post: ShardState, code: int, *, innocent: bool = False) -> None:
        self._read_link(post)  # it may have reported a fault, or notes, just before
        process, post.process = post.process, None
        assert process is not None
        if process.link:
            process.link.close()
        ring(post.bells.done_ring)  # it may have died between publishing and ringing
        if self._dismissed:
            return
        marker = int(self.control.progress[post.index, control.MARKER])
        cause = self._cause_of_death(post, process, code)
        if not self.started:
            stage, i = control.read_mark(marker)
            env = self._launch.first_env_id + post.envs[0 if i == control.WHOLE_SHARD else i]
            where = (
                f"building env {env}" if stage == Stage.BUILD else f"starting worker {post.index}"
            )
            raise errors.StartError(
                printable(f"{where} failed: {cause.traceback or cause.message}")
            )
        self.recorder.close_file(post.index)
        if not (process.leaving or innocent):
            outside = process.stopped or (code == -signal.SIGKILL and process.hung_at is None)
            self.recorder.judge_death(post.index, marker, process.hung_at, cause, outside=outside)
            self.counts["restarts"] += 1
        post.deaths_unready += not process.ready
        if post.deaths_unready > blame.DEATHS_WITHOUT_PROGRESS + len(post.envs):
            raise errors.ServerGone(f"worker {post.index} cannot be started again: {cause.message}")
        post.generation += 1
        self._spawn(post)

    def _cause_of_death(self, post: ShardState, process: Process, code: int) -> Cause:
        dump = os.pread(post.stack_file, _MAX_DUMP, 0).decode(errors="replace")
        if process.hung_at is not None:
            stopped = signal.SIGSTOP if process.stopped else None
            return cause_of_death(process.hang, dump, stopped, hung=True)
        return cause_of_death(_ending(code), dump, -code if code < 0 else None, hung=False)

    def _replace_template(self) -> None:
        """Its workers die with it, and the coordinator adopts them."""
        assert self._template is not None
        self._template.close()
        self._template = None
        template.kill_group(self._template_pid)
        code = os.waitstatus_to_exitcode(os.waitpid(self._template_pid, 0)[1])
        self._template_pid = 0
        template.end_children(spared=self._bystanders.__contains__)
        if not (self.started or self._dismissed):
            name = self._launch.recipe.name
            raise errors.StartError(f"loading {name!r} failed: {_ending(code)}")
        if not self._dismissed:
            self._log.warn(
                None, f"the workers were restarted, since their template died: {_ending(code)}"
            )
            self._start_template()
        for post in self.posts:
            if post.process:
                self._bury(post, -signal.SIGKILL, innocent=True)

    def tick(self, seconds: float) -> None:
        """Look for hangs, ``seconds`` after the last look."""
        now = time.monotonic()
        limit = self._launch.options.start_timeout
        loading = not self.started and not any(x.process and x.process.pid for x in self.posts)
        if loading and limit is not None and now - self._template_began > limit:
            raise errors.StartError(f"importing the env took longer than start_timeout={limit:g}")
        for post in self.posts:
            process = post.process
            if process is None or process.pid is None:
                continue
            if process.kill_at is None:
                self._check_progress(post, process, process.pid, seconds)
            elif now >= process.kill_at:
                template.kill_group(process.pid)

    def _check_progress(self, post: ShardState, process: Process, pid: int, seconds: float) -> None:
        owes_work = self._dismissed or process.leaving or (self.started and not process.ready)
        hang = self.watchdog.look(post.index, pid, seconds, owes_work=owes_work)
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
        for post in self.posts:
            ring(post.bells.go_ring)
            if self.buffers is None and post.process and post.process.pid:
                self._tell(post, {"type": "leave"})

    def kill(self) -> None:
        for post in self.posts:
            if post.process and post.process.pid:
                template.kill_group(post.process.pid)
        if self._template_pid:
            template.kill_group(self._template_pid)
            os.waitpid(self._template_pid, 0)
        template.end_children()


def _ending(code: int) -> str:
    if code >= 0:
        return f"the process exited with code {code}"
    name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
    outside = " (from outside, or by the out-of-memory killer)" if -code == signal.SIGKILL else ""
    return f"the process was killed by {name}{outside}"
