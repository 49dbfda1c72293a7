"""A group's rows as they cross the network: only the fields that changed since the last message.

A piece is one field of every env, as bytes or as a list of pickles. A ``final_`` piece is a pair:
the envs whose episodes ended, and their entries.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from envloom.client.frames import INFO_KINDS, Frame, InfoBlobs
from envloom.shared.memory.fields import Total, Values
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.spaces.leaves import OPAQUE

FieldDeltas = dict[str, Any]


class Packer:
    """The node's side. The learner must apply every result, in order."""

    def __init__(self, layout: MemoryLayout) -> None:
        self._finals = [name for name in layout.slot_fields if name.startswith("final_")]
        self._others = [name for name in layout.slot_fields if name not in self._finals]
        self._sent: FieldDeltas = {}

    def changes(self, frame: Frame, totals: np.ndarray) -> FieldDeltas:
        pieces: FieldDeltas = {name: _piece(frame.per_env(name)) for name in self._others}
        ended = _ended_envs(frame)
        for name in self._finals:
            pieces[name] = (ended, _piece(frame.per_env(name), ended)) if ended else None
        for kind in INFO_KINDS:
            pieces[kind] = frame.info_blobs(kind)
        pieces["totals"], pieces["discovered"] = totals.tobytes(), frame.discovered.tobytes()
        sent, self._sent = self._sent, pieces
        return {name: piece for name, piece in pieces.items() if piece != sent.get(name, ())}


def _piece(values: Values, envs: list[int] | None = None) -> bytes | list[bytes]:
    if isinstance(values, np.ndarray):
        return (values if envs is None else values[envs]).tobytes()
    return list(values) if envs is None else [values[env] for env in envs]


def _ended_envs(frame: Frame) -> list[int]:
    ended = frame.per_env("terminated") | frame.per_env("truncated")
    if frame.layout.spec.agents:
        ended |= (frame.per_env("agent.terminated") | frame.per_env("agent.truncated")).any(axis=1)
    return ended.nonzero()[0].tolist()


class PackedFrame(Frame):
    """Read-only rows, decoded when read. Nothing a learner does to a batch can change them."""

    def __init__(
        self, layout: MemoryLayout, discovered: np.ndarray, size: int, pieces: FieldDeltas
    ) -> None:
        super().__init__(layout, discovered, size)
        self.pieces = pieces

    def after(self, changes: FieldDeltas) -> PackedFrame:
        if "discovered" in changes:  # one array for the whole pool
            found = np.frombuffer(changes["discovered"], self.discovered.dtype)
            np.maximum(self.discovered, found, out=self.discovered)
        return PackedFrame(self.layout, self.discovered, self.size, self.pieces | changes)

    @property
    def totals(self) -> np.ndarray:
        """``[worker, Total]``."""
        return np.frombuffer(self.pieces["totals"]).reshape(-1, len(Total))

    def per_env(self, name: str) -> Values:
        field, piece = self.layout.slot_fields[name], self.pieces[name]
        shape = (*(self.layout.agent_shape if field.per_agent else ()), *field.shape)
        opaque = np.dtype(field.dtype) == OPAQUE
        if not name.startswith("final_"):
            return piece if opaque else np.frombuffer(piece, field.dtype).reshape(self.size, *shape)
        envs, entries = piece or ([], b"")
        if opaque:
            by_env = dict(zip(envs, entries, strict=True))
            return [by_env.get(env, b"") for env in range(self.size)]
        values = np.zeros((self.size, *shape), field.dtype)
        values[envs] = np.frombuffer(entries, field.dtype).reshape(len(envs), *shape)
        return values

    def info_blobs(self, kind: str) -> InfoBlobs:
        return self.pieces[kind]
