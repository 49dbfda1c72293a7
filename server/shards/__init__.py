"""A shard kind is a way in which a worker steps its envs."""

import functools

from envloom.server.instances.builder import Builder
from envloom.server.instances.live_envs import LiveEnvs
from envloom.server.shards.base import Shard, ShardContext
from envloom.server.shards.batched.gymnasium_vector import VectorShard
from envloom.server.shards.single.step import SingleShard
from envloom.shared.options import Options

_LEAST_BYTES, _MOST_BYTES = 256 << 10, 16 << 20  # of one captured attribute


def shard_kind(builder: Builder, options: Options) -> type[Shard]:
    if builder.is_weiss:
        from envloom.server.shards.batched.weiss import WeissShard  # needs the extra

        return WeissShard
    return VectorShard if options.batched else SingleShard


def unbuilt_envs(context: ShardContext) -> tuple[type[Shard], LiveEnvs]:
    """Returns the shard's kind and its envs. A memory limit keeps a leak out of their captures."""
    options = context.launch.options
    kind = shard_kind(context.builder, options)
    count = 1 if kind.batched else len(context.envs)
    share = int(options.memory_limit or 1 << 60) // (16 * count)
    limit = max(_LEAST_BYTES, min(_MOST_BYTES, share))
    return kind, LiveEnvs(count, functools.partial(kind.build, context), limit)
