"""Turns an env's row into the bytes that a saved state holds, and back."""

from collections.abc import Mapping

import numpy as np

from envloom.server.slots.rows import Rows
from envloom.shared.memory.fields import Lifetime, Values
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.memory.mailbox import Mailboxes

_OF_THE_PLACE = ("env_id", "spec_hash", "agent_id", "held", "anchor_side")  # and not of the env


def saved_row(layout: MemoryLayout, rows: Rows, i: int) -> dict[str, bytes]:
    prefix = "agent." if layout.spec.agents else ""
    ended = np.any(rows.fields[f"{prefix}terminated"][i] | rows.fields[f"{prefix}truncated"][i])
    return {
        name: values[i] if isinstance(values, Mailboxes) else values[i : i + 1].tobytes()
        for name, values in rows.fields.items()
        if name not in _OF_THE_PLACE and (ended or not name.startswith("final_"))
    }


def row_values(layout: MemoryLayout, rows: Rows, saved: Mapping[str, bytes]) -> dict[str, Values]:
    """Returns what ``Episodes.load`` takes. A field that the state's pool lacked is blank."""
    found: dict[str, Values] = {}
    for name, values in rows.fields.items():
        if name in _OF_THE_PLACE or (name not in saved and name.startswith("final_")):
            continue
        data = saved.get(name, b"")
        if isinstance(values, Mailboxes):
            found[name] = data
        elif len(data) == values.strides[0]:
            found[name] = np.ndarray(values.shape[1:], values.dtype, data)
        else:
            found[name] = layout.slot_fields[name].fill
    return found


def lacking(layout: MemoryLayout, saved: Mapping[str, bytes]) -> list[str]:
    """Lists the fields that a row of this layout needs, and that the saved one lacks."""
    return [
        name
        for name, field in layout.slot_fields.items()
        if name not in saved and (field.lifetime is Lifetime.DECISION or name.startswith("obs_i16"))
    ]
