"""A new worker's way to its loop: setting up the process, then building or restoring its envs."""

import faulthandler
import functools
import os
import pickle
import random
import signal
import sys

import numpy as np
from setproctitle import setproctitle

from envloom.server.instances.builder import Builder, install_hint
from envloom.server.instances.live_envs import LiveEnvs
from envloom.server.shards import shard_kind
from envloom.server.shards.base import Shard, ShardContext
from envloom.server.tracebacks import DUMP_SIGNAL, format_exception
from envloom.server.worker.loop import Worker
from envloom.shared import errors, system
from envloom.shared.fingerprints import episode_seed
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import BEAT, IDLE_MARK, MARKER, WHOLE_SHARD, Control, Stage
from envloom.shared.memory.layout import MemoryLayout, shard_ranges
from envloom.shared.memory.mailbox import dumps
from envloom.shared.protocol.channel import Channel
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.messages import Assign, Attach, Built, Error, Fault, Ready, Recorded
from envloom.shared.text import printable


def start_error(error: BaseException, doing: str) -> errors.EnvloomError:
    if isinstance(error, (errors.Refused, errors.SpecMismatch)):
        return error
    return errors.StartError(
        install_hint(error) or f"{doing} failed:\n{printable(format_exception(error))}"
    )


def run_worker(launch: ResolvedLaunch, builder: Builder, index: int, link: Channel) -> None:
    def record_fault(fault: Fault) -> bool:
        link.send(fault)
        return isinstance(answer := link.receive(), Recorded) and answer.retire

    options, assignment = launch.options, link.receive()
    assert isinstance(assignment, Assign)
    control_file, go_bell, done_bell, stack_file = assignment.fds
    words = Control.map(control_file, options.num_workers)
    os.close(control_file)
    marker, beat = (words.progress[index, word : word + 1].data for word in (MARKER, BEAT))
    own = shard_ranges(options.num_envs, options.num_workers)[index]
    context = ShardContext(launch, builder, index, own, marker, beat, record_fault)
    _prepare_process(context, stack_file, assignment.generation)

    kind = shard_kind(builder, options)
    envs = LiveEnvs(1 if kind.batched else len(own), functools.partial(kind.build, context))
    try:
        if not assignment.generation:
            link.send(_build_all(context, kind, envs))
        if not isinstance(attach := link.receive(), Attach):
            return
        layout = MemoryLayout(pickle.loads(attach.spec), options, launch.first_env_id)
        buffers = Buffers(layout, *attach.fds)
        for descriptor in attach.fds:
            os.close(descriptor)
        shard = kind(context, envs, buffers)
        rows = shard.episodes.committed[words.done(index) & 1]
        lost = shard.recover(rows, attach.plan) if attach.plan else {}
        memory = system.private_memory(os.getpid())
        link.send(Ready([(i, rows.episode_index[i], why) for i, why in lost.items()], memory))
        Worker(shard, buffers, words, link, memory).serve(go_bell, done_bell)
    finally:
        for i in range(len(envs.handles)):
            marker[0] = Stage.CLOSE.mark(WHOLE_SHARD if kind.batched else i)
            envs.discard(i)


def _prepare_process(context: ShardContext, stack_file: int, generation: int) -> None:
    launch, first, last = context.launch, context.env_id(0), context.env_id(len(context.envs) - 1)
    setproctitle(f"envloom worker {context.worker} [{launch.name}] envs {first}-{last}")
    faulthandler.enable(stack_file, all_threads=True)
    signal.signal(DUMP_SIGNAL, signal.SIG_DFL)
    faulthandler.register(DUMP_SIGNAL, stack_file, all_threads=True, chain=True)
    # Forks share their parent's global random state, and would repeat each other.
    seed = episode_seed(launch.options.seed, first, 0xFFFF_FFFF - generation)
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def _build_all(context: ShardContext, kind: type[Shard], envs: LiveEnvs) -> Built | Error:
    specs, first = [], context.envs.start
    try:
        for i in range(len(envs.handles)):
            context.marker[0] = Stage.BUILD.mark(WHOLE_SHARD if kind.batched else i)
            specs.append(kind.describe(context, envs[i]))
            context.launch.require_same_spaces(first + i, specs[i], first, specs[0])
        context.marker[0] = IDLE_MARK
        return Built(dumps(specs[0]))
    except BaseException as error:
        return Error.of(start_error(error, f"building env {context.env_id(i)}"))
