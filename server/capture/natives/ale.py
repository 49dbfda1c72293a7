"""Saves and loads the state of an ALE emulator."""

import contextlib
import ctypes
import os
import pickle
import re
import struct
import zlib
from collections.abc import Callable
from typing import Any

_ROM_DIGEST = re.compile(rb"[0-9a-f]{32}")
_offsets: list[int] = []


class Emulator:
    """This handles an ``ALEInterface``."""

    kind = "ale"

    def __init__(self, handle: Any) -> None:
        self.handle, self.arrays = handle, dict[str, Any]()

    def save(self) -> tuple[Any, ...]:
        """Returns the arguments of ``plan``."""
        if (memory := self._hidden_memory()) is None:
            raise ValueError("this build of ALE hides its screen and last action")
        hidden = [zlib.compress(span, 1) for span in memory]
        return self.handle.cloneState(include_rng=True), hidden, self._settings()

    def plan(
        self, state: Any, hidden: list[bytes] | None, settings: dict[str, float] | None = None
    ) -> Callable[[], None]:
        """Checks that a state fits, and returns the call that loads it."""
        both = state, self.handle.cloneState()
        games = [(found := _ROM_DIGEST.search(pickle.dumps(x))) and found[0] for x in both]
        memory = self._hidden_memory() if hidden else []
        if games[0] != games[1] or memory is None:
            raise ValueError("it runs another game, or another build of ALE")
        for name, own in self._settings().items() if settings else ():
            if settings and settings[name] != own:
                raise ValueError(f"it was saved with {name}={settings[name]}, and this has {own}")

        def apply() -> None:
            self.handle.restoreState(state)
            for span, saved in zip(memory, hidden or [], strict=True):
                span.raw = zlib.decompress(saved)

        return apply

    def _settings(self) -> dict[str, float]:
        """Returns those that ALE reads only as it loads a game."""
        ale = self.handle
        readers = {
            "repeat_action_probability": ale.getFloat,
            "frame_skip": ale.getInt,
            "max_num_frames_per_episode": ale.getInt,
            "color_averaging": ale.getBool,
            "truncate_on_loss_of_life": ale.getBool,
        }
        return {name: read(name) for name, read in readers.items()}

    def _hidden_memory(self) -> list[Any] | None:
        """Finds the screen, the RAM's copy and the action that may stick, inside the emulator.

        ALE's own state lacks them and it has no call for them. Returns None if this build lays
        them out in another way.
        """

        def word(address: int) -> int:
            return ctypes.c_size_t.from_address(address).value

        ale = self.handle
        interface = id(ale) + ctypes.c_int32.from_address(id(ale) + 16).value  # as nanobind has it
        pixels = ale.getScreen()
        if not _offsets:
            with contextlib.suppress(ValueError, struct.error):
                block = _read_memory(struct.unpack("4P", _read_memory(interface, 32))[3], 1 << 20)
                shape = struct.pack("2i", *pixels.shape)
                at = block.index(ale.getRAM().tobytes(), block.index(shape))
                screen = block.rindex(shape, 0, at) + 8
                ram, tail = screen + 24, struct.unpack_from("64i", block, screen + 24 + 128)
                second = tail.index(18)  # the second player's action, which is always its no-op
                shown = _read_memory(struct.unpack_from("P", block, screen)[0], pixels.size)
                if at == ram and shown == pixels.tobytes() and 0 <= tail[second - 1] < 18:
                    _offsets.extend([screen, ram, ram + 128 + 4 * (second - 1)])
        if not _offsets:
            return None
        screen, ram, action = (word(interface + 24) + offset for offset in _offsets)
        spans = (word(screen), pixels.size), (ram, 128), (action, 16)
        return [(ctypes.c_char * size).from_address(address) for address, size in spans]


def _read_memory(address: int, size: int) -> bytes:
    """Reads as much as it can. Through a pipe, a wrong address is an error and no crash."""
    found, (reader, writer) = bytearray(), os.pipe()
    write = ctypes.PyDLL(None).write
    try:
        while left := size - len(found):
            at = address + len(found)
            count = min(left, 4096 - at % 4096)  # within one page, and what any pipe holds
            if (sent := write(writer, ctypes.c_void_p(at), ctypes.c_size_t(count))) <= 0:
                break
            found += os.read(reader, sent)
    finally:
        os.close(reader)
        os.close(writer)
    return bytes(found)
