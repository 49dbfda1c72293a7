"""Shard kinds: the ways in which a worker steps its envs."""

from envloom.server.instances.builder import Builder
from envloom.server.shards.base import Shard
from envloom.server.shards.batched.gymnasium_vector import VectorShard
from envloom.server.shards.single.step import SingleShard
from envloom.shared.options import Options


def shard_kind(builder: Builder, options: Options) -> type[Shard]:
    if builder.is_weiss:
        from envloom.server.shards.batched.weiss import WeissShard  # needs the extra

        return WeissShard
    return VectorShard if options.batched else SingleShard
