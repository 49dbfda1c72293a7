"""A checkpoint is a whole pool's state. docs/formats.md has its format."""

from __future__ import annotations

from typing import Any

import msgspec

from envloom.shared.envelope import Envelope, file_name
from envloom.shared.errors import StateError
from envloom.shared.file_writer import StrPath
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.saving.saved_env import Put, Shown

FORMAT, VERSION = "envloom-checkpoint", 1
_ENVELOPE = Envelope(b"ENVLOOMC", VERSION, "an envloom checkpoint", StateError)


class Checkpoint(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    autoreset: str
    seeding: str
    draws: int = 0  # the steps of rollouts since all envs were seeded
    draws_by_env: list[int] = []  # where a served pool's learners differ in those
    next_seed: int | None = None  # after an evaluation: for a reset that is given none
    next_seed_by_env: list[int | None] = []  # in a served pool's, each env's own
    envs: list[bytes]  # empty for an env of a served pool that no learner has reset
    adapter: bytes | None = None  # a pickle of what a drop-in keeps itself

    @classmethod
    def of_pool(cls, layout: MemoryLayout, envs: list[bytes], draws: list[int]) -> Checkpoint:
        autoreset, seeding = str(layout.options.autoreset), layout.options.seeding
        own = draws if len(set(draws)) > 1 else []
        return cls(
            autoreset=autoreset, seeding=seeding, draws=max(draws), draws_by_env=own, envs=envs
        )

    @classmethod
    def of_plain(cls, plain: Any) -> Checkpoint:
        if not isinstance(plain, dict) or plain.get("format") != FORMAT:
            raise StateError(f"expected what state_dict returned but received {plain!r:.80}")
        _ENVELOPE.check_version(plain.get("version"), "the state")
        try:
            return msgspec.convert(plain, cls, builtin_types=[bytes])
        except msgspec.ValidationError as error:
            raise StateError(f"the state is malformed: {error}") from None

    def plain(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)

    def differences(self, layout: MemoryLayout, num_envs: int) -> list[str]:
        """Says how it differs from a pool, but for what only the pool's envs can tell."""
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

    def require_fit(self, layout: MemoryLayout, num_envs: int) -> None:
        if remarks := self.differences(layout, num_envs):
            raise StateError(f"the checkpoint does not fit: {'; '.join(remarks)}")

    def next_seeds(self) -> list[int | None]:
        """Returns the seed of each env for a reset that is given none, if it has one."""
        first = self.next_seed
        own = [None if first is None else first + env for env in range(len(self.envs))]
        return self.next_seed_by_env or own

    def puts(self) -> dict[int, Put]:
        return {env: Put(state, Shown.AS_IT_WAS) for env, state in enumerate(self.envs) if state}

    def write(self, path: StrPath) -> None:
        _ENVELOPE.write(path, [msgspec.msgpack.encode(self)], private=True)

    @classmethod
    def read(cls, path: StrPath) -> Checkpoint:
        """Reads a file, and unpickles nothing."""
        _, body = _ENVELOPE.read(path)
        try:
            return msgspec.msgpack.decode(body, type=cls)
        except msgspec.DecodeError as error:
            raise StateError(f"{file_name(path)} is malformed: {error}") from None
