"""A real Ray cluster of several raylets, which never leaves this machine. The tests use it too."""

import contextlib
import inspect
import os
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from envloom.client.cluster.ray_session import kept_on_this_machine


@contextlib.contextmanager
def loopback_cluster(cpus: list[int], **system_config: Any) -> Iterator[Any]:
    """A ``ray.cluster_utils.Cluster`` with a node for each count of CPUs. The first is the head."""
    import ray
    from ray.cluster_utils import Cluster

    # Where Ray has this switch, its default writes a token into the user's home folder.
    has_tokens = "enable_token_auth" in inspect.signature(Cluster).parameters
    # Ray's workers are nice by default, and would lose to anything else on the machine.
    config = {"worker_niceness": 0, **system_config}
    with (
        kept_on_this_machine(),
        tempfile.TemporaryDirectory(
            prefix="ray-", dir="/tmp", ignore_cleanup_errors=True
        ) as folder,
        patch.dict(os.environ, RAY_TMPDIR=folder),
    ):
        cluster = Cluster(**({"enable_token_auth": False} if has_tokens else {}))
        try:
            cluster.add_node(
                num_cpus=cpus[0],
                include_dashboard=False,
                no_monitor=True,
                _system_config=config,
            )
            for count in cpus[1:]:
                cluster.add_node(num_cpus=count)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
