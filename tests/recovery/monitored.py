"""A file of its own, so that the template imports Stable-Baselines3 once for all its workers."""

from stable_baselines3.common.monitor import Monitor

from tests.recovery.envs import Fragile, Leak


def monitored(path):
    return Monitor(Leak(Fragile(), "global"), str(path))
