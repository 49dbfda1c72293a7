"""``make_cluster``: dividing the envs among the nodes, and opening the pool."""

import dataclasses
import functools
import logging
from typing import Any

from typing_extensions import Unpack

from envloom.client.cluster import ray_session
from envloom.client.cluster.node_handle import NodeHandle
from envloom.client.cluster.transport import RayTransport
from envloom.client.make import describe_launch
from envloom.client.pool import Pool
from envloom.shared.checks import Integer, integer
from envloom.shared.errors import Clash, StartError
from envloom.shared.options import MAX_WORKERS, MakeOptions, Options, shard_ranges
from envloom.shared.protocol.launch import ResolvedLaunch

logger = logging.getLogger("envloom")


def make_cluster(
    env: Any,
    num_envs: Integer | None = None,
    address: str | None = None,
    num_nodes: Integer | None = None,
    **options: Unpack[MakeOptions],
) -> Pool:
    """Start a server on each node of a Ray cluster, and return one pool of all their envs.

    Args:
        env: As for ``make``. Every node must be able to import what it needs.
        num_envs: How many envs, on all nodes together.
        address: The head node's ``"host:port"``, or ``"auto"``. With none, the Ray that this
            process is connected to, or else a new one on this machine.
        num_nodes: How many nodes to use. By default, all that have a CPU.
        **options: As for ``make``. ``num_workers`` counts the workers of all nodes, and is by
            default their CPUs.

    Returns:
        A :class:`Pool`.

    Raises:
        ServerGone: Ray cannot be reached. Otherwise as for :func:`make`.
    """
    launch = describe_launch(env, num_envs, options)
    launch.options.refuse_inheriting("A cluster")
    if launch.options.groups > 1:
        raise ValueError("groups: a cluster's nodes step at their own pace. Use batch_size.")
    most = min(launch.options.num_envs, launch.options.num_workers or MAX_WORKERS)
    if num_nodes is not None:
        num_nodes = integer(1, most)("num_nodes", num_nodes)
    if not isinstance(address, (str, type(None))):
        raise TypeError(f"address: expected 'host:port' or 'auto' but received {address!r:.200}")
    release = functools.partial(ray_session.release, ray_session.hold(address, num_nodes or 1))
    try:
        places = _places(num_nodes, most)
        workers = launch.options.num_workers or min(sum(cpus for _, cpus in places), most)
        # The user's own objects are in the recipe by now.
        plain = Options(**{**launch.options.plain(), "num_workers": workers})
        resolved = dataclasses.replace(launch, options=plain).resolved()
        transport = RayTransport(resolved, _divide(resolved, places), release)
    except Clash:
        release()
        isolated: Any = {**options, "isolate": True, "num_workers": None}
        return make_cluster(env, num_envs, address, num_nodes, **isolated)
    except BaseException:
        release()
        raise
    return Pool(transport, batch_size=plain.batch_size, copy=plain.copy)


def _places(num_nodes: int | None, most: int) -> list[tuple[str, int]]:
    """Ray's id and the CPUs for each of our nodes, from its largest ones."""
    alive = [x for x in ray_session.import_ray().nodes() if x["Alive"]]
    found = [(x["NodeID"], int(x["Resources"].get("CPU", 0))) for x in alive]
    found = sorted((x for x in found if x[1]), key=lambda x: -x[1])
    if not found:
        raise StartError("expected a Ray node with a CPU but found none: see `ray status`")
    count = num_nodes or min(len(found), most)
    if count > len(found):
        logger.warning("envloom: %d nodes will share the %d that Ray has", count, len(found))
    chosen = [found[k % len(found)] for k in range(count)]
    return [(node_id, max(cpus // chosen.count((node_id, cpus)), 1)) for node_id, cpus in chosen]


def _divide(launch: ResolvedLaunch, places: list[tuple[str, int]]) -> list[NodeHandle]:
    """Give each node a run of the shards that a local pool would have, by its share of CPUs."""
    options = launch.options
    shards = options.shards()
    counts = [1] * len(places)
    for _ in range(len(shards) - len(places)):
        counts[min(range(len(places)), key=lambda k: (counts[k] + 1) / places[k][1])] += 1
    nodes = []
    for index, ((node_id, _), count) in enumerate(zip(places, counts, strict=True)):
        envs, shards = range(shards[0].start, shards[count - 1].stop), shards[count:]
        own = dataclasses.replace(options, num_envs=len(envs), num_workers=count, batch_size=None)
        recipe = launch.recipe.only(envs)
        part = ResolvedLaunch(recipe, own, first_env_id=envs.start, may_isolate=False)
        nodes.append(NodeHandle(index, part, _groups(options, len(envs), count), node_id))
    return nodes


def _groups(options: Options, envs: int, workers: int) -> list[range]:
    """Which of a node's workers share a message.

    A message costs the learner far more than a row does, so a group is about one batch. But
    ready-first needs two on a node, for one to step while the other's rows are on their way.
    """
    if options.batch_size is None or options.batch_size == options.num_envs:
        return [range(workers)]
    return shard_ranges(workers, min(max(-(-envs // options.batch_size), 2), workers))
