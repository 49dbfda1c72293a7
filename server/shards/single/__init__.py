"""A shard of single envs, stepped one after another."""
