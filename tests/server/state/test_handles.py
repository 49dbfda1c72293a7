"""Numbers and names that mean something in one process only."""

import ctypes
import itertools
import socket
import subprocess
import types

import pytest

from envloom.shared.env_state import OmissionKind
from tests.server.state.test_rules import Holding, moved

_BLOCKS = []


def address():
    _BLOCKS.append(ctypes.create_string_buffer(1 << 26))  # so large that it is mapped on its own
    return ctypes.addressof(_BLOCKS[-1])


def test_an_address_is_named_and_the_target_keeps_its_own():
    def make():
        return Holding(sim=address(), part=types.SimpleNamespace(sims=[address()], steps=0))

    def change(env):
        env.sim, env.later, env.part.steps, env.count = address(), [{"x": [address()]}], 7, 2**40

    target, state = moved(make, change)
    assert [target.sim, *target.part.sims] == [ctypes.addressof(x) for x in _BLOCKS[-2:]]
    assert (target.part.steps, target.count, hasattr(target, "later")) == (7, 2**40, False)
    assert set(state.lost) == {"Holding.sim", "Holding.part.sims", "Holding.later"}
    assert {x.kind for x in state.layers[0].left_out} == {OmissionKind.RESOURCE}


@pytest.mark.parametrize("peer", ["child", "socket"])
def test_a_peers_port_and_path_stay_the_targets_own(tmp_path, peer):
    ports = itertools.count(5000)

    def make():
        port = next(ports)
        return Holding(port=port, folder=f"/run/{port}", level=port - 4999, steps=2000)

    is_child = peer == "child"
    with subprocess.Popen("cat", stdin=-1) if is_child else socket.socket(socket.AF_UNIX) as held:
        if not is_child:
            held.bind(str(tmp_path / "s"))
        target, state = moved(make, lambda env: setattr(env, "steps", 3000))
    assert (target.port, target.folder, target.level, target.steps) == (5001, "/run/5001", 1, 3000)
    assert state.complete and "Holding.port" in state.left_out
