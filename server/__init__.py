"""Coordinator, workers and shards: the process tree that steps the envs."""
