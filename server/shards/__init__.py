"""Shard kinds: the ways in which a worker steps its envs."""

from envloom.server.builder import Builder
from envloom.server.shards.base import Shard
from envloom.server.shards.singles import SinglesShard
from envloom.shared.options import Options


def shard_kind(builder: Builder, options: Options) -> type[Shard]:
    return SinglesShard
