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

from envloom.server.builder import Builder, install_hint
from envloom.server.recovery import Verdict
from envloom.server.shards import shard_kind
from envloom.server.shards.base import Briefing, Job, Shard, failed_reply
from envloom.server.stacks import DUMP_SIGNAL, Cause, format_exception
from envloom.shared import control, errors, kernel
from envloom.shared.buffers import Buffers
from envloom.shared.control import BUSY_NS, DONE, RING, Call, Control, Stage, Start
from envloom.shared.doorbell import Waiter
from envloom.shared.episode import Note
from envloom.shared.fingerprints import episode_seed
from envloom.shared.launch import Launch
from envloom.shared.layout import Layout, Total, shard_ranges
from envloom.shared.mailbox import dumps
from envloom.shared.status import Status
from envloom.shared.text import printable
from envloom.shared.wire import Channel, Message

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

        job = Job(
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
        layout = Layout(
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
        self._memory = kernel.private_memory(os.getpid())
        self._link.send({"type": "ready", "lost": lost, "memory": self._memory})
        return True

    def _serve(self) -> None:
        index, shard, progress = self._index, self._shard, self._progress
        command = self._control.commands[index : index + 1].data
        notices = self._control.notices[index].data
        durations = self._control.step_ns[index].data
        slots, step, finishers = shard.slots, shard.step, shard.finishers
        wait = Waiter(self._go, command).wait
        write, done_bell, timed = os.write, self._done, 0
        options = self._launch.options
        limited, self._memory_checked = options.memory_limit is not None, 0
        cores = kernel.allowed_cores()
        if options.num_workers == len(cores):
            # Not before now, so that the threads and children of constructors keep every core.
            kernel.run_on([cores[index]])

        last = progress[DONE]
        while not notices[control.LEAVE] or command[0] != last:
            wait(last + 1)
            word = command[0]
            if word == last:
                continue
            began = perf_counter_ns()
            out = slots[word & 1]
            operation = word & control.OPERATION_BITS
            if operation == control.STEP:
                step(slots[1 - (word & 1)], out)
            elif operation == control.RESET:
                self._reset(word & 1)
            else:
                self._call(word)
            if finishers and operation != control.CALL:
                for finish in finishers:
                    finish(out)
            now = perf_counter_ns()
            progress[BUSY_NS] += now - began
            progress[DONE] = last = word
            try:  # noqa: SIM105
                write(done_bell, RING)
            except BlockingIOError:  # full of rings that no learner took
                pass
            if operation == control.STEP:
                durations[timed] = now - began
                timed = (timed + 1) % control.TIMED_STEPS
            if limited and self._past_memory_limit(now):
                return

    def _reset(self, slot: int) -> None:
        starts = pickle.loads(self._requests[self._index])
        before, out = self._shard.slots[1 - slot], self._shard.slots[slot]
        out.hold(before)
        out.totals[Total.COMMANDS] += 1
        self._shard.reset(before, out, {i: Start(*start) for i, start in starts})

    def _call(self, word: int) -> None:
        calls = {i: Call(*call) for i, call in pickle.loads(self._requests[self._index])}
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
        used = kernel.private_memory(os.getpid())
        if used > limit:
            self._link.send({"type": "recycling", "memory": used})
        return used > limit


def _briefing(message: Message) -> Briefing:
    return Briefing(
        verdicts={i: Verdict(*verdict) for i, verdict in message["verdicts"]},
        abandoned=set(message["abandoned"]),
        notes={i: [Note(*note) for note in notes] for i, notes in message["notes"]},
    )
