"""A whole pool's state, as plain values and as a file. docs/checkpoints.md has the format."""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import Any

import msgspec
from blake3 import blake3

from envloom.shared.atomic_file import DIGEST_BYTES, write_signed
from envloom.shared.errors import StateError
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.text import one_line

FORMAT, VERSION = "envloom-checkpoint", 1
_MAGIC = b"ENVLOOMC"
_PREFIX = struct.Struct("<8sI")
StrPath = str | os.PathLike[str]


class Checkpoint(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    autoreset: str
    seeding: str
    draws: int = 0  # the steps of rollouts since all envs were seeded
    envs: list[bytes]
    adapter: bytes | None = None  # a pickle of what a drop-in keeps itself

    @classmethod
    def of_pool(cls, layout: MemoryLayout, envs: list[bytes], draws: int = 0) -> Checkpoint:
        autoreset, seeding = str(layout.options.autoreset), layout.options.seeding
        return cls(autoreset=autoreset, seeding=seeding, draws=draws, envs=envs)

    @classmethod
    def of_plain(cls, plain: Any) -> Checkpoint:
        if not isinstance(plain, dict) or plain.get("format") != FORMAT:
            raise StateError(f"expected what state_dict returned but received {plain!r:.80}")
        _require_version(plain.get("version"), "the state")
        try:
            return msgspec.convert(plain, cls, builtin_types=[bytes])
        except msgspec.ValidationError as error:
            raise StateError(f"the state is malformed: {error}") from None

    def plain(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)

    def differences(self, layout: MemoryLayout, num_envs: int) -> list[str]:
        """From a pool, but for those that only its envs can tell."""
        pairs = {
            "num_envs": (len(self.envs), num_envs),
            "autoreset": (self.autoreset, layout.options.autoreset),
            "seeding": (self.seeding, layout.options.seeding),
        }
        return [
            f"it was saved with {name}={then!r}, and this pool has {now!r}"
            for name, (then, now) in pairs.items()
            if then != now
        ]

    def write(self, path: StrPath) -> None:
        write_signed(Path(path), [_PREFIX.pack(_MAGIC, VERSION), msgspec.msgpack.encode(self)])

    @classmethod
    def read(cls, path: StrPath) -> Checkpoint:
        """Unpickles nothing."""
        name = one_line(os.fspath(path), 4096)
        with open(path, "rb") as file:
            prefix = file.read(_PREFIX.size)
            if not _MAGIC.startswith(prefix[: len(_MAGIC)]):
                raise StateError(f"{name} is not an envloom checkpoint")
            rest = memoryview(file.read())
        if len(prefix) == _PREFIX.size:
            _require_version(_PREFIX.unpack(prefix)[1], name)
        body = rest[:-DIGEST_BYTES]
        if blake3(prefix).update(body).digest() != rest[-DIGEST_BYTES:]:
            raise StateError(f"{name} is cut off or damaged")
        try:
            return msgspec.msgpack.decode(body, type=cls)
        except msgspec.DecodeError as error:
            raise StateError(f"{name} is malformed: {error}") from None


def _require_version(version: object, what: str) -> None:
    if version != VERSION:
        raise StateError(
            f"{what} has version {version!r:.20}, and this envloom reads version {VERSION}. "
            "If it is newer, upgrade envloom; if not, it is damaged."
        )
