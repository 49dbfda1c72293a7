"""Shard kinds: the ways in which a worker steps its envs."""
