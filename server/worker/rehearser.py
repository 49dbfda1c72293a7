"""A rehearser is a short-lived child of the template, which tries a worker's state on a new env."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import numpy as np
from setproctitle import setproctitle

from envloom.server.instances.builder import Builder
from envloom.server.recovery.rehearsal import Rehearsal
from envloom.server.recovery.showing import Playing, Script, rehearse_state
from envloom.server.shards import unbuilt_envs
from envloom.server.shards.base import Shard, ShardContext
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.protocol.channel import Channel
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.messages import Fault


def run_rehearser(launch: ResolvedLaunch, builder: Builder, link: Channel) -> None:
    """Takes a script from the worker at the other end of ``link``, and sends back the outcome."""
    setproctitle(f"envloom rehearser [{launch.name}]")
    gone = contextlib.suppress(ConnectionError)  # the worker may die meanwhile
    with gone, Connection(link.socket.detach()) as line:
        script: Script = line.recv()
        layout = MemoryLayout(pickle.loads(script.spec), launch.options, launch.first_env_id)
        own, unread = layout.shards[script.worker], np.zeros(1, np.int64).data
        builder.pad_to(layout.spec)

        def work(rehearsal: Rehearsal) -> Iterator[int]:
            def make_shard(record_fault: Callable[[Fault], bool]) -> Shard:
                place = script.worker, own, rehearsal.marker, rehearsal.beat, unread
                context = ShardContext(launch, builder, *place, record_fault, catches_up=True)
                kind, envs = unbuilt_envs(context)
                with rehearsal.building():
                    envs[script.envs[0]]
                return kind(context, envs, Buffers.scratch(layout, context.envs))

            return Playing(script, make_shard).play_as_a_copy()

        line.send(rehearse_state(work, launch.options, beat=unread, modules=script.modules))
