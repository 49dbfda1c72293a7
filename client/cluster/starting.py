"""The first start of a cluster's nodes, which must come to agree on the spaces."""

import dataclasses
import pickle
from typing import Any, NamedTuple

from envloom.client.cluster.node_actor import NodeUpdate
from envloom.client.cluster.node_handle import NodeHandle, own_error
from envloom.client.cluster.packing import FieldDeltas
from envloom.shared.errors import Clash, SpecMismatch, StartError
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.spaces.spec import Spec
from envloom.shared.text import printable


class Started(NamedTuple):
    spec: Spec
    rows: list[FieldDeltas]  # each group's, before any reset
    update: NodeUpdate


def start_nodes(
    launch: ResolvedLaunch, nodes: list[NodeHandle]
) -> tuple[Spec, dict[NodeHandle, Started]]:
    """Under ``pad``, a node whose own envs need less room than the pool's starts a second time."""
    started = _start(nodes)
    spec = launch.join((node.envs, started[node].spec) for node in nodes)
    if not launch.options.pad:
        return spec, started
    for node in nodes:  # also for the actors that replace lost ones
        node.launch = dataclasses.replace(node.launch, recipe=node.launch.recipe.padded_to(spec))
    narrow = [x for x in nodes if started[x].spec.joined.identity() != spec.joined.identity()]
    for node, closing in [(x, x.actor.close.remote()) for x in narrow]:
        _wait(node, closing)
        node.generation = -1  # its next actor has no rows to take over
    for node, again in _start(narrow).items():
        if again.spec.identity() != spec.identity():
            raise SpecMismatch(f"the envs of {node} now have other spaces: {again.spec.summary()}")
        started[node] = again
    return spec, started


def _start(nodes: list[NodeHandle]) -> dict[NodeHandle, Started]:
    for node in nodes:
        node.place(None)
    started, clash = {}, None
    for node, reference in [(x, x.actor.describe.remote()) for x in nodes]:
        try:
            spec, rows, update = _wait(node, reference)
            started[node] = Started(pickle.loads(spec), rows, update)
        except Clash as error:  # all will start again, and Ray logs any error that nobody took
            clash = error
    if clash:
        raise clash
    return started


def _wait(node: NodeHandle, reference: Any) -> Any:
    lost = node.ray().exceptions.RayError
    try:
        return node.wait(reference)
    except lost as error:
        why = StartError(f"{node} could not start: {printable(str(error))}")
        raise own_error(error) or why from None
