"""Reads a PCG64 generator's state as raw bytes.

An anchor is taken at every reset. Asking NumPy for the state and pickling it costs a twentieth of
a CartPole episode, and copying 40 bytes costs nothing. The layout is NumPy's own business, so it
is checked against the public state each time that a generator is first seen.
"""

import ctypes
import pickle
import struct

import numpy as np

from envloom.shared.state.recording import Reset

RAW = b"R"  # before the bytes, in an anchor that is only those; a pickle starts with 0x80

# A pointer to the last two fields, the buffered half of a draw, padding, the state, the increment.
_LAYOUTS = {each.size: each for each in map(struct.Struct, ("<8xiI16s16s", "<8xiI8x16s16s"))}


def raw_state(generator: object) -> memoryview | None:
    """Returns a view of the state that is valid while ``generator`` lives, if there can be one."""
    bits = generator.bit_generator if type(generator) is np.random.Generator else None
    if type(bits) is not np.random.PCG64:
        return None
    address = bits.ctypes.state_address
    size = (ctypes.c_void_p.from_address(address).value or 0) - address + 32
    if size not in _LAYOUTS:
        return None
    view = memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")
    return view if public_state(bytes(view)) == bits.state else None


def public_state(raw: bytes) -> dict[str, object]:
    buffered, half, state, increment = _LAYOUTS[len(raw)].unpack(raw)
    words = {"state": int.from_bytes(state, "little"), "inc": int.from_bytes(increment, "little")}
    return {"bit_generator": "PCG64", "state": words, "has_uint32": buffered, "uinteger": half}


def reset_in(anchor: bytes) -> Reset:
    """Reads what ``EnvHandle.anchor`` wrote."""
    if anchor[:1] == RAW:
        return Reset(None, None, public_state(anchor[1:]))
    return Reset(*pickle.loads(anchor))
