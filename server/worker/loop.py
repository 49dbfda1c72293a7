"""A worker: it waits at its doorbell, carries out one command on its shard, and rings back."""

from __future__ import annotations

import faulthandler
import os
import pickle
import random
import signal
import sys
from time import perf_counter_ns

import numpy as np
from setproctitle import setproctitle

from envloom.server.coordinator.blame import PendingFault
from envloom.server.instances.builder import Builder, install_hint
from envloom.server.shards import shard_kind
from envloom.server.shards.base import RecoveryPlan, Shard, ShardContext, failed_reply
from envloom.server.tracebacks import DUMP_SIGNAL, Cause, format_exception
from envloom.shared import errors, system
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.faults.status import Status
from envloom.shared.fingerprints import episode_seed
from envloom.shared.memory import control
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import (
    BUSY_NS,
    CALL,
    DONE,
    LEAVE,
    OPERATION_BITS,
    RESET,
    RING,
    STEP,
    TIMED_STEPS,
    Control,
    Stage,
)
from envloom.shared.memory.doorbell import Spinner, has_spare_core
from envloom.shared.memory.layout import MemoryLayout, Total, shard_ranges
from envloom.shared.memory.mailbox import dumps
from envloom.shared.protocol.channel import Channel, Message
from envloom.shared.protocol.launch import Launch
from envloom.shared.text import printable

_MEMORY_CHECK_NS = 2_000_000


def start_error(error: BaseException, doing: str) -> errors.EnvloomError:
    if isinstance(error, (errors.Refused, errors.SpecMismatch)):
        return error
    if hint := install_hint(error):
        return errors.StartError(hint)
    return errors.StartError(f"{doing} failed:\n{printable(format_exception(error))}")


