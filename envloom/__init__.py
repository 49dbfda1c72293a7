"""A shared-memory environment server for reinforcement learning."""