class Worker:
    def __init__(self, launch: Launch, builder: Builder, index: int, link: Channel) -> None:
        self._launch, self._index, self._link = launch, index, link
        options = launch.options
        workers = options.num_workers or 1
        self._assignment = link.receive()
        control_file, self._go, self._done, stack_file = self._assignment["fds"]
        self._control = Control.map(control_file, workers)
        os.close(control_file)
        self._progress = self._control.progress[index].data
        envs = shard_ranges(options.num_envs, workers)[index]
        first, last = (launch.first_env_id + env for env in (envs[0], envs[-1]))
        setproctitle(f"envloom worker {index} [{launch.name}] envs {first}-{last}")

        faulthandler.enable(stack_file, all_threads=True)
        signal.signal(DUMP_SIGNAL, signal.SIG_DFL)
        faulthandler.register(DUMP_SIGNAL, stack_file, all_threads=True, chain=True)
        # Forks share their parent's global random state, and would repeat each other.
        seed = episode_seed(options.seed or 0, first, 0xFFFF_FFFF - self._assignment["generation"])
        random.seed(seed)
        np.random.seed(seed)
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.manual_seed(seed)

        job = ShardContext(
            builder, options, index, envs, launch.first_env_id, launch.same_bounds,
            marker=self._progress[control.MARKER : control.MARKER + 1],
            beat=self._progress[control.BEAT : control.BEAT + 1],
            report=self._report,
        )  # fmt: skip
        self._shard: Shard = shard_kind(builder, options)(job)

    def run(self) -> None:
        try:
            if self._prepare():
                self._serve()
        finally:
            self._shard.close()

    def _prepare(self) -> bool:
        replacing = self._assignment["generation"] > 0
        if not replacing:
            try:
                self._link.send({"type": "built", "spec": dumps(self._shard.start())})
            except BaseException as error:
                _, i = control.read_mark(self._progress[control.MARKER])
                env = self._shard.env_id(0 if i == control.WHOLE_SHARD else i)
                self._link.send(errors.to_message(start_error(error, f"building env {env}")))
                return False
        message = self._link.receive()
        if message["type"] != "attach":
            return False
        layout = MemoryLayout(
            pickle.loads(message["spec"]), self._launch.options, self._launch.first_env_id
        )
        buffers = Buffers(layout, *message["fds"])
        for descriptor in message["fds"]:
            os.close(descriptor)
        self._requests, self._replies = buffers["requests"], buffers["replies"]
        self._shard.attach(buffers)
        lost = []
        if replacing:
            rows = self._shard.slots[self._progress[DONE] & 1]
            reasons = self._shard.recover(rows, _briefing(message))
            lost = [(i, rows.episode_index[i], why) for i, why in reasons.items()]
        self._memory = system.private_memory(os.getpid())
        self._link.send({"type": "ready", "lost": lost, "memory": self._memory})
        return True

    def _serve(self) -> None:
        # After a sleep the caches are cold, and a line here costs several times what it would in
        # a hot loop. So everything is a local, and a step takes the shortest way.
        index, shard, progress, options = (
            self._index,
            self._shard,
            self._progress,
            self._launch.options,
        )
        command = self._control.commands[index : index + 1].data
        notices = self._control.notices[index].data
        durations = self._control.step_ns[index].data
        slots, step, finishers = shard.slots, shard.step, shard.finishers
        spin = Spinner(command).spin if has_spare_core(options.num_workers or 1) else None
        read, write, go_bell, done_bell = os.read, os.write, self._go, self._done
        limited, self._memory_checked, timed = options.memory_limit is not None, 0, 0
        resolved = False

        last = progress[DONE]
        while not notices[LEAVE] or command[0] != last:
            if spin:
                spin(last + 1)
            read(go_bell, 8)
            word = command[0]
            if word == last:
                continue
            began, slot, operation = perf_counter_ns(), word & 1, word & OPERATION_BITS
            if operation == STEP:
                step(slots[1 - slot], slots[slot])
            elif operation == RESET:
                self._reset(slot)
            else:
                self._call(word)
            if finishers and operation != CALL:
                for finish in finishers:
                    finish(slots[slot])
            took = perf_counter_ns() - began
            progress[BUSY_NS] += took
            if operation == STEP:
                durations[timed] = took
                timed = (timed + 1) % TIMED_STEPS
            progress[DONE] = last = word
            try:  # noqa: SIM105
                write(done_bell, RING)
            except BlockingIOError:  # full of rings that no learner took
                pass
            if not resolved and timed:
                resolved = True
                self._settle_in()
            if limited and self._past_memory_limit(began):
                return

    def _settle_in(self) -> None:
        """After the first step, by when an env has started any threads and children of its own.

        Those would inherit a pin, so a worker that has some is left as it is.
        """
        workers, cores = self._launch.options.num_workers or 1, system.allowed_cores()
        if workers >= len(cores) and system.runs_alone():
            system.wake_without_preempting()  # so that the learner rings every worker first
            if workers == len(cores):
                system.run_on([cores[self._index]])

    def _reset(self, slot: int) -> None:
        starts = pickle.loads(self._requests[self._index])
        before, out = self._shard.slots[1 - slot], self._shard.slots[slot]
        out.hold(before)
        out.totals[Total.COMMANDS] += 1
        self._shard.reset(before, out, starts)

    def _call(self, word: int) -> None:
        calls = pickle.loads(self._requests[self._index])
        replies, notes = self._shard.call(self._shard.slots[word & 1], calls, word)
        try:
            self._replies[self._index] = pickle.dumps(replies)
        except ValueError as error:
            too_large = ValueError(f"one worker's results are too large to send: {error}")
            self._replies[self._index] = pickle.dumps([failed_reply(too_large)] * len(replies))
        if notes:
            self._link.send({"type": "notes", "command": word, "notes": notes})

    def _report(self, i: int, code: Status, stage: Stage, cause: Cause) -> bool:
        fault = {"index": i, "code": int(code), "stage": int(stage), "cause": vars(cause)}
        self._link.send({"type": "fault", **fault})
        return bool(self._link.receive().get("retire"))

    def _past_memory_limit(self, now: int) -> bool:
        if now - self._memory_checked < _MEMORY_CHECK_NS:
            return False
        self._memory_checked = now
        # Restoring may leak as much as playing did. The margin keeps that from recycling for ever.
        limit = int(self._launch.options.memory_limit or 0)
        limit = limit if self._memory < limit else self._memory * 5 // 4
        used = system.private_memory(os.getpid())
        if used > limit:
            self._link.send({"type": "recycling", "memory": used})
        return used > limit


def _briefing(message: Message) -> RecoveryPlan:
    return RecoveryPlan(
        verdicts={i: PendingFault(*verdict) for i, verdict in message["verdicts"]},
        abandoned=set(message["abandoned"]),
        notes={i: [RecordedCall(*note) for note in notes] for i, notes in message["notes"]},
    )
